"""The cache groups on the device: their memory, their block tables, and the copies within them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from p2pkv.models.model import Model
from p2pkv.ops.metadata import (
    NULL_SLOT,
    NUM_STATE_COLUMNS,
    OWN_COLUMN,
    QUERY_TILE,
    SOURCE_COLUMN,
    AttentionMetadata,
    CacheMetadata,
    RecurrentMetadata,
)
from p2pkv.ops.rows import FAULT_WORDS, Rows, describe_faults
from p2pkv.protocol.cache_specs import CacheSpec, FullAttentionSpec, RecurrentStateSpec, SlidingWindowSpec
from p2pkv.runner.host import InputBuffer, upload
from p2pkv.runner.inputs import BatchShape, max_tiles_per_step, max_tokens_per_step
from p2pkv.scheduling.config import SchedulerConfig
from p2pkv.scheduling.runner_io import Chunk
from p2pkv.transfer import PagedPool


@dataclass(frozen=True)
class LaunchedCopy(ABC):
    """A copy kernel checks every address. What it refused is read back with the step's results."""

    chunk_indexes: list[int]  # the chunk that each copy belongs to
    faults: Tensor

    def errors(self, faults: NDArray[np.int32]) -> tuple[int, dict[int, str]]:
        """Takes `faults` as read back. Returns how many addresses were refused, and each chunk's error."""
        record = faults.view(np.int64).tolist()
        failed = [chunk for copy, chunk in enumerate(self.chunk_indexes) if self._has_failed(copy, record)]
        return record[0], dict.fromkeys(failed, describe_faults(record))

    @abstractmethod
    def _has_failed(self, copy: int, record: list[int]) -> bool: ...


@dataclass(frozen=True)
class _BlockCopies(LaunchedCopy):
    block_size: int

    def _has_failed(self, copy: int, record: list[int]) -> bool:
        # The record counts tokens, and names one copy. If more than a block was refused, any may have failed.
        num_refused, _, named_copy, _ = record
        return num_refused > self.block_size or (num_refused > 0 and copy == named_copy)


class _StateCopies(LaunchedCopy):
    def _has_failed(self, copy: int, record: list[int]) -> bool:
        return bool(record[FAULT_WORDS + copy])


class GroupCache(ABC):
    """Owns one cache group's memory on this rank, and the inputs through which kernels address it."""

    tensor: Tensor  # [layers, blocks, *spec.block_shape]

    def __init__(self, model: Model, config: SchedulerConfig, index: int, buffer: InputBuffer) -> None:
        self._ops = model.ops
        self._block_size = config.block_size
        self._index = index  # of this group in a chunk's `blocks`
        self._buffer = buffer

    @staticmethod
    @abstractmethod
    def input_sizes(config: SchedulerConfig, index: int) -> dict[str, int]:
        """The arrays that the group at this index needs in the input buffer, beside the block tables."""

    @abstractmethod
    def load(self, chunks: list[Chunk], graph_size: int) -> None:
        """Write the chunks' block tables. For a CUDA graph, they are padded to `graph_size` tokens."""

    @abstractmethod
    def metadata(self, shape: BatchShape, positions: Tensor, query_tiles: Tensor) -> CacheMetadata:
        """What this group's kernels take. A CUDA graph captures these tensors' addresses."""

    @abstractmethod
    def copy_before(self, chunks: list[Chunk]) -> LaunchedCopy | None: ...

    def copy_after(self, chunks: list[Chunk]) -> LaunchedCopy | None:
        return None


class AttentionCache(GroupCache):
    def __init__(self, model: Model, config: SchedulerConfig, index: int, buffer: InputBuffer) -> None:
        super().__init__(model, config, index, buffer)
        group = config.cache_groups[index]
        self._window = group.spec.window if isinstance(group.spec, SlidingWindowSpec) else None
        num_blocks = config.num_window_blocks if self._window else config.num_blocks
        self.tensor = model.new_cache(group, num_blocks, config.block_size)
        self._words = PagedPool(self.tensor).words if len(self.tensor) else None
        (self._table_starts_name,) = self.input_sizes(config, index)

    @staticmethod
    def input_sizes(config: SchedulerConfig, index: int) -> dict[str, int]:
        return {f"table_starts {index}": max_tokens_per_step(config)}

    def load(self, chunks: list[Chunk], graph_size: int) -> None:
        table_starts: list[int] = []
        for chunk in chunks:
            table_start = self._buffer.add_block_table(chunk.blocks[self._index].block_table)
            table_starts += [table_start] * len(chunk.token_ids)
        on_host = self._buffer.on_host[self._table_starts_name]
        on_host[: len(table_starts)] = table_starts
        on_host[len(table_starts) : graph_size] = 0

    def metadata(self, shape: BatchShape, positions: Tensor, query_tiles: Tensor) -> AttentionMetadata:
        on_device = self._buffer.on_device
        return AttentionMetadata(
            positions=positions,
            block_tables=on_device["block_tables"],
            block_table_starts=on_device[self._table_starts_name][: shape.num_tokens],
            query_tiles=query_tiles,
            num_decodes=shape.num_decodes,
            block_size=self._block_size,
            window=self._window,
        )

    def copy_before(self, chunks: list[Chunk]) -> LaunchedCopy | None:
        copies = {
            index: copy
            for index, chunk in enumerate(chunks)
            if (copy := chunk.blocks[self._index].copy_before)
        }
        words = self._words
        if words is None or not copies:
            return None
        # The kernel copies one sequence to another. The table's first row is all the source blocks, as if
        # they were a sequence, and its second row is all the target blocks.
        table = upload(np.array(list(copies.values()), np.int32).T, words.device)
        num_tokens = len(copies) * self._block_size
        source = Rows(words, row=0, first_layer=0, layers=len(words), start=0, tokens=num_tokens)
        target = Rows(words, row=1, first_layer=0, layers=len(words), start=0, tokens=num_tokens)
        faults = torch.zeros(FAULT_WORDS, dtype=torch.int64, device=words.device)
        self._ops.copy_rows(source, target, table, faults)
        return _BlockCopies(list(copies), faults, self._block_size)


class RecurrentStateCache(GroupCache):
    """The state table has a row for each chunk: the slot to copy from, its own slot, and a snapshot."""

    def __init__(self, model: Model, config: SchedulerConfig, index: int, buffer: InputBuffer) -> None:
        super().__init__(model, config, index, buffer)
        num_slots = config.num_state_slots + config.num_state_snapshots
        self.tensor = model.new_cache(config.cache_groups[index], num_slots, config.block_size)
        self._state_table = buffer.on_device["state_table"].view(-1, NUM_STATE_COLUMNS)
        self._words = self.tensor.flatten(2).view(torch.int32)

    @staticmethod
    def input_sizes(config: SchedulerConfig, index: int) -> dict[str, int]:
        """A model has at most one recurrent group, so these names need no index."""
        return {
            "state_table": NUM_STATE_COLUMNS * config.max_num_seqs,
            "chunk_extents": 2 * config.max_num_seqs,
            "tile_seq_indexes": max_tiles_per_step(config),
        }

    def load(self, chunks: list[Chunk], graph_size: int) -> None:
        state_table: list[int] = []
        chunk_extents: list[int] = []
        tile_seq_indexes: list[int] = []
        first_token = 0
        for row, chunk in enumerate(chunks):
            blocks = chunk.blocks[self._index]
            source = blocks.copy_before[0] if blocks.copy_before else NULL_SLOT
            snapshot = blocks.copy_after[1] if blocks.copy_after else NULL_SLOT
            state_table += source, blocks.block_table[0], snapshot
            length = len(chunk.token_ids)
            chunk_extents += first_token, length
            first_token += length
            if length > 1:
                tile_seq_indexes += [row] * -(-length // QUERY_TILE)
        host = self._buffer.on_host
        host["state_table"][: len(state_table)] = state_table
        host["chunk_extents"][: len(chunk_extents)] = chunk_extents
        host["tile_seq_indexes"][: len(tile_seq_indexes)] = tile_seq_indexes

    def metadata(self, shape: BatchShape, positions: Tensor, query_tiles: Tensor) -> RecurrentMetadata:
        on_device = self._buffer.on_device
        return RecurrentMetadata(
            positions=positions,
            state_table=self._state_table,
            chunk_extents=on_device["chunk_extents"].view(-1, 2)[: shape.num_decodes + shape.num_prefills],
            query_tiles=query_tiles,
            tile_seq_indexes=on_device["tile_seq_indexes"],
            num_decodes=shape.num_decodes,
        )

    def copy_before(self, chunks: list[Chunk]) -> LaunchedCopy | None:
        rows = [row for row, chunk in enumerate(chunks) if chunk.blocks[self._index].copy_before]
        return self._copy(rows, column_offset=0)

    def copy_after(self, chunks: list[Chunk]) -> LaunchedCopy | None:
        rows = [row for row, chunk in enumerate(chunks) if chunk.blocks[self._index].copy_after]
        return self._copy(rows, column_offset=1)

    def _copy(self, rows: list[int], column_offset: int) -> LaunchedCopy | None:
        """Copy the slot in the state table's column `column_offset` to the slot in the next column."""
        if not rows:
            return None
        device = self._words.device
        copies = upload(np.array([(row, SOURCE_COLUMN, OWN_COLUMN) for row in rows], np.int32), device)
        faults = torch.zeros(FAULT_WORDS + len(rows), dtype=torch.int64, device=device)
        self._ops.copy_states(self._words, self._state_table, copies, column_offset, faults)
        return _StateCopies(rows, faults)


GROUP_CACHES: dict[type[CacheSpec], type[GroupCache]] = {
    FullAttentionSpec: AttentionCache,
    SlidingWindowSpec: AttentionCache,
    RecurrentStateSpec: RecurrentStateCache,
}
