"""Every operation in Triton.

Triton compiles a kernel again when an integer argument becomes 1 or a multiple of 16. No kernel may be
compiled while a worker serves. So a value that changes from step to step is either listed in
`do_not_specialize`, or passed through the grid or a tensor.
"""

from p2pkv.ops.kernels.attention import attention, attention_planner
from p2pkv.ops.kernels.copy import checksum_rows, copy_rows
from p2pkv.ops.kernels.dense import quantized_linear
from p2pkv.ops.kernels.experts import mixture_of_experts
from p2pkv.ops.kernels.fp8 import quantize
from p2pkv.ops.kernels.layers import (
    add_rms_norm,
    add_rms_norm_to_fp8,
    gated_activation,
    gated_activation_to_fp8,
    rope_and_store,
)
from p2pkv.ops.kernels.mamba import causal_conv1d, gated_rms_norm, selective_scan
from p2pkv.ops.kernels.sample import sample
from p2pkv.ops.kernels.state_copy import copy_states
from p2pkv.ops.reference import linear, pack  # on a GPU, torch hands these to cuBLAS

__all__ = [
    "add_rms_norm",
    "add_rms_norm_to_fp8",
    "attention",
    "attention_planner",
    "causal_conv1d",
    "checksum_rows",
    "copy_rows",
    "copy_states",
    "gated_activation",
    "gated_activation_to_fp8",
    "gated_rms_norm",
    "linear",
    "mixture_of_experts",
    "pack",
    "quantize",
    "quantized_linear",
    "rope_and_store",
    "sample",
    "selective_scan",
]
