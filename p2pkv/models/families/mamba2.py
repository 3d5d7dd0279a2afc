"""Mamba2. Every layer is a recurrent mixer, with no attention and no MLP."""

from typing import Any

from p2pkv.models.family import DecoderConfig, Family, ModuleNames
from p2pkv.models.readers import read_mamba, require_silu

NAMES = ModuleNames(
    base_model="backbone",
    embedding="backbone.embeddings",
    layers="backbone.layers",
    final_norm="backbone.norm_f",
    renames={".embedding.": ".embeddings."},  # as mamba_ssm saves it
)


class Mamba2(Family):
    model_type = "mamba2"
    architecture = "Mamba2ForCausalLM"

    def check_supported(self, raw_config: dict[str, Any]) -> None:
        require_silu(raw_config.get("hidden_act", "silu"))

    def read_decoder(self, config: Any) -> DecoderConfig:
        mixer = read_mamba(
            config,
            name="mixer",
            norm_name="norm",
            num_heads="num_heads",
            head_dim="head_dim",
            num_groups="n_groups",
            state_size="state_size",
            conv_kernel="conv_kernel",
            conv_bias=config.use_conv_bias,
            projection_bias=config.use_bias,
        )
        layer = (mixer,)
        return DecoderConfig(
            names=NAMES,
            layers=(layer,) * config.num_hidden_layers,
            norm_eps=config.layer_norm_epsilon,
            max_positions=None,
            residual_in_float32=config.residual_in_fp32,
        )
