"""GraniteMoe. It is dense Granite with a mixture of experts in place of each MLP."""

from dataclasses import replace
from typing import Any

from p2pkv.models.family import USUAL_NAMES, DecoderConfig, Family
from p2pkv.models.readers import (
    read_attention,
    read_count,
    read_max_positions,
    read_positive,
    read_routing,
    require_silu,
)
from p2pkv.models.sublayer_configs import MoeConfig, layer_with_mlp

NAMES = replace(
    USUAL_NAMES,
    renames={
        "block_sparse_moe.input_linear.weight": "block_sparse_moe.experts.gate_up_proj",
        "block_sparse_moe.output_linear.weight": "block_sparse_moe.experts.down_proj",
        "block_sparse_moe.router.layer.": "block_sparse_moe.router.",
    },
)


class GraniteMoe(Family):
    model_type = "granitemoe"
    architecture = "GraniteMoeForCausalLM"

    def check_supported(self, raw_config: dict[str, Any]) -> None:
        require_silu(raw_config.get("hidden_act", "silu"))

    def read_decoder(self, config: Any) -> DecoderConfig:
        attention = read_attention(
            config,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            scale=read_positive(config, "attention_multiplier"),
        )
        return DecoderConfig(
            names=NAMES,
            layers=(layer_with_mlp(attention, read_experts(config)),) * config.num_hidden_layers,
            norm_eps=config.rms_norm_eps,
            max_positions=read_max_positions(config),
            embedding_multiplier=read_positive(config, "embedding_multiplier"),
            residual_multiplier=read_positive(config, "residual_multiplier"),
            logits_divisor=read_positive(config, "logits_scaling"),
        )


def read_experts(config: Any) -> MoeConfig:
    return MoeConfig(
        name="block_sparse_moe",
        norm_name="post_attention_layernorm",
        router_name="router",
        routing=read_routing(config, "num_local_experts"),
        intermediate_size=read_count(config, "intermediate_size"),
    )
