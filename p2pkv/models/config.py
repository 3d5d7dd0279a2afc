"""A model's shape, from its `config.json`. Whatever we would compute wrongly is refused here, by name."""

import logging
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from p2pkv.models.checkpoint import read_json
from p2pkv.models.families import read_supported
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

MAX_TAPS = 16
# Whether a layer of each type is recurrent. transformers has renamed both.
LAYER_TYPES = {"full_attention": False, "attention": False, "linear_attention": True, "mamba": True}


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: dict[str, Any] | None  # None: no positions at all
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool


@dataclass(frozen=True)
class MambaConfig:
    heads: int
    head_dim: int
    groups: int  # of heads that share B and C
    state_size: int
    taps: int  # of the convolution
    conv_bias: bool
    bias: bool
    dt_limits: tuple[float, float]

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """Of the convolution: x, B and C."""
        return self.inner + 2 * self.groups * self.state_size


@dataclass(frozen=True)
class Scales:
    """Granite multiplies its embeddings and each sublayer's output, and divides its logits."""

    embedding: float = 1
    residual: float = 1
    logits: float = 1


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    tied: bool
    dtype: str
    eos_ids: tuple[int, ...]
    eps: float
    recurrent: tuple[bool, ...]  # for each layer: Mamba2, or else attention
    attention: AttentionConfig | None = None
    mamba: MambaConfig | None = None
    max_positions: int | None = None  # a recurrence has no limit of its own
    intermediate_size: int = 0  # 0: the layers have no MLP
    mlp_bias: bool = False
    wide_residual: bool = False  # in float32
    scales: Scales = field(default_factory=Scales)

    @property
    def kv_heads(self) -> int:
        return self.attention.kv_heads if self.attention else 1


def read_config(folder: Path) -> ModelConfig:
    raw = read_supported(folder)
    try:
        config = AutoConfig.for_model(**raw)
    except Exception as error:  # transformers' validators raise many types
        raise SetupError(
            f"config.json in {folder} is not a valid {raw['model_type']} config: {error}"
        ) from error
    if config.hidden_act != "silu":
        raise SetupError(f"the activation {config.hidden_act} is not supported, only silu")
    layers = {"mamba2": _mamba2, "granitemoehybrid": _granite}.get(config.model_type, _llama)
    return ModelConfig(
        family=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        tied=config.tie_word_embeddings,
        dtype=str(config.dtype or "float32").removeprefix("torch."),
        eos_ids=_eos_ids(folder, config.eos_token_id, config.vocab_size),
        **layers(config),
    )


def _llama(config: Any) -> dict[str, Any]:
    window = getattr(config, "sliding_window", None)
    if window is not None or set(getattr(config, "layer_types", None) or []) - {"full_attention"}:
        raise SetupError(f"sliding window attention is not supported (sliding_window is {window})")
    return {
        "eps": config.rms_norm_eps,
        "recurrent": (False,) * config.num_hidden_layers,
        "attention": _attention(config, dict(config.rope_parameters), scale=None),
        "max_positions": config.max_position_embeddings,
        "intermediate_size": config.intermediate_size,
        "mlp_bias": config.model_type == "llama" and config.mlp_bias,
    }


def _mamba2(config: Any) -> dict[str, Any]:
    sizes = "num_heads", "head_dim", "n_groups", "state_size", "conv_kernel"
    return {
        "eps": config.layer_norm_epsilon,
        "recurrent": (True,) * config.num_hidden_layers,
        "mamba": _mamba(config, sizes, config.use_conv_bias, config.use_bias),
        "wide_residual": config.residual_in_fp32,
    }


def _granite(config: Any) -> dict[str, Any]:
    kinds = config.layer_types
    if len(kinds) != config.num_hidden_layers or set(kinds) - LAYER_TYPES.keys():
        raise SetupError(f"layer_types must name mamba or attention for each layer, and it is {kinds}")
    recurrent = tuple(LAYER_TYPES[kind] for kind in kinds)
    factors = "embedding_multiplier", "residual_multiplier", "logits_scaling", "attention_multiplier"
    *scales, scale = _positive(config, factors)
    rope = dict(config.rope_parameters) if config.position_embedding_type == "rope" else None
    sizes = "mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state", "mamba_d_conv"
    biases = config.mamba_conv_bias, config.mamba_proj_bias
    return {
        "eps": config.rms_norm_eps,
        "recurrent": recurrent,
        "attention": None if all(recurrent) else _attention(config, rope, scale),
        "mamba": _mamba(config, sizes, *biases) if any(recurrent) else None,
        "max_positions": config.max_position_embeddings,
        "intermediate_size": config.shared_intermediate_size,
        "scales": Scales(*scales),
    }


def _attention(config: Any, rope: dict[str, Any] | None, scale: float | None) -> AttentionConfig:
    if rope and rope.get("partial_rotary_factor", 1) != 1:
        raise SetupError("RoPE with a partial_rotary_factor is not supported")
    if config.num_attention_heads % config.num_key_value_heads:
        raise SetupError("num_attention_heads must be a multiple of num_key_value_heads")
    family = config.model_type
    bias = family != "qwen2" and bool(config.attention_bias)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return AttentionConfig(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        scale=scale or head_dim**-0.5,
        rope=rope,
        qkv_bias=family == "qwen2" or bias,
        output_bias=bias,
        qk_norm=family == "qwen3",
    )


def _mamba(config: Any, sizes: tuple[str, ...], conv_bias: bool, bias: bool) -> MambaConfig:
    """`sizes` are this family's names for the first fields of a `MambaConfig`."""
    heads, head_dim, groups, state_size, taps = _positive(config, sizes)
    if heads % groups:
        raise SetupError(f"{sizes[0]} must be a multiple of {sizes[2]}")
    if not 2 <= taps <= MAX_TAPS:
        raise SetupError(f"{sizes[4]} must be from 2 to {MAX_TAPS}, not {taps}")
    limits = getattr(config, "time_step_limit", None) or (0, math.inf)
    if len(limits) != 2 or not limits[0] <= limits[1]:
        raise SetupError(f"time_step_limit must be a lower and an upper bound, not {limits}")
    low, high = map(float, limits)
    return MambaConfig(heads, head_dim, groups, state_size, taps, bool(conv_bias), bool(bias), (low, high))


def _positive(config: Any, names: tuple[str, ...]) -> list[Any]:
    values = [getattr(config, name) for name in names]
    for name, value in zip(names, values, strict=True):
        if not (isinstance(value, int | float) and 0 < value < math.inf):
            raise SetupError(f"{name} must be a positive number, not {value}")
    return values


def _eos_ids(folder: Path, from_config: int | list[int] | None, vocab_size: int) -> tuple[int, ...]:
    path = folder / "generation_config.json"
    ids = read_json(path).get("eos_token_id") if path.exists() else None
    ids = from_config if ids in (None, []) else ids
    ids = [] if ids is None else ids if isinstance(ids, list) else [ids]
    if not all(isinstance(token, int) for token in ids):
        raise SetupError(f"eos_token_id in {folder} must be token ids, not {ids}")
    if impossible := [token for token in ids if not 0 <= token < vocab_size]:
        log.warning(
            "the EOS ids %s are outside the vocabulary of %d, and end nothing", impossible, vocab_size
        )
    return tuple(sorted(token for token in ids if token not in impossible))
