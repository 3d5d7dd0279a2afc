"""Allocates a rank's share of the host tier."""

import math

import torch
from torch import Tensor

from p2pkv.ops.driver import allocate_pinned
from p2pkv.protocol.errors import SetupError


def new_host_blocks(device_words: Tensor, num_blocks: int) -> Tensor:
    """Host memory for blocks of a [layers, blocks, rows, words] pool, as [blocks, layers, rows, words]."""
    num_layers, _, *block_shape = device_words.shape
    shape = (num_blocks, num_layers, *block_shape)
    if not device_words.is_cuda:
        return torch.full(shape, -1, dtype=torch.int32)  # these bits are a NaN in every float type
    try:
        # torch's own pinned allocator would round the size up to a power of two.
        memory = allocate_pinned(4 * math.prod(shape))
    except RuntimeError as error:
        raise SetupError(f"cannot pin the memory of --kv-offloading-size: {error}") from error
    return torch.frombuffer(memory, dtype=torch.int32).view(shape)
