"""A dense layer with quantized weights. cuBLAS multiplies the formats that it has, and Triton the rest."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from p2pkv.ops.kernels.overlap import can_overlap, wait_for_earlier_kernels
from p2pkv.ops.kernels.products import (
    SMALLER_TILINGS,
    Tiling,
    fit_to_groups,
    multiply_tile,
    operands_of,
)
from p2pkv.ops.kernels.tiling import launch_first_fitting
from p2pkv.ops.quantized import Fp8Rows, ProductInput, QuantizedWeight

CUBLAS_ALIGNMENT = 16  # of both of a weight's sizes
# Up to this many tokens, cuBLAS's product with no scales and a pass that applies them are faster than its
# product with a scale for each row and column.
MAX_UNSCALED_TOKENS = 256
RESCALE_TILE = 1024  # the columns that one program takes
# The fastest tiling on Hopper, by the most tokens.
TILINGS = {
    16: Tiling(16, 64, 128, 4, 12),
    128: Tiling(32, 64, 128, 4, 8),
    1024: Tiling(128, 64, 128, 4, 4),
    float("inf"): Tiling(128, 128, 128, 4, 3),
}


@triton.jit
def _rescale(
    product,
    x_scales,
    weight_scales,
    bias,
    out,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    launch_pdl: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < SIZE
    column_scales = tl.load(weight_scales + columns, mask)
    wait_for_earlier_kernels(launch_pdl)
    result = tl.load(product + token * SIZE + columns, mask) * column_scales * tl.load(x_scales + token)
    if bias is not None:
        result += tl.load(bias + columns, mask)
    tl.store(out + token * SIZE + columns, result, mask)


@triton.jit(do_not_specialize=["num_tokens"])
def _dense_product(
    x, x_scales, weights, weight_scales, bias, out, num_tokens,
    NUM_INPUTS: tl.constexpr, NUM_OUTPUTS: tl.constexpr, GROUP_SIZE: tl.constexpr, ROW_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr, INPUT_TILE: tl.constexpr, num_stages: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(launch_pdl)
    rows = tl.program_id(0).to(tl.int64) * ROW_TILE + tl.arange(0, ROW_TILE)
    columns = tl.program_id(1) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    outputs = columns % NUM_OUTPUTS
    result = multiply_tile(
        x, x_scales, weights, weight_scales, tl.full([], 0, tl.int32), rows, rows < num_tokens, outputs,
        NUM_INPUTS, NUM_OUTPUTS, GROUP_SIZE, INPUT_TILE, num_stages,
    )  # fmt: skip
    if bias is not None:
        result += tl.load(bias + outputs)[None, :].to(tl.float32)
    mask = (rows < num_tokens)[:, None] & (columns < NUM_OUTPUTS)[None, :]
    tl.store(out + rows[:, None] * NUM_OUTPUTS + columns[None, :], result, mask)


def quantized_linear(x: ProductInput, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    is_aligned = not any(size % CUBLAS_ALIGNMENT for size in weight.shape)
    if isinstance(x, Fp8Rows) and x.values.is_cuda and len(weight.scales) == 1 and is_aligned:
        return _cublas_product(x, weight, bias)
    return _triton_product(x, weight, bias)


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)


def _cublas_product(x: Fp8Rows, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    num_tokens = len(x.values)
    matrices = x.values, weight.values.t()
    if num_tokens > MAX_UNSCALED_TOKENS:
        scales = x.scales[:, None], weight.scales
        return torch._scaled_mm(*matrices, *scales, bias, out_dtype=weight.dtype, use_fast_accum=True)
    one = _one(x.values.device)
    product = torch._scaled_mm(*matrices, one, one, out_dtype=torch.bfloat16)  # float16 would overflow
    out = torch.empty_like(product, dtype=weight.dtype)
    _rescale[num_tokens, triton.cdiv(out.shape[1], RESCALE_TILE)](
        product, x.scales, weight.scales, bias, out, out.shape[1], RESCALE_TILE,
        launch_pdl=can_overlap(out.device),
    )  # fmt: skip
    return out


def _triton_product(x: ProductInput, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    operands = operands_of(x, weight)
    num_tokens = len(operands.x)
    num_outputs, num_inputs = weight.shape
    out = operands.x.new_empty(num_tokens, num_outputs, dtype=weight.dtype)
    shape_args = num_inputs, num_outputs, weight.group_size

    def launch(tiling: Tiling) -> None:
        tiling = fit_to_groups(tiling, weight)
        grid = triton.cdiv(num_tokens, tiling.row_tile), triton.cdiv(num_outputs, tiling.output_tile)
        _dense_product[grid](
            *operands, bias, out, num_tokens, *shape_args,
            tiling.row_tile, tiling.output_tile, tiling.input_tile,
            num_warps=tiling.num_warps, num_stages=tiling.num_stages, launch_pdl=can_overlap(out.device),
        )  # fmt: skip

    fastest = next(tiling for most, tiling in TILINGS.items() if num_tokens <= most)
    variant = operands.x.dtype, operands.weights.dtype, shape_args, fastest
    launch_first_fitting("quantized layers", out.device, variant, [fastest, *SMALLER_TILINGS], launch)
    return out
