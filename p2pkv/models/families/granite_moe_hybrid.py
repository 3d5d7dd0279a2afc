"""GraniteMoeHybrid without experts. Each layer is attention or a Mamba2 mixer, and then an MLP."""

from typing import Any

from p2pkv.models.family import USUAL_NAMES, DecoderConfig, Family
from p2pkv.models.sublayer_configs import (
    MlpConfig,
    SublayerConfig,
    layer_with_mlp,
    read_attention,
    read_mamba,
    read_positive,
    require_silu,
)
from p2pkv.protocol.errors import SetupError

# transformers has renamed both layer types, so each has two names.
ATTENTION_TYPES = {"attention", "full_attention"}
MAMBA_TYPES = {"mamba", "linear_attention"}


class GraniteMoeHybrid(Family):
    model_type = "granitemoehybrid"
    architecture = "GraniteMoeHybridForCausalLM"

    def check_supported(self, raw_config: dict[str, Any]) -> None:
        require_silu(raw_config.get("hidden_act", "silu"))
        num_experts = raw_config.get("num_local_experts", "unset")
        if num_experts != 0:
            raise SetupError(
                f"a mixture of experts is not supported: num_local_experts is {num_experts}, and must be 0"
            )

    def uses_rope(self, raw_config: dict[str, Any]) -> bool:
        return raw_config.get("position_embedding_type") == "rope"

    def read_decoder(self, config: Any) -> DecoderConfig:
        layer_types = config.layer_types
        unknown_types = set(layer_types) - ATTENTION_TYPES - MAMBA_TYPES
        if unknown_types or len(layer_types) != config.num_hidden_layers:
            raise SetupError(
                f"layer_types must name mamba or attention for each layer, and it is {layer_types}"
            )
        attention_scale = read_positive(config, "attention_multiplier")
        mlp = MlpConfig(
            name="shared_mlp",
            norm_name="post_attention_layernorm",
            intermediate_size=config.shared_intermediate_size,
            gate_name="input_linear",
            up_name="input_linear",
            down_name="output_linear",
        )
        layers = []
        for layer_type in layer_types:
            mixer = _mamba(config) if layer_type in MAMBA_TYPES else _attention(config, attention_scale)
            layers.append(layer_with_mlp(mixer, mlp))
        return DecoderConfig(
            names=USUAL_NAMES,
            layers=tuple(layers),
            norm_eps=config.rms_norm_eps,
            max_positions=config.max_position_embeddings,
            embedding_multiplier=read_positive(config, "embedding_multiplier"),
            residual_multiplier=read_positive(config, "residual_multiplier"),
            logits_divisor=read_positive(config, "logits_scaling"),
        )


def _attention(config: Any, scale: float) -> SublayerConfig:
    return read_attention(
        config,
        name="self_attn",
        norm_name="input_layernorm",
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        uses_rope=config.position_embedding_type == "rope",
        scale=scale,
    )


def _mamba(config: Any) -> SublayerConfig:
    return read_mamba(
        config,
        name="mamba",
        norm_name="input_layernorm",
        num_heads_key="mamba_n_heads",
        head_dim_key="mamba_d_head",
        num_groups_key="mamba_n_groups",
        state_size_key="mamba_d_state",
        conv_kernel_key="mamba_d_conv",
        conv_bias=config.mamba_conv_bias,
        projection_bias=config.mamba_proj_bias,
    )
