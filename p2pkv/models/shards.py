"""Which part of each weight a rank holds.

A sublayer's first product is split by its outputs and its second by its inputs, so the ranks meet once in
each sublayer, to add up their results. The vocabulary is split too.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from p2pkv.models.config import ModelConfig
from p2pkv.protocol.errors import SetupError


class ShardRange(NamedTuple):
    """`start` to `stop` of a dimension of length `whole`."""

    start: int
    stop: int
    whole: int

    @classmethod
    def all(cls, length: int) -> "ShardRange":
        return cls(0, length, length)

    @classmethod
    def share(cls, length: int, rank: int, size: int) -> "ShardRange":
        """With more ranks than there is to share, as with KV heads, neighbours hold the same one."""
        start = rank * length // size
        return cls(start, max(start + 1, (rank + 1) * length // size), length)

    @property
    def length(self) -> int:
        return self.stop - self.start

    def times(self, factor: int) -> "ShardRange":
        return ShardRange(*(factor * each for each in self))


class WeightShard(NamedTuple):
    """The memory that some of a checkpoint's tensor fills, with a cut for each dimension."""

    name: str
    tensor: Tensor
    cuts: tuple[ShardRange, ...]

    @classmethod
    def all(cls, name: str, tensor: Tensor) -> "WeightShard":
        return cls(name, tensor, tuple(map(ShardRange.all, tensor.shape)))

    @property
    def whole_shape(self) -> list[int]:
        return [cut.whole for cut in self.cuts]

    def outward(self, index: Tensor) -> Tensor:
        """From flat places in this part to those in the whole tensor."""
        if self.tensor.numel() == math.prod(self.whole_shape):
            return index
        places, stride = 0 * index, 1
        for cut in reversed(self.cuts):
            places += (index % cut.length + cut.start) * stride
            index, stride = index // cut.length, stride * cut.whole
        return places

    def inward(self, places: NDArray[np.int64]) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
        """Which flat places of the whole tensor lie in this part, and where."""
        starts, stops, _ = np.array(self.cuts).T[..., None]
        at = np.array(np.unravel_index(places, self.whole_shape))
        inside = ((starts <= at) & (at < stops)).all(0)
        return inside, np.asarray(np.ravel_multi_index(tuple((at - starts)[:, inside]), self.tensor.shape))


def check_split(config: ModelConfig, size: int) -> None:
    def refuse(why: str) -> SetupError:
        return SetupError(f"--tensor-parallel-size {size} cannot split this model: {why}")

    if size == 1:
        return
    if config.mamba or not (attention := config.attention):
        raise refuse("Mamba2 layers run on one rank only")
    for name, count in ("num_attention_heads", attention.heads), ("MLP's width", config.intermediate_size):
        if count % size:
            raise refuse(f"it does not divide the {name}, {count}")
    if attention.kv_heads % size and size % attention.kv_heads:
        raise refuse(f"it must divide num_key_value_heads, {attention.kv_heads}, or be a multiple of it")
