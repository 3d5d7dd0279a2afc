"""DeepSeek-V3, and also R1 and Kimi K2. It has latent attention, and experts after a few dense layers."""

import math
from typing import Any

from p2pkv.models.family import USUAL_NAMES, DecoderConfig, Family
from p2pkv.models.readers import read_count, read_max_positions, read_sigmoid_experts, require_silu
from p2pkv.models.sublayer_configs import LatentAttentionConfig, MlpConfig, SublayerConfig, layer_with_mlp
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
        return read_layers_around(attention, config)


def _yarn_scale(rope: dict[str, Any]) -> float:
    """With `mscale_all_dim`, YaRN also scales the dimensions of queries and keys that do not rotate."""
    factor = rope.get("factor") or 1
    if rope["rope_type"] == "default" or factor <= 1:
        return 1
    return float(1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(factor))


def read_layers_around(attention: SublayerConfig, config: Any) -> DecoderConfig:
    norm_name = "post_attention_layernorm"
    mlp = MlpConfig(name="mlp", norm_name=norm_name, intermediate_size=config.intermediate_size)
    shared_size = read_count(config, "moe_intermediate_size") * config.n_shared_experts
    experts = read_sigmoid_experts(config, "mlp", norm_name, shared_size)
    num_layers = config.num_hidden_layers
    layers = [
        layer_with_mlp(attention, mlp if index < config.first_k_dense_replace else experts)
        for index in range(num_layers)
    ]
    return DecoderConfig(
        names=USUAL_NAMES.skipping_layers(range(num_layers, num_layers + config.num_nextn_predict_layers)),
        layers=tuple(layers),
        norm_eps=config.rms_norm_eps,
        max_positions=read_max_positions(config),
    )
