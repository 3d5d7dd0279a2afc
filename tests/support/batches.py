"""Steps for the kernels' tests, built without the runner."""

import pytest
import torch

from p2pkv.ops.batch import NULL_SLOT, QUERY_TILE, Batch, StateRows

DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def assert_close(actual, expected, dtype):
    tolerance = 2e-5 if dtype == torch.float32 else 3e-2
    torch.testing.assert_close(
        actual.float(), expected.float(), atol=tolerance, rtol=tolerance, equal_nan=True
    )


def make_batch(chunks, block_size, num_blocks, device, slots=0):
    """`chunks` are (tokens already cached, new tokens), single tokens first. Their memory is scattered."""

    def tensor(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    free = torch.randperm(num_blocks).tolist()
    positions, starts, blocks, tiles, runs, tile_rows = [], [], [], [], [], []
    for row, (cached, new) in enumerate(chunks):
        runs.append((len(positions), new))
        for at in range(0, new, QUERY_TILE) if new > 1 else []:
            tiles.append((len(positions) + at, min(QUERY_TILE, new - at)))
            tile_rows.append(row)
        positions += range(cached, cached + new)
        starts += [len(blocks)] * new
        blocks += [free.pop() for _ in range(-(-(cached + new) // block_size))]
    table = [(NULL_SLOT, slot, NULL_SLOT) for slot in torch.randperm(slots).tolist()]
    states = StateRows(tensor(table), tensor(runs), tensor(tile_rows)) if slots else None
    tensors = tensor(positions), tensor(starts), tensor(blocks), tensor(tiles).view(-1, 2)
    return Batch(*tensors, sum(new == 1 for _, new in chunks), block_size, states)
