"""Reads a matrix in the format in which the checkpoint stores it.

A matrix may merge several of the checkpoint's tensors, and each may have a format of its own.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from p2pkv.models.layers.matrix import Matrix, MatrixPart
from p2pkv.models.loading.stored import FLOAT_TYPES, Piece, StoredTensor, StoredTensors, cut_into_pieces
from p2pkv.models.quantization import FP8_BLOCK, MIN_GROUP
from p2pkv.models.shards import ShardRange, WeightShard, full_shape_of, slices_of
from p2pkv.ops import mxfp4
from p2pkv.ops.quantized import FP8, MIN_SCALE, QuantizedWeight, Weight
from p2pkv.protocol.errors import SetupError

FP8_TYPE = "F8_E4M3"
# What follows a weight's name in its scale's. In spite of the first one's name, both multiply.
_SCALE_SUFFIXES = "_scale_inv", "_scale"
# A checkpoint may store each expert by itself. These are the modules that a fused tensor's rows then lie in.
_EXPERT_MODULES = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}


class _Source(NamedTuple):
    """This rank's shard of one stored tensor."""

    name: str
    ranges: tuple[ShardRange, ...]  # as in `MatrixPart`
    place: tuple[int | slice, ...]  # what selects it from the matrix
    is_stored_by_columns: bool = False


def find_matrix(matrix: Matrix, module: str, stored: StoredTensors) -> "StoredMatrix":
    sources = [source for part in matrix.parts for source in _sources_of(part, module, stored)]
    if f"{sources[0].name}_blocks" in stored:
        return _Mxfp4Matrix(matrix, sources, stored)
    return _FloatMatrix(matrix, sources, stored)


def _sources_of(part: MatrixPart, module: str, stored: StoredTensors) -> list[_Source]:
    name = f"{module}.{part.name}"
    experts_module, _, parameter = name.rpartition(".")
    modules = _EXPERT_MODULES.get(parameter)
    if name in stored or not modules or f"{experts_module}.0.down_proj.weight" not in stored:
        return [_Source(name, part.ranges, part.place, part.is_stored_by_columns)]
    experts, outputs, inputs = part.ranges
    module_rows = outputs.full_length // len(modules)
    module_index, first_row = divmod(outputs.start, module_rows)  # a part never spans the gate and `up`
    ranges = ShardRange(first_row, first_row + outputs.length, module_rows), inputs
    return [
        _Source(
            f"{experts_module}.{experts.start + index}.{modules[module_index]}.weight",
            ranges,
            (index, part.rows),
        )
        for index in range(experts.length)
    ]


class StoredMatrix(ABC):
    """One matrix on its way from the files. It takes memory only from `start_reading` to `finish_reading`."""

    def __init__(self, matrix: Matrix, sources: list[_Source], stored: StoredTensors) -> None:
        self._matrix = matrix
        self._sources = sources
        self._stored = stored

    @abstractmethod
    def tensor_names(self) -> list[str]:
        """Those that this rank reads. The other methods need them all to exist."""

    @abstractmethod
    def start_reading(self, device: torch.device) -> Iterator[Piece]: ...

    @abstractmethod
    def finish_reading(self) -> Weight:
        """Call this once all the pieces are read."""

    def _check_cut(self) -> None:
        """`check_split` finds this earlier, unless the config does not say that the weights are quantized."""
        inputs = self._matrix.inputs
        if inputs.length < inputs.full_length and inputs.length % MIN_GROUP:
            raise SetupError(
                f"--tensor-parallel-size leaves a rank {inputs.length} inputs of {self._sources[0].name}, "
                f"whose scales need a multiple of {MIN_GROUP}"
            )


class _FloatMatrix(StoredMatrix):
    """Each tensor is unquantized or in fp8. If they differ, the values are kept in the model's type."""

    def tensor_names(self) -> list[str]:
        fp8_names = [source.name for source in self._sources if self._is_fp8(source)]
        return [source.name for source in self._sources] + list(map(self._scale_name, fp8_names))

    def start_reading(self, device: torch.device) -> Iterator[Piece]:
        dtype = FP8 if all(map(self._is_fp8, self._sources)) else self._matrix.dtype
        self._values = torch.empty(self._matrix.shape, dtype=dtype, device=device)
        for source in self._sources:
            shard = WeightShard(source.name, self._values[source.place], source.ranges)
            if source.is_stored_by_columns:
                shard = shard.transposed()
            tensor = self._stored[source.name]
            tensor.check(full_shape_of(shard.ranges), (*FLOAT_TYPES, FP8_TYPE))
            yield from cut_into_pieces(tensor, slices_of(shard.ranges), shard.tensor)

    def finish_reading(self) -> Weight:
        values = self._values
        del self._values
        grids = [(source, self._read_scales(source)) for source in self._sources if self._is_fp8(source)]
        if not grids:
            return values
        inputs = self._matrix.inputs
        has_blocks = any(grid.shape[-1] > 1 for _, grid in grids)
        if has_blocks:
            self._check_cut()
        group_size = group_size_for(inputs, has_blocks)
        scales = torch.ones(*values.shape[:-1], -(-inputs.length // group_size))
        for source, grid in grids:
            rows, columns = places_in_grid(source.ranges, grid.shape, group_size)
            scales[source.place] = grid[slices_of(source.ranges)[:-2]][..., rows[:, None], columns]
        return QuantizedWeight(
            values=values,
            scales=scales.clamp_(min=MIN_SCALE).to(values.device).mT.contiguous(),
            num_inputs=inputs.length,
            group_size=group_size,
            dtype=self._matrix.dtype,
        )

    def _is_fp8(self, source: _Source) -> bool:
        return source.name in self._stored and self._stored[source.name].element_type == FP8_TYPE

    def _scale_name(self, name: str) -> str:
        for suffix in _SCALE_SUFFIXES:
            if name + suffix in self._stored:
                return name + suffix
        stored_name = self._stored[name].name
        raise SetupError(f"{stored_name} is stored in fp8, but the checkpoint has no {stored_name}_scale")

    def _read_scales(self, source: _Source) -> Tensor:
        """[experts if the tensor has any, rows, columns]. A scale is for a whole side, a block, or a row."""
        tensor = self._stored[self._scale_name(source.name)]
        grid = tensor.read_scales()
        *experts, num_outputs, num_inputs = full_shape_of(source.ranges)
        if grid.numel() == 1:
            grid = grid.reshape(()).expand(*experts, 1, 1)
        elif grid.dim() < len(source.ranges):
            grid = grid.view(*grid.shape, *[1] * (len(source.ranges) - grid.dim()))
        elif source.is_stored_by_columns:
            grid = grid.mT
        *grid_experts, num_rows, num_columns = grid.shape
        rows_fit = num_rows in (1, num_outputs, -(-num_outputs // FP8_BLOCK))
        if grid_experts != experts or not rows_fit or num_columns not in (1, -(-num_inputs // FP8_BLOCK)):
            raise SetupError(
                f"{tensor.name} has shape {tensor.shape}, which is not a scale for each tensor, channel or "
                f"block of {FP8_BLOCK} x {FP8_BLOCK} of a weight of shape {full_shape_of(source.ranges)}"
            )
        return grid


def group_size_for(inputs: ShardRange, has_blocks: bool) -> int:
    """If a rank's inputs begin inside a block, it gets smaller groups, and repeats each block's scale."""
    return math.gcd(FP8_BLOCK, inputs.start) if has_blocks else inputs.length


def places_in_grid(
    ranges: tuple[ShardRange, ...], grid_shape: tuple[int, ...], group_size: int
) -> tuple[Tensor, Tensor]:
    """In a whole tensor's grid of scales: the row for each of a shard's outputs, and each group's column."""
    *_, outputs, inputs = ranges
    *_, num_rows, num_columns = grid_shape
    rows = torch.arange(outputs.start, outputs.stop)
    if num_rows < outputs.full_length:
        rows = (rows // FP8_BLOCK).clamp(max=num_rows - 1)
    columns = torch.arange(inputs.start, inputs.stop, group_size) // FP8_BLOCK
    return rows, columns.clamp(max=num_columns - 1)


class _Mxfp4Matrix(StoredMatrix):
    """Both of its tensors have the outputs before the inputs, even where the unquantized one does not."""

    def tensor_names(self) -> list[str]:
        return [source.name + suffix for source in self._sources for suffix in ("_blocks", "_scales")]

    def start_reading(self, device: torch.device) -> Iterator[Piece]:
        self._check_cut()
        *others, num_inputs = self._matrix.shape
        bytes_per_group = mxfp4.GROUP // 2
        self._exponents = torch.empty(*others, num_inputs // mxfp4.GROUP, dtype=torch.uint8, device=device)
        self._blocks = self._exponents.new_empty(*self._exponents.shape, bytes_per_group)
        for source in self._sources:
            *outer_shape, full_inputs = full_shape_of(source.ranges)
            *outer_slices, inputs = slices_of(source.ranges)
            shape = [*outer_shape, -(-full_inputs // mxfp4.GROUP)]
            slices = *outer_slices, slice(inputs.start // mxfp4.GROUP, inputs.stop // mxfp4.GROUP)
            blocks, exponents = self._tensors_of(source)
            blocks.check([*shape, bytes_per_group], ("U8",))
            exponents.check(shape, ("U8",))
            yield from cut_into_pieces(
                blocks, (*slices, slice(0, bytes_per_group)), self._blocks[source.place]
            )
            yield from cut_into_pieces(exponents, slices, self._exponents[source.place])

    def finish_reading(self) -> Weight:
        if (largest := int(self._exponents.max())) > mxfp4.MAX_EXPONENT:
            _, exponents = self._tensors_of(self._sources[0])
            raise SetupError(
                f"{exponents.name} holds the exponent {largest}, and the limit is {mxfp4.MAX_EXPONENT}"
            )
        weight = mxfp4_weight(self._blocks, self._exponents, self._matrix.dtype)
        del self._blocks, self._exponents
        return weight

    def _tensors_of(self, source: _Source) -> tuple[StoredTensor, StoredTensor]:
        return self._stored[f"{source.name}_blocks"], self._stored[f"{source.name}_scales"]


def mxfp4_weight(blocks: Tensor, exponents: Tensor, dtype: torch.dtype) -> QuantizedWeight:
    values, scales = mxfp4.interleave(blocks, exponents)
    return QuantizedWeight(
        values=values,
        scales=scales.mT.contiguous(),
        num_inputs=exponents.shape[-1] * mxfp4.GROUP,
        group_size=mxfp4.TILE,
        dtype=dtype,
    )
