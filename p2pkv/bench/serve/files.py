"""Prompt files. Either kind may be a JSON array or JSON Lines."""

import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

_VALUE = re.compile(r"\S")
_ASKERS = "human", "user"


class Record(NamedTuple):
    prompt: str
    answer: str = ""
    output_tokens: int | None = None


def read_sharegpt(path: Path) -> list[Record]:
    """Each conversation's first question, and the answer to it. One that has no such pair is left out."""
    records, unanswered = [], 0
    for place, entry in _entries(path):
        turns = entry.get("conversations", entry.get("messages"))
        if not isinstance(turns, list):
            _refuse(path, place, 'has no list of "conversations"; is it for --dataset-name custom?')
        said = [_turn(path, place, turn) for turn in turns]
        asked = next((at for at, (speaker, _) in enumerate(said[:-1]) if speaker in _ASKERS), None)
        if asked is None:
            unanswered += 1
        else:
            records.append(Record(said[asked][1], said[asked + 1][1]))
    if not records:
        raise SetupError(f"{path} has no conversation in which a human or user is answered")
    if unanswered:
        log.warning("left out %d conversations in which no human or user is answered", unanswered)
    return records


def read_custom(path: Path) -> list[Record]:
    records = []
    for place, entry in _entries(path):
        prompt, length = entry.get("prompt"), entry.get("output_tokens")
        if not (isinstance(prompt, str) and prompt):
            _refuse(path, place, f'has no text in "prompt"; its fields are {[*entry][:8]}')
        # Exports from tables write 12 as "12" or 12.0.
        whole = re.fullmatch(r"\s*([1-9]\d{0,8})(\.0*)?\s*", str(length))
        if length not in (None, "") and not whole:
            _refuse(path, place, f'has "output_tokens": {length!r:.40}, which is no positive whole number')
        records.append(Record(_encodable(prompt), output_tokens=int(whole[1]) if whole else None))
    if not records:
        raise SetupError(f"{path} holds no prompt")
    return records


def _turn(path: Path, place: str, turn: object) -> tuple[str, str]:
    match turn:
        case {"from": str(speaker), "value": text} | {"role": str(speaker), "content": text}:
            if isinstance(text, str | None):
                return speaker.strip().lower(), _encodable(text or "")
    _refuse(path, place, 'has a turn that is neither {"from", "value"} nor {"role", "content"} with a text')


def _encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair, as in a cut emoji, and no tokenizer takes that."""
    return text.encode(errors="replace").decode()


def _entries(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 at byte {error.start}; save it as UTF-8") from error
    decoder, end, counted, line = json.JSONDecoder(), 0, 0, 1
    while start := _VALUE.search(text, end):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, end = decoder.raw_decode(text, counted)
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{path} is neither JSON nor JSON Lines: {error}") from error
        listed = isinstance(value, list)
        for number, entry in enumerate(value if listed else [value], 1):
            place = f"entry {number}" if listed else f"line {line}"
            if not isinstance(entry, dict):
                _refuse(path, place, "is no JSON object")
            yield place, entry


def _refuse(path: Path, place: str, problem: str) -> NoReturn:
    raise SetupError(f"{path}: {place} {problem}")
