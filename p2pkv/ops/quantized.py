"""Quantized weights and activations, as the operations take them, and their conversions in plain torch.

fp8 is always e4m3, which has three bits of mantissa and no infinity. A number is its stored value times its
scale.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from p2pkv.ops import mxfp4

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MIN_SCALE = 1e-20  # in place of 0 for a row or a block of zeros, so that a scale can divide


class Fp8Rows(NamedTuple):
    """A product's input, with a scale for each token. So no token's scale depends on its batch."""

    values: Tensor  # fp8 [tokens, inputs]
    scales: Tensor  # float32 [tokens]
    unquantized: Tensor | None = None  # a norm may keep these too, such as for a router


ProductInput = Tensor | Fp8Rows


def unquantized(x: ProductInput) -> Tensor:
    if isinstance(x, Tensor):
        return x
    assert x.unquantized is not None
    return x.unquantized


@dataclass(frozen=True, kw_only=True)
class QuantizedWeight:
    """One matrix, or one for each expert. Each output has a scale for each group of its inputs.

    A checkpoint's scale for a whole tensor or a block is repeated for each of its outputs. So merged
    projections and a rank's shards need not line up with the blocks.
    """

    values: Tensor  # fp8 [..., outputs, inputs], or the codes of `mxfp4`
    scales: Tensor  # [..., groups, outputs]; float32, or a word of exponents for each tile of `mxfp4`
    num_inputs: int
    group_size: int
    dtype: torch.dtype  # of the products
    takes_fp8: bool = False  # whether its input is quantized too

    @property
    def is_mxfp4(self) -> bool:
        return self.values.dtype == torch.int16

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.values.shape[:-1], self.num_inputs))

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    def dequantize(self, *index: int | slice | Tensor) -> Tensor:
        """The numbers in float32, as `weight[index]`. The index may select experts and outputs."""
        values = self.values[index]
        scales = self.scales.mT[index]
        if self.is_mxfp4:
            return mxfp4.dequantize(values, scales)[..., : self.num_inputs]
        return values.float() * scales.repeat_interleave(self.group_size, dim=-1)[..., : self.num_inputs]


Weight = Tensor | QuantizedWeight


def takes_fp8(weight: Weight) -> bool:
    return isinstance(weight, QuantizedWeight) and weight.takes_fp8


def format_of(weight: Weight) -> Hashable:
    """Products with weights of one format run the same kernels."""
    if isinstance(weight, Tensor):
        return weight.shape, weight.dtype
    return weight.shape, weight.values.dtype, weight.group_size, weight.takes_fp8


def to_fp8(x: Tensor, scales: Tensor) -> Tensor:
    """torch's own cast would turn a value beyond the range into NaN."""
    return (x.float() * (1 / scales)).clamp(-FP8_MAX, FP8_MAX).to(FP8)


def scales_for(largest_magnitudes: Tensor) -> Tensor:
    return (largest_magnitudes.float() / FP8_MAX).clamp(min=MIN_SCALE)
