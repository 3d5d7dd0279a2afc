"""Benchmarks. Each measures its own baseline, such as the hardware's limit, in the same run."""
