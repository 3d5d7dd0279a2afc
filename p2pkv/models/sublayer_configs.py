"""The kinds of sublayer that families build their models from, as plain data.

A sublayer is an RMS norm followed by attention, an MLP, a mixture of experts or a recurrent mixer. Its output
is added to the residual stream. Each config here has a class in `layers` that computes it. Module names are
relative to their layer.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from p2pkv.models.quantization import MatrixKind
from p2pkv.ops.activation import SILU, Activation
from p2pkv.ops.routing import Routing

RECURRENT_SUBLAYER_KINDS = "Mamba2"  # as error messages list them


@dataclass(frozen=True, kw_only=True)
class SublayerConfig:
    is_recurrent: ClassVar[bool] = False

    name: str  # of the module that holds its weights
    norm_name: str  # of the RMS norm on its input
    output_norm_name: str | None = None  # of an RMS norm on its output, if it has one

    def split_sizes(self, expert_parallel: bool) -> dict[str, int]:
        """The sizes that tensor-parallel ranks must divide evenly, under their names in error messages."""
        return {}

    def split_inputs(self, expert_parallel: bool) -> dict[MatrixKind, int]:
        """The number of inputs of each matrix whose inputs the ranks divide."""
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
    window: int | None = None  # how many keys a token sees, including its own
    has_sinks: bool = False

    def split_sizes(self, expert_parallel: bool) -> dict[str, int]:
        return {"num_attention_heads": self.num_heads}

    def split_inputs(self, expert_parallel: bool) -> dict[MatrixKind, int]:
        return {"dense": self.num_heads * self.head_dim}


@dataclass(frozen=True, kw_only=True)
class MlpConfig(SublayerConfig):
    """A gated MLP. If `gate_name` equals `up_name`, one tensor holds both, with the gate first."""

    intermediate_size: int
    bias: bool = False
    activation: Activation = SILU
    gate_name: str = "gate_proj"
    up_name: str = "up_proj"
    down_name: str = "down_proj"

    def split_sizes(self, expert_parallel: bool) -> dict[str, int]:
        return {"MLP's width": self.intermediate_size}

    def split_inputs(self, expert_parallel: bool) -> dict[MatrixKind, int]:
        return {"dense": self.intermediate_size}


@dataclass(frozen=True, kw_only=True)
class MoeConfig(SublayerConfig):
    """A mixture of experts, each a gated MLP.

    Its module holds `experts.gate_up_proj` and `experts.down_proj`, whose first dimension is the expert.
    """

    routing: Routing
    intermediate_size: int  # of one expert
    router_name: str = "gate"
    router_bias: bool = False
    router_in_float32: bool = False
    selection_bias_name: str | None = None  # of a tensor in the router's module
    activation: Activation = SILU
    expert_bias: bool = False
    # Usually a stored matrix has a row for each output, and the gates come first. With this flag it has a
    # column for each output, and gate and up columns alternate.
    is_stored_by_columns: bool = False
    shared_expert: MlpConfig | None = None  # every token goes through it; its own norm is not used

    def split_sizes(self, expert_parallel: bool) -> dict[str, int]:
        sizes = {"experts' width": self.intermediate_size}
        if expert_parallel:
            sizes = {"number of experts": self.routing.num_experts}
        if self.shared_expert:
            sizes["shared expert's width"] = self.shared_expert.intermediate_size
        return sizes

    def split_inputs(self, expert_parallel: bool) -> dict[MatrixKind, int]:
        sizes = self.shared_expert.split_inputs(expert_parallel) if self.shared_expert else {}
        if not expert_parallel:
            sizes["experts"] = self.intermediate_size
        return sizes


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


def layer_with_mlp(mixer: SublayerConfig, mlp: MlpConfig | MoeConfig) -> LayerConfig:
    """The usual layer: attention or a recurrent mixer, and then an MLP unless its width is 0."""
    return (mixer, mlp) if mlp.intermediate_size else (mixer,)
