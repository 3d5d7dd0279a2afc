"""A worker's decisions: which requests run, which wait, which leave, and who holds each block.

This package is pure. It works on integers, and uses no torch, socket, clock or randomness.
Start at `scheduler.py`.
"""
