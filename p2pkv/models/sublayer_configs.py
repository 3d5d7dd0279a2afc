"""The kinds of sublayer that families build their models from, as plain data.

A sublayer is an RMS norm followed by attention, an MLP or a recurrent mixer. Its output is added to the
residual stream. Each config here has a class in `layers` that computes it. Module names are relative to
their layer, and `config` is always transformers' config object.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from p2pkv.protocol.errors import SetupError

MAX_CONV_KERNEL = 16
RECURRENT_SUBLAYER_KINDS = "Mamba2"  # as error messages list them


@dataclass(frozen=True, kw_only=True)
class SublayerConfig:
    is_recurrent: ClassVar[bool] = False

    name: str  # of the module that holds its weights
    norm_name: str  # of the RMS norm on its input

    def split_sizes(self) -> dict[str, int]:
        """The sizes that tensor-parallel ranks must divide evenly, under their names in error messages."""
        return {}


LayerConfig = tuple[SublayerConfig, ...]  # one layer's sublayers, in the order in which they run


@dataclass(frozen=True, kw_only=True)
class AttentionConfig(SublayerConfig):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rope_parameters: dict[str, Any] | None  # None if the model does not encode positions
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool  # whether each query head and key head goes through an RMS norm

    def split_sizes(self) -> dict[str, int]:
        return {"num_attention_heads": self.num_heads}


@dataclass(frozen=True, kw_only=True)
class MlpConfig(SublayerConfig):
    """SwiGLU. If `gate_name` equals `up_name`, one tensor holds both projections, with the gate first."""

    intermediate_size: int
    bias: bool = False
    gate_name: str = "gate_proj"
    up_name: str = "up_proj"
    down_name: str = "down_proj"

    def split_sizes(self) -> dict[str, int]:
        return {"MLP's width": self.intermediate_size}


@dataclass(frozen=True, kw_only=True)
class MambaConfig(SublayerConfig):
    is_recurrent = True

    num_heads: int
    head_dim: int
    num_groups: int  # the heads of a group share B and C
    state_size: int
    conv_kernel: int
    conv_bias: bool
    projection_bias: bool
    dt_limits: tuple[float, float]

    @property
    def intermediate_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def conv_dim(self) -> int:
        """The convolution's channels, which are x, B and C side by side."""
        return self.intermediate_size + 2 * self.num_groups * self.state_size


def layer_with_mlp(mixer: SublayerConfig, mlp: MlpConfig) -> LayerConfig:
    """The usual layer: attention or a recurrent mixer, and then an MLP unless its width is 0."""
    return (mixer, mlp) if mlp.intermediate_size else (mixer,)


def read_attention(
    config: Any,
    *,
    name: str,
    norm_name: str,
    qkv_bias: bool,
    output_bias: bool,
    qk_norm: bool = False,
    uses_rope: bool = True,
    scale: float | None = None,
) -> AttentionConfig:
    """Read the heads and the RoPE settings, which all families keep under the same keys."""
    rope_parameters = dict(config.rope_parameters) if uses_rope else None
    if config.num_attention_heads % config.num_key_value_heads:
        raise SetupError("num_attention_heads must be a multiple of num_key_value_heads")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return AttentionConfig(
        name=name,
        norm_name=norm_name,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        scale=scale or head_dim**-0.5,
        rope_parameters=rope_parameters,
        qkv_bias=bool(qkv_bias),
        output_bias=bool(output_bias),
        qk_norm=qk_norm,
    )


def read_mamba(
    config: Any,
    *,
    name: str,
    norm_name: str,
    num_heads_key: str,
    head_dim_key: str,
    num_groups_key: str,
    state_size_key: str,
    conv_kernel_key: str,
    conv_bias: bool,
    projection_bias: bool,
) -> MambaConfig:
    """Read a mixer's sizes. Families keep them under different keys, and an error names the key."""
    num_heads = read_positive(config, num_heads_key)
    head_dim = read_positive(config, head_dim_key)
    num_groups = read_positive(config, num_groups_key)
    state_size = read_positive(config, state_size_key)
    conv_kernel = read_positive(config, conv_kernel_key)
    if num_heads % num_groups:
        raise SetupError(f"{num_heads_key} must be a multiple of {num_groups_key}")
    if not 2 <= conv_kernel <= MAX_CONV_KERNEL:
        raise SetupError(f"{conv_kernel_key} must be from 2 to {MAX_CONV_KERNEL}, not {conv_kernel}")
    dt_limits = getattr(config, "time_step_limit", None) or (0, math.inf)
    if len(dt_limits) != 2 or not dt_limits[0] <= dt_limits[1]:
        raise SetupError(f"time_step_limit must be a lower and an upper bound, not {dt_limits}")
    dt_min, dt_max = dt_limits
    return MambaConfig(
        name=name,
        norm_name=norm_name,
        num_heads=num_heads,
        head_dim=head_dim,
        num_groups=num_groups,
        state_size=state_size,
        conv_kernel=conv_kernel,
        conv_bias=bool(conv_bias),
        projection_bias=bool(projection_bias),
        dt_limits=(float(dt_min), float(dt_max)),
    )


def read_positive(config: Any, key: str) -> Any:
    value = getattr(config, key)
    if not (isinstance(value, int | float) and 0 < value < math.inf):
        raise SetupError(f"{key} must be a positive number, not {value}")
    return value


def require_silu(activation: object) -> None:
    if activation != "silu":
        raise SetupError(f"the activation {activation} is not supported, only silu")


def require_full_attention(window: object, layer_types: object) -> None:
    """The arguments are values from `config.json`, which nothing has validated yet."""
    if window is not None:
        raise SetupError(f"sliding window attention is not supported (sliding_window is {window})")
    if layer_types is None:
        return
    if not isinstance(layer_types, list) or any(each != "full_attention" for each in layer_types):
        raise SetupError(f"layer_types must list only full_attention, and it is {layer_types}")
