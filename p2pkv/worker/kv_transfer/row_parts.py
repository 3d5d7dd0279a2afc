"""Picks some of a rank's heads out of its pool, for a peer whose ranks divide the heads differently.

Both ends of a transfer must have rows of one size. So each views its pool with every row cut into equal
parts, and with one part in each block. A block table can then name any heads of any tokens.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from p2pkv.models.shards import ShardRange
from p2pkv.protocol.cache_specs import (
    STATE_ROWS,
    AttentionSpec,
    CacheSpec,
    RecurrentStateSpec,
    heads_per_rank,
)

# The heads that one pair of ranks moves. The key is the number of heads that the whole model has of a kind.
MovedHeads = Mapping[int, range]


class SelectedRows(NamedTuple):
    """One span's place in the view that `parts_per_row` gives."""

    block_table: Sequence[int]
    rows: range


class RowCutter(ABC):
    """For one cache group on one rank."""

    @abstractmethod
    def parts_per_row(self, peer_tp_size: int) -> int | None:
        """None if the pool serves such a peer as it is."""

    @abstractmethod
    def select(
        self, block_table: Sequence[int], rows: range, heads: MovedHeads, peer_tp_size: int
    ) -> list[SelectedRows]:
        """Some rows of one sequence. The peer's selections have the same bytes in the same order."""


def cutter_for(spec: CacheSpec, rows_per_block: int, rank: int, tp_size: int) -> RowCutter:
    if isinstance(spec, RecurrentStateSpec):
        return _StateCutter(spec, rank, tp_size)
    assert isinstance(spec, AttentionSpec)
    return _AttentionCutter(spec.num_heads, rows_per_block, rank, tp_size)


class _AttentionCutter(RowCutter):
    """A part is a few heads of one token. Each gets a span of its own, whose rows are still the tokens."""

    def __init__(self, num_heads: int, block_size: int, rank: int, tp_size: int) -> None:
        self._block_size = block_size
        self._local_heads = ShardRange.share(num_heads, rank, tp_size)

    def parts_per_row(self, peer_tp_size: int) -> int | None:
        local = self._local_heads
        heads_per_part = math.gcd(local.length, heads_per_rank(local.full_length, peer_tp_size))
        return local.length // heads_per_part if heads_per_part < local.length else None

    def select(
        self, block_table: Sequence[int], rows: range, heads: MovedHeads, peer_tp_size: int
    ) -> list[SelectedRows]:
        local = self._local_heads
        moved = heads[local.full_length]
        parts_per_row = self.parts_per_row(peer_tp_size)
        if parts_per_row is None:
            return [SelectedRows(block_table, rows)] if moved else []
        heads_per_part = local.length // parts_per_row
        blocks = np.array(block_table, np.int64)[:, None]
        first_parts = (blocks * self._block_size + np.arange(self._block_size)).ravel() * parts_per_row
        return [
            SelectedRows((first_parts + (head - local.start) // heads_per_part).tolist(), rows)
            for head in moved[::heads_per_part]
        ]


class _StateCutter(RowCutter):
    """A state's sections are cut separately, since each has heads of its own. All go in one span."""

    def __init__(self, spec: RecurrentStateSpec, rank: int, tp_size: int) -> None:
        self._spec = spec
        self._rank = rank
        self._tp_size = tp_size

    def parts_per_row(self, peer_tp_size: int) -> int | None:
        if peer_tp_size == self._tp_size:
            return None
        return self._spec.row_length(self._tp_size) // self._spec.common_head_size

    def select(
        self, block_table: Sequence[int], rows: range, heads: MovedHeads, peer_tp_size: int
    ) -> list[SelectedRows]:
        parts_per_row = self.parts_per_row(peer_tp_size)
        if parts_per_row is None:
            return [SelectedRows(block_table, rows)]
        (slot,) = block_table
        section_start = slot * STATE_ROWS * parts_per_row
        parts: list[int] = []
        for section in self._spec.sections:
            local = ShardRange.share(section.num_heads, self._rank, self._tp_size)
            parts_per_head = section.head_size // self._spec.common_head_size
            moved = heads[section.num_heads]
            first = section_start + (moved.start - local.start) * parts_per_head
            parts += range(first, first + len(moved) * parts_per_head)
            section_start += local.length * parts_per_head
        return [SelectedRows(parts, range(len(parts)))] if parts else []
