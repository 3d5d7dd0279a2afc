"""One tile of a matrix product, for each format of weights. Experts and dense layers share it."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from p2pkv.ops import mxfp4
from p2pkv.ops.kernels.fp8 import as_argument, decode_fp8
from p2pkv.ops.quantized import Fp8Rows, ProductInput, QuantizedWeight, Weight

# One multiplication both decodes and scales. Its factor fits in bfloat16 only if the result is made smaller.
_MXFP4_HEADROOM = tl.constexpr(mxfp4.MAX_EXPONENT - 128)
_MXFP4_UNIT = tl.constexpr(2.0**_MXFP4_HEADROOM.value)


class Tiling(NamedTuple):
    row_tile: int
    output_tile: int
    input_tile: int
    num_warps: int
    num_stages: int


SMALLER_TILINGS = [Tiling(64, 64, 64, 4, 3), Tiling(16, 32, 64, 4, 2)]  # for less shared memory


class Operands(NamedTuple):
    """A product's tensors, as `multiply_tile` takes them. A scale is None if that side is not quantized."""

    x: Tensor
    x_scales: Tensor | None
    weights: Tensor
    weight_scales: Tensor | None


def operands_of(x: ProductInput, weight: Weight) -> Operands:
    if isinstance(weight, Tensor):
        assert isinstance(x, Tensor)
        return Operands(x, None, weight, None)
    if isinstance(x, Fp8Rows):
        return Operands(x.values, x.scales, weight.values, weight.scales)
    return Operands(x, None, as_argument(weight.values), weight.scales)


def group_size_of(weight: Weight) -> int:
    return weight.group_size if isinstance(weight, QuantizedWeight) else weight.shape[-1]


def fit_to_groups(tiling: Tiling, weight: Weight) -> Tiling:
    """A tile of quantized weights must have one item of their scales for each output."""
    if isinstance(weight, Tensor):
        return tiling
    if weight.is_mxfp4:
        return tiling._replace(input_tile=mxfp4.GROUP)
    if weight.group_size >= weight.num_inputs:
        return tiling
    return tiling._replace(input_tile=min(tiling.input_tile, weight.group_size))


@triton.jit
def _load_inputs(pointers, row_mask, start, NUM_INPUTS: tl.constexpr, STEP: tl.constexpr):
    """Only a size that the loop's step does not divide needs a mask for its inputs."""
    mask = row_mask[:, None]
    if NUM_INPUTS % STEP:
        mask &= tl.arange(0, pointers.shape[1])[None, :] < NUM_INPUTS - start
    return tl.load(pointers + start, mask, 0.0)


@triton.jit
def _decode_mxfp4(codes, exponents, GROUP: tl.constexpr, dtype: tl.constexpr):
    """One group of a tile of `ops.mxfp4`. In bfloat16, the numbers are in units of `_MXFP4_UNIT`.

    Multiplying a code by 0x1040 and masking puts its sign at bit 15, and its other three bits at 8 to 6. As
    a bfloat16, that is its value times 2 ** -126.
    """
    scale_exponents = (((exponents >> (8 * GROUP)) & 0xFF) + (126 - _MXFP4_HEADROOM))[:, None]
    if dtype == tl.bfloat16:
        # Triton would take one code at a time, in three times as many instructions.
        values = tl.inline_asm_elementwise(
            f"shr.u32 $0, $1, {4 * GROUP}; and.b32 $0, $0, 0x000F000F;"
            + "mul.lo.u32 $0, $0, 0x1040; and.b32 $0, $0, 0x81C081C0;",
            "=r,r", [codes], tl.bfloat16, is_pure=True, pack=2,
        )  # fmt: skip
        numbers = values * (scale_exponents << 7).to(tl.uint16).to(dtype, bitcast=True)
    else:
        bits = (((codes.to(tl.int32) >> (4 * GROUP)) & 0xF) * 0x1040) & 0x81C0
        scales = (scale_exponents << 23).to(tl.float32, bitcast=True)
        numbers = ((bits << 16).to(tl.float32, bitcast=True) * scales * _MXFP4_UNIT).to(dtype)
    return numbers


@triton.jit
def multiply_tile(
    x, x_scales, weights, weight_scales, expert, rows, row_mask, outputs,
    NUM_INPUTS: tl.constexpr, NUM_OUTPUTS: tl.constexpr, GROUP_SIZE: tl.constexpr, INPUT_TILE: tl.constexpr,
    num_stages: tl.constexpr,
):  # fmt: skip
    """These rows of `x` times these outputs of one expert's matrix, as float32 [rows, outputs].

    The outputs must all exist. Rows have a mask instead: if every program read the same row in place of its
    missing ones, they would all queue for that memory.
    """
    inputs = tl.arange(0, INPUT_TILE)[None, :]
    x_ptrs = x + rows[:, None] * NUM_INPUTS + inputs
    num_groups: tl.constexpr = (NUM_INPUTS + GROUP_SIZE - 1) // GROUP_SIZE
    expert = expert.to(tl.int64)
    all_outputs = tl.full(outputs.shape, True, tl.int1)
    if weight_scales is None:
        weight_ptrs = weights + expert * NUM_OUTPUTS * NUM_INPUTS + (outputs[:, None] * NUM_INPUTS + inputs)
        result = tl.zeros([rows.shape[0], outputs.shape[0]], tl.float32)
        for start in range(0, NUM_INPUTS, INPUT_TILE):
            x_tile = _load_inputs(x_ptrs, row_mask, start, NUM_INPUTS, INPUT_TILE)
            weight_tile = _load_inputs(weight_ptrs, all_outputs, start, NUM_INPUTS, INPUT_TILE)
            result = tl.dot(x_tile, tl.trans(weight_tile), result, input_precision="ieee")
    else:
        # Quantized weights are the product's left side. Hopper can take that one from registers, where it
        # is decoded. Each thread then also has few outputs, and so needs few scales.
        scale_ptrs = weight_scales + expert * num_groups * NUM_OUTPUTS + outputs
        acc = tl.zeros([outputs.shape[0], rows.shape[0]], tl.float32)
        if weights.dtype.element_ty == tl.int16:
            code_ptrs = weights + (expert * NUM_OUTPUTS + outputs[:, None]) * num_groups * INPUT_TILE + inputs
            for tile in tl.range(num_groups, num_stages=num_stages):
                codes = tl.load(code_ptrs + tile * INPUT_TILE)
                exponents = tl.load(scale_ptrs + tile * NUM_OUTPUTS)
                for group in tl.static_range(4):
                    x_tile = _load_inputs(
                        x_ptrs, row_mask, (4 * tile + group) * INPUT_TILE, NUM_INPUTS, GROUP_SIZE
                    )
                    weight_tile = _decode_mxfp4(codes, exponents, group, x_tile.dtype)
                    acc = tl.dot(weight_tile, tl.trans(x_tile), acc, input_precision="ieee")
            if x.dtype.element_ty == tl.bfloat16:
                acc *= _MXFP4_UNIT
        else:
            weight_ptrs = weights + expert * NUM_OUTPUTS * NUM_INPUTS
            weight_ptrs += outputs[:, None] * NUM_INPUTS + inputs
            # With few rows, each group's product is scaled by itself, so it need not wait for the one before.
            # Many rows leave no registers for that, and their sum is kept in units of the present scale.
            scales_each_product: tl.constexpr = num_groups > 1 and rows.shape[0] <= 32
            unit = tl.load(scale_ptrs)
            for start in tl.range(0, NUM_INPUTS, INPUT_TILE, num_stages=num_stages):
                x_tile = tl.trans(_load_inputs(x_ptrs, row_mask, start, NUM_INPUTS, INPUT_TILE))
                weight_tile = _load_inputs(weight_ptrs, all_outputs, start, NUM_INPUTS, INPUT_TILE)
                if x_scales is None:
                    weight_tile = decode_fp8(weight_tile).to(x_tile.dtype)
                scales = tl.load(scale_ptrs + start // GROUP_SIZE * NUM_OUTPUTS)
                if scales_each_product:
                    acc += tl.dot(weight_tile, x_tile, input_precision="ieee") * scales[:, None]
                else:
                    if num_groups > 1:
                        acc *= (unit / scales)[:, None]
                        unit = scales
                    acc = tl.dot(weight_tile, x_tile, acc, input_precision="ieee")
            if not scales_each_product:
                acc *= unit[:, None]
            if x_scales is not None:
                acc *= tl.load(x_scales + rows, row_mask, 0.0)[None, :]
        result = tl.trans(acc)
    return result
