"""Every operation in plain torch. The CPU path runs these, and the kernels are tested against them."""

from p2pkv.ops.reference.copy import checksum_rows, copy_rows, copy_states
from p2pkv.ops.reference.layers import add_rms_norm, attention, linear, pack, rope_and_store, silu_mul
from p2pkv.ops.reference.mamba import causal_conv1d, gated_rms_norm, selective_scan
from p2pkv.ops.reference.sample import sample

__all__ = [
    "add_rms_norm",
    "attention",
    "causal_conv1d",
    "checksum_rows",
    "copy_rows",
    "copy_states",
    "gated_rms_norm",
    "linear",
    "pack",
    "rope_and_store",
    "sample",
    "selective_scan",
    "silu_mul",
]
