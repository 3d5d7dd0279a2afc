"""Which part of each weight a tensor-parallel rank holds.

A sublayer's first linear layer is split by its outputs and its second by its inputs, so each sublayer needs
one all-reduce. The vocabulary is split too. Each expert is split like an MLP, unless expert parallelism gives
each rank some whole experts.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from p2pkv.models.config import ModelConfig
from p2pkv.models.quantization import MIN_GROUP
from p2pkv.protocol.cache_specs import STATE_ALIGNMENT
from p2pkv.protocol.control import MAX_RANKS
from p2pkv.protocol.errors import SetupError


class ShardRange(NamedTuple):
    """The indexes from `start` to `stop` of a dimension whose length is `full_length`."""

    start: int
    stop: int
    full_length: int

    @classmethod
    def unsplit(cls, length: int) -> "ShardRange":
        return cls(0, length, length)

    @classmethod
    def share(cls, length: int, rank: int, tp_size: int) -> "ShardRange":
        """One rank's share. If there are more ranks than items, neighbouring ranks hold the same item."""
        start = rank * length // tp_size
        stop = max(start + 1, (rank + 1) * length // tp_size)
        return cls(start, stop, length)

    @property
    def length(self) -> int:
        return self.stop - self.start

    def scaled(self, factor: int) -> "ShardRange":
        """The same range in a smaller unit, such as a range of heads in elements."""
        return ShardRange(self.start * factor, self.stop * factor, self.full_length * factor)


def full_shape_of(ranges: tuple[ShardRange, ...]) -> list[int]:
    return [each.full_length for each in ranges]


def slices_of(ranges: tuple[ShardRange, ...]) -> tuple[slice, ...]:
    """What selects a shard from the full tensor."""
    return tuple(slice(each.start, each.stop) for each in ranges)


def end_to_end(ranges: list[ShardRange]) -> list[ShardRange]:
    """The same ranges in one dimension, in which their own dimensions follow one another."""
    return interleaved(ranges, num_groups=1)


def interleaved(ranges: list[ShardRange], num_groups: int) -> list[ShardRange]:
    """The same ranges in one dimension of equal groups, each of which has a part of all their dimensions.

    The result has the first range's pieces, then the second's, and so on.
    """
    full_length = sum(each.full_length for each in ranges)
    pieces = []
    offset_in_group = 0
    for each in ranges:
        size = each.full_length // num_groups
        for group in range(each.start // size, -(-each.stop // size)):
            origin = group * (full_length // num_groups) + offset_in_group
            start = max(each.start - group * size, 0)
            stop = min(each.stop - group * size, size)
            pieces.append(ShardRange(origin + start, origin + stop, full_length))
        offset_in_group += size
    return pieces


class WeightShard(NamedTuple):
    """This rank's part of one of a checkpoint's tensors."""

    name: str  # of the tensor in the checkpoint
    tensor: Tensor  # the model's memory that the part is loaded into; it need not be contiguous
    ranges: tuple[ShardRange, ...]  # one for each dimension

    @classmethod
    def unsplit(cls, name: str, tensor: Tensor) -> "WeightShard":
        return cls(name, tensor, tuple(ShardRange.unsplit(length) for length in tensor.shape))

    @classmethod
    def empty(cls, name: str, like: Tensor, full_shape: tuple[int, ...]) -> "WeightShard":
        """For a tensor that only other ranks hold. All ranks list it, to compute the fingerprint together."""
        ranges = tuple(ShardRange(0, 0, length) for length in full_shape)
        return cls(name, like.new_empty([0] * len(ranges)), ranges)

    def transposed(self) -> "WeightShard":
        *others, rows, columns = self.ranges
        return WeightShard(self.name, self.tensor.mT, (*others, columns, rows))

    def within(self, module: str) -> "WeightShard":
        return self._replace(name=f"{module}.{self.name}")

    def to_full_indexes(self, local_indexes: Tensor) -> Tensor:
        """Convert flat indexes into this shard to flat indexes into the full tensor."""
        if self.tensor.numel() == math.prod(full_shape_of(self.ranges)):
            return local_indexes
        full_indexes = local_indexes.new_zeros(local_indexes.shape)
        stride = 1
        for shard_range in reversed(self.ranges):
            full_indexes += (local_indexes % shard_range.length + shard_range.start) * stride
            local_indexes = local_indexes // shard_range.length
            stride *= shard_range.full_length
        return full_indexes


def to_local_coordinates(
    ranges: tuple[ShardRange, ...], full_indexes: NDArray[np.int64]
) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
    """Which flat indexes into a full tensor lie in this shard of it, and the coordinates here of each."""
    starts = np.array([[each.start] for each in ranges])
    stops = np.array([[each.stop] for each in ranges])
    coordinates = np.array(np.unravel_index(full_indexes, full_shape_of(ranges)))  # [dimensions, indexes]
    is_local = np.asarray(((starts <= coordinates) & (coordinates < stops)).all(0))
    return is_local, (coordinates - starts)[:, is_local]


def check_split(config: ModelConfig, tp_size: int, expert_parallel: bool = False) -> None:
    """Raise `SetupError` if the model cannot be divided among this many ranks."""
    if expert_parallel and not config.has_experts:
        raise SetupError("--enable-expert-parallel is for models with experts, and this one has none")
    if tp_size > 1 and (reason := _split_error(config, tp_size, expert_parallel)):
        sizes = [
            size
            for size in range(1, MAX_RANKS + 1)
            if size == 1 or not _split_error(config, size, expert_parallel)
        ]
        hint = f"The sizes that work are {', '.join(map(str, sizes))}"
        if config.has_experts and not _split_error(config, tp_size, expert_parallel=True):
            hint += f", and {tp_size} works with --enable-expert-parallel"
        raise SetupError(f"--tensor-parallel-size {tp_size} cannot split this model: {reason}. {hint}.")


def _split_error(config: ModelConfig, tp_size: int, expert_parallel: bool) -> str | None:
    for sublayer in config.sublayers:
        for name, size in sublayer.split_sizes(expert_parallel).items():
            if size % tp_size:
                return f"it does not divide the {name}, {size}"
    for sublayer in config.sublayers:
        for name, size in sublayer.shared_sizes().items():
            if size % tp_size and tp_size % size:
                return f"it must divide {name}, {size}, or be a multiple of it"
        if any(section.head_size % STATE_ALIGNMENT for section in sublayer.state_sections):
            return f"a recurrent state is divided only if its heads' sizes are multiples of {STATE_ALIGNMENT}"
        for kind, size in sublayer.split_inputs(expert_parallel).items():
            scaling = config.quantization.scaling_of(kind) if config.quantization else None
            if scaling in ("block", "mxfp4") and size // tp_size % MIN_GROUP:
                return (
                    f"a rank would get {size // tp_size} of a quantized matrix's {size} inputs, and its "
                    f"scales need a multiple of {MIN_GROUP}"
                )
    return None
