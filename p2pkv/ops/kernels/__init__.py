"""Every operation in Triton.

Triton compiles a kernel again when an integer argument becomes 1 or a multiple of 16. Whatever
changes from step to step is therefore exempt from that, or comes through the grid or a tensor.
"""

from p2pkv.ops.kernels.attention import attention
from p2pkv.ops.kernels.copy import checksum_rows, copy_rows
from p2pkv.ops.kernels.layers import add_rms_norm, rope_and_store, silu_mul
from p2pkv.ops.kernels.mamba import convolve, gated_rms_norm, scan
from p2pkv.ops.kernels.sample import sample
from p2pkv.ops.kernels.state_copy import copy_states
from p2pkv.ops.reference import linear, pack  # cuBLAS

__all__ = [
    "add_rms_norm",
    "attention",
    "checksum_rows",
    "convolve",
    "copy_rows",
    "copy_states",
    "gated_rms_norm",
    "linear",
    "pack",
    "rope_and_store",
    "sample",
    "scan",
    "silu_mul",
]
