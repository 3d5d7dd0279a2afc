"""gpt-oss. Attention has sinks, and a sliding window in every other layer. The experts have biases."""

from dataclasses import replace
from typing import Any

from p2pkv.models.family import USUAL_NAMES, DecoderConfig, Family
from p2pkv.models.readers import (
    read_attention,
    read_count,
    read_max_positions,
    read_positive,
    read_routing,
    read_windows,
    require_silu,
)
from p2pkv.models.sublayer_configs import MoeConfig, layer_with_mlp
from p2pkv.ops.activation import Activation


class GptOss(Family):
    model_type = "gpt_oss"
    architecture = "GptOssForCausalLM"
    default_dtype = "bfloat16"  # the published configs name none

    def check_supported(self, raw_config: dict[str, Any]) -> None:
        require_silu(raw_config.get("hidden_act", "silu"))

    def read_decoder(self, config: Any) -> DecoderConfig:
        attention = read_attention(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
        attention = replace(attention, has_sinks=True)
        experts = MoeConfig(
            name="mlp",
            norm_name="post_attention_layernorm",
            routing=read_routing(config, "num_local_experts"),
            intermediate_size=read_count(config, "intermediate_size"),
            router_name="router",
            router_bias=True,
            activation=Activation(
                slope=float(read_positive(config, "swiglu_alpha")),
                limit=float(read_positive(config, "swiglu_limit")),
                up_offset=1,
            ),
            expert_bias=True,
            is_stored_by_columns=True,
        )
        layers = [
            layer_with_mlp(replace(attention, window=window), experts) for window in read_windows(config)
        ]
        return DecoderConfig(
            names=USUAL_NAMES,
            layers=tuple(layers),
            norm_eps=config.rms_norm_eps,
            max_positions=read_max_positions(config),
        )
