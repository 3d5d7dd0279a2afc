"""Finds a checkpoint's files, on the hub or in a folder, by the rules that transformers follows."""

import codecs
import glob
import json
import logging
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

# In the hub's patterns a star also matches a slash, so these include indexes and templates in subfolders.
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "tiktoken.model"]
_VOCABULARY_FILES = ["tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json"]
_TOKENIZER_SETTINGS = ["config.json", "tokenizer_config.json"]
_OLD_TOKENIZER_SETTINGS = ["special_tokens_map.json", "added_tokens.json"]
_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"


def locate(model: str, revision: str | None, weights: bool, download_dir: str | None = None) -> Path:
    """The checkpoint's folder. What it lacks is downloaded first, and the weights only if asked for."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise SetupError(f"--revision is for models on the hub, and {model} is a folder")
        return folder
    folder = _download(model, revision, download_dir, _SMALL_FILES)
    if not weights:
        return folder
    # A repository may hold several copies of the weights, so only those that will be read are downloaded.
    if _weights_named_in_config(folder) is None:
        # transformers prefers the single file to an index.
        _download(model, revision, download_dir, [_SINGLE_FILE])
    names = [path.relative_to(folder).as_posix() for path in weight_files(folder)]
    return _download(model, revision, download_dir, [glob.escape(name) for name in names])


def _download(model: str, revision: str | None, download_dir: str | None, patterns: list[str]) -> Path:
    cache_dir = Path(download_dir).expanduser() if download_dir else None
    if cache_dir:
        try:
            cache_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(
                f"cannot make the folder {cache_dir} (--download-dir): {error.strerror}"
            ) from error
    try:
        return Path(snapshot_download(model, revision=revision, cache_dir=cache_dir, allow_patterns=patterns))
    except Exception as error:  # the hub client passes on the errors of whichever HTTP library it uses
        raise SetupError(
            f"{model} is no folder, and the Hugging Face hub did not give it: {error}"
        ) from error


def locate_tokenizer(
    model: str, revision: str | None, tokenizer: str | None, download_dir: str | None = None
) -> Path:
    """The folder of the tokenizer that `--tokenizer` names, or else of the model's own."""
    if tokenizer:
        folder = locate(tokenizer, None, weights=False, download_dir=download_dir)
    else:
        folder = locate(model, revision, weights=False, download_dir=download_dir)
    if has_tokenizer(folder):
        _check_tokenizer_settings(folder)
    return folder


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _VOCABULARY_FILES)


def _check_tokenizer_settings(folder: Path) -> None:
    """Name a broken file here, because transformers' own error says neither which file nor why."""
    _check_plain_json(folder, _TOKENIZER_SETTINGS)
    path = folder / "tokenizer_config.json"
    settings = read_json(path) if path.exists() else {}
    if "added_tokens_decoder" not in settings:  # only then does transformers read the old files
        _check_plain_json(folder, _OLD_TOKENIZER_SETTINGS)
    max_length = settings.get("model_max_length")
    if not isinstance(max_length, int | float | None):
        raise SetupError(f"model_max_length in {path} must be a number, not {max_length!r}")
    template = folder / "chat_template.jinja"
    if template.is_file() and template.read_bytes().startswith(codecs.BOM_UTF8):
        log.warning("%s starts with a byte order mark, which will be part of every chat's prompt", template)


def _check_plain_json(folder: Path, names: list[str]) -> None:
    for name in names:
        path = folder / name
        if path.exists():
            try:
                json.loads(path.read_text(encoding="utf-8"))
            except (OSError, ValueError) as error:
                raise SetupError(f"{path} must be JSON in UTF-8, with no byte order mark: {error}") from error


def _decode_special_float(fields: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers saves it as an object with the one key `__float__`."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), object_hook=_decode_special_float)
    except (OSError, TypeError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content


def weight_files(folder: Path) -> list[Path]:
    """The file that `config.json` names, or else the single file, or else the files in the index."""
    entry = _weights_named_in_config(folder)
    if entry is None:
        entry = folder / _SINGLE_FILE
        if not entry.exists():
            entry = folder / _INDEX_FILE
        if not entry.exists():
            raise SetupError(
                f"{folder} has neither {_SINGLE_FILE} nor {_INDEX_FILE}. "
                "Only safetensors weights are read; --load-format dummy needs none."
            )
    if entry.suffix == ".safetensors":
        return [entry]
    weight_map = read_json(entry).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise SetupError(f"{entry} must have a weight_map from the tensors' names to their files")
    # The names are relative to the checkpoint's folder, even if the index is in a subfolder.
    return sorted({_path_in_folder(folder, name, str(entry)) for name in weight_map.values()})


def _weights_named_in_config(folder: Path) -> Path | None:
    name = read_json(folder / "config.json").get("transformers_weights")
    if name is None:
        return None
    source = f"transformers_weights in {folder / 'config.json'}"
    if not str(name).endswith((".safetensors", ".safetensors.index.json")):
        raise SetupError(f"{source} must name a safetensors file or index, not {name!r}")
    return _path_in_folder(folder, name, source)


def _path_in_folder(folder: Path, name: object, source: str) -> Path:
    """Refuse a name that leaves the folder. Links are not resolved, since the hub's cache is made of them."""
    if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
        raise SetupError(f"{source} must name files inside the checkpoint's folder, not {name!r}")
    return folder / name
