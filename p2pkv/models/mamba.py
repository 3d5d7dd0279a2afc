"""The Mamba2 mixer: a short causal convolution, a selective state space, and a gated norm.

A sequence's state in one layer is each head's matrix, then the convolution's last inputs.
"""

from torch import Tensor

from p2pkv.models.config import MambaConfig, ModelConfig
from p2pkv.models.families import NAMES
from p2pkv.models.shards import ShardRange
from p2pkv.models.sublayers import Allocate, LayerCache, Projection, Sublayer
from p2pkv.ops.batch import Dynamics
from p2pkv.protocol.cache_specs import RecurrentStateSpec


def _state_words(shape: MambaConfig) -> tuple[int, int]:
    return shape.inner * shape.state_size, (shape.taps - 1) * shape.channels


class Mamba(Sublayer):
    def __init__(self, new: Allocate, config: ModelConfig, layer: int) -> None:
        names, hidden = NAMES[config.family], ShardRange.all(config.hidden_size)
        super().__init__(new, config, layer, names.mixer_norm)
        assert config.mamba
        self._shape = shape = config.mamba
        # In float32, because a state accumulates the rounding errors of every token.
        num_elements = sum(_state_words(shape))
        self.cache_spec = RecurrentStateSpec(dtype="float32", num_heads=1, num_elements=num_elements)
        self._widths = [shape.inner, shape.channels, shape.heads]
        self._input = Projection(
            new, hidden, shape.bias, (f"{names.mamba}.in_proj", ShardRange.all(sum(self._widths)))
        )
        self._output = Projection(
            new, ShardRange.all(shape.inner), shape.bias, (f"{names.mamba}.out_proj", hidden)
        )
        self.projections = self._input, self._output
        self._taps = new(shape.channels, 1, shape.taps)
        self._conv_bias = new(shape.channels) if shape.conv_bias else None
        self._dynamics = Dynamics(new(shape.heads), new(shape.heads), new(shape.heads), shape.dt_limits)
        self._gate_norm = new(shape.inner)
        weights = {
            "conv1d.weight": self._taps,
            "conv1d.bias": self._conv_bias,
            "dt_bias": self._dynamics.dt_bias,
            "A_log": self._dynamics.log_decay,
            "D": self._dynamics.skip,
            "norm.weight": self._gate_norm,
        }
        self._others |= {f"{names.mamba}.{name}": each for name, each in weights.items() if each is not None}

    def __call__(self, x: Tensor, cache: LayerCache | None) -> Tensor:
        assert cache
        ops, shape = self._ops, self._shape
        matrices, windows = self._views(cache.tensor.flatten(1))
        gate, xbc, dt = self._input(x).split(self._widths, dim=1)
        xbc = ops.convolve(xbc, self._taps, self._conv_bias, windows, cache.batch)
        y = ops.scan(xbc, dt, self._dynamics, matrices, cache.batch)
        return self._output(ops.gated_rms_norm(y, gate, self._gate_norm, shape.groups, self._eps))

    def _views(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        shape, (matrix, window) = self._shape, _state_words(self._shape)
        return (
            slots[:, :matrix].view(-1, shape.heads, shape.head_dim, shape.state_size),
            slots[:, matrix : matrix + window].view(-1, shape.taps - 1, shape.channels),
        )
