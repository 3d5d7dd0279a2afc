"""Steps for the kernels' tests, built without the runner.

A step is given as its chunks. Each is a pair of the number of tokens that the sequence has already computed
and the number of new ones. Chunks of one token must come first.
"""

import math
from itertools import accumulate, chain

import pytest
import torch

from p2pkv.ops.attention_plan import PlannedChunks
from p2pkv.ops.metadata import (
    NULL_SLOT,
    QUERY_TILE,
    AttentionMetadata,
    DevicePlan,
    RecurrentMetadata,
    WorkList,
)

DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def assert_close(actual, expected, dtype):
    tolerance = 2e-5 if dtype == torch.float32 else 3e-2
    torch.testing.assert_close(
        actual.float(), expected.float(), atol=tolerance, rtol=tolerance, equal_nan=True
    )


def attention_metadata(chunks, block_size, num_blocks, device, planner=None, shared=()):
    """The sequences get random blocks of the pool.

    Each item of `shared` is some chunks' indexes, and the number of blocks that those have in common.
    """
    free_blocks = torch.randperm(num_blocks).tolist()
    tables = [[free_blocks.pop() for _ in range(math.ceil(sum(chunk) / block_size))] for chunk in chunks]
    for (first, *others), num_shared in shared:
        for other in others:
            tables[other][:num_shared] = tables[first][:num_shared]
    table_starts = list(accumulate(map(len, tables), initial=0))[:-1]
    starts, lengths = zip(*chunks, strict=True)
    query_tiles, _ = _query_tiles(chunks)
    metadata = AttentionMetadata(
        positions=int32(_positions(chunks), device),
        block_tables=int32(list(chain(*tables)), device),
        block_table_starts=int32(table_starts, device).repeat_interleave(int32(lengths, device)),
        query_tiles=int32(query_tiles, device).view(-1, 2),
        num_decodes=_num_decodes(chunks),
        block_size=block_size,
    )
    if planner:
        plan = planner.plan(PlannedChunks(starts, lengths, tables, table_starts))
        metadata.window = planner.window
        metadata.plan = DevicePlan(
            narrow_tasks=work_list(plan.narrow_tasks, device),
            wide_tasks=work_list(plan.wide_tasks, device),
            merges=work_list(plan.merges, device),
            entries=int32(plan.entries, device),
            num_partials=plan.sizes.num_partials,
            tokens_per_wide_task=planner.tokens_per_wide_task,
        )
    return metadata


def recurrent_metadata(chunks, num_slots, device):
    """The sequences get random state slots of the pool."""
    state_table = [(NULL_SLOT, slot, NULL_SLOT) for slot in torch.randperm(num_slots).tolist()]
    query_tiles, tile_seq_indexes = _query_tiles(chunks)
    extents = _chunk_extents(chunks)
    num_decodes = _num_decodes(chunks)
    return RecurrentMetadata(
        positions=int32(_positions(chunks), device),
        state_table=int32(state_table, device),
        decodes=work_list(extents, device, num_decodes),
        prefills=work_list(extents, device, len(chunks) - num_decodes),
        query_tiles=work_list(query_tiles, device),
        tile_seq_indexes=int32(tile_seq_indexes, device),
    )


def work_list(items, device, length=None):
    """Its grid is too small for a program to take only one item, as a CUDA graph's may be."""
    length = len(items) if length is None else length
    return WorkList(int32(items, device), int32([length], device), grid_size=math.ceil(length / 2))


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def _positions(chunks):
    return [num_computed + offset for num_computed, num_new in chunks for offset in range(num_new)]


def _num_decodes(chunks):
    return sum(num_new == 1 for _, num_new in chunks)


def _chunk_extents(chunks):
    """Each chunk's first token in the step, and its number of tokens."""
    extents = []
    first_token = 0
    for _, num_new in chunks:
        extents.append((first_token, num_new))
        first_token += num_new
    return extents


def _query_tiles(chunks):
    """The query tiles, and the index of the sequence that each belongs to."""
    tiles = []
    seq_indexes = []
    for seq_index, (first_token, num_tokens) in enumerate(_chunk_extents(chunks)):
        if num_tokens > 1:
            for offset in range(0, num_tokens, QUERY_TILE):
                tiles.append((first_token + offset, min(QUERY_TILE, num_tokens - offset)))
                seq_indexes.append(seq_index)
    return tiles, seq_indexes
