"""The kinds of sublayer that families build their models from, as plain data.

A sublayer is an RMS norm followed by attention, an MLP, a mixture of experts or a recurrent mixer. Its output
is added to the residual stream. Each config here has a class in `layers` that computes it. Module names are
relative to their layer.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from p2pkv.models.quantization import MatrixKind
from p2pkv.ops.activation import SILU, Activation
from p2pkv.ops.routing import Routing
from p2pkv.protocol.cache_specs import StateSection

RopeParameters = dict[str, Any] | None  # as transformers has them; None if positions are not encoded


@dataclass(frozen=True, kw_only=True)
class SublayerConfig:
    name: str  # of the module that holds its weights
    norm_name: str  # of the RMS norm on its input
    output_norm_name: str | None = None  # of an RMS norm on its output, if it has one

    @property
    def cached_head_size(self) -> int:
        """The elements that one head caches for each token, if it caches any."""
        return 0

    @property
    def state_sections(self) -> tuple[StateSection, ...]:
        """Those of its recurrent state, if it has one."""
        return ()

    def split_sizes(self, expert_parallel: bool) -> dict[str, int]:
        """The sizes that tensor-parallel ranks must divide evenly, under their names in error messages."""
        return {}

    def shared_sizes(self) -> dict[str, int]:
        """Those that may also be less than the number of ranks. Neighbours then hold the same item."""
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
    rope_parameters: RopeParameters
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool  # whether each query head and key head goes through an RMS norm
    window: int | None = None  # how many keys a token sees, including its own
    has_sinks: bool = False
    # Whether a sigmoid gate multiplies the output. In `q_proj`, each head's gate then follows its query.
    has_output_gate: bool = False

    @property
    def cached_head_size(self) -> int:
        return 2 * self.head_dim

    def split_sizes(self, expert_parallel: bool) -> dict[str, int]:
        return {"num_attention_heads": self.num_heads}

    def shared_sizes(self) -> dict[str, int]:
        return {"num_key_value_heads": self.num_kv_heads}

    def split_inputs(self, expert_parallel: bool) -> dict[MatrixKind, int]:
        return {"dense": self.num_heads * self.head_dim}


@dataclass(frozen=True, kw_only=True)
class LatentAttentionConfig(SublayerConfig):
    num_heads: int
    latent_dim: int
    key_dim: int  # the dimensions of a head's key that come from the latent, and do not rotate
    rope_dim: int  # those that rotate, which all heads share
    value_dim: int
    query_rank: int | None  # the queries may also be made in two steps, through this many dimensions
    scale: float
    rope_parameters: RopeParameters
    is_rope_interleaved: bool  # whether neighbouring dimensions rotate together, and not the two halves'
    inner_norm_eps: float
    bias: bool

    @property
    def cached_head_size(self) -> int:
        return self.latent_dim + self.rope_dim

    def split_sizes(self, expert_parallel: bool) -> dict[str, int]:
        return {"num_attention_heads": self.num_heads}

    def split_inputs(self, expert_parallel: bool) -> dict[MatrixKind, int]:
        return {"dense": self.num_heads * self.value_dim}


@dataclass(frozen=True, kw_only=True)
class MlpConfig(SublayerConfig):
    """Its activation says whether it has a gate.

    If `gate_name` equals `up_name`, one tensor holds both, with the gate first.
    """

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
    """A mixture of experts, each an MLP.

    Its module holds `experts.gate_up_proj`, or without a gate `experts.up_proj`, and `experts.down_proj`.
    Their first dimension is the expert.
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
    shared_expert_gate_name: str | None = None  # of a projection whose sigmoid weights the shared expert
    # The routed experts may work in fewer dimensions, between `fc1_latent_proj` and `fc2_latent_proj`.
    latent_size: int | None = None

    def __post_init__(self) -> None:
        assert not (self.latent_size and self.shared_expert_gate_name), "only the weighted sum applies a gate"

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
class RecurrentConfig(SublayerConfig, ABC):
    """A mixer that keeps a matrix of [head_dim, state_size] for each head."""

    num_heads: int
    head_dim: int
    num_groups: int  # a group's heads share the vectors that write and read their matrices
    state_size: int
    conv_kernel: int
    conv_bias: bool

    @property
    @abstractmethod
    def conv_sections(self) -> tuple[StateSection, ...]:
        """The kinds of channel that the convolution takes, side by side."""

    @property
    def state_sections(self) -> tuple[StateSection, ...]:
        """The matrices, and then the convolution's channels for each of the last tokens."""
        matrices = StateSection(self.num_heads, self.head_dim * self.state_size)
        return matrices, *self.conv_sections * (self.conv_kernel - 1)

    def split_inputs(self, expert_parallel: bool) -> dict[MatrixKind, int]:
        return {"dense": self.num_heads * self.head_dim}


@dataclass(frozen=True, kw_only=True)
class MambaConfig(RecurrentConfig):
    projection_bias: bool
    dt_limits: tuple[float, float]

    @property
    def conv_sections(self) -> tuple[StateSection, ...]:
        """x, B and C."""
        by_group = StateSection(self.num_groups, self.state_size)
        return StateSection(self.num_heads, self.head_dim), by_group, by_group

    def split_sizes(self, expert_parallel: bool) -> dict[str, int]:
        return {"number of Mamba2 heads": self.num_heads}

    def shared_sizes(self) -> dict[str, int]:
        return {"the number of Mamba2 groups": self.num_groups}


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig(RecurrentConfig):
    """Its heads are the value heads, its groups are the key heads, and `state_size` is a key's size."""

    # Whether the projections are `in_proj_qkvz` and `in_proj_ba`, with their rows ordered by group.
    # Otherwise they are `in_proj_qkv`, `in_proj_z`, `in_proj_b` and `in_proj_a`.
    is_stored_by_group: bool

    @property
    def conv_sections(self) -> tuple[StateSection, ...]:
        """The queries, the keys and the values."""
        by_group = StateSection(self.num_groups, self.state_size)
        return by_group, by_group, StateSection(self.num_heads, self.head_dim)

    def split_sizes(self, expert_parallel: bool) -> dict[str, int]:
        return {"linear_num_value_heads": self.num_heads}

    def shared_sizes(self) -> dict[str, int]:
        return {"linear_num_key_heads": self.num_groups}


def layer_with_mlp(mixer: SublayerConfig, mlp: MlpConfig | MoeConfig) -> LayerConfig:
    """The usual layer: attention or a recurrent mixer, and then an MLP unless its width is 0."""
    return (mixer, mlp) if mlp.intermediate_size else (mixer,)
