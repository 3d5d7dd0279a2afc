"""The MLP. Ranks divide its intermediate size."""

from torch import Tensor

from p2pkv.models.layers.linear import Linear
from p2pkv.models.layers.settings import LayerSettings
from p2pkv.models.layers.sublayer import LayerCache, Sublayer
from p2pkv.models.shards import ShardRange, end_to_end
from p2pkv.models.sublayer_configs import MlpConfig
from p2pkv.ops.quantized import ProductInput


class Mlp(Sublayer):
    def __init__(self, settings: LayerSettings, config: MlpConfig) -> None:
        super().__init__(config)
        self._ops = settings.ops
        self._activation = config.activation
        hidden = ShardRange.unsplit(settings.hidden_size)
        local = settings.local_range(config.intermediate_size)
        if not config.activation.has_gate:
            outputs = [(config.up_name, local)]
        elif config.gate_name == config.up_name:
            outputs = [(config.up_name, each) for each in end_to_end([local, local])]
        else:
            outputs = [(config.gate_name, local), (config.up_name, local)]
        self._gate_up_proj = Linear(settings, hidden, outputs, config.bias)
        self._down_proj = Linear(settings, local, [(config.down_name, hidden)], config.bias)
        self.linears = self._gate_up_proj, self._down_proj

    def forward(self, x: ProductInput, cache: LayerCache | None) -> Tensor:
        ops = self._ops
        activate = ops.activate_to_fp8 if self._down_proj.takes_fp8 else ops.activate
        return self._down_proj(activate(self._gate_up_proj(x), self._activation))
