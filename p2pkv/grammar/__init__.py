"""Structured output through llguidance: which tokens may come next."""
