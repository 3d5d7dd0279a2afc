"""Steps for the kernels' tests, built without the runner.

A step is given as its chunks. Each is a pair of the number of tokens that the sequence has already computed
and the number of new ones. Chunks of one token must come first.
"""

import math

import pytest
import torch

from p2pkv.ops.metadata import NULL_SLOT, QUERY_TILE, AttentionMetadata, RecurrentMetadata

DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def assert_close(actual, expected, dtype):
    tolerance = 2e-5 if dtype == torch.float32 else 3e-2
    torch.testing.assert_close(
        actual.float(), expected.float(), atol=tolerance, rtol=tolerance, equal_nan=True
    )


def attention_metadata(chunks, block_size, num_blocks, device):
    """The sequences get random blocks of the pool."""
    free_blocks = torch.randperm(num_blocks).tolist()
    block_tables = []
    block_table_starts = []
    for num_computed, num_new in chunks:
        block_table_starts += [len(block_tables)] * num_new
        block_tables += [free_blocks.pop() for _ in range(math.ceil((num_computed + num_new) / block_size))]
    query_tiles, _ = _query_tiles(chunks)
    return AttentionMetadata(
        positions=int32(_positions(chunks), device),
        block_tables=int32(block_tables, device),
        block_table_starts=int32(block_table_starts, device),
        query_tiles=int32(query_tiles, device).view(-1, 2),
        num_decodes=_num_decodes(chunks),
        block_size=block_size,
    )


def recurrent_metadata(chunks, num_slots, device):
    """The sequences get random state slots of the pool."""
    state_table = [(NULL_SLOT, slot, NULL_SLOT) for slot in torch.randperm(num_slots).tolist()]
    query_tiles, tile_seq_indexes = _query_tiles(chunks)
    return RecurrentMetadata(
        positions=int32(_positions(chunks), device),
        state_table=int32(state_table, device),
        chunk_extents=int32(_chunk_extents(chunks), device),
        query_tiles=int32(query_tiles, device).view(-1, 2),
        tile_seq_indexes=int32(tile_seq_indexes, device),
        num_decodes=_num_decodes(chunks),
    )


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
