"""Latent attention's operations on both backends, against one sequence at a time in float64."""

import pytest
import torch

from p2pkv.ops.metadata import LatentParameters
from p2pkv.ops.quantized import FP8
from tests.support.batches import DTYPES, assert_close, attention_metadata
from tests.support.recurrent_steps import randn

BLOCK_SIZE = 16
NUM_BLOCKS = 512
FP8_SCALE = 0.05


def slots_of(metadata, token):
    """Those of the token's sequence, up to its own."""
    table = metadata.block_tables[int(metadata.block_table_starts[token]) :].tolist()
    positions = range(int(metadata.positions[token]) + 1)
    return [table[each // BLOCK_SIZE] * BLOCK_SIZE + each % BLOCK_SIZE for each in positions]


def poisoned_cache(device, row_size, dtype, is_fp8):
    """Returns it with its scales."""
    cache = torch.full((NUM_BLOCKS * BLOCK_SIZE, 1, row_size), torch.nan, device=device)
    if is_fp8:
        return cache.to(FP8), torch.full((2,), FP8_SCALE, device=device)
    return cache.to(dtype), None


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("is_interleaved", "is_fp8"), [(True, False), (False, True)])
def test_each_token_stores_its_normalized_latent_and_its_rotated_key(backend, dtype, is_interleaved, is_fp8):
    ops, device = backend
    metadata = attention_metadata([(37, 1), (14, 4)], BLOCK_SIZE, NUM_BLOCKS, device)
    angles = randn(device, 40, 6)
    parameters = LatentParameters(
        norm_weight=randn(device, 20, dtype=dtype),
        norm_eps=0.01,
        cos_sin=torch.cat((angles.cos(), angles.sin()), 1),
        is_interleaved=is_interleaved,
    )
    q = randn(device, 5, 3, 28, dtype=dtype)[..., 16:]
    compressed = randn(device, 5, 48, dtype=dtype)[:, 16:]
    rotated_q = randn(device, 5, 3, 32, dtype=dtype)[..., 20:]
    cache, kv_scales = poisoned_cache(device, 32, dtype, is_fp8)
    ops.latent_rope_and_store(q, rotated_q, compressed, parameters, cache, metadata, kv_scales)

    def rotate(x):
        pairs = x.unflatten(2, (6, 2)) if is_interleaved else x.unflatten(2, (2, 6)).mT
        turned = (
            torch.view_as_complex(pairs.double().contiguous()) * (1j * angles[metadata.positions, None]).exp()
        )
        return torch.cat((turned.real, turned.imag), 2)

    assert_close(rotated_q, rotate(q), dtype)
    latent = compressed[:, None, :20].double()
    latent = latent / (latent.square().mean(2, keepdim=True) + 0.01).sqrt() * parameters.norm_weight
    expected = torch.full_like(cache, torch.nan, dtype=torch.float32)
    slots = [slots_of(metadata, token)[-1] for token in range(5)]
    expected[slots] = torch.cat((latent, rotate(compressed[:, None, 20:])), 2).float()
    if is_fp8:
        torch.testing.assert_close(cache.float() * FP8_SCALE, expected, rtol=0.08, atol=0.02, equal_nan=True)
    else:
        assert_close(cache, expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("num_heads", "latent_dim", "rope_dim", "is_fp8"),
    [
        (3, 40, 8, False),
        (20, 32, 16, True),
        *(pytest.param(heads, 512, 64, heads == 32, marks=pytest.mark.gpu) for heads in (16, 32, 128)),
    ],
)
def test_all_heads_attend_to_one_latent(backend, dtype, num_heads, latent_dim, rope_dim, is_fp8):
    ops, device = backend
    chunks = [(0, 1), (290, 1), (30, 7), (0, 3)]
    shared = []
    if device == "cuda":
        chunks = [(1500, 1), (1400, 1), (1300, 1), *chunks, (2100, 150)]
        shared = [([0, 1, 2], 70)]
    planner = ops.latent_attention_planner(num_heads, BLOCK_SIZE, torch.device(device))
    metadata = attention_metadata(chunks, BLOCK_SIZE, NUM_BLOCKS, device, planner, shared)
    row_size = latent_dim + rope_dim
    q = randn(device, len(metadata.positions), num_heads, row_size, dtype=dtype)
    cache, kv_scales = poisoned_cache(device, row_size, dtype, is_fp8)
    slots = [slots_of(metadata, token) for token in range(len(q))]
    written = sorted(set().union(*slots))
    cache[written] = (randn(device, len(written), 1, row_size) / (FP8_SCALE if is_fp8 else 1)).to(cache.dtype)

    rows = cache[:, 0].double() * (FP8_SCALE if is_fp8 else 1)
    scale = row_size**-0.5
    expected = [
        (query.double() @ rows[seen].T * scale).softmax(1) @ rows[seen, :latent_dim]
        for query, seen in zip(q, slots, strict=True)
    ]
    attended = ops.latent_attention(q, cache, metadata, scale, latent_dim, kv_scales)
    assert_close(attended, torch.stack(expected), dtype)
