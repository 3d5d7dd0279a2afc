"""Reads the files of the sharegpt and custom datasets. Either may be a JSON array or JSON Lines."""

import json
import logging
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

_NON_SPACE = re.compile(r"\S")
_USER_ROLES = "human", "user"


class Record(NamedTuple):
    prompt: str
    answer: str = ""
    output_tokens: int | None = None


class _Message(NamedTuple):
    role: str
    text: str


def read_sharegpt(path: Path) -> list[Record]:
    """Each conversation's first question and its answer. A conversation without them is left out."""
    records = []
    unanswered = 0
    for location, entry in _entries(path):
        turns = entry.get("conversations", entry.get("messages"))
        if not isinstance(turns, list):
            _reject(path, location, 'has no list of "conversations"; is it for --dataset-name custom?')
        messages = [_parse_turn(path, location, turn) for turn in turns]
        for question, answer in pairwise(messages):
            if question.role in _USER_ROLES:
                records.append(Record(question.text, answer.text))
                break
        else:
            unanswered += 1
    if not records:
        raise SetupError(f"{path} has no conversation in which a human or user is answered")
    if unanswered:
        log.warning("left out %d conversations in which no human or user is answered", unanswered)
    return records


def read_custom(path: Path) -> list[Record]:
    records = []
    for location, entry in _entries(path):
        prompt = entry.get("prompt")
        if not isinstance(prompt, str) or not prompt:
            _reject(path, location, f'has no text in "prompt"; its fields are {list(entry)[:8]}')
        output_tokens = _parse_output_tokens(path, location, entry.get("output_tokens"))
        records.append(Record(_encodable(prompt), output_tokens=output_tokens))
    if not records:
        raise SetupError(f"{path} holds no prompt")
    return records


def _parse_output_tokens(path: Path, location: str, value: object) -> int | None:
    """A file exported from a table may write 12 as "12" or 12.0, and a missing value as an empty string."""
    if value is None or value == "":
        return None
    number = re.fullmatch(r"\s*(?P<digits>[1-9]\d{0,8})(\.0*)?\s*", str(value))
    if not number:
        _reject(path, location, f'has "output_tokens": {value!r:.40}, which is no positive whole number')
    return int(number["digits"])


def _parse_turn(path: Path, location: str, turn: object) -> _Message:
    match turn:
        case {"from": str(role), "value": text} | {"role": str(role), "content": text}:
            if isinstance(text, str | None):
                return _Message(role.strip().lower(), _encodable(text or ""))
    _reject(
        path, location, 'has a turn that is neither {"from", "value"} nor {"role", "content"} with a text'
    )


def _encodable(text: str) -> str:
    """Replace lone surrogates. JSON can hold one, such as half of an emoji, but no tokenizer accepts it."""
    return text.encode(errors="replace").decode()


def _entries(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each object in the file, after its location for error messages, such as "line 3"."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 at byte {error.start}; save it as UTF-8") from error
    decoder = json.JSONDecoder()
    start = 0
    end = 0
    line = 1  # the line on which `start` lies
    while next_value := _NON_SPACE.search(text, end):
        line += text.count("\n", start, next_value.start())
        start = next_value.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{path} is neither JSON nor JSON Lines: {error}") from error
        is_array = isinstance(value, list)
        for number, entry in enumerate(value if is_array else [value], 1):
            location = f"entry {number}" if is_array else f"line {line}"
            if not isinstance(entry, dict):
                _reject(path, location, "is no JSON object")
            yield location, entry


def _reject(path: Path, location: str, problem: str) -> NoReturn:
    raise SetupError(f"{path}: {location} {problem}")
