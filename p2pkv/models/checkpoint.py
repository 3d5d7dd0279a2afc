"""Finds a checkpoint's files, on the hub or in a folder."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from p2pkv.protocol.errors import SetupError

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WEIGHT_FILES = ["model.safetensors", "model-*.safetensors"]


def locate(model: str, revision: str | None, weights: bool) -> Path:
    """The checkpoint's folder, after downloading what is missing."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise SetupError(f"--revision is for models on the hub, and {model} is a folder")
        return folder
    try:
        patterns = _SMALL_FILES + _WEIGHT_FILES * weights
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub client passes on the errors of whichever HTTP library it uses
        raise SetupError(
            f"{model} is no folder, and the Hugging Face hub did not give it: {error}"
        ) from error


def locate_tokenizer(model: str, revision: str | None, tokenizer: str | None) -> Path:
    return locate(tokenizer, None, weights=False) if tokenizer else locate(model, revision, weights=False)


def _special_float(fields: dict[str, Any]) -> Any:
    """transformers saves infinity, which JSON lacks, as an object."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), object_hook=_special_float)
    except (OSError, TypeError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content


def weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if index.exists():
        return sorted({folder / name for name in read_json(index).get("weight_map", {}).values()})
    raise SetupError(
        f"{folder} has neither {single.name} nor {index.name}. "
        "Only safetensors weights are read; --load-format dummy needs none."
    )
