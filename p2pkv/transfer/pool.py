"""Paged memory as the engine sees it: layers of blocks of rows. A row is one token's bytes in one layer."""

import math
import operator
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from p2pkv.ops.rows import Fp8View, view_by_layer
from p2pkv.protocol.peers import MAX_LAYERS, Region, Segment

MAX_ROW_BYTES = 4 << 20


class PagedPool:
    """A contiguous tensor of shape [layers, blocks, block_size, ...]. The other dimensions are a row."""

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
        self.words = tensor.detach().flatten(3).view(torch.int32)  # [layers, blocks, block_size, words]
        self.memory = self.words  # the same words as one contiguous tensor, which a subclass's may not be


class BlockMajorPool(PagedPool):
    """A tensor of shape [blocks, layers, block_size, ...], which keeps the layers of a block together.

    In a span, block b has the id b * layers. This class is no part of the public API.
    """

    def __init__(self, tensor: Tensor) -> None:
        num_blocks, num_layers, *block_shape = tensor.shape
        super().__init__(tensor.view(num_layers, num_blocks, *block_shape))
        self.words = view_by_layer(self.memory.view(num_blocks, num_layers, self.block_size, -1))
        self.num_blocks = self.words.shape[1]

    def narrow(self, parts_per_row: int) -> PagedPool:
        """The same memory as a pool in which each block is one part of one row.

        Part p of row r of block b has the id (b * layers * block_size + r) * parts_per_row + p.
        """
        if parts_per_row < 1 or self.row_bytes % (16 * parts_per_row):
            raise ValueError(f"a row of {self.row_bytes} bytes has no {parts_per_row} equal, aligned parts")
        part_words = self.row_bytes // 4 // parts_per_row
        parts_per_block = self.block_size * parts_per_row  # in one layer
        num_ids = self.num_blocks * parts_per_block
        if num_ids >= 1 << 31:
            raise ValueError(f"the ids of {num_ids} parts of rows do not fit in 32 bits")
        view = PagedPool(self.memory.view(self.layers, -1, 1, part_words))
        strides = (parts_per_block * part_words, part_words, part_words, 1)
        view.words = self.memory.as_strided((self.layers, num_ids, 1, part_words), strides)
        view.num_blocks = num_ids
        return view


class PoolAsFp8(PagedPool):
    """A pool of unquantized KV, whose rows are sent and received in fp8. It is no part of the public API."""

    def __init__(self, pool: PagedPool, view: Fp8View) -> None:
        self.layers = pool.layers
        self.num_blocks = pool.num_blocks
        self.block_size = pool.block_size
        self.row_bytes = pool.row_bytes // view.dtype.itemsize
        self.words = pool.words
        self.memory = pool.memory
        self.view = view


def fp8_view_of(pool: PagedPool) -> Fp8View | None:
    """A pool that has one must go through the copy kernels, since its bytes are not those on the link."""
    return pool.view if isinstance(pool, PoolAsFp8) else None


@dataclass(frozen=True)
class Span:
    """The tokens from `start` to `stop` of a sequence. Token t is in block `blocks[t // block_size]`."""

    pool: PagedPool
    blocks: Sequence[int]
    start: int
    stop: int
    _packed_blocks: bytes = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        # Keep a copy in plain integers. The caller may reuse its list, or pass an array or a tensor.
        try:
            blocks = array("i", list(self.blocks))
        except OverflowError:
            raise ValueError("a block id does not fit in 32 bits") from None
        object.__setattr__(self, "blocks", blocks.tolist())
        object.__setattr__(self, "_packed_blocks", blocks.tobytes())
        object.__setattr__(self, "start", operator.index(self.start))
        object.__setattr__(self, "stop", operator.index(self.stop))
        capacity = len(self.blocks) * self.pool.block_size
        if not 0 <= self.start <= self.stop <= capacity:
            raise ValueError(f"tokens {self.start} to {self.stop} are not within blocks that hold {capacity}")

    # The methods below are for the engine. They are no part of the public API.

    def segment(self) -> Segment:
        """This span as the peer sees it."""
        return Segment(
            layers=self.pool.layers, row_bytes=self.pool.row_bytes, start=self.start, stop=self.stop
        )

    def ends_with(self, region: Region) -> bool:
        """Whether the region holds the span's last token in its last layer."""
        has_last_layer = region.first_layer + region.layers == self.pool.layers
        return has_last_layer and region.start + region.tokens == self.stop

    def blocks_of(self, region: Region) -> bytes:
        """The ids of the blocks that hold the region's tokens, as 32-bit words."""
        first = region.start // self.pool.block_size
        last = (region.start + region.tokens - 1) // self.pool.block_size
        return self._packed_blocks[4 * first : 4 * (last + 1)]

    def runs_of(self, region: Region) -> list[memoryview] | None:
        """The region's bytes in a CPU pool, by layer and then by token. None if a block is out of bounds."""
        pool = self.pool
        blocks = array("i", self.blocks_of(region))
        if min(blocks) < 0 or max(blocks) >= pool.num_blocks:
            return None

        # These are byte offsets within one layer. The first and the last block may be used only in part.
        block_bytes = pool.block_size * pool.row_bytes
        starts = [block * block_bytes for block in blocks]
        stops = [start + block_bytes for start in starts]
        num_rows_before = region.start % pool.block_size
        num_rows_after = -(region.start + region.tokens) % pool.block_size
        starts[0] += num_rows_before * pool.row_bytes
        stops[-1] -= num_rows_after * pool.row_bytes
        bounds = list(zip(starts, stops, strict=True))

        memory = pool.memory.numpy().data.cast("B")
        layers = range(region.first_layer, region.first_layer + region.layers)
        layer_offsets = [layer * 4 * pool.words.stride(0) for layer in layers]
        return [memory[offset + start : offset + stop] for offset in layer_offsets for start, stop in bounds]
