"""`--hf-overrides`, which edits `config.json` before anything reads it."""

import json
from typing import Any, TypeGuard

from p2pkv.protocol.errors import SetupError

# transformers has moved these from the top level into `rope_parameters`. An override may name either place.
_MOVED_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")
ROPE_KEYS = ("rope_scaling", "rope_parameters", *_MOVED_ROPE_KEYS)
_SCALING_KEYS = {
    *("rope_type", "type", "factor", "original_max_position_embeddings", *_MOVED_ROPE_KEYS),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),  # YaRN's
    *("low_freq_factor", "high_freq_factor"),  # Llama 3's
    *("mrope_section", "mrope_interleaved"),  # how images are rotated, which text need not know
}


def parse_overrides(hf_overrides: str | None) -> dict[str, Any]:
    try:
        overrides = {} if hf_overrides is None else json.loads(hf_overrides)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"--hf-overrides must be a JSON object: {error}") from error
    if not isinstance(overrides, dict) or not isinstance(overrides.get("text_config", {}), dict):
        raise SetupError("--hf-overrides must be a JSON object, and so must any text_config in it")
    return overrides


def apply_overrides(raw_config: dict[str, Any], hf_overrides: str | None) -> dict[str, Any]:
    """Each key replaces the config's. A key that a multimodal config lacks goes to its text model."""
    overrides = parse_overrides(hf_overrides)
    text_config = raw_config.get("text_config")
    if not isinstance(text_config, dict):
        return _override(raw_config, overrides)
    own = {key: value for key, value in overrides.items() if key in raw_config}
    for_text = {key: value for key, value in overrides.items() if key not in raw_config}
    return raw_config | own | {"text_config": _override(text_config, for_text | own.get("text_config", {}))}


def _override(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """New RoPE scaling must not take the checkpoint's base with it, wherever the checkpoint keeps that."""
    if overrides.keys().isdisjoint(ROPE_KEYS):
        return config | overrides
    _check_scaling(overrides.get("rope_scaling"))
    _check_scaling(overrides.get("rope_parameters"))
    config = dict(config)
    old = config.get("rope_parameters")
    new = overrides.get("rope_parameters")
    if _is_by_layer_type(old) and _is_by_layer_type(new):
        merged = {kind: _base_of(old.get(kind)) | settings for kind, settings in new.items()}
        overrides = overrides | {"rope_parameters": old | merged}
    elif isinstance(old, dict) and not _is_by_layer_type(old):  # spell it in the older way
        del config["rope_parameters"]
        config |= _base_of(old)
        scaling = {key: value for key, value in old.items() if key not in _MOVED_ROPE_KEYS}
        config["rope_scaling"] = config.get("rope_scaling") or scaling
    if "rope_parameters" in overrides:
        config.pop("rope_scaling", None)  # transformers would prefer it
    return config | overrides


def _is_by_layer_type(rope: Any) -> TypeGuard[dict[str, dict[str, Any]]]:
    return isinstance(rope, dict) and bool(rope) and all(isinstance(each, dict) for each in rope.values())


def _base_of(rope: dict[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (rope or {}).items() if key in _MOVED_ROPE_KEYS}


def _check_scaling(rope: Any) -> None:
    """transformers only logs these mistakes, and then runs without the setting."""
    if _is_by_layer_type(rope):
        for settings in rope.values():
            _check_scaling(settings)
    elif isinstance(rope, dict):
        if unknown := sorted(rope.keys() - _SCALING_KEYS):
            raise SetupError(f"--hf-overrides sets {unknown[0]!r}, which is no setting of RoPE")
        if "factor" in rope and rope.get("rope_type", rope.get("type", "default")) == "default":
            raise SetupError("--hf-overrides gives RoPE a factor, but no rope_type such as yarn or linear")
