"""The prefix cache trusts KV once a later token has read it and come out finite. So no NaN may hide."""

import pytest
import torch

from tests.support.batches import make_batch

BLOCK_SIZE = 8
HEAD_DIM = 16


@pytest.mark.parametrize("part", [0, 1], ids=["key", "value"])
@pytest.mark.parametrize(("cached", "new"), [(40, 1), (20, 21)], ids=["decode", "chunk"])
def test_one_nan_anywhere_in_the_kv_reaches_the_last_token(backend, part, cached, new):
    ops, device = backend
    batch = make_batch([(cached, new)], BLOCK_SIZE, 6, device)
    queries = torch.randn(new, 1, HEAD_DIM, device=device)
    for position in 0, 17, 40:
        cache = torch.randn(6 * BLOCK_SIZE, 1, 2, HEAD_DIM, device=device)
        assert ops.attention(queries, cache, batch, 0.25).isfinite().all()
        slot = int(batch.blocks[position // BLOCK_SIZE]) * BLOCK_SIZE + position % BLOCK_SIZE
        cache[slot, 0, part, 3] = torch.nan
        assert ops.attention(queries, cache, batch, 0.25)[-1].isnan().any()
