"""The defaults that `--generation-config` and `--override-generation-config` give to requests."""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path

from p2pkv.protocol.errors import SetupError
from p2pkv_proxy.api.sampling import SamplingBody
from p2pkv_proxy.api.validation import validate_body
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.generation.request import Json

log = logging.getLogger(__name__)

FILE_NAME = "generation_config.json"
SAMPLING_KEYS = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
LENGTH_KEY = "max_new_tokens"


@dataclass(frozen=True)
class SamplingDefaults:
    fields: Json = field(default_factory=dict)  # for a body that leaves them out
    max_output_tokens: int | None = None  # it also limits a request that asks for more

    def apply(self, fields: Json) -> Json:
        """A beam search does not sample, so it takes only the penalty."""
        if fields.get("use_beam_search"):
            return {name: self.fields[name] for name in self.fields.keys() & {"repetition_penalty"}} | fields
        return self.fields | fields


def read_sampling_defaults(model_folder: Path, source: str, overrides: str | None) -> SamplingDefaults:
    """`source` is "vllm" for the API's own defaults, "auto" for the checkpoint's, or a folder."""
    given = parse_overrides(overrides) if overrides else {}
    path = (model_folder if source in ("auto", "vllm") else Path(source).expanduser()) / FILE_NAME
    if source == "vllm":
        _log_recommendation(path, given)
    elif source != "auto" or path.exists():
        given = _read_settings(path) | given
    max_output_tokens = given.pop(LENGTH_KEY, None)
    if max_output_tokens is not None and not (type(max_output_tokens) is int and max_output_tokens > 0):
        raise SetupError(f"the generation config's {LENGTH_KEY} must be 1 or more, not {max_output_tokens!r}")
    try:
        validate_body(SamplingBody, given)
    except ApiError as error:
        raise SetupError(f"the generation config has a bad {error.message}") from error
    return SamplingDefaults(given, max_output_tokens)


def parse_overrides(text: str) -> Json:
    try:
        overrides = json.loads(text)
    except ValueError as error:
        raise SetupError(f"--override-generation-config must be JSON: {error}") from error
    keys = (*SAMPLING_KEYS, LENGTH_KEY)
    if not isinstance(overrides, dict) or not overrides.keys() <= set(keys):
        raise SetupError(f"--override-generation-config must be an object with only {', '.join(keys)}")
    return overrides


def _read_settings(path: Path) -> Json:
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error
    if not isinstance(settings, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return {key: settings[key] for key in (*SAMPLING_KEYS, LENGTH_KEY) if settings.get(key) is not None}


def _log_recommendation(path: Path, overrides: Json) -> None:
    if not path.exists():
        return
    settings = _read_settings(path)
    differences = {
        key: settings[key]
        for key in SAMPLING_KEYS
        if key in settings
        and key not in overrides
        and settings[key] != SamplingBody.model_fields[key].default
    }
    if differences:
        log.info("the checkpoint recommends %s; --generation-config auto makes that the default", differences)
