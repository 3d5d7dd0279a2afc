"""Random numbers that depend only on a key and an index, so they are the same on any device, in any batch."""

import hashlib
import struct

import torch
from torch import Tensor

# The multipliers of MurmurHash3's 32-bit finalizer, which the sampling kernel uses too.
MIX_A = 0x85EBCA6B
MIX_B = 0xC2B2AE35
_LOW_32_BITS = 0xFFFFFFFF


def key_of(data: bytes) -> tuple[int, int]:
    """A 64-bit key, as two signed 32-bit halves."""
    return struct.unpack("<ii", hashlib.blake2s(data, digest_size=8).digest())


def sample_key(seed: int, choice_index: int, position: int) -> tuple[int, int]:
    return key_of(struct.pack("<QQQ", seed, choice_index, position))


def _mix(x: Tensor) -> Tensor:
    x = ((x ^ (x >> 16)) * MIX_A) & _LOW_32_BITS
    x = ((x ^ (x >> 13)) * MIX_B) & _LOW_32_BITS
    return x ^ (x >> 16)


def uniform(key: tuple[int, int], index: Tensor) -> Tensor:
    """Floats strictly between 0 and 1, for 64-bit indices below 2**32."""
    key_low, key_high = key
    bits = _mix(_mix(index ^ (key_low & _LOW_32_BITS)) ^ (key_high & _LOW_32_BITS))
    return ((bits >> 9).to(torch.float32) + 0.5) * 2.0**-23
