"""Random numbers as a function of a key and an index: the same on every device, in every batch."""

import hashlib
import struct

import torch
from torch import Tensor

# The multipliers of MurmurHash3's 32-bit finalizer, which the sampling kernel repeats.
MIX_A = 0x85EBCA6B
MIX_B = 0xC2B2AE35
_WORD = 0xFFFFFFFF


def key_of(data: bytes) -> tuple[int, int]:
    """Two signed 32-bit halves."""
    return struct.unpack("<ii", hashlib.blake2s(data, digest_size=8).digest())


def sample_key(seed: int, choice: int, position: int) -> tuple[int, int]:
    return key_of(struct.pack("<QQQ", seed, choice, position))


def _mix(x: Tensor) -> Tensor:
    x = ((x ^ (x >> 16)) * MIX_A) & _WORD
    x = ((x ^ (x >> 13)) * MIX_B) & _WORD
    return x ^ (x >> 16)


def uniform(key: tuple[int, int], index: Tensor) -> Tensor:
    """Floats strictly between 0 and 1, for 64-bit indices below 2**32."""
    bits = _mix(_mix(index ^ (key[0] & _WORD)) ^ (key[1] & _WORD))
    return ((bits >> 9).to(torch.float32) + 0.5) * 2.0**-23
