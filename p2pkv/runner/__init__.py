"""Turns plans into tensors and kernel launches, and sampled tokens back into integers."""
