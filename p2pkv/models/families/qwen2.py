"""Qwen2. Every layer is attention and then an MLP. Only the queries, keys and values have biases."""

from dataclasses import replace
from typing import Any

from p2pkv.models.family import USUAL_NAMES, DecoderConfig, Family
from p2pkv.models.readers import (
    read_attention,
    read_max_positions,
    read_windows,
    require_silu,
)
from p2pkv.models.sublayer_configs import MlpConfig, layer_with_mlp


class Qwen2(Family):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"

    def check_supported(self, raw_config: dict[str, Any]) -> None:
        require_silu(raw_config.get("hidden_act", "silu"))

    def read_decoder(self, config: Any) -> DecoderConfig:
        attention = read_attention(config, qkv_bias=True)
        mlp = MlpConfig(
            name="mlp",
            norm_name="post_attention_layernorm",
            intermediate_size=config.intermediate_size,
        )
        layers = [layer_with_mlp(replace(attention, window=window), mlp) for window in read_windows(config)]
        return DecoderConfig(
            names=USUAL_NAMES,
            layers=tuple(layers),
            norm_eps=config.rms_norm_eps,
            max_positions=read_max_positions(config),
        )
