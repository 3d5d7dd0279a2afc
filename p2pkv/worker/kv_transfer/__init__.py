"""Carries out the scheduler's transfer commands with `p2pkv.transfer`.

A transfer between two workers is made of rank transfers, one for each pair of ranks that hold some of the
same heads. Without tensor parallelism there is just one.
"""
