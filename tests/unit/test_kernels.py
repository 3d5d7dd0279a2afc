"""Each Triton kernel against its torch reference: on a GPU, or else in Triton's interpreter."""

import importlib

import pytest
import torch

from p2pkv.ops import reference
from p2pkv.ops.batch import SampleRows
from p2pkv.ops.noise import sample_key
from tests.support.batches import DTYPES, assert_close, make_batch

kernels = pytest.importorskip("p2pkv.ops.kernels")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_add_rms_norm(dtype):
    x, residual, weight = randn(5, 576, dtype=dtype), randn(5, 576, dtype=dtype), randn(576, dtype=dtype)
    expected_residual = residual.clone()
    expected = reference.add_rms_norm(x, expected_residual, weight, 1e-5)
    assert_close(kernels.add_rms_norm(x, residual, weight, 1e-5), expected, dtype)
    assert_close(residual, expected_residual, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_silu_mul(dtype):
    gate_up = randn(3, 2 * 1536, dtype=dtype)
    assert_close(kernels.silu_mul(gate_up), reference.silu_mul(gate_up), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("group", "head_dim", "norm"), [(4, 128, False), (3, 48, True)])
def test_rope_and_store_writes_its_slots_and_no_other(dtype, group, head_dim, norm):
    batch = make_batch([(20, 1), (0, 5), (13, 6)], 8, 12, DEVICE)
    qkv, cos_sin = randn(12, 2 * (group + 2), head_dim, dtype=dtype), randn(32, head_dim).clamp(-1, 1)
    weights = randn(2, head_dim, dtype=dtype).clamp(-1, 1) if norm else None
    cache = torch.full((96, 2, 2, head_dim), torch.nan, dtype=dtype, device=DEVICE)
    expected_qkv, expected_cache = qkv.clone(), cache.clone()
    reference.rope_and_store(expected_qkv, cos_sin, weights, 1e-6, expected_cache, batch)
    kernels.rope_and_store(qkv, cos_sin, weights, 1e-6, cache, batch)
    assert_close(qkv[:, : 2 * group], expected_qkv[:, : 2 * group], dtype)
    assert_close(cache, expected_cache, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("group", "head_dim", "block_size"), [(4, 128, 16), (3, 24, 8)])
def test_attention_reads_only_its_own_tokens(dtype, group, head_dim, block_size):
    check_attention(dtype, group, head_dim, block_size)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("index", [pytest.param(each, marks=pytest.mark.gpu) for each in (1, 3)] + [2])
def test_attention_is_the_same_with_the_tiles_of_a_smaller_gpu(monkeypatch, dtype, index):
    module = importlib.import_module("p2pkv.ops.kernels.attention")
    tiling = module._tilings(dtype != torch.float32, 32)[index]
    monkeypatch.setattr(module, "_tilings", lambda *_: [tiling])
    check_attention(dtype, group=1, head_dim=24, block_size=8)


def check_attention(dtype, group, head_dim, block_size):
    chunks = [(0, 1), (63, 1), (64, 1), (600, 1), (0, 2), (0, 131), (75, 40)]
    if DEVICE == "cuda":
        chunks = [(5000, 1), *chunks, (1001, 700)]
    batch = make_batch(chunks, block_size, 1024, DEVICE)
    cache = torch.full((1024 * block_size, 2, 2, head_dim), torch.nan, dtype=dtype, device=DEVICE)
    for _, slots, _ in batch.contexts:
        cache[slots] = randn(*slots.shape, 2, 2, head_dim, dtype=dtype)
    q = randn(len(batch.positions), 2 * (group + 2), head_dim, dtype=dtype)[:, : 2 * group]
    expected = reference.attention(q.float(), cache.float(), batch, scale=0.1)
    assert expected.isfinite().all()
    assert_close(kernels.attention(q, cache, batch, scale=0.1), expected, dtype)


def test_the_padding_of_a_graph_touches_no_block():
    batch = make_batch([(3, 1), (3, 1)], 8, 2, DEVICE)
    batch.positions[1] = -1
    cache = randn(16, 1, 2, 16)
    before, qkv = cache.clone(), randn(2, 4, 16)
    kernels.rope_and_store(qkv, randn(8, 16), None, 1e-6, cache, batch)
    assert (cache != before).flatten(1).any(1).sum() == 1
    assert kernels.attention(qkv[:, :2], cache, batch, scale=0.1).isfinite().all()


def sample(ops, logits, options):
    """Each row's options are its temperature, top-p, top-k and perhaps min-p."""
    columns = zip(*((*each, 0.0)[:4] for each in options), strict=True)
    temperature, top_p, top_k, min_p = (torch.tensor(column, device=DEVICE) for column in columns)
    keys = torch.tensor(
        [sample_key(7, 0, row) for row in range(len(options))], dtype=torch.int32, device=DEVICE
    )
    out = torch.full((len(options),), -7, dtype=torch.int32, device=DEVICE)
    ops.sample(logits, SampleRows(temperature, top_p, top_k.int(), min_p.log(), keys), out)
    return out.tolist()


@pytest.mark.parametrize("dtype", DTYPES)
def test_sampling_without_a_sort_picks_the_references_token(dtype):
    options = [(0.0, 1.0, 0), (1.0, 1.0, 0), (0.7, 0.9, 0), (1.5, 0.2, 0), (1.0, 1.0, 1), (2.0, 1.0, 20)]
    options += [(1.3, 0.5, 50), (1.0, 1e-9, 0), (1.0, 1.0, 1 << 30)]
    options += [(2.0, 1.0, 0, 0.2), (2.0, 0.6, 90, 0.3), (1.0, 1.0, 0, 1.0)]
    options *= 20 if DEVICE == "cuda" else 2
    logits = randn(len(options), 128001 if DEVICE == "cuda" else 9001, dtype=dtype) * 2 - 7
    assert sample(kernels, logits, options) == sample(reference, logits, options)


@pytest.mark.parametrize("ops", [reference, kernels], ids=["reference", "kernel"])
def test_a_row_without_usable_logits_is_flagged_alone(ops):
    logits = randn(5, 300)
    logits[0, 17], logits[1], logits[2, 5] = torch.nan, -torch.inf, torch.inf
    logits[3:] = -torch.inf
    logits[3:, 299] = 0
    options = [(0.0, 1.0, 0), (1.0, 0.5, 3), (1.0, 1.0, 0), (0.0, 1.0, 0), (1.0, 0.5, 3)]
    assert sample(ops, logits, options) == [-1, -1, -1, 299, 299]
