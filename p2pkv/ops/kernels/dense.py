"""Quantized or small dense products. cuBLAS takes the large ones that it can, and Triton the rest."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from p2pkv.ops.kernels.overlap import can_overlap, wait_for_earlier_kernels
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
MAX_TRITON_TOKENS = 128  # with more, cuBLAS is faster wherever it can be used

# The fastest tilings on Hopper, by the most tokens. All but the last of a list are used only if their grid
# has at most one program for each multiprocessor.
TILINGS = {
    16: [Tiling(16, 64, 128, 4, 12)],
    64: [Tiling(16, 64, 128, 4, 12), Tiling(32, 64, 128, 4, 8), Tiling(64, 64, 128, 4, 6)],
    128: [Tiling(32, 64, 128, 4, 12), Tiling(64, 64, 128, 4, 6), Tiling(128, 64, 128, 4, 4)],
    1024: [Tiling(128, 64, 128, 4, 4)],
    math.inf: [Tiling(128, 128, 128, 4, 3)],
}
# For fp8 inputs and weights with one scale for each output.
CHANNEL_TILINGS = TILINGS | {
    16: [Tiling(16, 64, 512, 4, 4), Tiling(16, 64, 256, 4, 5)],
    64: [Tiling(32, 64, 512, 4, 4), Tiling(64, 64, 256, 4, 3)],
    128: [Tiling(64, 64, 256, 4, 6), Tiling(128, 64, 128, 4, 4)],
}
UNQUANTIZED_TILINGS = {
    128: [Tiling(16, 16, 512, 4, 4)],
    2048: [Tiling(64, 64, 128, 4, 4)],
    math.inf: [Tiling(128, 128, 64, 8, 4)],
}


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


def small_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _suits_cublas(x, weight) or not uses_tensor_cores(x.dtype, x.device):
        return linear(x, weight, bias)
    return _triton_product(x, weight, bias)


def quantized_linear(x: ProductInput, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    if isinstance(x, Fp8Rows) and _has_channel_scales(weight) and _suits_cublas(x.values, weight):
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


def _has_channel_scales(weight: QuantizedWeight) -> bool:
    return weight.takes_fp8 and len(weight.scales) == 1


def _suits_cublas(x: Tensor, weight: Weight) -> bool:
    """A router that has a row for its shared expert's gate is never aligned."""
    is_aligned = not any(size % CUBLAS_ALIGNMENT for size in weight.shape)
    return x.is_cuda and is_aligned and len(x) > MAX_TRITON_TOKENS


def _grid(tiling: Tiling, num_tokens: int, weight: Weight) -> tuple[int, int]:
    return triton.cdiv(num_tokens, tiling.row_tile), triton.cdiv(weight.shape[0], tiling.output_tile)


def _tilings(num_tokens: int, weight: Weight, device: torch.device) -> list[Tiling]:
    """The fastest comes first. The later ones are for GPUs with less shared memory."""
    table = UNQUANTIZED_TILINGS
    if isinstance(weight, QuantizedWeight):
        table = CHANNEL_TILINGS if _has_channel_scales(weight) else TILINGS
    *for_one_wave, for_any_size = table[min(most for most in table if num_tokens <= most)]
    wave = num_multiprocessors(device)
    fitting = [tiling for tiling in for_one_wave if math.prod(_grid(tiling, num_tokens, weight)) <= wave]
    return [*fitting, for_any_size, *SMALLER_TILINGS]


def _triton_product(x: ProductInput, weight: Weight, bias: Tensor | None) -> Tensor:
    operands = operands_of(x, weight)
    num_tokens = len(operands.x)
    num_outputs, num_inputs = weight.shape
    out = operands.x.new_empty(num_tokens, num_outputs, dtype=weight.dtype)
    shape_args = num_inputs, num_outputs, group_size_of(weight)

    def launch(tiling: Tiling) -> None:
        tiling = fit_to_groups(tiling, weight)
        _dense_product[_grid(tiling, num_tokens, weight)](
            *operands, bias, out, num_tokens, *shape_args,
            tiling.row_tile, tiling.output_tile, tiling.input_tile,
            num_warps=tiling.num_warps, num_stages=tiling.num_stages, launch_pdl=can_overlap(out.device),
        )  # fmt: skip

    tilings = _tilings(num_tokens, weight, out.device)
    variant = operands.x.dtype, operands.weights.dtype, shape_args
    launch_first_fitting("linear layers", out.device, variant, tilings, launch)
    return out
