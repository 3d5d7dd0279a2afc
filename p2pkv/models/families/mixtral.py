"""Mixtral. Every layer is attention, which may have a sliding window, and then a mixture of experts."""

from dataclasses import replace
from typing import Any

from p2pkv.models.family import USUAL_NAMES, DecoderConfig, Family
from p2pkv.models.readers import (
    read_attention,
    read_count,
    read_max_positions,
    read_routing,
    read_windows,
    require_silu,
)
from p2pkv.models.sublayer_configs import MoeConfig, layer_with_mlp

NAMES = replace(
    USUAL_NAMES,
    renames={
        ".block_sparse_moe.": ".mlp.",
        ".w1.": ".gate_proj.",
        ".w2.": ".down_proj.",
        ".w3.": ".up_proj.",
    },
)


class Mixtral(Family):
    model_type = "mixtral"
    architecture = "MixtralForCausalLM"

    def check_supported(self, raw_config: dict[str, Any]) -> None:
        require_silu(raw_config.get("hidden_act", "silu"))

    def read_decoder(self, config: Any) -> DecoderConfig:
        attention = read_attention(config)
        experts = MoeConfig(
            name="mlp",
            norm_name="post_attention_layernorm",
            routing=read_routing(config, "num_local_experts"),
            intermediate_size=read_count(config, "intermediate_size"),
        )
        layers = [
            layer_with_mlp(replace(attention, window=window), experts) for window in read_windows(config)
        ]
        return DecoderConfig(
            names=NAMES,
            layers=tuple(layers),
            norm_eps=config.rms_norm_eps,
            max_positions=read_max_positions(config),
        )
