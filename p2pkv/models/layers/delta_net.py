"""The gated delta net: a short causal convolution, the gated delta rule, and a gated norm."""

from torch import Tensor

from p2pkv.models.layers.linear import Linear
from p2pkv.models.layers.recurrent import RecurrentMixer
from p2pkv.models.layers.settings import LayerSettings
from p2pkv.models.layers.sublayer import LayerCache
from p2pkv.models.shards import ShardRange, WeightShard, end_to_end, interleaved
from p2pkv.models.sublayer_configs import DeltaNetConfig
from p2pkv.ops.metadata import DecayParameters
from p2pkv.ops.quantized import ProductInput, unquantized


class GatedDeltaNet(RecurrentMixer):
    """The projections give the queries, the keys, the values and the gate, and two numbers for each head.

    Checkpoints call the gate z. The number b sets how strongly a token writes, and a how much it forgets.
    """

    needs_unquantized_input = True  # for b and a

    def __init__(self, settings: LayerSettings, config: DeltaNetConfig) -> None:
        super().__init__(settings, config)
        heads = self._local_heads
        width = heads.scaled(config.head_dim)
        if config.is_stored_by_group:
            qkvz = [
                ("in_proj_qkvz", each) for each in interleaved([*self._channels, width], config.num_groups)
            ]
            ba = [("in_proj_ba", each) for each in interleaved([heads, heads], config.num_groups)]
        else:
            qkvz = [*(("in_proj_qkv", each) for each in end_to_end(self._channels)), ("in_proj_z", width)]
            ba = [("in_proj_b", heads), ("in_proj_a", heads)]
        hidden = ShardRange.unsplit(settings.hidden_size)
        self._qkvz_proj = Linear(settings, hidden, qkvz, bias=False)
        self._ba_proj = Linear(settings, hidden, ba, bias=False, kind="small")
        self._out_proj = Linear(settings, width, [("out_proj", hidden)], bias=False)
        self.linears = self._qkvz_proj, self._ba_proj, self._out_proj

        self._decay_parameters = DecayParameters(dt_bias=self._dt_bias, a_log=self._a_log)
        self._norm_weight = settings.new_weight(config.head_dim)  # the model's offset does not apply to it

    def forward(self, x: ProductInput, cache: LayerCache | None) -> Tensor:
        qkv, gate = self._qkvz_proj(x).tensor_split([self._num_channels], dim=1)
        ba = self._ba_proj(unquantized(x))
        qkv, states, metadata = self._convolve(qkv, cache)
        y = self._ops.gated_delta_rule(qkv, ba, self._decay_parameters, states, metadata)
        y = self._ops.rms_norm_then_gate(y, gate, self._norm_weight, self._norm_eps, metadata.positions)
        return self._out_proj(y)

    def _other_shards(self) -> list[WeightShard]:
        return [*super()._other_shards(), WeightShard.unsplit("norm.weight", self._norm_weight)]
