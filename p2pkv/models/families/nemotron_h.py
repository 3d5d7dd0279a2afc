"""Nemotron-H. Each layer is one sublayer: a Mamba2 mixer, attention without RoPE, an MLP, or experts."""

from dataclasses import replace
from typing import Any

from p2pkv.models.family import DecoderConfig, Family, ModuleNames
from p2pkv.models.readers import read_attention, read_count, read_mamba, read_sigmoid_experts, require_silu
from p2pkv.models.sublayer_configs import MlpConfig, SublayerConfig
from p2pkv.ops.activation import SQUARED_RELU
from p2pkv.protocol.errors import SetupError

NAMES = ModuleNames(
    base_model="model",
    embedding="model.embeddings",
    layers="model.layers",
    final_norm="model.norm_f",
    renames={"model.backbone.": "model.", ".embedding.": ".embeddings."},  # as it is published
)


class NemotronH(Family):
    model_type = "nemotron_h"
    architecture = "NemotronHForCausalLM"

    def check_supported(self, raw_config: dict[str, Any]) -> None:
        require_silu(raw_config.get("mamba_hidden_act", "silu"))
        if (activation := raw_config.get("mlp_hidden_act", "relu2")) != "relu2":
            raise SetupError(f"the activation {activation} is not supported, only relu2")
        if unknown := set(str(raw_config.get("hybrid_override_pattern", ""))) - set("M*-E"):
            raise SetupError(
                f"hybrid_override_pattern may have only M, *, - and E, and it has {min(unknown)!r}"
            )
        if raw_config.get("sliding_window"):
            raise SetupError("sliding_window is not supported in this family")
        if raw_config.get("moe_latent_size") and raw_config.get("mlp_bias"):
            raise SetupError("mlp_bias is not supported together with moe_latent_size")

    def uses_rope(self, raw_config: dict[str, Any]) -> bool:
        return False

    def read_decoder(self, config: Any) -> DecoderConfig:
        readers = {"linear_attention": _mamba, "full_attention": _attention, "mlp": _mlp, "moe": _experts}
        if not {"linear_attention", "full_attention"} & set(config.layer_types):
            raise SetupError("layers_block_type has neither a Mamba2 layer nor attention")
        return DecoderConfig(
            names=NAMES,
            layers=tuple((readers[layer_type](config),) for layer_type in config.layer_types),
            norm_eps=config.layer_norm_epsilon,
            max_positions=read_count(config, "max_position_embeddings"),
            residual_in_float32=config.residual_in_fp32,
        )


def _mamba(config: Any) -> SublayerConfig:
    return read_mamba(
        config,
        name="mixer",
        norm_name="norm",
        num_heads="mamba_num_heads",
        head_dim="mamba_head_dim",
        num_groups="n_groups",
        state_size="ssm_state_size",
        conv_kernel="conv_kernel",
        conv_bias=config.use_conv_bias,
        projection_bias=config.use_bias,
    )


def _attention(config: Any) -> SublayerConfig:
    return replace(read_attention(config, uses_rope=False), name="mixer", norm_name="norm")


def _mlp(config: Any, name: str = "mixer", size_key: str = "intermediate_size") -> MlpConfig:
    return MlpConfig(
        name=name,
        norm_name="norm",
        intermediate_size=read_count(config, size_key),
        bias=config.mlp_bias,
        activation=SQUARED_RELU,
    )


def _experts(config: Any) -> SublayerConfig:
    return replace(
        read_sigmoid_experts(config, "mixer", "norm", shared_size=0),
        activation=SQUARED_RELU,
        shared_expert=_mlp(config, "mixer.shared_experts", "moe_shared_expert_intermediate_size"),
        latent_size=None if config.moe_latent_size is None else read_count(config, "moe_latent_size"),
    )
