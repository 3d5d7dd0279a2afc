"""The cache groups on the device: their memory, their block tables, and the copies within them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from p2pkv.models.model import Model
from p2pkv.ops.attention_plan import PlannedChunks
from p2pkv.ops.metadata import (
    NULL_SLOT,
    NUM_STATE_COLUMNS,
    OWN_COLUMN,
    QUERY_TILE,
    SNAPSHOT_COLUMN,
    SOURCE_COLUMN,
    AttentionMetadata,
    CacheMetadata,
    RecurrentMetadata,
    WorkList,
)
from p2pkv.ops.rows import FAULT_WORDS, Rows, describe_faults
from p2pkv.protocol.cache_specs import CacheKind, SlidingWindowSpec
from p2pkv.runner.attention_inputs import AttentionPlanInputs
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

    @property
    def fits_decode_graph(self) -> bool:
        """Whether the decodes that were loaded need only the kernels of a decode graph."""
        return True

    @abstractmethod
    def load(self, chunks: list[Chunk], shape: BatchShape) -> None:
        """Write the chunks' inputs."""

    def pad(self, graph_size: int) -> None:  # noqa: B027
        """The step that was loaded will run in a CUDA graph of this many tokens."""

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
        self.tensor = model.new_cache(group, config.num_cache_blocks(group), config.block_size)
        self._words = PagedPool(self.tensor).words if len(self.tensor) else None
        self._table_starts = buffer.add_array(max_tokens_per_step(config))
        planner = model.attention_planner(group, config.block_size)
        self._plan = AttentionPlanInputs(planner, config, buffer) if planner else None

    @property
    def fits_decode_graph(self) -> bool:
        return not (self._plan and self._plan.has_wide_tasks)

    def load(self, chunks: list[Chunk], shape: BatchShape) -> None:
        block_tables = [chunk.blocks[self._index].block_table for chunk in chunks]
        table_starts = list(map(self._buffer.add_block_table, block_tables))
        lengths = [len(chunk.token_ids) for chunk in chunks]
        self._table_starts.write(np.array(table_starts, np.int32).repeat(lengths))
        if self._plan:
            starts = [chunk.start for chunk in chunks]
            self._plan.load(PlannedChunks(starts, lengths, block_tables, table_starts))

    def pad(self, graph_size: int) -> None:
        if self._plan:
            self._plan.pad(graph_size)

    def metadata(self, shape: BatchShape, positions: Tensor, query_tiles: Tensor) -> AttentionMetadata:
        return AttentionMetadata(
            positions=positions,
            block_tables=self._buffer.block_tables.on_device,
            block_table_starts=self._table_starts.on_device[: shape.num_tokens],
            block_size=self._block_size,
            window=self._window,
            plan=self._plan.on_device(shape) if self._plan else None,
            query_tiles=query_tiles[: shape.num_tiles],
            num_decodes=shape.num_decodes,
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
        self._words = self.tensor.flatten(2).view(torch.int32)
        self._state_table = buffer.add_array(config.max_num_seqs, NUM_STATE_COLUMNS)
        self._chunk_extents = buffer.add_array(config.max_num_seqs, 2)
        self._tile_seq_indexes = buffer.add_array(max_tiles_per_step(config))
        self._num_decodes = buffer.add_array(1)
        self._num_prefills = buffer.add_array(1)
        self._num_tiles = buffer.add_array(1)

    def load(self, chunks: list[Chunk], shape: BatchShape) -> None:
        state_table: list[tuple[int, int, int]] = []
        chunk_extents: list[tuple[int, int]] = []
        tile_seq_indexes: list[int] = []
        first_token = 0
        for row, chunk in enumerate(chunks):
            blocks = chunk.blocks[self._index]
            source = blocks.copy_before[0] if blocks.copy_before else NULL_SLOT
            snapshot = blocks.copy_after[1] if blocks.copy_after else NULL_SLOT
            state_table.append((source, blocks.block_table[0], snapshot))
            length = len(chunk.token_ids)
            chunk_extents.append((first_token, length))
            first_token += length
            if length > 1:
                tile_seq_indexes += [row] * -(-length // QUERY_TILE)
        self._state_table.write(state_table)
        self._chunk_extents.write(chunk_extents)
        self._tile_seq_indexes.write(tile_seq_indexes)
        self._num_decodes.on_host[0] = shape.num_decodes
        self._num_prefills.on_host[0] = shape.num_prefills
        self._num_tiles.on_host[0] = shape.num_tiles

    def metadata(self, shape: BatchShape, positions: Tensor, query_tiles: Tensor) -> RecurrentMetadata:
        chunk_extents = self._chunk_extents.on_device
        return RecurrentMetadata(
            positions=positions,
            state_table=self._state_table.on_device,
            decodes=WorkList(chunk_extents, self._num_decodes.on_device, shape.num_decodes),
            prefills=WorkList(chunk_extents, self._num_prefills.on_device, shape.num_prefills),
            query_tiles=WorkList(query_tiles, self._num_tiles.on_device, shape.num_tiles),
            tile_seq_indexes=self._tile_seq_indexes.on_device,
        )

    def copy_before(self, chunks: list[Chunk]) -> LaunchedCopy | None:
        rows = [row for row, chunk in enumerate(chunks) if chunk.blocks[self._index].copy_before]
        return self._copy(rows, column_offset=0)

    def copy_after(self, chunks: list[Chunk]) -> LaunchedCopy | None:
        rows = [row for row, chunk in enumerate(chunks) if chunk.blocks[self._index].copy_after]
        return self._copy(rows, column_offset=SNAPSHOT_COLUMN - OWN_COLUMN)

    def _copy(self, rows: list[int], column_offset: int) -> LaunchedCopy | None:
        """Copy the slot in the state table's column `column_offset` to the slot in the next column."""
        if not rows:
            return None
        device = self._words.device
        copies = upload(np.array([(row, SOURCE_COLUMN, OWN_COLUMN) for row in rows], np.int32), device)
        faults = torch.zeros(FAULT_WORDS + len(rows), dtype=torch.int64, device=device)
        self._ops.copy_states(self._words, self._state_table.on_device, copies, column_offset, faults)
        return _StateCopies(rows, faults)


GROUP_CACHES: dict[CacheKind, type[GroupCache]] = {
    "full": AttentionCache,
    "window": AttentionCache,
    "state": RecurrentStateCache,
}
