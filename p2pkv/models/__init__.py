"""Hugging Face checkpoints, and the forward pass over a paged cache.

Each file in `families` describes one family's models as plain data, in the terms of `sublayer_configs`.
`Model` builds the shared `layers` from that description, and `loading` fills them.
"""
