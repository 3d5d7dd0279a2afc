"""Fills a model with weights, from a checkpoint's files or made up. `load` is where it starts."""
