"""Each Triton kernel against its torch reference, on a GPU or else in Triton's interpreter."""

import importlib
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from p2pkv.ops import reference
from p2pkv.ops.activation import GELU_TANH, SILU, SQUARED_RELU, Activation
from p2pkv.ops.attention_plan import KEY_START, KEY_STOP
from p2pkv.ops.metadata import SamplingMetadata
from p2pkv.ops.noise import sample_key
from p2pkv.ops.quantized import FP8
from tests.support.batches import DTYPES, assert_close, attention_metadata, int32, work_list

kernels = pytest.importorskip("p2pkv.ops.kernels")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NUM_KV_HEADS = 2


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def poisoned_kv_cache(num_slots, head_dim, dtype):
    return torch.full((num_slots, NUM_KV_HEADS, 2, head_dim), torch.nan, dtype=dtype, device=DEVICE)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_add_rms_norm(dtype):
    x = randn(5, 576, dtype=dtype)
    residual = randn(5, 576, dtype=dtype)
    weight = randn(576, dtype=dtype)
    expected_residual = residual.clone()
    expected = reference.add_rms_norm(x, expected_residual, weight, 1e-5)
    assert_close(kernels.add_rms_norm(x, residual, weight, 1e-5), expected, dtype)
    assert_close(residual, expected_residual, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_norm_without_a_residual_and_with_float32_weights(dtype):
    x = randn(5, 576, dtype=dtype)
    weight = randn(576)
    expected = torch.nn.functional.rms_norm(x.float(), [576], weight, 1e-5)
    assert_close(kernels.add_rms_norm(x, None, weight, 1e-5), expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "activation", [SILU, GELU_TANH, SQUARED_RELU, Activation(slope=1.7, limit=0.5, up_offset=1)]
)
def test_each_activation(dtype, activation):
    gate_up = randn(3, 2 * 1536, dtype=dtype)
    expected = reference.activate(gate_up, activation)
    assert_close(kernels.activate(gate_up, activation), expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sigmoid_gate(dtype):
    x = randn(3, 1100, dtype=dtype)
    gate = randn(3, 1200, dtype=dtype)[:, 16:1116]
    assert_close(kernels.sigmoid_gate(x, gate), x / (1 + (-gate.float()).exp()), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [1, 70, 300, 2100])
@pytest.mark.parametrize(("num_outputs", "num_inputs"), [(257, 2048), (32, 2880), (3, 20)])
def test_a_small_product(num_tokens, num_outputs, num_inputs):
    dtype = torch.bfloat16
    x = randn(num_tokens, num_inputs, dtype=dtype)
    weight = randn(num_outputs, num_inputs, dtype=dtype) / num_inputs**0.5
    bias = randn(num_outputs, dtype=dtype)
    assert_close(kernels.small_linear(x, weight, bias), x.float() @ weight.float().T + bias, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("queries_per_kv", "head_dim", "rotary_dim", "has_norm"),
    [(4, 128, 128, False), (3, 48, 48, True), (3, 48, 12, True)],
)
def test_rope_and_store_writes_its_slots_and_no_other(dtype, queries_per_kv, head_dim, rotary_dim, has_norm):
    metadata = attention_metadata([(20, 1), (0, 5), (13, 6)], block_size=8, num_blocks=12, device=DEVICE)
    num_heads = NUM_KV_HEADS * queries_per_kv
    qkv = randn(12, num_heads + 2 * NUM_KV_HEADS, head_dim, dtype=dtype)
    cos_sin = randn(32, rotary_dim).clamp(-1, 1)
    qk_norm = randn(2, head_dim, dtype=dtype).clamp(-1, 1) if has_norm else None
    kv_cache = poisoned_kv_cache(96, head_dim, dtype)
    expected_qkv = qkv.clone()
    expected_cache = kv_cache.clone()
    reference.rope_and_store(expected_qkv, cos_sin, qk_norm, 1e-6, expected_cache, metadata)
    kernels.rope_and_store(qkv, cos_sin, qk_norm, 1e-6, kv_cache, metadata)
    assert_close(qkv[:, :num_heads], expected_qkv[:, :num_heads], dtype)
    assert_close(kv_cache, expected_cache, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("queries_per_kv", "head_dim", "block_size"), [(4, 128, 16), (3, 24, 8)])
def test_attention_reads_only_its_own_tokens(dtype, queries_per_kv, head_dim, block_size):
    check_attention(dtype, queries_per_kv, head_dim, block_size)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "tiling_index", [pytest.param(1, marks=pytest.mark.gpu), 2, pytest.param(3, marks=pytest.mark.gpu)]
)
def test_attention_is_the_same_with_the_tiles_of_a_smaller_gpu(monkeypatch, dtype, tiling_index):
    module = importlib.import_module("p2pkv.ops.kernels.attention")  # `kernels.attention` is the function
    wide = module._wide_tilings(dtype != torch.float32, 32, False, 2048)[tiling_index]
    narrow = module._narrow_tilings(dtype != torch.float32, 32, False, False)[:tiling_index][-1]
    monkeypatch.setattr(module, "_wide_tilings", lambda *_: [wide])
    monkeypatch.setattr(module, "_narrow_tilings", lambda *_, **__: [narrow])
    check_attention(dtype, queries_per_kv=1, head_dim=24, block_size=8)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("window", "has_sinks"), [(8, True), (70, False), (None, True)])
def test_attention_with_windows_and_sinks(dtype, window, has_sinks):
    sinks = randn(NUM_KV_HEADS * 2, dtype=dtype) * 3 if has_sinks else None
    check_attention(dtype, queries_per_kv=2, head_dim=16, block_size=8, window=window, sinks=sinks)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("window", "has_sinks"), [(None, False), (None, True), (1030, True)])
def test_a_short_chunks_long_context_is_cut_and_merged(dtype, window, has_sinks):
    sinks = randn(NUM_KV_HEADS * 2, dtype=dtype) * 3 if has_sinks else None
    plan = check_attention(dtype, 2, 16, 8, window, sinks, chunks=[(1100, 70)])
    assert plan.merges.length == 70


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_decode_may_have_more_partial_results_than_the_merge_reads_at_once(dtype):
    plan = check_attention(dtype, queries_per_kv=2, head_dim=16, block_size=16, chunks=[(2200, 1)])
    assert plan.num_partials > 32


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("has_sinks", [False, True])
def test_decodes_read_what_they_share_once(monkeypatch, dtype, has_sinks):
    """Five share 328 tokens, and two of those share 600. One of the five has just left the shared blocks."""
    monkeypatch.setattr("p2pkv.ops.shared_prefixes.MIN_KEYS_SAVED", 0)
    sinks = randn(NUM_KV_HEADS * 40, dtype=dtype) * 3 if has_sinks else None
    chunks = [(328, 1), (610, 1), (300, 1), (400, 1), (600, 1), (350, 1), (9, 3)]
    shared = [((0, 1, 3, 4, 5), 41), ((1, 4), 75)]
    plan = check_attention(dtype, 40, 16, 8, sinks=sinks, chunks=chunks, shared=shared)
    assert plan.merges.length >= 5
    assert plan.narrow_tasks.items[:, KEY_STOP].sub(plan.narrow_tasks.items[:, KEY_START]).sum() == 482


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("head_dim", "window"), [(24, 70), pytest.param(128, None, marks=pytest.mark.gpu)])
def test_attention_over_fp8_applies_both_scales(dtype, head_dim, window):
    sinks = randn(NUM_KV_HEADS * 4, dtype=dtype) * 3
    check_attention(dtype, 4, head_dim, 8, window, sinks, kv_scales=torch.tensor([0.05, 3], device=DEVICE))


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("head_dim", "chunk"),
    [
        (24, (30, 1)),
        (24, (30, 40)),
        *(pytest.param(size, (30, 1100), marks=pytest.mark.gpu) for size in (128, 256)),
    ],
)
def test_every_kind_of_task_rounds_its_queries_to_fp8_as_the_reference_does(dtype, head_dim, chunk):
    planner = kernels.attention_planner(8, NUM_KV_HEADS, 16, None, torch.device(DEVICE))
    metadata = attention_metadata([chunk], 16, 128, DEVICE, planner)
    kv_scales = torch.tensor([0.5, 3], device=DEVICE)
    kv_cache = randn(128 * 16, NUM_KV_HEADS, 2, head_dim).to(FP8)
    q = (randn(len(metadata.positions), 8, head_dim) * 20 / head_dim**0.5).to(dtype)
    actual = kernels.attention(q, kv_cache, metadata, 1.0, None, kv_scales, fp8_queries=True)
    rounded, unrounded = (
        reference.attention(q.float(), kv_cache, metadata, 1.0, None, kv_scales, fp8_queries)
        for fp8_queries in (True, False)
    )
    assert (actual - rounded).abs().mean() < (actual - unrounded).abs().mean() / 5


def check_attention(
    dtype,
    queries_per_kv,
    head_dim,
    block_size,
    window=None,
    sinks=None,
    chunks=None,
    shared=(),
    kv_scales=None,
):
    """Every slot that no token may see holds a NaN. Returns the plan."""
    if chunks is None:
        chunks = [(0, 1), (63, 1), (64, 1), (600, 1), (0, 2), (0, 131), (75, 40)]
        if DEVICE == "cuda":
            chunks = [(5000, 1), *chunks, (1001, 700)]
    num_heads = NUM_KV_HEADS * queries_per_kv
    planner = kernels.attention_planner(num_heads, NUM_KV_HEADS, block_size, window, torch.device(DEVICE))
    planner = replace(planner, narrow_wave=40, wide_wave=12)  # the same plan on every device
    metadata = attention_metadata(chunks, block_size, 1024, DEVICE, planner, shared)
    kv_cache = poisoned_kv_cache(1024 * block_size, head_dim, dtype)
    for batch in metadata.padded_batches:
        kv_cache[batch.kv_slots] = randn(*batch.kv_slots.shape, NUM_KV_HEADS, 2, head_dim, dtype=dtype)
    qkv = randn(len(metadata.positions), num_heads + 2 * NUM_KV_HEADS, head_dim, dtype=dtype)
    q = qkv[:, :num_heads]
    exact_cache = kv_cache.float()
    if kv_scales is not None:
        kv_cache = (exact_cache / kv_scales[:, None]).to(FP8)
        exact_cache = kv_cache.float() * kv_scales[:, None]
    expected = reference.attention(q.float(), exact_cache, metadata, 0.1, sinks)
    assert expected.isfinite().all()
    assert_close(kernels.attention(q, kv_cache, metadata, 0.1, sinks, kv_scales), expected, dtype)
    return metadata.plan


def test_the_padding_of_a_graph_touches_no_block():
    planner = kernels.attention_planner(2, 1, 8, None, torch.device(DEVICE))
    metadata = attention_metadata([(3, 1)], block_size=8, num_blocks=2, device=DEVICE, planner=planner)
    metadata.positions = int32([3, -1], DEVICE)
    metadata.plan.merges = work_list([(1, 0, 0)], DEVICE)
    kv_cache = randn(16, 1, 2, 16)
    before = kv_cache.clone()
    qkv = randn(2, 4, 16)
    kernels.rope_and_store(qkv, randn(8, 16), None, 1e-6, kv_cache, metadata)
    changed_slots = (kv_cache != before).flatten(1).any(1)
    assert changed_slots.sum() == 1
    real, padding = kernels.attention(qkv[:, :2], kv_cache, metadata, scale=0.1)
    assert real.isfinite().all()
    assert (padding == 0).all()


class Options(NamedTuple):
    temperature: float
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0


def sample(ops, logits, rows):
    metadata = SamplingMetadata(
        temperature=torch.tensor([row.temperature for row in rows], device=DEVICE),
        top_p=torch.tensor([row.top_p for row in rows], device=DEVICE),
        top_k=int32([row.top_k for row in rows], DEVICE),
        log_min_p=torch.tensor([row.min_p for row in rows], device=DEVICE).log(),
        noise_keys=int32([sample_key(7, 0, position) for position in range(len(rows))], DEVICE),
    )
    out = int32([-7] * len(rows), DEVICE)
    ops.sample(logits, metadata, out)
    return out.tolist()


@pytest.mark.parametrize("dtype", DTYPES)
def test_sampling_without_a_sort_picks_the_references_token(dtype):
    rows = [
        Options(0.0),
        Options(1.0),
        Options(0.7, top_p=0.9),
        Options(1.5, top_p=0.2),
        Options(1.0, top_k=1),
        Options(2.0, top_k=20),
        Options(1.3, top_p=0.5, top_k=50),
        Options(1.0, top_p=1e-9),
        Options(1.0, top_k=1 << 30),
        Options(2.0, min_p=0.2),
        Options(2.0, top_p=0.6, top_k=90, min_p=0.3),
        Options(1.0, min_p=1.0),
    ]
    rows *= 20 if DEVICE == "cuda" else 2
    vocab_size = 128001 if DEVICE == "cuda" else 9001
    logits = randn(len(rows), vocab_size, dtype=dtype) * 2 - 7
    assert sample(kernels, logits, rows) == sample(reference, logits, rows)


@pytest.mark.parametrize("top_k", [2, 5, 30, 9000, 20000])
def test_top_k_with_ties_bans_and_large_logits_at_one_place_of_the_tile(top_k):
    logits = randn(4, 3 * 8192).round(decimals=1)
    logits[0, ::8192] = 9
    logits[1, 10:] = -torch.inf
    logits[2] = logits[2].clamp(max=0) * 0.0 ** (logits[2] > -1)  # zeros of both signs
    logits[3, 1::8192] = torch.tensor([7, 8, 1e-30])
    rows = [Options(100.0, top_k=top_k)] * 4
    assert sample(kernels, logits, rows) == sample(reference, logits, rows)


@pytest.mark.parametrize("ops", [reference, kernels], ids=["reference", "kernel"])
def test_a_row_without_usable_logits_is_flagged_alone(ops):
    logits = randn(5, 300)
    logits[0, 17] = torch.nan
    logits[1] = -torch.inf
    logits[2, 5] = torch.inf
    logits[3:] = -torch.inf
    logits[3:, 299] = 0
    greedy = Options(0.0)
    filtered = Options(1.0, top_p=0.5, top_k=3)
    assert sample(ops, logits, [greedy, filtered, Options(1.0), greedy, filtered]) == [-1, -1, -1, 299, 299]
