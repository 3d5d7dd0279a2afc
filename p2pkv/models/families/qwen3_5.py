"""Qwen3.5, dense or with experts. It has Qwen3-Next's layers, and stores the delta net's projections apart.

Its RoPE gives an image's tokens three positions each. For text all three are equal, which is ordinary RoPE.
"""

from typing import Any

from p2pkv.models.families.qwen3_next import Qwen3Next, read_dense_mlp, read_experts
from p2pkv.models.family import MultimodalWrapper
from p2pkv.models.sublayer_configs import MlpConfig, MoeConfig


class Qwen35(Qwen3Next):
    model_type = "qwen3_5_text"
    architecture = "Qwen3_5ForCausalLM"
    multimodal_wrapper = MultimodalWrapper("qwen3_5", "Qwen3_5ForConditionalGeneration")
    is_stored_by_group = False

    def read_mlp(self, config: Any, layer_index: int) -> MlpConfig | MoeConfig:
        return read_dense_mlp(config)


class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe_text"
    architecture = "Qwen3_5MoeForCausalLM"
    multimodal_wrapper = MultimodalWrapper("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration")

    def read_mlp(self, config: Any, layer_index: int) -> MlpConfig | MoeConfig:
        return read_experts(config, renormalize=True)
