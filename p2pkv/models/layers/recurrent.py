"""What the recurrent mixers share: a short causal convolution, and a sequence's state.

The state has a matrix for each head, and after those the convolution's last inputs. Ranks divide the heads,
and each rank convolves only the channels that its heads read.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from p2pkv.models.layers.settings import LayerSettings
from p2pkv.models.layers.sublayer import LayerCache, Sublayer
from p2pkv.models.shards import ShardRange, WeightShard, end_to_end
from p2pkv.models.sublayer_configs import RecurrentConfig
from p2pkv.ops.metadata import RecurrentMetadata
from p2pkv.protocol.cache_specs import RecurrentStateSpec


class Convolved(NamedTuple):
    channels: Tensor  # [tokens, channels]
    matrix_states: Tensor  # [slots, heads, head_dim, state_size], which the mixer has yet to update
    metadata: RecurrentMetadata


class RecurrentMixer(Sublayer):
    def __init__(self, settings: LayerSettings, config: RecurrentConfig) -> None:
        super().__init__(config)
        self._ops = settings.ops
        self._norm_eps = settings.norm_eps
        # The state is in float32, because it accumulates the rounding errors of every token.
        self.cache_spec = RecurrentStateSpec(dtype="float32", sections=config.state_sections)
        self._local_heads = settings.local_range(config.num_heads)
        self._local_groups = settings.local_range(config.num_groups)
        # This rank's share of each kind of channel.
        self._channels = [
            settings.local_range(each.num_heads).scaled(each.head_size) for each in config.conv_sections
        ]
        self._num_channels = sum(each.length for each in self._channels)
        self._matrix_shape = torch.Size((self._local_heads.length, config.head_dim, config.state_size))
        self._conv_shape = torch.Size((config.conv_kernel - 1, self._num_channels))
        self._conv_weight = settings.new_weight(self._num_channels, 1, config.conv_kernel)
        self._conv_bias = settings.new_weight(self._num_channels) if config.conv_bias else None
        # These two go into exponents, where 16 bits would change how long a head remembers.
        self._dt_bias = torch.empty(self._local_heads.length, dtype=torch.float32, device=settings.device)
        self._a_log = torch.empty_like(self._dt_bias)

    def _convolve(self, channels: Tensor, cache: LayerCache | None) -> Convolved:
        assert cache
        metadata = cache.metadata
        assert isinstance(metadata, RecurrentMetadata)
        slots = cache.tensor.flatten(1)  # a slot may end in padding
        conv_start = self._matrix_shape.numel()
        matrix_states = slots[:, :conv_start].unflatten(1, self._matrix_shape)
        conv_states = slots.narrow(1, conv_start, self._conv_shape.numel()).unflatten(1, self._conv_shape)
        channels = self._ops.causal_conv1d(
            channels, self._conv_weight, self._conv_bias, conv_states, metadata
        )
        return Convolved(channels, matrix_states, metadata)

    def _other_shards(self) -> list[WeightShard]:
        shards = [
            WeightShard("dt_bias", self._dt_bias, (self._local_heads,)),
            WeightShard("A_log", self._a_log, (self._local_heads,)),
        ]
        lengths = [each.length for each in self._channels]
        for name, tensor in ("conv1d.weight", self._conv_weight), ("conv1d.bias", self._conv_bias):
            if tensor is not None:
                other_ranges = [ShardRange.unsplit(length) for length in tensor.shape[1:]]
                for channels, part in zip(end_to_end(self._channels), tensor.split(lengths), strict=True):
                    shards.append(WeightShard(name, part, (channels, *other_ranges)))
        return shards
