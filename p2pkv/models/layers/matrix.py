"""The weights of one matrix product. Their format is chosen while they load, and no sublayer knows it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from p2pkv.models.quantization import MatrixKind
from p2pkv.models.shards import ShardRange
from p2pkv.ops.quantized import Weight


class MatrixPart(NamedTuple):
    """This rank's shard of one of a checkpoint's tensors, which is some of a matrix's rows."""

    name: str  # relative to the matrix's module
    ranges: tuple[ShardRange, ...]  # of the experts if there are any, of the outputs, and of the inputs
    rows: slice
    is_stored_by_columns: bool = False  # whether the checkpoint has the inputs before the outputs

    @property
    def place(self) -> tuple[slice, ...]:
        """What selects it from the matrix."""
        return *[slice(None)] * (len(self.ranges) - 2), self.rows


@dataclass(eq=False)
class Matrix:
    """[outputs, inputs], or that for each expert. Only the loader sets `weight`."""

    kind: MatrixKind
    dtype: torch.dtype  # of the products
    parts: list[MatrixPart]
    weight: Weight = field(init=False)

    @property
    def inputs(self) -> ShardRange:
        return self.parts[0].ranges[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        experts = [each.length for each in self.parts[0].ranges[:-2]]
        return *experts, sum(part.ranges[-2].length for part in self.parts), self.inputs.length
