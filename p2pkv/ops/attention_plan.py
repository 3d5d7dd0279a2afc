"""Divides a step's attention into tasks of similar length, on the host.

A task is some tokens and a range of keys, and the kernel runs it once for each KV head. The rows of its
matrix products are those tokens' query heads. There are two kinds, because they need different tiles:

- A narrow task has one decode. It is bound by reading the keys.
- A wide task has a tile of a chunk's tokens, or the decodes that share a prefix.

A token that is in several tasks gets a partial result from each, and a second kernel merges those.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from p2pkv.ops.shared_prefixes import KEY_ALIGNMENT, MAX_LEVELS, SharedKeys, find_shared_keys

Ints = NDArray[np.int32]

# The columns of a task. An entry is one token's place in one task.
FIRST_ENTRY = 0
NUM_ENTRIES = 1
TABLE_START = 2
KEY_START = 3
KEY_STOP = 4
NUM_TASK_COLUMNS = 5
NO_PARTIAL = -1  # for a token's only entry, whose result is the output

# Cutting a task must save more time than the merge takes. So a short task stays whole, and no piece is tiny.
MAX_UNCUT_NARROW_KEYS = 128
MAX_UNCUT_WIDE_KEYS = 1024
MIN_NARROW_PIECE_KEYS = 64
MIN_WIDE_PIECE_KEYS = 256
# Long contexts are cut into several waves of wide tasks, so that a last wave that is half empty costs little.
MAX_WAVES = 4
MIN_KEYS_PER_WAVE = 2048


class PlanSizes(NamedTuple):
    num_narrow_tasks: int
    num_wide_tasks: int
    num_merges: int
    num_partials: int
    num_entries: int


class AttentionPlan(NamedTuple):
    narrow_tasks: Ints  # [tasks, NUM_TASK_COLUMNS], the longest first
    wide_tasks: Ints
    entries: Ints  # [entries, 2], each one's token and partial result
    merges: Ints  # [tokens with partial results, 3]: the token, its first partial result and their number

    @property
    def sizes(self) -> PlanSizes:
        num_partials = int(self.merges[:, 2].sum())
        return PlanSizes(
            len(self.narrow_tasks), len(self.wide_tasks), len(self.merges), num_partials, len(self.entries)
        )


class PlannedChunks(NamedTuple):
    """A step's chunks, with the decodes first."""

    starts: Sequence[int]  # each one's first position
    lengths: Sequence[int]
    block_tables: Sequence[Sequence[int]]
    table_starts: Sequence[int]  # where each table is in `AttentionMetadata.block_tables`


@dataclass(frozen=True, kw_only=True)
class AttentionPlanner:
    """Plans for the attention layers of one cache group."""

    block_size: int
    window: int | None
    tokens_per_wide_task: int
    # A wave is as many tasks as keep every multiprocessor busy.
    narrow_wave: int
    wide_wave: int

    def plan(self, chunks: PlannedChunks) -> AttentionPlan:
        num_tokens = sum(chunks.lengths)
        num_decodes = chunks.lengths.count(1)
        shared: list[SharedKeys] = []
        if self.window is None and num_decodes > 1:  # windows begin at different blocks, and are short
            shared = find_shared_keys(chunks.block_tables, chunks.starts[:num_decodes], self.block_size)

        # Until the tasks are cut, their first column is an index into `tokens`.
        tokens = np.arange(num_tokens + sum(len(each.decodes) for each in shared), dtype=np.int32)
        narrow = self._decode_tasks(chunks, num_decodes)
        wide = self._chunk_tasks(chunks, num_decodes)
        first = num_tokens
        for decodes, start, stop in shared:
            tokens[first : first + len(decodes)] = decodes
            narrow[decodes, KEY_START] = stop
            for offset, count in self._tiles(len(decodes)):
                wide.append((first + offset, count, chunks.table_starts[decodes[0]], start, stop))
            first += len(decodes)

        narrow = _cut(narrow, self.narrow_wave, MAX_UNCUT_NARROW_KEYS, MIN_NARROW_PIECE_KEYS)
        num_waves = sum(stop - start for *_, start, stop in wide) // (self.wide_wave * MIN_KEYS_PER_WAVE)
        wide_target = self.wide_wave * min(max(1, num_waves), MAX_WAVES)
        cut_wide = _cut(np.array(wide, np.int32), wide_target, MAX_UNCUT_WIDE_KEYS, MIN_WIDE_PIECE_KEYS)
        tasks = np.concatenate((narrow, cut_wide))
        entry_tokens = _give_own_entries(tasks, tokens)
        entries, merges = _assign_partials(entry_tokens)
        return AttentionPlan(tasks[: len(narrow)], tasks[len(narrow) :], entries, merges)

    def max_sizes(self, num_tokens: int, num_chunks: int) -> PlanSizes:
        """No plan for a step within these limits is larger."""
        num_decodes = min(num_tokens, num_chunks)
        num_cut_tasks = MAX_WAVES * self.wide_wave
        num_cut_tokens = num_cut_tasks * self.tokens_per_wide_task
        # Each chunk, and each group of decodes, may end in a tile that is not full.
        num_tiles = MAX_LEVELS * (num_tokens // self.tokens_per_wide_task + num_decodes)
        num_partials = (1 + MAX_LEVELS) * num_decodes + self.narrow_wave + num_cut_tokens
        return PlanSizes(
            num_narrow_tasks=num_decodes + self.narrow_wave,
            num_wide_tasks=num_tiles + num_cut_tasks,
            num_merges=min(num_tokens, num_decodes + num_cut_tokens),
            num_partials=num_partials,
            num_entries=num_tokens + num_partials,
        )

    def _decode_tasks(self, chunks: PlannedChunks, num_decodes: int) -> Ints:
        tasks = np.zeros((num_decodes, NUM_TASK_COLUMNS), np.int32)
        tasks[:, FIRST_ENTRY] = np.arange(num_decodes)
        tasks[:, NUM_ENTRIES] = 1
        tasks[:, TABLE_START] = chunks.table_starts[:num_decodes]
        tasks[:, KEY_STOP] = chunks.starts[:num_decodes]
        tasks[:, KEY_STOP] += 1
        if self.window:
            tasks[:, KEY_START] = np.maximum(tasks[:, KEY_STOP] - self.window, 0)
        return tasks

    def _chunk_tasks(self, chunks: PlannedChunks, num_decodes: int) -> list[tuple[int, int, int, int, int]]:
        tasks = []
        first_token = num_decodes
        for index in range(num_decodes, len(chunks.lengths)):
            for offset, count in self._tiles(chunks.lengths[index]):
                position = chunks.starts[index] + offset
                start = max(position + 1 - self.window, 0) if self.window else 0
                tasks.append(
                    (first_token + offset, count, chunks.table_starts[index], start, position + count)
                )
            first_token += chunks.lengths[index]
        return tasks

    def _tiles(self, num_tokens: int) -> list[tuple[int, int]]:
        """Each tile's offset and number of tokens."""
        size = self.tokens_per_wide_task
        return [(offset, min(size, num_tokens - offset)) for offset in range(0, num_tokens, size)]


def _cut(tasks: Ints, target_count: int, max_uncut_keys: int, min_piece_keys: int) -> Ints:
    """Cut the long tasks' keys, so that each gets its share of `target_count`. The longest come first."""
    if not len(tasks):
        return np.empty((0, NUM_TASK_COLUMNS), np.int32)
    lengths = (tasks[:, KEY_STOP] - tasks[:, KEY_START]).astype(np.int64)
    if lengths.max() > max_uncut_keys:
        num_tiles = -(-lengths // KEY_ALIGNMENT)
        counts = np.minimum(
            lengths * target_count // lengths.sum(), num_tiles * KEY_ALIGNMENT // min_piece_keys
        )
        counts = np.where(lengths > max_uncut_keys, np.maximum(counts, 1), 1)
        tasks = np.repeat(tasks, counts, axis=0)
        edges = _count_up(counts)[:, None] + (0, 1)
        offsets = edges * num_tiles.repeat(counts)[:, None] // counts.repeat(counts)[:, None] * KEY_ALIGNMENT
        tasks[:, KEY_START:] = np.minimum(tasks[:, KEY_START, None] + offsets, tasks[:, KEY_STOP, None])
    return tasks[np.argsort(tasks[:, KEY_START] - tasks[:, KEY_STOP], kind="stable")]


def _give_own_entries(tasks: Ints, tokens: Ints) -> Ints:
    """Returns each entry's token, and points the tasks at their entries."""
    counts = tasks[:, NUM_ENTRIES]
    entry_tokens: Ints = tokens[np.repeat(tasks[:, FIRST_ENTRY], counts) + _count_up(counts)]
    tasks[:, FIRST_ENTRY] = counts.cumsum() - counts
    return entry_tokens


def _assign_partials(entry_tokens: Ints) -> tuple[Ints, Ints]:
    """Returns the plan's entries and merges. A token's partial results are neighbours."""
    entries = np.full((len(entry_tokens), 2), NO_PARTIAL, np.int32)
    entries[:, 0] = entry_tokens
    counts = np.bincount(entry_tokens)
    (merged_tokens,) = (counts > 1).nonzero()
    merges = np.empty((len(merged_tokens), 3), np.int32)
    if len(merged_tokens):
        (partial_entries,) = (counts[entry_tokens] > 1).nonzero()
        by_token = partial_entries[np.argsort(entry_tokens[partial_entries], kind="stable")]
        entries[by_token, 1] = np.arange(len(by_token))
        merges[:, 0] = merged_tokens
        merges[:, 2] = counts[merged_tokens]
        merges[:, 1] = merges[:, 2].cumsum() - merges[:, 2]
    return entries, merges


def _count_up(counts: NDArray[np.integer]) -> NDArray[np.int64]:
    """For the counts 2 and 3, this is 0, 1, 0, 1, 2."""
    starts: NDArray[np.int64] = np.repeat(counts.cumsum() - counts, counts)
    return np.arange(len(starts)) - starts
