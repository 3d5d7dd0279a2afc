"""Gemma 3. Most layers have a sliding window with a RoPE of its own. Each sublayer has a second norm."""

from dataclasses import replace
from typing import Any

from p2pkv.models.family import USUAL_NAMES, DecoderConfig, Family, MultimodalWrapper
from p2pkv.models.readers import (
    read_attention,
    read_positive,
    read_windows,
)
from p2pkv.models.sublayer_configs import MlpConfig, layer_with_mlp
from p2pkv.ops.activation import GELU_TANH
from p2pkv.protocol.errors import SetupError


class Gemma3(Family):
    model_type = "gemma3_text"
    architecture = "Gemma3ForCausalLM"
    multimodal_wrapper = MultimodalWrapper("gemma3", "Gemma3ForConditionalGeneration")

    def check_supported(self, raw_config: dict[str, Any]) -> None:
        activation = raw_config.get("hidden_activation", "gelu_pytorch_tanh")
        if activation != "gelu_pytorch_tanh":
            raise SetupError(f"the activation {activation} is not supported, only gelu_pytorch_tanh")
        for key in "attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention":
            if raw_config.get(key):
                raise SetupError(f"{key} is not supported, and it is {raw_config[key]}")

    def read_decoder(self, config: Any) -> DecoderConfig:
        attention = read_attention(
            config,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm=True,
            scale=read_positive(config, "query_pre_attn_scalar") ** -0.5,
        )
        attention = replace(attention, output_norm_name="post_attention_layernorm")
        mlp = MlpConfig(
            name="mlp",
            norm_name="pre_feedforward_layernorm",
            output_norm_name="post_feedforward_layernorm",
            intermediate_size=config.intermediate_size,
            activation=GELU_TANH,
        )
        if not all(isinstance(each, dict) for each in config.rope_parameters.values()):
            raise SetupError(
                "Gemma 3's rope_parameters must have settings for each layer type. "
                "To scale the layers of full attention, give rope_scaling."
            )
        layers = []
        for layer_type, window in zip(config.layer_types, read_windows(config), strict=True):
            rope_parameters = dict(config.rope_parameters[layer_type])
            layers.append(
                layer_with_mlp(replace(attention, window=window, rope_parameters=rope_parameters), mlp)
            )
        return DecoderConfig(
            names=USUAL_NAMES,
            layers=tuple(layers),
            norm_eps=config.rms_norm_eps,
            max_positions=config.max_position_embeddings,
            norm_weight_offset=1,
            embedding_multiplier=config.hidden_size**0.5,
        )
