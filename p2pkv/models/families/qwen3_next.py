"""Qwen3-Next. Most layers have a gated delta net and the others gated attention, each followed by experts."""

from dataclasses import replace
from typing import Any

from p2pkv.models.family import USUAL_NAMES, DecoderConfig, Family
from p2pkv.models.readers import (
    read_attention,
    read_count,
    read_max_positions,
    read_recurrent_sizes,
    read_routing,
    require_silu,
)
from p2pkv.models.sublayer_configs import DeltaNetConfig, MlpConfig, MoeConfig, SublayerConfig, layer_with_mlp
from p2pkv.protocol.errors import SetupError

MLP_NORM = "post_attention_layernorm"


class Qwen3Next(Family):
    model_type = "qwen3_next"
    architecture = "Qwen3NextForCausalLM"
    has_partial_rope = True
    is_stored_by_group = True  # see `DeltaNetConfig`

    def check_supported(self, raw_config: dict[str, Any]) -> None:
        require_silu(raw_config.get("hidden_act", "silu"))
        if (gate := raw_config.get("output_gate_type", "silu")) not in ("silu", "swish"):
            raise SetupError(f"output_gate_type {gate} is not supported, only silu")
        if not raw_config.get("attn_output_gate", True):
            raise SetupError("attention without attn_output_gate is not supported in this family")

    def read_decoder(self, config: Any) -> DecoderConfig:
        mixers = self._read_mixers(config)
        if len(config.layer_types) != config.num_hidden_layers or set(config.layer_types) - mixers.keys():
            raise SetupError(
                f"layer_types must name {' or '.join(mixers)} for each layer, not {config.layer_types}"
            )
        layers = [
            layer_with_mlp(mixers[layer_type], self.read_mlp(config, index))
            for index, layer_type in enumerate(config.layer_types)
        ]
        return DecoderConfig(
            names=USUAL_NAMES,
            layers=tuple(layers),
            norm_eps=config.rms_norm_eps,
            max_positions=read_max_positions(config),
            norm_weight_offset=1,
        )

    def read_mlp(self, config: Any, layer_index: int) -> MlpConfig | MoeConfig:
        is_sparse = (layer_index + 1) % read_count(config, "decoder_sparse_step") == 0
        if config.num_experts and is_sparse and layer_index not in config.mlp_only_layers:
            return read_experts(config, renormalize=config.norm_topk_prob)
        return read_dense_mlp(config)

    def _read_mixers(self, config: Any) -> dict[str, SublayerConfig]:
        """By their names in `layer_types`."""
        bias = config.attention_bias
        attention = read_attention(config, qkv_bias=bias, output_bias=bias, qk_norm=True)
        sizes = read_recurrent_sizes(
            config,
            num_heads="linear_num_value_heads",
            head_dim="linear_value_head_dim",
            num_groups="linear_num_key_heads",
            state_size="linear_key_head_dim",
            conv_kernel="linear_conv_kernel_dim",
        )
        delta_net = DeltaNetConfig(
            name="linear_attn",
            norm_name="input_layernorm",
            conv_bias=False,
            is_stored_by_group=self.is_stored_by_group,
            **sizes,
        )
        return {"linear_attention": delta_net, "full_attention": replace(attention, has_output_gate=True)}


def read_dense_mlp(config: Any) -> MlpConfig:
    return MlpConfig(name="mlp", norm_name=MLP_NORM, intermediate_size=config.intermediate_size)


def read_experts(config: Any, renormalize: bool) -> MoeConfig:
    shared_size = read_count(config, "shared_expert_intermediate_size")
    return MoeConfig(
        name="mlp",
        norm_name=MLP_NORM,
        routing=read_routing(config, "num_experts", renormalize=renormalize),
        intermediate_size=read_count(config, "moe_intermediate_size"),
        shared_expert=MlpConfig(name="mlp.shared_expert", norm_name=MLP_NORM, intermediate_size=shared_size),
        shared_expert_gate_name="shared_expert_gate",
    )
