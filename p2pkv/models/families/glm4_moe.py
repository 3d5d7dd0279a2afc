"""GLM-4.5. It has DeepSeek-V3's MLPs and experts, around ordinary attention with partial RoPE."""

from typing import Any

from p2pkv.models.family import DecoderConfig, Family
from p2pkv.models.readers import (
    read_attention,
    read_dense_then_experts,
    require_silu,
)


class Glm4Moe(Family):
    model_type = "glm4_moe"
    architecture = "Glm4MoeForCausalLM"
    has_partial_rope = True

    def check_supported(self, raw_config: dict[str, Any]) -> None:
        require_silu(raw_config.get("hidden_act", "silu"))

    def read_decoder(self, config: Any) -> DecoderConfig:
        attention = read_attention(config, qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm)
        return read_dense_then_experts(config, attention)
