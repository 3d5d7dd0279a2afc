"""Every operation in plain torch. The CPU path runs these, and the kernels are tested against them."""

from p2pkv.ops.reference.copy import checksum_rows, copy_rows
from p2pkv.ops.reference.layers import add_rms_norm, attention, linear, pack, rope_and_store, silu_mul
from p2pkv.ops.reference.sample import sample

__all__ = [
    "add_rms_norm",
    "attention",
    "checksum_rows",
    "copy_rows",
    "linear",
    "pack",
    "rope_and_store",
    "sample",
    "silu_mul",
]
