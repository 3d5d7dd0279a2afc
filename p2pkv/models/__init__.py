"""Hugging Face checkpoints, and the forward pass over a paged cache."""
