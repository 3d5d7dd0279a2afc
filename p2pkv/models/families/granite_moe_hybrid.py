"""GraniteMoeHybrid. Each layer is attention or a Mamba2 mixer, and then an MLP with or without experts."""

from dataclasses import replace
from typing import Any

from p2pkv.models.families.granite_moe import NAMES, read_experts
from p2pkv.models.family import DecoderConfig, Family
from p2pkv.models.readers import read_attention, read_mamba, read_max_positions, read_positive, require_silu
from p2pkv.models.sublayer_configs import MlpConfig, MoeConfig, SublayerConfig, layer_with_mlp
from p2pkv.protocol.errors import SetupError

# transformers has renamed both layer types, so each has two names.
ATTENTION_TYPES = {"attention", "full_attention"}
MAMBA_TYPES = {"mamba", "linear_attention"}


class GraniteMoeHybrid(Family):
    model_type = "granitemoehybrid"
    architecture = "GraniteMoeHybridForCausalLM"

    def check_supported(self, raw_config: dict[str, Any]) -> None:
        require_silu(raw_config.get("hidden_act", "silu"))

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
        mlp = _mlp(config)
        uses_rope = config.position_embedding_type == "rope"
        layers = []
        for layer_type in layer_types:
            mixer = _mamba(config) if layer_type in MAMBA_TYPES else _attention(config, attention_scale)
            layers.append(layer_with_mlp(mixer, mlp))
        return DecoderConfig(
            names=NAMES,
            layers=tuple(layers),
            norm_eps=config.rms_norm_eps,
            max_positions=read_max_positions(config) if uses_rope else config.max_position_embeddings,
            embedding_multiplier=read_positive(config, "embedding_multiplier"),
            residual_multiplier=read_positive(config, "residual_multiplier"),
            logits_divisor=read_positive(config, "logits_scaling"),
        )


def _mlp(config: Any) -> MlpConfig | MoeConfig:
    mlp = MlpConfig(
        name="shared_mlp",
        norm_name="post_attention_layernorm",
        intermediate_size=config.shared_intermediate_size,
        gate_name="input_linear",
        up_name="input_linear",
        down_name="output_linear",
    )
    if not config.num_local_experts:
        return mlp
    return replace(read_experts(config), shared_expert=mlp if mlp.intermediate_size else None)


def _attention(config: Any, scale: float) -> SublayerConfig:
    return read_attention(
        config,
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
        num_heads="mamba_n_heads",
        head_dim="mamba_d_head",
        num_groups="mamba_n_groups",
        state_size="mamba_d_state",
        conv_kernel="mamba_d_conv",
        conv_bias=config.mamba_conv_bias,
        projection_bias=config.mamba_proj_bias,
    )
