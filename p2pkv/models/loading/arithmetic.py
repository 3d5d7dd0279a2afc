"""Brings a matrix that has been read into the form that this device multiplies."""

import logging
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch
import torch.nn.functional as F
from torch import Tensor

from p2pkv.models.layers.matrix import Matrix
from p2pkv.models.loading.matrices import group_size_for, mxfp4_weight, places_in_grid
from p2pkv.models.quantization import FP8_BLOCK, Quantization, Scaling
from p2pkv.models.shards import full_shape_of, slices_of
from p2pkv.ops import mxfp4
from p2pkv.ops.backend import Ops
from p2pkv.ops.group import TensorParallelGroup
from p2pkv.ops.quantized import FP8, QuantizedWeight, Weight, scales_for, to_fp8

log = logging.getLogger(__name__)

ELEMENTS_AT_ONCE = 1 << 26  # conversions go through float32, so a large matrix takes several passes


class Arithmetic(Enum):
    """What a device does with quantized weights and KV."""

    FP8 = auto()  # it also quantizes what meets fp8: the inputs of weights, and the queries
    PACKED = auto()  # its kernels decode the weights, and the inputs stay unquantized
    UNPACKED = auto()  # the weights are decoded once, into the model's type

    @staticmethod
    def of(device: torch.device, dtype: torch.dtype) -> "Arithmetic":
        if device.type == "cpu" or dtype == torch.float32:
            return Arithmetic.UNPACKED
        capability = torch.cuda.get_device_capability(device)
        if capability < (8, 0):
            return Arithmetic.UNPACKED
        return Arithmetic.FP8 if capability >= (8, 9) else Arithmetic.PACKED


@dataclass(kw_only=True)
class MatrixConverter:
    """Owns the counts for the start-up log. All ranks must give it the same matrices in the same order."""

    ops: Ops
    tp_group: TensorParallelGroup
    arithmetic: Arithmetic
    quantization: Quantization | None
    quantizes_weights: bool  # or else each keeps the format in which it was stored

    def __post_init__(self) -> None:
        self._counts = Counter[str]()

    def convert(self, matrix: Matrix, weight: Weight) -> Weight:
        scaling = self.quantization.scaling_of(matrix.kind) if self.quantization else None
        if isinstance(weight, Tensor) and scaling and self.quantizes_weights:
            weight = (
                _to_mxfp4(weight) if scaling == "mxfp4" else _to_fp8(matrix, weight, scaling, self.tp_group)
            )
        if isinstance(weight, QuantizedWeight):
            weight = self._fit_to_device(matrix, weight)
        if isinstance(weight, Tensor) and matrix.kind in ("dense", "small"):
            return self.ops.pack(weight)
        return weight

    def log_formats(self) -> None:
        if self.quantization and not self._counts:
            log.warning(
                "the config has a quantization_config, but no matrix is stored quantized, so none runs "
                "quantized. Without that key, --quantization fp8 quantizes them."
            )
        for description, count in self._counts.items():
            log.info("%d matrices %s", count, description)

    def _fit_to_device(self, matrix: Matrix, weight: QuantizedWeight) -> Weight:
        name = "MXFP4" if weight.is_mxfp4 else "fp8"
        dtype = str(weight.dtype).removeprefix("torch.")
        is_mixed = not weight.is_mxfp4 and weight.values.dtype != FP8
        if is_mixed or matrix.kind in ("small", "per head"):
            self._counts[
                f"are small, used head by head or only partly in fp8, and run unquantized in {dtype}"
            ] += 1
            return _unpack(weight)
        if self.arithmetic is Arithmetic.UNPACKED:
            self._counts[
                f"in {name} are expanded to {dtype} and run with unquantized activations; they save memory "
                "and time only with a 16-bit dtype on a GPU from Ampere on"
            ] += 1
            return _unpack(weight)
        if weight.is_mxfp4 or (self.quantization and not self.quantization.quantizes_inputs):
            self._counts[f"in {name} run with unquantized activations, as their scheme says"] += 1
            return weight
        if self.arithmetic is Arithmetic.PACKED:
            self._counts["in fp8 run with unquantized activations, since this GPU has no fp8 arithmetic"] += 1
            return weight
        self._counts["in fp8 run with activations in fp8, which get a scale for each token"] += 1
        return replace(weight, takes_fp8=True)


def _slices(shape: tuple[int, ...]) -> Iterable[slice]:
    """Of the first dimension, each with about `ELEMENTS_AT_ONCE`."""
    step = max(1, ELEMENTS_AT_ONCE // math.prod(shape[1:]))
    return (slice(start, start + step) for start in range(0, shape[0], step))


def _unpack(weight: QuantizedWeight) -> Tensor:
    unpacked = weight.values.new_empty(weight.shape, dtype=weight.dtype)
    for some in _slices(weight.shape):
        unpacked[some] = weight.dequantize(some)
    return unpacked


def _to_mxfp4(weight: Tensor) -> QuantizedWeight:
    blocks, exponents = zip(*(mxfp4.quantize(weight[some]) for some in _slices(weight.shape)), strict=True)
    return mxfp4_weight(torch.cat(blocks), torch.cat(exponents), weight.dtype)


def _to_fp8(
    matrix: Matrix, weight: Tensor, scaling: Scaling, tp_group: TensorParallelGroup
) -> QuantizedWeight:
    """The ranks agree on each scale, so the result is the same at every tensor-parallel size."""
    num_inputs = matrix.inputs.length
    group_size = group_size_for(matrix.inputs, has_blocks=scaling == "block")
    padding = 0, -num_inputs % group_size
    largest = torch.cat(
        [
            F.pad(weight[some].abs(), padding).unflatten(-1, (-1, group_size)).amax(-1)
            for some in _slices(weight.shape)
        ]
    ).float()
    scales = torch.empty_like(largest)
    for name in dict.fromkeys(part.name for part in matrix.parts):
        parts = [part for part in matrix.parts if part.name == name]
        experts = parts[0].ranges[:-2]
        outputs, inputs = parts[0].ranges[-2:]
        grid_shape = {
            "tensor": (1, 1),
            "channel": (outputs.full_length, 1),
            "block": (-(-outputs.full_length // FP8_BLOCK), -(-inputs.full_length // FP8_BLOCK)),
        }[scaling]
        grid = largest.new_zeros(*full_shape_of(experts), math.prod(grid_shape))
        own_grid = grid[slices_of(experts)]
        places_of_parts = []
        for part in parts:
            rows, columns = places_in_grid(part.ranges, grid_shape, group_size)
            places = (rows[:, None] * grid_shape[1] + columns).to(weight.device)
            own_largest = largest[part.place].flatten(-2)
            own_grid.scatter_reduce_(-1, places.flatten().expand_as(own_largest), own_largest, "amax")
            places_of_parts.append(places)
        tp_group.all_reduce_max(grid)
        for part, places in zip(parts, places_of_parts, strict=True):
            scales[part.place] = scales_for(own_grid[..., places])

    values = torch.empty_like(weight, dtype=FP8)
    for some in _slices(weight.shape):
        values[some] = to_fp8(
            weight[some], scales[some].repeat_interleave(group_size, dim=-1)[..., :num_inputs]
        )
    return QuantizedWeight(
        values=values,
        scales=scales.mT.contiguous(),
        num_inputs=num_inputs,
        group_size=group_size,
        dtype=weight.dtype,
    )
