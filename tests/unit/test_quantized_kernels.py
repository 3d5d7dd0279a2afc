"""Both backends' operations on fp8 and MXFP4, against sums and roundings that are written out here."""

import importlib

import pytest
import torch

from p2pkv.ops import mxfp4, reference
from p2pkv.ops.activation import SILU, Activation
from p2pkv.ops.metadata import Experts
from p2pkv.ops.quantized import FP8
from p2pkv.ops.routing import Routing
from p2pkv.ops.rows import FAULT_WORDS, Fp8View, Rows
from tests.support.batches import DTYPES, attention_metadata, int32
from tests.support.quantized_weights import FP4_VALUES, random_weight

# Triton's interpreter has no arithmetic in bfloat16, and products with packed weights have none in float32.
PRODUCT_DTYPES = [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
FORMATS = ["channel", "block", "channel weights only", "block weights only", "mxfp4"]
FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(FP8).float().nan_to_num(0).unique()


def assert_is_nearest_fp8(stored, exact):
    """What is nearly halfway between two values may round either way."""
    exact = exact.float().clamp(-448, 448)
    least_errors = (exact[..., None] - FP8_VALUES.to(exact.device)).abs().amin(-1)
    is_wrong = ~((stored.float() - exact).abs() <= least_errors + 1e-4 * exact.abs())
    assert not is_wrong.any(), (is_wrong.nonzero()[:8], stored.float()[is_wrong], exact[is_wrong])


def relative_error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def rounded_as_input_of(weight, x):
    """Returns the product's input, and the numbers that it stands for."""
    if not weight.takes_fp8:
        return x, x.float()
    rows = reference.quantize(x)
    return rows, rows.values.float() * rows.scales[:, None]


def assert_quantizes(rows, expected):
    torch.testing.assert_close(rows.scales, expected.float().abs().amax(1) / 448, rtol=1e-4, atol=1e-19)
    assert_is_nearest_fp8(rows.values, expected.float() / rows.scales[:, None])


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_token_is_quantized_with_its_own_scale(backend, dtype):
    ops, device = backend
    x = (torch.randn(5, 600) * torch.tensor([1e-3, 1, 0, 3e3, 1])[:, None]).to(device, dtype)
    x[4, 17] = 5000  # so that the rest of the row is subnormal or nearly so
    assert_quantizes(ops.quantize(x), x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_norm_and_the_activation_quantize_their_outputs(backend, dtype):
    ops, device = backend
    x, residual = torch.randn(2, 3, 2400).to(device, dtype)
    weight = torch.randn(2400).to(device, dtype)
    expected_residual = residual.clone()
    expected = ops.add_rms_norm(x, expected_residual, weight, 1e-5)
    rows = ops.add_rms_norm_to_fp8(x, residual, weight, 1e-5, keeps_unquantized=True)
    assert torch.equal(residual, expected_residual)
    torch.testing.assert_close(rows.unquantized, expected)
    assert_quantizes(rows, rows.unquantized)
    gate, up = x.float().chunk(2, dim=1)
    assert_quantizes(ops.activate_to_fp8(x, SILU), gate * gate.sigmoid() * up)


@pytest.mark.parametrize("bad_value", [torch.inf, torch.nan])
def test_a_token_that_has_overflowed_still_shows_after_quantization(backend, bad_value):
    ops, device = backend
    x = torch.ones(2, 40, device=device)
    x[0, 3] = bad_value
    rows = ops.quantize(x)
    assert (rows.values.float() * rows.scales[:, None]).isfinite().all(1).tolist() == [False, True]


def check_linear(ops, name, num_tokens, shape, dtype, device):
    weight, numbers = random_weight(name, shape, dtype, device)
    bias = torch.randn(shape[0]).to(device, dtype)
    x = torch.randn(num_tokens, shape[1]) * (0.1 + torch.rand(num_tokens, 1))
    x, exact_x = rounded_as_input_of(weight, x.to(device, dtype))
    actual = ops.quantized_linear(x, weight, bias)
    assert actual.dtype == dtype
    assert relative_error(actual, exact_x @ numbers.T + bias) < 0.005


@pytest.mark.parametrize("dtype", PRODUCT_DTYPES)
@pytest.mark.parametrize("name", FORMATS)
def test_a_dense_product_applies_every_scale(backend, dtype, name):
    ops, device = backend
    check_linear(ops, name, 19, (72, 352), dtype, device)  # neither size is a multiple of a tile


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["channel", "block"])
def test_a_dense_product_is_right_at_every_size(dtype, name):
    kernels = importlib.import_module("p2pkv.ops.kernels")
    for num_tokens in 1, 50, 100, 301, 1100:
        for shape in (1040, 4096), (4096, 1040), (9008, 1040):
            check_linear(kernels, name, num_tokens, shape, dtype, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["channel", "block"])
@pytest.mark.parametrize("num_tokens", [1, 100, 300])
def test_a_long_sum_in_fp8_errs_by_less_than_rounding_its_inputs_does(name, num_tokens):
    """Tensor cores add fp8 products with fewer bits than float32 has."""
    weight, numbers = random_weight(name, (1024, 25600), torch.bfloat16, "cuda")
    x = torch.randn(num_tokens, 25600, device="cuda") + 1
    rows, rounded_x = rounded_as_input_of(weight, x)
    actual = importlib.import_module("p2pkv.ops.kernels").quantized_linear(rows, weight, None)
    errors = (
        relative_error(actual, rounded_x @ numbers.T),
        relative_error(rounded_x @ numbers.T, x @ numbers.T),
    )
    print(errors)
    assert errors[0] < errors[1]


def check_experts(ops, name, num_tokens, num_experts, dtype, device, hidden_size=288):
    gate_up, gate_up_numbers = random_weight(name, (num_experts, 2 * 160, hidden_size), dtype, device)
    down, down_numbers = random_weight(name, (num_experts, hidden_size, 160), dtype, device)
    experts = Experts(
        first_id=0,
        gate_up=gate_up,
        gate_up_bias=torch.randn(num_experts, 2 * 160).to(device, dtype),
        down=down,
        down_bias=None,
        activation=Activation(up_offset=1),
    )
    x, exact_x = rounded_as_input_of(gate_up, torch.randn(num_tokens, hidden_size).to(device, dtype))
    logits = torch.randn(num_tokens, num_experts, device=device)
    best_logits, chosen = logits.topk(2)
    expected = torch.zeros_like(exact_x)
    for expert in range(num_experts):
        both = exact_x @ gate_up_numbers[expert].T + experts.gate_up_bias[expert]
        hidden = both[:, 0::2] * both[:, 0::2].sigmoid() * (both[:, 1::2] + 1)
        _, hidden = rounded_as_input_of(down, hidden.to(dtype))
        shares = (best_logits.softmax(1) * (chosen == expert)).sum(1, keepdim=True)
        expected += shares * (hidden @ down_numbers[expert].T)
    actual = ops.mixture_of_experts(x, logits, Routing(num_experts=num_experts, top_k=2), None, experts)
    assert relative_error(actual, expected) < (0.02 if down.takes_fp8 else 0.01)


@pytest.mark.parametrize("dtype", PRODUCT_DTYPES)
@pytest.mark.parametrize("name", FORMATS)
def test_experts_apply_every_scale(backend, dtype, name):
    ops, device = backend
    check_experts(ops, name, 7, 3, dtype, device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["block", "mxfp4"])
@pytest.mark.parametrize("num_tokens", [1, 40, 100, 300, 1200])
def test_experts_are_right_with_every_tiling(name, num_tokens):
    kernels = importlib.import_module("p2pkv.ops.kernels")
    check_experts(kernels, name, num_tokens, 16, torch.bfloat16, "cuda", hidden_size=1056)


def test_mxfp4_rounds_to_the_nearest_value_and_clips_nothing():
    x = torch.randn(6, 96) * torch.logspace(-4, 1, 6)[:, None]
    blocks, scales = mxfp4.quantize(x)
    numbers = mxfp4.dequantize(*mxfp4.interleave(blocks, scales))[:, :96]
    units = (2.0 ** (scales.int() - 127)).repeat_interleave(32, 1)
    best_errors = (x[..., None] - units[..., None] * torch.tensor(FP4_VALUES)).abs().amin(-1)
    torch.testing.assert_close((numbers - x).abs(), best_errors)
    largest = (x / units).abs().view(6, 3, 32).amax(-1)
    assert ((largest > 3) & (largest <= 6)).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_kv_is_stored_with_its_scales_and_never_becomes_nan(backend, dtype):
    ops, device = backend
    metadata = attention_metadata([(20, 1), (13, 6)], block_size=8, num_blocks=6, device=device)
    qkv = torch.randn(7, 6, 16).to(device, dtype)
    qkv[0, 2:4, :2] = torch.tensor([900, -900], device=device, dtype=dtype)  # keys
    qkv[1, 4:, 0] = torch.inf  # values
    scales = torch.tensor([0.05, 3], device=device)
    exact = qkv[:, 2:].view(7, 2, 2, 16).transpose(1, 2).float() / scales[:, None]
    no_rotation = torch.tensor([1.0] * 8 + [0] * 8, device=device).repeat(32, 1)
    kv_cache = torch.full((48, 2, 2, 16), 0xFF, dtype=torch.uint8, device=device).view(FP8)
    ops.rope_and_store(qkv, no_rotation, None, 1e-6, kv_cache, metadata, scales)
    stored = kv_cache.float()[metadata.slot_mapping]
    assert_is_nearest_fp8(stored, exact)
    assert stored[0, 0, 0, :2].tolist() == [448, -448]
    assert kv_cache.float().isnan().all(-1).sum() == (48 - 7) * 4


def test_every_fp8_value_and_every_tie_is_rounded_as_torch_rounds_it(backend):
    ops, device = backend
    halfway = (FP8_VALUES[1:] + FP8_VALUES[:-1]) / 2
    row = torch.cat((FP8_VALUES, halfway, halfway * 1.0001, halfway * 0.9999))[None].to(device)
    assert torch.equal(ops.quantize(row).values.float(), row.to(FP8).float())


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_copy_converts_kv_both_ways_and_both_ends_get_one_checksum(backend, dtype):
    ops, device = backend
    scales = torch.tensor([[1, 1], [0.05, 3], [0.5, 0.01]], device=device)
    view = Fp8View(dtype, head_dim=24, scales=scales)
    source = (torch.randn(3, 4, 8, 25, 2, 24) * 10).to(device, dtype)  # a row is longer than a tile
    narrow = torch.full((3, 8, 4, 25, 2, 24), 0xFF, dtype=torch.uint8, device=device)
    target = torch.full_like(source, torch.nan)
    table = int32([[2, 0, -1, -1], [7, 1, 5, 3], [1, 3, -1, -1]], device)
    faults = torch.zeros(FAULT_WORDS, dtype=torch.int64, device=device)
    all_rows = [
        Rows(pool.flatten(3).view(torch.int32), row, 1, 2, 3, 13, None if pool is narrow else view)
        for row, pool in enumerate((source, narrow, target))
    ]
    ops.copy_rows(all_rows[0], all_rows[1], table, faults)
    ops.copy_rows(all_rows[1], all_rows[2], table, faults)

    def tokens_of(pool, blocks):
        return pool[1:, blocks].flatten(1, 2)[:, 3:].float()

    layer_scales = scales[1:, None, None, :, None]
    codes = tokens_of(narrow.view(FP8).float(), [7, 1, 5, 3])
    assert_is_nearest_fp8(codes, tokens_of(source, [2, 0]) / layer_scales)
    assert torch.equal(tokens_of(target, [1, 3]), (codes * layer_scales).to(dtype).float())
    assert (narrow != 0xFF).sum() == target.isfinite().sum() == codes.numel()

    totals = torch.zeros(3, 2, dtype=torch.int64, device=device)
    for rows, total in zip(all_rows, totals, strict=True):
        ops.checksum_rows(rows, table, faults, total)
    assert totals[0, 0] == totals[1, 0] == totals[2, 0] != 0
    assert not faults.any()
