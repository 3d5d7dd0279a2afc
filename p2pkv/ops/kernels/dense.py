"""Quantized or small dense products. cuBLAS takes the large ones that it can, and Triton the rest."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from p2pkv.ops.kernels.overlap import can_overlap, prefetch, wait_for_earlier_kernels
from p2pkv.ops.kernels.products import (
    SMALLER_TILINGS,
    Tiling,
    fit_to_groups,
    group_size_of,
    multiply_tile,
    operands_of,
)
from p2pkv.ops.kernels.tiling import launch_first_fitting, num_multiprocessors, uses_tensor_cores
from p2pkv.ops.quantized import Fp8Rows, ProductInput, QuantizedWeight, Weight
from p2pkv.ops.reference import linear

CUBLAS_ALIGNMENT = 16  # of both of a weight's sizes
# The fastest tilings on Hopper, by the most tokens.
TILINGS = {
    16: Tiling(16, 64, 128, 4, 12),
    128: Tiling(32, 64, 128, 4, 8),
    1024: Tiling(128, 64, 128, 4, 4),
    float("inf"): Tiling(128, 128, 128, 4, 3),
}
# For fp8 inputs and weights with one scale for each output. The first of a pair fills a multiprocessor's
# shared memory, so it is only for products whose programs all run at once. With more tokens, cuBLAS wins.
CHANNEL_TILINGS = {
    16: (Tiling(16, 64, 512, 4, 4), Tiling(16, 64, 256, 4, 5)),
    64: (Tiling(32, 64, 512, 4, 4), Tiling(64, 64, 256, 4, 3)),
    128: (Tiling(64, 64, 256, 4, 6), Tiling(128, 64, 128, 4, 4)),
}
SMALL_TILINGS = {128: Tiling(16, 16, 512, 4, 4), float("inf"): Tiling(64, 64, 128, 4, 4)}
MAX_TOKENS_TO_PREFETCH = 128
MAX_PREFETCHED_BYTES = 4096  # of each output's weights


@triton.jit(do_not_specialize=["num_tokens"])
def _dense_product(
    x, x_scales, weights, weight_scales, bias, out, num_tokens,
    NUM_INPUTS: tl.constexpr, NUM_OUTPUTS: tl.constexpr, GROUP_SIZE: tl.constexpr, ROW_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr, INPUT_TILE: tl.constexpr, WEIGHT_STRIDE: tl.constexpr,
    PREFETCHED_BYTES: tl.constexpr, num_stages: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROW_TILE + tl.arange(0, ROW_TILE)
    columns = tl.program_id(1) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    outputs = columns % NUM_OUTPUTS
    if PREFETCHED_BYTES and tl.program_id(0) == 0:
        prefetch(weights + outputs * WEIGHT_STRIDE, PREFETCHED_BYTES)
    wait_for_earlier_kernels(launch_pdl)
    result = multiply_tile(
        x, x_scales, weights, weight_scales, tl.full([], 0, tl.int32), rows, rows < num_tokens, outputs,
        NUM_INPUTS, NUM_OUTPUTS, GROUP_SIZE, INPUT_TILE, num_stages,
    )  # fmt: skip
    if bias is not None:
        result += tl.load(bias + outputs)[None, :].to(tl.float32)
    mask = (rows < num_tokens)[:, None] & (columns < NUM_OUTPUTS)[None, :]
    tl.store(out + rows[:, None] * NUM_OUTPUTS + columns[None, :], result, mask)


def small_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a few tokens, cuBLAS takes longer, since its kernel cannot start while others run."""
    if not uses_tensor_cores(x.dtype, x.device):
        return linear(x, weight, bias)
    return _triton_product(x, weight, bias)


def quantized_linear(x: ProductInput, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    if isinstance(x, Fp8Rows) and _suits_cublas(x, weight):
        return torch._scaled_mm(
            x.values,
            weight.values.t(),
            x.scales[:, None],
            weight.scales,
            bias,
            out_dtype=weight.dtype,
            use_fast_accum=True,
        )
    return _triton_product(x, weight, bias)


def _suits_cublas(x: Fp8Rows, weight: QuantizedWeight) -> bool:
    is_aligned = not any(size % CUBLAS_ALIGNMENT for size in weight.shape)
    is_large = len(x.values) > max(CHANNEL_TILINGS)
    return x.values.is_cuda and len(weight.scales) == 1 and is_aligned and is_large


def _grid(tiling: Tiling, num_tokens: int, weight: Weight) -> tuple[int, int]:
    return triton.cdiv(num_tokens, tiling.row_tile), triton.cdiv(weight.shape[0], tiling.output_tile)


def _tilings(num_tokens: int, weight: Weight) -> list[Tiling]:
    """The fastest comes first. The later ones are for GPUs with less shared memory."""
    table = SMALL_TILINGS if isinstance(weight, Tensor) else TILINGS
    tilings = [next(tiling for most, tiling in table.items() if num_tokens <= most), *SMALLER_TILINGS]
    most_tokens = next((most for most in CHANNEL_TILINGS if num_tokens <= most), None)
    if not most_tokens or isinstance(weight, Tensor) or not weight.takes_fp8 or len(weight.scales) > 1:
        return tilings
    deep, shallow = CHANNEL_TILINGS[most_tokens]
    if math.prod(_grid(deep, most_tokens, weight)) <= num_multiprocessors(weight.values.device):
        return [deep, shallow, *tilings]
    return [shallow, *tilings]


def _bytes_to_prefetch(values: Tensor, num_tokens: int) -> int:
    row_bytes = values.stride(0) * values.element_size()
    if num_tokens > MAX_TOKENS_TO_PREFETCH or row_bytes % 16 or not can_overlap(values.device):
        return 0
    return min(row_bytes, MAX_PREFETCHED_BYTES)


def _triton_product(x: ProductInput, weight: Weight, bias: Tensor | None) -> Tensor:
    operands = operands_of(x, weight)
    num_tokens = len(operands.x)
    num_outputs, num_inputs = weight.shape
    out = operands.x.new_empty(num_tokens, num_outputs, dtype=weight.dtype)
    shape_args = num_inputs, num_outputs, group_size_of(weight)
    prefetch_args = operands.weights.stride(0), _bytes_to_prefetch(operands.weights, num_tokens)

    def launch(tiling: Tiling) -> None:
        tiling = fit_to_groups(tiling, weight)
        _dense_product[_grid(tiling, num_tokens, weight)](
            *operands, bias, out, num_tokens, *shape_args,
            tiling.row_tile, tiling.output_tile, tiling.input_tile, *prefetch_args,
            num_warps=tiling.num_warps, num_stages=tiling.num_stages, launch_pdl=can_overlap(out.device),
        )  # fmt: skip

    tilings = _tilings(num_tokens, weight)
    variant = operands.x.dtype, operands.weights.dtype, shape_args, tilings[0]
    launch_first_fitting("linear layers", out.device, variant, tilings, launch)
    return out
