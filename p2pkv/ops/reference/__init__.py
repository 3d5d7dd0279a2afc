"""Every operation in plain torch. The CPU path runs these, and the kernels are tested against them."""

from p2pkv.ops.reference.copy import checksum_rows, copy_rows, copy_states
from p2pkv.ops.reference.delta_net import gated_delta_rule, rms_norm_then_gate
from p2pkv.ops.reference.experts import mixture_of_experts
from p2pkv.ops.reference.latent import latent_attention, latent_attention_planner, latent_rope_and_store
from p2pkv.ops.reference.layers import (
    activate,
    add_rms_norm,
    attention,
    attention_planner,
    linear,
    pack,
    rope_and_store,
    sigmoid_gate,
    small_linear,
)
from p2pkv.ops.reference.mamba import gated_rms_norm, selective_scan
from p2pkv.ops.reference.quantized import (
    activate_to_fp8,
    add_rms_norm_to_fp8,
    quantize,
    quantized_linear,
)
from p2pkv.ops.reference.recurrent import causal_conv1d
from p2pkv.ops.reference.sample import sample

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
