"""The Mamba2 mixer: a short causal convolution, a selective scan, and a gated norm."""

import torch
import torch.nn.functional as F
from torch import Tensor

from p2pkv.models.layers.linear import Linear
from p2pkv.models.layers.recurrent import RecurrentMixer
from p2pkv.models.layers.settings import LayerSettings
from p2pkv.models.layers.sublayer import LayerCache
from p2pkv.models.shards import ShardRange, WeightShard, end_to_end
from p2pkv.models.sublayer_configs import MambaConfig
from p2pkv.ops.metadata import ScanParameters
from p2pkv.ops.quantized import ProductInput


class MambaMixer(RecurrentMixer):
    def __init__(self, settings: LayerSettings, config: MambaConfig) -> None:
        super().__init__(settings, config)
        self._config = config
        self._tp_group = settings.tp_group
        heads = self._local_heads
        self._width = heads.scaled(config.head_dim)

        hidden = ShardRange.unsplit(settings.hidden_size)
        self._in_proj_sizes = [self._width.length, self._num_channels, heads.length]  # gate, xbc, dt
        projected = [("in_proj", each) for each in end_to_end([self._width, *self._channels, heads])]
        self._in_proj = Linear(settings, hidden, projected, config.projection_bias)
        self._out_proj = Linear(settings, self._width, [("out_proj", hidden)], config.projection_bias)
        self.linears = self._in_proj, self._out_proj

        self._scan_parameters = ScanParameters(
            dt_bias=self._dt_bias,
            a_log=self._a_log,
            d=settings.new_weight(heads.length),
            dt_limits=config.dt_limits,
        )
        self._gated_norm_weight = settings.new_weight(self._width.length)

    def forward(self, x: ProductInput, cache: LayerCache | None) -> Tensor:
        gate, xbc, dt = self._in_proj(x).split(self._in_proj_sizes, dim=1)
        xbc, ssm_states, metadata = self._convolve(xbc, cache)
        y = self._ops.selective_scan(xbc, dt, self._scan_parameters, ssm_states, metadata)
        if self._tp_group.size > self._config.num_groups:
            return self._out_proj(self._gated_norm_across_ranks(y, gate, metadata.positions))
        num_groups = self._local_groups.length
        y = self._ops.gated_rms_norm(
            y, gate, self._gated_norm_weight, num_groups, self._norm_eps, metadata.positions
        )
        return self._out_proj(y)

    def _gated_norm_across_ranks(self, y: Tensor, gate: Tensor, positions: Tensor) -> Tensor:
        """This rank has only a part of its group, so the group's ranks add up their squares."""
        num_groups = self._config.num_groups
        group = self._local_groups.start
        gated = (y.float() * F.silu(gate.float())).masked_fill_(positions[:, None] < 0, 0)
        squares = gated.new_zeros(len(gated), num_groups)
        squares[:, group] = gated.square().sum(1)
        mean_square = self._tp_group.all_reduce(squares)[:, group, None] * (
            num_groups / self._width.full_length
        )
        return self._gated_norm_weight * (gated * torch.rsqrt(mean_square + self._norm_eps)).to(y.dtype)

    def _other_shards(self) -> list[WeightShard]:
        return [
            *super()._other_shards(),
            WeightShard("D", self._scan_parameters.d, (self._local_heads,)),
            WeightShard("norm.weight", self._gated_norm_weight, (self._width,)),
        ]
