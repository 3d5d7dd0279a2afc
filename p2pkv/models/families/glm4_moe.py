"""GLM-4.5. After a few dense layers, each has experts with a sigmoid router, and a shared expert."""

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
from p2pkv.models.sublayer_configs import MlpConfig, MoeConfig, layer_with_mlp


class Glm4Moe(Family):
    model_type = "glm4_moe"
    architecture = "Glm4MoeForCausalLM"
    has_partial_rope = True

    def check_supported(self, raw_config: dict[str, Any]) -> None:
        require_silu(raw_config.get("hidden_act", "silu"))

    def read_decoder(self, config: Any) -> DecoderConfig:
        attention = read_attention(config, qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm)
        mlp = MlpConfig(
            name="mlp",
            norm_name="post_attention_layernorm",
            intermediate_size=config.intermediate_size,
        )
        expert_size = read_count(config, "moe_intermediate_size")
        shared_size = expert_size * config.n_shared_experts
        shared_expert = replace(mlp, name="mlp.shared_experts", intermediate_size=shared_size)
        experts = MoeConfig(
            name="mlp",
            norm_name="post_attention_layernorm",
            routing=read_routing(
                config,
                "n_routed_experts",
                scoring="sigmoid",
                renormalize=config.norm_topk_prob,
                scale=read_positive(config, "routed_scaling_factor"),
                num_groups=read_count(config, "n_group"),
                top_groups=read_count(config, "topk_group"),
            ),
            intermediate_size=expert_size,
            router_in_float32=True,
            selection_bias_name="e_score_correction_bias",
            shared_expert=shared_expert if shared_size else None,
        )
        num_layers = config.num_hidden_layers
        layers = [
            layer_with_mlp(attention, mlp if index < config.first_k_dense_replace else experts)
            for index in range(num_layers)
        ]
        # The layers that draft tokens for speculative decoding are numbered on from the model's own.
        draft_layers = range(num_layers, num_layers + config.num_nextn_predict_layers)
        draft_modules = tuple(f"{USUAL_NAMES.layers}.{index}" for index in draft_layers)
        return DecoderConfig(
            names=replace(USUAL_NAMES, skipped=USUAL_NAMES.skipped + draft_modules),
            layers=tuple(layers),
            norm_eps=config.rms_norm_eps,
            max_positions=read_max_positions(config),
        )
