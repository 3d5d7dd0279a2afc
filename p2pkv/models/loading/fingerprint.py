"""A digest of a model's weights, by which a proxy notices a worker that has other ones."""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor

from p2pkv.models.layers.matrix import Matrix
from p2pkv.models.shards import ShardRange, WeightShard, to_local_coordinates
from p2pkv.ops.group import TensorParallelGroup
from p2pkv.ops.quantized import Weight

NUM_SAMPLES = 1024  # about this many values of each tensor


class Fingerprint:
    """Collects evenly spaced values of each tensor. The digest is the same at every tensor-parallel size."""

    def __init__(self) -> None:
        self._samples: dict[str, Tensor] = {}

    def add_shard(self, shard: WeightShard) -> None:
        is_local, coordinates = self._choose(shard.name, shard.ranges)
        if shard.tensor.numel():
            self._samples[shard.name][is_local] = shard.tensor[*coordinates].float().cpu()

    def add_matrix(self, matrix: Matrix, module: str, weight: Weight) -> None:
        for part in matrix.parts:
            name = f"{module}.{part.name}"
            is_local, coordinates = self._choose(name, part.ranges)
            *experts, outputs, inputs = coordinates
            index = *experts, torch.arange(weight.shape[-2])[part.rows][outputs]
            rows = weight[index] if isinstance(weight, Tensor) else weight.dequantize(*index)
            self._samples[name][is_local] = rows[torch.arange(len(inputs)), inputs].float().cpu()

    def digest(self, tp_group: TensorParallelGroup, device: torch.device) -> str:
        """All ranks call this together."""
        local_samples = torch.cat([self._samples[name] for name in sorted(self._samples)])
        all_samples = tp_group.all_reduce_max(local_samples.to(device))
        return hashlib.sha256(all_samples.cpu().numpy().tobytes()).hexdigest()[:16]

    def _choose(self, name: str, ranges: tuple[ShardRange, ...]) -> tuple[Tensor, Tensor]:
        """Which of a tensor's samples lie in this shard of it, and their coordinates there."""
        num_elements = math.prod(each.full_length for each in ranges)
        stride = (num_elements // NUM_SAMPLES) | 1  # odd, so that the samples fall in many columns
        full_indexes = np.arange(0, num_elements, stride)
        # A value that another rank holds stays -inf here, and the all-reduce fills it in.
        self._samples.setdefault(name, torch.full((len(full_indexes),), -torch.inf))
        is_local, coordinates = to_local_coordinates(ranges, full_indexes)
        return torch.from_numpy(is_local), torch.from_numpy(coordinates)
