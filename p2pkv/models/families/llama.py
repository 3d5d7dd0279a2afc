"""Llama. Every layer is attention with RoPE, and then a SwiGLU MLP."""

from typing import Any

from p2pkv.models.family import USUAL_NAMES, DecoderConfig, Family
from p2pkv.models.readers import read_attention, read_max_positions, require_silu
from p2pkv.models.sublayer_configs import MlpConfig, layer_with_mlp
from p2pkv.protocol.errors import SetupError


class Llama(Family):
    model_type = "llama"
    architecture = "LlamaForCausalLM"

    def check_supported(self, raw_config: dict[str, Any]) -> None:
        require_silu(raw_config.get("hidden_act", "silu"))
        # transformers' Llama ignores these, so a checkpoint that sets them is meant for other code.
        if (window := raw_config.get("sliding_window")) is not None:
            raise SetupError(f"Llama has no sliding window, but sliding_window is {window}")
        layer_types = raw_config.get("layer_types") or []
        if not isinstance(layer_types, list) or any(each != "full_attention" for each in layer_types):
            raise SetupError(f"layer_types must list only full_attention, and it is {layer_types}")

    def read_decoder(self, config: Any) -> DecoderConfig:
        attention = read_attention(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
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
        )
