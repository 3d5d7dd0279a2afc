"""Qwen3. Every layer is attention and then an MLP. Each query head and key head has an RMS norm."""

from typing import Any

from p2pkv.models.family import USUAL_NAMES, DecoderConfig, Family
from p2pkv.models.sublayer_configs import (
    MlpConfig,
    layer_with_mlp,
    read_attention,
    require_full_attention,
    require_silu,
)


class Qwen3(Family):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"

    def check_supported(self, raw_config: dict[str, Any]) -> None:
        require_silu(raw_config.get("hidden_act", "silu"))
        window = raw_config.get("sliding_window", 4096) if raw_config.get("use_sliding_window") else None
        require_full_attention(window, raw_config.get("layer_types"))

    def read_decoder(self, config: Any) -> DecoderConfig:
        attention = read_attention(
            config,
            name="self_attn",
            norm_name="input_layernorm",
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm=True,
        )
        mlp = MlpConfig(
            name="mlp",
            norm_name="post_attention_layernorm",
            intermediate_size=config.intermediate_size,
        )
        return DecoderConfig(
            names=USUAL_NAMES,
            layers=(layer_with_mlp(attention, mlp),) * config.num_hidden_layers,
            norm_eps=config.rms_norm_eps,
            max_positions=config.max_position_embeddings,
        )
