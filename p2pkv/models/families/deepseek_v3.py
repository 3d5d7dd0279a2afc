"""DeepSeek-V3, and also R1 and Kimi K2. It has latent attention, and experts after a few dense layers."""

import math
from typing import Any

from p2pkv.models.family import DecoderConfig, Family
from p2pkv.models.readers import (
    read_count,
    read_dense_then_experts,
    require_silu,
)
from p2pkv.models.sublayer_configs import LatentAttentionConfig
from p2pkv.protocol.errors import SetupError

# The model's own code obeys these keys, while transformers' assumes these values.
ASSUMED_SETTINGS = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
INNER_NORM_EPS = 1e-6  # `rms_norm_eps` does not apply to the norms within attention


class DeepseekV3(Family):
    model_type = "deepseek_v3"
    other_model_types = ("kimi_k2",)
    architecture = "DeepseekV3ForCausalLM"

    def check_supported(self, raw_config: dict[str, Any]) -> None:
        require_silu(raw_config.get("hidden_act", "silu"))
        for key, value in ASSUMED_SETTINGS.items():
            if raw_config.get(key, value) != value:
                raise SetupError(f"{key} {raw_config[key]} is not supported, only {value}")

    def read_decoder(self, config: Any) -> DecoderConfig:
        key_dim = read_count(config, "qk_nope_head_dim")
        rope_dim = read_count(config, "qk_rope_head_dim")
        if rope_dim % 2:
            raise SetupError(f"qk_rope_head_dim must be even, not {rope_dim}")
        attention = LatentAttentionConfig(
            name="self_attn",
            norm_name="input_layernorm",
            num_heads=read_count(config, "num_attention_heads"),
            latent_dim=read_count(config, "kv_lora_rank"),
            key_dim=key_dim,
            rope_dim=rope_dim,
            value_dim=read_count(config, "v_head_dim"),
            query_rank=None if config.q_lora_rank is None else read_count(config, "q_lora_rank"),
            scale=(key_dim + rope_dim) ** -0.5 * _yarn_scale(config.rope_parameters) ** 2,
            rope_parameters=dict(config.rope_parameters),
            is_rope_interleaved=bool(config.rope_interleave),
            inner_norm_eps=INNER_NORM_EPS,
            bias=bool(config.attention_bias),
        )
        return read_dense_then_experts(config, attention)


def _yarn_scale(rope: dict[str, Any]) -> float:
    """With `mscale_all_dim`, YaRN also scales the dimensions of queries and keys that do not rotate."""
    factor = rope.get("factor") or 1
    weight = rope.get("mscale_all_dim") or 0
    if not all(isinstance(each, int | float) for each in (factor, weight)):
        raise SetupError(f"RoPE's factor and mscale_all_dim must be numbers: {rope}")
    if rope["rope_type"] == "default" or factor <= 1:
        return 1
    return float(1 + 0.1 * weight * math.log(factor))
