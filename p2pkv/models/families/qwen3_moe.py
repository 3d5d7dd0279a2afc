"""Qwen3-MoE. It has Qwen3's attention, and a mixture of experts in place of most or all of the MLPs."""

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
from p2pkv.models.sublayer_configs import MlpConfig, MoeConfig, layer_with_mlp


class Qwen3Moe(Family):
    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"

    def check_supported(self, raw_config: dict[str, Any]) -> None:
        require_silu(raw_config.get("hidden_act", "silu"))

    def read_decoder(self, config: Any) -> DecoderConfig:
        attention = read_attention(
            config, qkv_bias=config.attention_bias, output_bias=config.attention_bias, qk_norm=True
        )
        mlp = MlpConfig(
            name="mlp",
            norm_name="post_attention_layernorm",
            intermediate_size=config.intermediate_size,
        )
        experts = MoeConfig(
            name="mlp",
            norm_name="post_attention_layernorm",
            routing=read_routing(config, "num_experts", renormalize=config.norm_topk_prob),
            intermediate_size=read_count(config, "moe_intermediate_size"),
        )
        sparse_step = read_count(config, "decoder_sparse_step")
        layers = []
        for index, window in enumerate(read_windows(config)):
            is_sparse = index not in config.mlp_only_layers and (index + 1) % sparse_step == 0
            layers.append(layer_with_mlp(replace(attention, window=window), experts if is_sparse else mlp))
        return DecoderConfig(
            names=USUAL_NAMES,
            layers=tuple(layers),
            norm_eps=config.rms_norm_eps,
            max_positions=read_max_positions(config),
        )
