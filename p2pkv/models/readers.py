"""Reads and checks the settings that many families keep in the same way.

`config` is always transformers' config object. A `require_` function takes raw values from `config.json`.
"""

import math
from typing import Any

from p2pkv.models.family import USUAL_NAMES, DecoderConfig
from p2pkv.models.sublayer_configs import (
    AttentionConfig,
    MambaConfig,
    MlpConfig,
    MoeConfig,
    SublayerConfig,
    layer_with_mlp,
)
from p2pkv.ops.routing import Routing
from p2pkv.protocol.errors import SetupError

MAX_CONV_KERNEL = 16


def read_attention(
    config: Any,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    qk_norm: bool = False,
    uses_rope: bool = True,
    scale: float | None = None,
) -> AttentionConfig:
    """Read the heads and the RoPE settings, for attention under its usual names."""
    rope_parameters = dict(config.rope_parameters) if uses_rope else None
    if read_count(config, "num_attention_heads") % read_count(config, "num_key_value_heads"):
        raise SetupError("num_attention_heads must be a multiple of num_key_value_heads")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return AttentionConfig(
        name="self_attn",
        norm_name="input_layernorm",
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        scale=scale or head_dim**-0.5,
        rope_parameters=rope_parameters,
        qkv_bias=bool(qkv_bias),
        output_bias=bool(output_bias),
        qk_norm=qk_norm,
    )


def read_windows(config: Any) -> list[int | None]:
    """Each layer's sliding window, or None for full attention. Without `layer_types`, all are alike."""
    window = None if config.sliding_window is None else read_count(config, "sliding_window")
    layer_types = getattr(config, "layer_types", None)
    if layer_types is None:
        return [window for _ in range(config.num_hidden_layers)]
    if len(layer_types) != config.num_hidden_layers or set(layer_types) - {
        "full_attention",
        "sliding_attention",
    }:
        raise SetupError(
            f"layer_types must name full_attention or sliding_attention for each layer, not {layer_types}"
        )
    if window is None and "sliding_attention" in layer_types:
        raise SetupError("layer_types has sliding_attention layers, but no sliding_window is in force")
    return [window if layer_type == "sliding_attention" else None for layer_type in layer_types]


def read_max_positions(config: Any) -> int:
    """As in vLLM, RoPE scaling extends the context even if `max_position_embeddings` was left as it was."""
    rope = config.rope_parameters
    max_positions = read_count(config, "max_position_embeddings")
    factor = rope.get("factor")
    if rope["rope_type"] not in ("linear", "yarn") or factor is None:
        return max_positions
    unscaled = rope.get("original_max_position_embeddings", max_positions)
    if not all(isinstance(each, int | float) and 0 < each < math.inf for each in (factor, unscaled)):
        raise SetupError(
            f"RoPE's factor and original_max_position_embeddings must be positive numbers: {rope}"
        )
    return max(max_positions, int(unscaled * factor))


def read_routing(config: Any, num_experts_key: str, **settings: Any) -> Routing:
    """`settings` are the fields of `Routing` in which the family differs from the usual."""
    routing = Routing(
        num_experts=read_count(config, num_experts_key),
        top_k=read_count(config, "num_experts_per_tok"),
        **settings,
    )
    group_size, num_left_over = divmod(routing.num_experts, routing.num_groups)
    if (
        num_left_over
        or routing.top_groups > routing.num_groups
        or (routing.num_groups > 1 and group_size < 2)
    ):
        raise SetupError(
            f"{routing.num_experts} experts cannot form {routing.num_groups} equal groups of two or more, "
            f"of which {routing.top_groups} are chosen"
        )
    num_candidates = routing.top_groups * group_size
    if routing.top_k > num_candidates:
        raise SetupError(f"num_experts_per_tok is {routing.top_k}, but only {num_candidates} can be chosen")
    return routing


def read_sigmoid_experts(config: Any, name: str, norm_name: str, shared_size: int) -> MoeConfig:
    """Experts as DeepSeek-V3 introduced them: in groups, with a selection bias and a shared expert."""
    shared_expert = MlpConfig(
        name=f"{name}.shared_experts", norm_name=norm_name, intermediate_size=shared_size
    )
    return MoeConfig(
        name=name,
        norm_name=norm_name,
        routing=read_routing(
            config,
            "n_routed_experts",
            scoring="sigmoid",
            renormalize=bool(config.norm_topk_prob),
            scale=read_positive(config, "routed_scaling_factor"),
            num_groups=read_count(config, "n_group"),
            top_groups=read_count(config, "topk_group"),
        ),
        intermediate_size=read_count(config, "moe_intermediate_size"),
        router_in_float32=True,
        selection_bias_name="e_score_correction_bias",
        shared_expert=shared_expert if shared_size else None,
    )


def read_dense_then_experts(config: Any, attention: SublayerConfig) -> DecoderConfig:
    """Every layer has this attention. The first few then have an MLP, and the rest sigmoid experts."""
    norm_name = "post_attention_layernorm"
    mlp = MlpConfig(
        name="mlp", norm_name=norm_name, intermediate_size=read_count(config, "intermediate_size", least=0)
    )
    shared_size = read_count(config, "moe_intermediate_size") * read_count(
        config, "n_shared_experts", least=0
    )
    experts = read_sigmoid_experts(config, "mlp", norm_name, shared_size)
    num_layers = config.num_hidden_layers
    num_dense = read_count(config, "first_k_dense_replace", least=0)
    num_drafting = read_count(config, "num_nextn_predict_layers", least=0)
    layers = [layer_with_mlp(attention, mlp if index < num_dense else experts) for index in range(num_layers)]
    return DecoderConfig(
        names=USUAL_NAMES.skipping_layers(range(num_layers, num_layers + num_drafting)),
        layers=tuple(layers),
        norm_eps=config.rms_norm_eps,
        max_positions=read_max_positions(config),
    )


def read_recurrent_sizes(config: Any, **keys: str) -> dict[str, Any]:
    """The sizes in `RecurrentConfig`. Families keep them under different keys, and an error names the key."""
    sizes = {field: read_positive(config, key) for field, key in keys.items()}
    if sizes["num_heads"] % sizes["num_groups"]:
        raise SetupError(f"{keys['num_heads']} must be a multiple of {keys['num_groups']}")
    if not 2 <= sizes["conv_kernel"] <= MAX_CONV_KERNEL:
        raise SetupError(
            f"{keys['conv_kernel']} must be from 2 to {MAX_CONV_KERNEL}, not {sizes['conv_kernel']}"
        )
    return sizes


def read_mamba(
    config: Any, *, name: str, norm_name: str, conv_bias: bool, projection_bias: bool, **size_keys: str
) -> MambaConfig:
    dt_limits = getattr(config, "time_step_limit", None) or (0, math.inf)
    if len(dt_limits) != 2 or not dt_limits[0] <= dt_limits[1]:
        raise SetupError(f"time_step_limit must be a lower and an upper bound, not {dt_limits}")
    dt_min, dt_max = dt_limits
    return MambaConfig(
        name=name,
        norm_name=norm_name,
        conv_bias=bool(conv_bias),
        projection_bias=bool(projection_bias),
        dt_limits=(float(dt_min), float(dt_max)),
        **read_recurrent_sizes(config, **size_keys),
    )


def read_positive(config: Any, key: str) -> Any:
    value = getattr(config, key)
    if not (isinstance(value, int | float) and 0 < value < math.inf):
        raise SetupError(f"{key} must be a positive number, not {value}")
    return value


def read_count(config: Any, key: str, least: int = 1) -> int:
    value = getattr(config, key)
    if not (isinstance(value, int) and value >= least):
        raise SetupError(f"{key} must be an integer of at least {least}, not {value}")
    return value


def require_silu(activation: object) -> None:
    if activation != "silu":
        raise SetupError(f"the activation {activation} is not supported, only silu")
