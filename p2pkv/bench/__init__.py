"""Benchmarks. Each measures its own floor in the same run."""
