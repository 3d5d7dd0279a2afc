"""A NaN in the KV must reach every later token's output.

The prefix cache relies on this: it takes KV to be finite once a later token's output is.
"""

import pytest
import torch

from tests.support.batches import attention_metadata

BLOCK_SIZE = 8
NUM_BLOCKS = 26
HEAD_DIM = 16


@pytest.mark.parametrize("key_or_value", [0, 1], ids=["key", "value"])
@pytest.mark.parametrize(
    ("num_computed", "num_new"), [(40, 1), (20, 21), (200, 1)], ids=["decode", "chunk", "merged"]
)
def test_one_nan_anywhere_in_the_kv_reaches_the_last_token(backend, key_or_value, num_computed, num_new):
    ops, device = backend
    planner = ops.attention_planner(1, 1, BLOCK_SIZE, None, torch.device(device))
    metadata = attention_metadata([(num_computed, num_new)], BLOCK_SIZE, NUM_BLOCKS, device, planner)
    queries = torch.randn(num_new, 1, HEAD_DIM, device=device)
    for position in 0, 17, 40:
        cache = torch.randn(NUM_BLOCKS * BLOCK_SIZE, 1, 2, HEAD_DIM, device=device)
        assert ops.attention(queries, cache, metadata, 0.25).isfinite().all()
        block = int(metadata.block_tables[position // BLOCK_SIZE])
        slot = block * BLOCK_SIZE + position % BLOCK_SIZE
        cache[slot, 0, key_or_value, 3] = torch.nan
        assert ops.attention(queries, cache, metadata, 0.25)[-1].isnan().any()
