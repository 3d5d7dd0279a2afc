"""Reads a checkpoint's config: the settings that all models have, and its family's list of layers."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from p2pkv.models.checkpoint import read_json
from p2pkv.models.families import FAMILIES, find_family, read_supported
from p2pkv.models.family import DecoderConfig
from p2pkv.models.overrides import ROPE_KEYS, parse_overrides
from p2pkv.models.quantization import Quantization, read_quantization, with_flag
from p2pkv.models.sublayer_configs import AttentionConfig, MoeConfig, RecurrentConfig, SublayerConfig
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Plain data. Workers compare its digest to check that they run the same model."""

    model_type: str
    vocab_size: int
    hidden_size: int
    tie_word_embeddings: bool
    dtype: str
    eos_ids: tuple[int, ...]
    decoder: DecoderConfig
    quantization: Quantization | None = None
    quantizes_while_loading: bool = False

    @property
    def sublayers(self) -> list[SublayerConfig]:
        return [sublayer for layer in self.decoder.layers for sublayer in layer]

    @property
    def has_recurrent_layers(self) -> bool:
        return any(isinstance(sublayer, RecurrentConfig) for sublayer in self.sublayers)

    @property
    def has_experts(self) -> bool:
        return any(isinstance(sublayer, MoeConfig) for sublayer in self.sublayers)

    @property
    def has_windows(self) -> bool:
        return any(isinstance(sublayer, AttentionConfig) and sublayer.window for sublayer in self.sublayers)


def read_config(
    folder: Path, hf_overrides: str | None = None, quantization: str | None = None
) -> ModelConfig:
    """The arguments after the folder are the values of those flags."""
    config = _read_config(folder, hf_overrides)
    overrides = parse_overrides(hf_overrides)
    for key in overrides:
        others = {other: value for other, value in overrides.items() if other != key}
        with suppress(SetupError):  # then the model needs this override
            if _read_config(folder, json.dumps(others)) == config:
                log.warning("%r in --hf-overrides changes nothing; another setting may outrank it", key)
    resulting = with_flag(config.quantization, quantization)
    return replace(config, quantization=resulting, quantizes_while_loading=resulting != config.quantization)


def register_model_type(folder: Path) -> None:
    """Tell transformers of a family's other name. Loading a tokenizer reads the config beside it too."""
    model_type = read_json(folder / "config.json").get("model_type")
    for family in FAMILIES:
        if model_type in family.other_model_types and model_type not in CONFIG_MAPPING:
            usual_class = CONFIG_MAPPING[family.model_type]
            AutoConfig.register(
                model_type, type(usual_class.__name__, (usual_class,), {"model_type": model_type})
            )


def _read_config(folder: Path, hf_overrides: str | None) -> ModelConfig:
    raw_config = read_supported(folder, hf_overrides)
    family = find_family(raw_config)
    register_model_type(folder)
    try:
        config = AutoConfig.for_model(**raw_config)
    except Exception as error:  # transformers' validators raise many types
        raise SetupError(
            f"config.json in {folder} is not a valid {family.model_type} config: {error}"
        ) from error
    overrides = parse_overrides(hf_overrides)
    _check_override_keys(folder, config, overrides)
    text_config = config.get_text_config()
    eos_ids = getattr(config, "eos_token_id", None)
    if eos_ids is None:
        eos_ids = text_config.eos_token_id
    return ModelConfig(
        decoder=family.read_decoder(text_config),
        model_type=family.model_type,
        vocab_size=text_config.vocab_size,
        hidden_size=text_config.hidden_size,
        tie_word_embeddings=config.tie_word_embeddings,
        dtype=str(config.dtype or text_config.dtype or family.default_dtype).removeprefix("torch."),
        eos_ids=_read_eos_ids(folder, eos_ids, text_config.vocab_size),
        quantization=read_quantization(folder, raw_config),
    )


def _check_override_keys(folder: Path, config: Any, overrides: dict[str, Any]) -> None:
    """transformers keeps any key that it is given, so a misspelt one would do nothing."""
    if not overrides:
        return
    stored = read_json(folder / "config.json")
    known_keys = {*stored, *(stored.get("text_config") or ()), *ROPE_KEYS, "head_dim", "quantization_config"}
    defaults = type(config)(), type(config.get_text_config())()
    for key in *overrides, *overrides.get("text_config", ()):
        if key not in known_keys and not any(hasattr(each, key) for each in defaults):
            raise SetupError(f"--hf-overrides sets {key!r}, which a {config.model_type} config does not have")


def _read_eos_ids(folder: Path, from_config: int | list[int] | None, vocab_size: int) -> tuple[int, ...]:
    """The ids in `generation_config.json`, or those in `config.json` if it has none."""
    path = folder / "generation_config.json"
    eos_ids = read_json(path).get("eos_token_id") if path.exists() else None
    if eos_ids in (None, []):
        eos_ids = from_config
    if eos_ids is None:
        return ()
    if not isinstance(eos_ids, list):
        eos_ids = [eos_ids]
    if not all(isinstance(token, int) for token in eos_ids):
        raise SetupError(f"eos_token_id in {folder} must be token ids, not {eos_ids}")
    out_of_range = [token for token in eos_ids if not 0 <= token < vocab_size]
    if out_of_range:
        log.warning(
            "the EOS ids %s are outside the vocabulary of %d, and end nothing", out_of_range, vocab_size
        )
    return tuple(sorted(token for token in eos_ids if token not in out_of_range))
