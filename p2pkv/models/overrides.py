"""`--hf-overrides`, which edits `config.json` before anything reads it."""

import json
from typing import Any

from p2pkv.protocol.errors import SetupError

# transformers has moved these from the top level into `rope_parameters`. An override may name either place.
_MOVED_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")
ROPE_KEYS = ("rope_scaling", "rope_parameters", *_MOVED_ROPE_KEYS)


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
    """Spell the RoPE settings in the old way first. Otherwise a new scaling would take the base with it."""
    config = dict(config)
    rope = config.get("rope_parameters")
    is_one_for_all_layers = isinstance(rope, dict) and not any(
        isinstance(each, dict) for each in rope.values()
    )
    if is_one_for_all_layers and not overrides.keys().isdisjoint(ROPE_KEYS):
        rope = config.pop("rope_parameters")
        config |= {key: value for key, value in rope.items() if key in _MOVED_ROPE_KEYS}
        scaling = {key: value for key, value in rope.items() if key not in _MOVED_ROPE_KEYS}
        config["rope_scaling"] = config.get("rope_scaling") or scaling
    if "rope_parameters" in overrides:
        config.pop("rope_scaling", None)  # transformers would prefer it
    return config | overrides
