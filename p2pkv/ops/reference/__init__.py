"""Every operation in plain torch. The CPU path runs these, and the kernels are tested against them."""

from p2pkv.ops.reference.copy import checksum_rows, copy_rows, copy_states
from p2pkv.ops.reference.experts import mixture_of_experts
from p2pkv.ops.reference.layers import (
    add_rms_norm,
    attention,
    attention_planner,
    gated_activation,
    linear,
    pack,
    rope_and_store,
)
from p2pkv.ops.reference.mamba import causal_conv1d, gated_rms_norm, selective_scan
from p2pkv.ops.reference.quantized import (
    add_rms_norm_to_fp8,
    gated_activation_to_fp8,
    quantize,
    quantized_linear,
)
from p2pkv.ops.reference.sample import sample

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
