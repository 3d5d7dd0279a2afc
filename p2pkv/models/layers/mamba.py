"""The Mamba2 mixer: a short causal convolution, a selective scan, and a gated norm.

A sequence's state in one mixer has two parts. The SSM state is a matrix for each head, and the conv state
after it holds the convolution's last inputs.
"""

from torch import Tensor

from p2pkv.models.layers.linear import Linear
from p2pkv.models.layers.settings import LayerSettings
from p2pkv.models.layers.sublayer import LayerCache, Sublayer
from p2pkv.models.shards import ShardRange, WeightShard
from p2pkv.models.sublayer_configs import MambaConfig
from p2pkv.ops.metadata import RecurrentMetadata, ScanParameters
from p2pkv.ops.quantized import ProductInput
from p2pkv.protocol.cache_specs import RecurrentStateSpec


class MambaMixer(Sublayer):
    def __init__(self, settings: LayerSettings, config: MambaConfig) -> None:
        super().__init__(config)
        self._ops = settings.ops
        self._norm_eps = settings.norm_eps
        self._config = config
        self._ssm_state_elements = config.intermediate_size * config.state_size
        self._state_elements = self._ssm_state_elements + (config.conv_kernel - 1) * config.conv_dim
        # The state is in float32, because it accumulates the rounding errors of every token.
        self.cache_spec = RecurrentStateSpec(dtype="float32", num_heads=1, num_elements=self._state_elements)

        self._in_proj_sizes = [config.intermediate_size, config.conv_dim, config.num_heads]  # gate, xbc, dt
        hidden = ShardRange.unsplit(settings.hidden_size)
        projected = ShardRange.unsplit(sum(self._in_proj_sizes))
        intermediate = ShardRange.unsplit(config.intermediate_size)
        self._in_proj = Linear(settings, hidden, [("in_proj", projected)], config.projection_bias)
        self._out_proj = Linear(settings, intermediate, [("out_proj", hidden)], config.projection_bias)
        self.linears = self._in_proj, self._out_proj

        self._conv_weight = settings.new_weight(config.conv_dim, 1, config.conv_kernel)
        self._conv_bias = settings.new_weight(config.conv_dim) if config.conv_bias else None
        self._scan_parameters = ScanParameters(
            dt_bias=settings.new_weight(config.num_heads),
            a_log=settings.new_weight(config.num_heads),
            d=settings.new_weight(config.num_heads),
            dt_limits=config.dt_limits,
        )
        self._gated_norm_weight = settings.new_weight(config.intermediate_size)

    def forward(self, x: ProductInput, cache: LayerCache | None) -> Tensor:
        assert cache
        metadata = cache.metadata
        assert isinstance(metadata, RecurrentMetadata)
        ops = self._ops
        ssm_states, conv_states = self._split_states(cache.tensor.flatten(1))
        gate, xbc, dt = self._in_proj(x).split(self._in_proj_sizes, dim=1)
        xbc = ops.causal_conv1d(xbc, self._conv_weight, self._conv_bias, conv_states, metadata)
        y = ops.selective_scan(xbc, dt, self._scan_parameters, ssm_states, metadata)
        y = ops.gated_rms_norm(y, gate, self._gated_norm_weight, self._config.num_groups, self._norm_eps)
        return self._out_proj(y)

    def _split_states(self, state_slots: Tensor) -> tuple[Tensor, Tensor]:
        """Views of all state slots' SSM states and conv states. A slot may end in padding."""
        config = self._config
        ssm_states = state_slots[:, : self._ssm_state_elements]
        conv_states = state_slots[:, self._ssm_state_elements : self._state_elements]
        return (
            ssm_states.view(-1, config.num_heads, config.head_dim, config.state_size),
            conv_states.view(-1, config.conv_kernel - 1, config.conv_dim),
        )

    def _other_shards(self) -> list[WeightShard]:
        weights = {
            "conv1d.weight": self._conv_weight,
            "conv1d.bias": self._conv_bias,
            "dt_bias": self._scan_parameters.dt_bias,
            "A_log": self._scan_parameters.a_log,
            "D": self._scan_parameters.d,
            "norm.weight": self._gated_norm_weight,
        }
        return [WeightShard.unsplit(name, tensor) for name, tensor in weights.items() if tensor is not None]
