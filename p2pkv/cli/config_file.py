"""Reads the YAML file that `--config` names."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from p2pkv.protocol.errors import SetupError

_NULL_TAG = "tag:yaml.org,2002:null"


@dataclass(frozen=True)
class Entry:
    """One key of the file. Plain values stay as they were typed, since YAML would read a key 0123 as 83."""

    key: str  # with dashes
    place: str  # the file and the line, for errors
    words: list[str] | None  # a plain value or a list of them, or None for anything more deeply nested
    as_json: str | None  # a list or a mapping, or None for a plain value


def read_config_file(name: str) -> list[Entry]:
    """A key with no value is left out."""
    try:
        with Path(name).expanduser().open("rb") as file:  # from bytes, YAML honours a byte order mark
            return _read_entries(yaml.SafeLoader(file), name)
    except OSError as error:
        raise SetupError(f"cannot read --config {name}: {error.strerror}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise SetupError(f"{name} is not valid YAML: {error}") from error


def _read_entries(loader: Any, name: str) -> list[Entry]:
    root = loader.get_single_node()
    if not isinstance(root, yaml.MappingNode):
        raise SetupError(f"{name} must map flags' names to their values, with lines such as `port: 8000`")
    for key, _ in root.value:
        if isinstance(key, yaml.ScalarNode):
            key.value = key.value.replace("_", "-")
    _check_keys(root, name)
    loader.flatten_mapping(root)  # puts what `<<` merges first, so that the file's own keys replace it
    entries = {}
    for key, node in root.value:
        if node.tag != _NULL_TAG:
            entries[key.value] = _read_entry(loader, key.value, node, _place(name, key))
    return list(entries.values())


def _read_entry(loader: Any, key: str, node: Any, place: str) -> Entry:
    if isinstance(node, yaml.ScalarNode):
        return Entry(key, place, [node.value], as_json=None)
    try:
        as_json = json.dumps(loader.construct_document(node))
    except (TypeError, ValueError) as error:
        raise SetupError(f"{place}: {key} cannot be written as JSON: {error}") from error
    is_plain_list = all(isinstance(item, yaml.ScalarNode) for item in node.value)
    if isinstance(node, yaml.SequenceNode) and is_plain_list:
        return Entry(key, place, [item.value for item in node.value], as_json)
    return Entry(key, place, None, as_json)


def _check_keys(node: Any, name: str) -> None:
    """Refuse a key that appears twice in a mapping, because PyYAML would silently keep the last."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_keys(item, name)
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise SetupError(f"{_place(name, key)}: a key must be a name")
            if key.value in seen:
                raise SetupError(f"{_place(name, key)}: {key.value} is set twice")
            seen.add(key.value)
            _check_keys(value, name)


def _place(name: str, node: Any) -> str:
    return f"{name}, line {node.start_mark.line + 1}"
