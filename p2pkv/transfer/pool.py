"""Paged memory as the engine sees it: layers of blocks of rows of bytes."""

import math
import operator
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from p2pkv.protocol.peers import MAX_LAYERS, Region, Segment

MAX_ROW_BYTES = 4 << 20


class PagedPool:
    """A contiguous tensor of shape [layers, blocks, block_size, ...]. What follows is one token's row."""

    def __init__(self, tensor: Tensor) -> None:
        if tensor.dim() < 4 or not tensor.is_contiguous() or not tensor.numel() or tensor.data_ptr() % 16:
            raise ValueError(
                "a pool is a contiguous, aligned tensor of shape [layers, blocks, block_size, ...]"
            )
        self.layers, self.num_blocks, self.block_size = tensor.shape[:3]
        self.row_bytes = math.prod(tensor.shape[3:]) * tensor.element_size()
        if self.layers > MAX_LAYERS:
            raise ValueError(f"a pool may have {MAX_LAYERS} layers, not {self.layers}")
        if self.block_size.bit_count() != 1:
            raise ValueError(f"the block size must be a power of two, not {self.block_size}")
        if self.row_bytes % 16 or self.row_bytes > MAX_ROW_BYTES:
            raise ValueError(f"a row must be a multiple of 16 bytes up to 4 MiB, not {self.row_bytes} bytes")
        self.words = tensor.detach().flatten(3).view(torch.int32)


@dataclass(frozen=True)
class Span:
    """Tokens `start` to `stop` of a sequence. Token t is in block `blocks[t // block_size]` of the pool."""

    pool: PagedPool
    blocks: Sequence[int]
    start: int
    stop: int
    _packed: bytes = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        # Our own copy, in plain integers: the caller may reuse its list, or pass NumPy's or torch's.
        try:
            blocks = array("i", list(self.blocks))
        except OverflowError:
            raise ValueError("a block id does not fit in 32 bits") from None
        object.__setattr__(self, "blocks", blocks.tolist())
        object.__setattr__(self, "_packed", blocks.tobytes())
        object.__setattr__(self, "start", operator.index(self.start))
        object.__setattr__(self, "stop", operator.index(self.stop))
        capacity = len(self.blocks) * self.pool.block_size
        if not 0 <= self.start <= self.stop <= capacity:
            raise ValueError(f"tokens {self.start} to {self.stop} are not within blocks that hold {capacity}")

    def segment(self) -> Segment:
        return Segment(
            layers=self.pool.layers, row_bytes=self.pool.row_bytes, start=self.start, stop=self.stop
        )

    def ends_with(self, region: Region) -> bool:
        corner = region.first_layer + region.layers, region.start + region.tokens
        return corner == (self.pool.layers, self.stop)

    def blocks_of(self, region: Region) -> bytes:
        """As 32-bit words, the blocks from the one with the region's first token to the one with its last."""
        size = self.pool.block_size
        return self._packed[region.start // size * 4 : (region.start + region.tokens - 1) // size * 4 + 4]

    def runs_of(self, region: Region) -> list[memoryview] | None:
        """The region's bytes in a host pool, in the wire's order. None if a block is out of bounds."""
        pool, blocks = self.pool, array("i", self.blocks_of(region))
        if min(blocks) < 0 or max(blocks) >= pool.num_blocks:
            return None
        memory, size = pool.words.numpy().data.cast("B"), pool.block_size * pool.row_bytes
        bounds = [[block * size, (block + 1) * size] for block in blocks]
        bounds[0][0] += region.start % pool.block_size * pool.row_bytes
        bounds[-1][1] -= -(region.start + region.tokens) % pool.block_size * pool.row_bytes
        layers = range(region.first_layer, region.first_layer + region.layers)
        bases = [layer * pool.num_blocks * size for layer in layers]
        return [memory[base + start : base + stop] for base in bases for start, stop in bounds]
