"""Conversions to and from fp8 within a kernel, and the kernel that quantizes a product's input.

GPUs before Ada have no fp8 type. There a kernel gets the tensor as bytes, and converts with integer
arithmetic.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from p2pkv.ops import quantized
from p2pkv.ops.kernels.overlap import can_overlap, wait_for_earlier_kernels
from p2pkv.ops.quantized import FP8, Fp8Rows

MIN_TILE_ELEMENTS = 4096  # with less work for each program, starting them takes longer than the memory
_FP8_MAX = tl.constexpr(quantized.FP8_MAX)
_MIN_SCALE = tl.constexpr(quantized.MIN_SCALE)


@cache
def has_fp8_type(device: torch.device) -> bool:
    """Triton's interpreter has the type, but does not round as a GPU does."""
    return not triton.knobs.runtime.interpret and torch.cuda.get_device_capability(device) >= (8, 9)


def as_argument(tensor: Tensor) -> Tensor:
    """Any tensor, in the type in which a kernel that converts it must take it."""
    return tensor.view(torch.uint8) if tensor.dtype == FP8 and not has_fp8_type(tensor.device) else tensor


@triton.jit
def encode_fp8(x, dtype: tl.constexpr):
    """Round float32 to the nearest fp8, as `dtype`. It saturates, and only NaN gives NaN."""
    if dtype == tl.uint8:
        magnitude = tl.minimum(tl.abs(x), _FP8_MAX)
        bits = magnitude.to(tl.int32, bitcast=True)
        # Round to even at the 20 bits that fp8 lacks, and change the exponent's bias from 127 to 7.
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # Floats near 2 ** 14 are as far apart as fp8's subnormals, so adding it does the rounding.
        subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        code = tl.where(magnitude < 0.015625, subnormal, normal) | sign
        result = tl.where(x != x, 0x7F, code).to(tl.uint8)
    else:
        result = x.to(dtype)  # the instruction saturates
    return result


@triton.jit
def decode_fp8(x):
    """Every fp8 value is exact in float16."""
    if x.dtype == tl.uint8:
        bits = x.to(tl.int32)
        magnitude = tl.where((bits & 0x7F) == 0x7F, 0x7E00, (bits & 0x7F) << 7)  # NaN stays NaN
        shifted = (magnitude | ((bits & 0x80) << 8)).to(tl.uint16).to(tl.float16, bitcast=True)
        result = shifted * 256  # the exponent's bias is 15 here, and was 7
    else:
        result = x.to(tl.float16)
    return result


@triton.jit
def quantize_rows(x, dtype: tl.constexpr):
    """The values of one row or of several, and each row's scale. A row that has overflowed gives NaN."""
    x = x.to(tl.float32)
    scales = tl.maximum(tl.max(tl.abs(x), -1) / _FP8_MAX, _MIN_SCALE)
    return encode_fp8(x * tl.expand_dims(1 / scales, -1), dtype), scales


@triton.jit
def store_fp8_row(row, mask, value_pointers, scale_pointer):
    """Quantize one token's row, which must be 0 outside the mask."""
    values, scale = quantize_rows(row, value_pointers.dtype.element_ty)
    tl.store(value_pointers, values, mask)
    tl.store(scale_pointer, scale)


@triton.jit(do_not_specialize=["num_rows"])
def _quantize(
    x, values, scales, num_rows, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, ROW_TILE: tl.constexpr,
    launch_pdl: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(launch_pdl)
    rows = tl.program_id(0).to(tl.int64) * ROW_TILE + tl.arange(0, ROW_TILE)
    columns = tl.arange(0, PADDED_SIZE)[None, :]
    offsets = rows[:, None] * SIZE + columns
    mask = (rows < num_rows)[:, None] & (columns < SIZE)
    row_values, row_scales = quantize_rows(tl.load(x + offsets, mask, 0.0), values.dtype.element_ty)
    tl.store(values + offsets, row_values, mask)
    tl.store(scales + rows, row_scales, rows < num_rows)


def new_fp8_rows(num_tokens: int, size: int, device: torch.device) -> Fp8Rows:
    values = torch.empty(num_tokens, size, dtype=FP8, device=device)
    return Fp8Rows(values, torch.empty(num_tokens, dtype=torch.float32, device=device))


def warps_for_row(padded_size: int) -> int:
    """For a kernel in which one program holds a whole row."""
    return min(max(padded_size // 512, 1), 32)


def quantize(x: Tensor) -> Fp8Rows:
    num_tokens, size = x.shape
    padded_size = triton.next_power_of_2(size)
    out = new_fp8_rows(num_tokens, size, x.device)
    row_tile = max(1, MIN_TILE_ELEMENTS // padded_size)
    _quantize[(triton.cdiv(num_tokens, row_tile),)](
        x, as_argument(out.values), out.scales, num_tokens, size, padded_size, row_tile,
        num_warps=warps_for_row(row_tile * padded_size), launch_pdl=can_overlap(x.device),
    )  # fmt: skip
    return out
