"""Made-up weights, for `--load-format dummy`."""

import math

import torch

from p2pkv.models.layers.vocabulary import LM_HEAD_WEIGHT
from p2pkv.models.shards import WeightShard
from p2pkv.ops.noise import key_of, uniform

# Dummy matrices that merely preserve variance spread attention so evenly that the prompt hardly matters.
# These gains sharpen it, and are small enough that rounding errors do not grow through the layers.
_DUMMY_MATRIX_GAINS = {"q_proj.weight": 1.4, "k_proj.weight": 1.4, LM_HEAD_WEIGHT: 3.0}
# The mean and the standard deviation of dummy vectors, by how their names end. With this `A_log`, a
# recurrent head remembers between a few tokens and thousands.
_DUMMY_VECTORS = {"norm.weight": (1.0, 0.1), "norm_f.weight": (1.0, 0.1), "A_log": (-4.0, 2.0)}
_OTHER_DUMMY_VECTORS = (0.0, 0.1)


def fill_dummy(shard: WeightShard) -> None:
    """The values depend only on the full tensor's name and shape, so every worker gets the same ones."""
    mean, std = _dummy_distribution(shard)
    key = key_of(shard.name.encode())
    values = shard.tensor.contiguous()
    flat = values.view(-1)
    piece_size = 1 << 22 if flat.is_cuda else 1 << 16  # small enough for the processor's cache
    for start in range(0, len(flat), piece_size):
        stop = min(start + piece_size, len(flat))
        indexes = shard.to_full_indexes(torch.arange(start, stop, device=flat.device))
        flat[start:stop] = (uniform(key, indexes) - 0.5) * (std * math.sqrt(12)) + mean
    shard.tensor.copy_(values)


def _dummy_distribution(shard: WeightShard) -> tuple[float, float]:
    """The mean and the standard deviation of a dummy tensor's values."""
    if len(shard.ranges) > 1:
        module_and_parameter = ".".join(shard.name.split(".")[-2:])
        return 0.0, _DUMMY_MATRIX_GAINS.get(module_and_parameter, 1.0) / math.sqrt(
            shard.ranges[-1].full_length
        )
    for suffix, distribution in _DUMMY_VECTORS.items():
        if shard.name.endswith(suffix):
            return distribution
    return _OTHER_DUMMY_VECTORS
