"""Tensor operations. `reference` has them in torch, for the CPU; `kernels` has them in Triton."""
