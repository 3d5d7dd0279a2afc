"""Every operation in Triton.

Triton compiles a kernel again when an integer argument becomes 1 or a multiple of 16. No kernel may be
compiled while a worker serves. So a value that changes from step to step is either listed in
`do_not_specialize`, or passed through the grid or a tensor.
"""

from p2pkv.ops.kernels.attention import (
    attention,
    attention_planner,
    latent_attention,
    latent_attention_planner,
)
from p2pkv.ops.kernels.copy import checksum_rows, copy_rows
from p2pkv.ops.kernels.delta_net import gated_delta_rule, rms_norm_then_gate
from p2pkv.ops.kernels.dense import quantized_linear, small_linear
from p2pkv.ops.kernels.experts import mixture_of_experts
from p2pkv.ops.kernels.fp8 import quantize
from p2pkv.ops.kernels.latent import latent_rope_and_store
from p2pkv.ops.kernels.layers import (
    activate,
    activate_to_fp8,
    add_rms_norm,
    add_rms_norm_to_fp8,
    rope_and_store,
    sigmoid_gate,
)
from p2pkv.ops.kernels.mamba import gated_rms_norm, selective_scan
from p2pkv.ops.kernels.recurrent import causal_conv1d
from p2pkv.ops.kernels.sample import sample
from p2pkv.ops.kernels.state_copy import copy_states
from p2pkv.ops.reference import linear, pack  # on a GPU, torch hands these to cuBLAS

__all__ = [
    "activate",
    "activate_to_fp8",
    "add_rms_norm",
    "add_rms_norm_to_fp8",
    "attention",
    "attention_planner",
    "causal_conv1d",
    "checksum_rows",
    "copy_rows",
    "copy_states",
    "gated_delta_rule",
    "gated_rms_norm",
    "latent_attention",
    "latent_attention_planner",
    "latent_rope_and_store",
    "linear",
    "mixture_of_experts",
    "pack",
    "quantize",
    "quantized_linear",
    "rms_norm_then_gate",
    "rope_and_store",
    "sample",
    "selective_scan",
    "sigmoid_gate",
    "small_linear",
]
