"""A model's shape, from its `config.json`. Whatever we would compute wrongly is refused here, by name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from p2pkv.models.checkpoint import read_json
from p2pkv.models.families import read_supported
from p2pkv.protocol.errors import SetupError


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    rope: dict[str, Any]
    max_positions: int
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied: bool
    dtype: str
    eos_ids: tuple[int, ...]


def read_config(folder: Path) -> ModelConfig:
    raw = read_supported(folder)
    try:
        config = AutoConfig.for_model(**raw)
    except Exception as error:  # transformers' validators raise many types
        raise SetupError(
            f"config.json in {folder} is not a valid {raw['model_type']} config: {error}"
        ) from error
    _refuse_features(config)
    family = config.model_type
    attention_bias = family != "qwen2" and bool(config.attention_bias)
    return ModelConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        eps=config.rms_norm_eps,
        rope=dict(config.rope_parameters),
        max_positions=config.max_position_embeddings,
        qkv_bias=family == "qwen2" or attention_bias,
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family == "qwen3",
        tied=config.tie_word_embeddings,
        dtype=str(config.dtype or "float32").removeprefix("torch."),
        eos_ids=_eos_ids(folder, config.eos_token_id, config.vocab_size),
    )


def _refuse_features(config: Any) -> None:
    window = getattr(config, "sliding_window", None)
    if window is not None or set(getattr(config, "layer_types", None) or []) - {"full_attention"}:
        raise SetupError(f"sliding window attention is not supported (sliding_window is {window})")
    if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        raise SetupError("RoPE with a partial_rotary_factor is not supported")
    if config.hidden_act != "silu":
        raise SetupError(f"the activation {config.hidden_act} is not supported, only silu")
    if config.num_attention_heads % config.num_key_value_heads:
        raise SetupError("num_attention_heads must be a multiple of num_key_value_heads")


def _eos_ids(folder: Path, from_config: int | list[int] | None, vocab_size: int) -> tuple[int, ...]:
    path = folder / "generation_config.json"
    ids = read_json(path).get("eos_token_id") if path.exists() else None
    ids = from_config if ids in (None, []) else ids
    ids = [] if ids is None else ids if isinstance(ids, list) else [ids]
    if not all(isinstance(token, int) and 0 <= token < vocab_size for token in ids):
        raise SetupError(f"eos_token_id in {folder} must be ids below {vocab_size}, not {ids}")
    return tuple(sorted(ids))
