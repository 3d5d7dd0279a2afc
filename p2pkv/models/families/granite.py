"""Dense Granite. Every layer is attention and then an MLP, with four constant factors from the config."""

from typing import Any

from p2pkv.models.family import USUAL_NAMES, DecoderConfig, Family
from p2pkv.models.readers import read_attention, read_max_positions, read_positive, require_silu
from p2pkv.models.sublayer_configs import MlpConfig, layer_with_mlp


class Granite(Family):
    model_type = "granite"
    architecture = "GraniteForCausalLM"

    def check_supported(self, raw_config: dict[str, Any]) -> None:
        require_silu(raw_config.get("hidden_act", "silu"))

    def read_decoder(self, config: Any) -> DecoderConfig:
        attention = read_attention(
            config,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            scale=read_positive(config, "attention_multiplier"),
        )
        mlp = MlpConfig(
            name="mlp",
            norm_name="post_attention_layernorm",
            intermediate_size=config.intermediate_size,
            bias=config.mlp_bias,
        )
        return DecoderConfig(
            names=USUAL_NAMES,
            layers=(layer_with_mlp(attention, mlp),) * config.num_hidden_layers,
            norm_eps=config.rms_norm_eps,
            max_positions=read_max_positions(config),
            embedding_multiplier=read_positive(config, "embedding_multiplier"),
            residual_multiplier=read_positive(config, "residual_multiplier"),
            logits_divisor=read_positive(config, "logits_scaling"),
        )
