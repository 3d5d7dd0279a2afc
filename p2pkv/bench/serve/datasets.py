"""Reads the files of the sharegpt and custom datasets. Either may be a JSON array or JSON Lines."""

import json
import logging
from collections.abc import Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from p2pkv.bench.serve.files import Entry, read_json
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

_SYSTEM_ROLES = "system", "developer"
_USER_ROLES = "human", "user"
_TOOL_ROLES = "tool", "observation", "function", "function_response", "ipython"


class Record(NamedTuple):
    prompt: str
    answer: str = ""
    output_tokens: int | None = None


class Dialogue(NamedTuple):
    """A recorded conversation."""

    system: str
    turns: list[Record]


class _Message(NamedTuple):
    role: str
    text: str


class _NotText(Exception):
    """A message has a part, such as an image, that the load tester cannot send."""


def read_sharegpt(path: Path) -> list[Record]:
    """Each conversation's first question and its answer. A conversation without them is left out."""
    records = []
    unanswered = 0
    for messages in _read_messages(path):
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


def read_dialogues(path: Path, min_turns: int) -> list[Dialogue]:
    """The conversations that have at least this many answered questions."""
    dialogues = [_to_dialogue(messages) for messages in _read_messages(path)]
    long_enough = [dialogue for dialogue in dialogues if len(dialogue.turns) >= min_turns]
    if not long_enough:
        raise SetupError(
            f"{path} has no conversation with {min_turns} answered questions; see --multi-turn-min-turns"
        )
    if num_short := len(dialogues) - len(long_enough):
        log.warning("left out %d conversations with fewer than %d answered questions", num_short, min_turns)
    return long_enough


def read_custom(path: Path) -> list[Record]:
    records = []
    for entry in read_json(path):
        try:
            prompt = _text(entry.fields.get("prompt"))
        except _NotText as error:
            entry.reject(f"has {error}")
        if not prompt:
            entry.reject(f'has no text in "prompt"; its fields are {list(entry.fields)[:8]}')
        # A file exported from a table writes a missing value as an empty string.
        has_length = entry.fields.get("output_tokens") not in (None, "")
        output_tokens = entry.whole_number("output_tokens", minimum=1) if has_length else None
        records.append(Record(prompt, output_tokens=output_tokens))
    if not records:
        raise SetupError(f"{path} holds no prompt")
    return records


def _read_messages(path: Path) -> Iterator[list[_Message]]:
    """Yield the messages of each conversation that is all text."""
    left_out = []
    for entry in read_json(path):
        turns = entry.fields.get("conversations", entry.fields.get("messages"))
        if not isinstance(turns, list):
            entry.reject('has no list of "conversations" or "messages"; is it for --dataset-name custom?')
        try:
            yield [_parse_message(entry, turn) for turn in turns]
        except _NotText as error:
            left_out.append(f"{entry.location} has {error}")
    if left_out:
        log.warning("left out %d conversations that are not all text: %s", len(left_out), left_out[0])


def _parse_message(entry: Entry, turn: object) -> _Message:
    match turn:
        case {"role": str(role), "tool_calls": [_, *_] as calls, **other_fields}:
            # The calls are part of the answer's length.
            text = (_text(other_fields.get("content")) or "") + json.dumps(calls)
            return _Message(role.strip().lower(), text)
        case {"from": str(role), "value": content} | {"role": str(role), "content": content}:
            if isinstance(content, str | list | None):
                return _Message(role.strip().lower(), _text(content) or "")
    entry.reject('has a turn that is neither {"from", "value"} nor {"role", "content"} with a text')


def _text(content: object) -> str | None:
    """A string, or a list of parts joined by newlines, as servers join them. Anything else gives None."""
    if isinstance(content, list):
        content = "\n".join(map(_part_text, content))
    if not isinstance(content, str):
        return None
    # JSON can hold a lone surrogate, such as half of an emoji, but no tokenizer accepts it.
    return content.encode(errors="replace").decode()


def _part_text(part: object) -> str:
    match part:
        case str(text) | {"text": str(text)}:
            return text
        case {"type": str(kind)}:
            raise _NotText(f"a part of type {kind!r:.40} with no text")
    raise _NotText(f"the part {part!r:.40}, which has no text")


def _to_dialogue(messages: list[_Message]) -> Dialogue:
    """Messages in a row from one side count as one. A tool's result is on the user's side."""
    system = "\n".join(message.text for message in messages if message.role in _SYSTEM_ROLES)
    spoken = [message for message in messages if message.role not in _SYSTEM_ROLES]
    turns = []
    question = ""
    for is_question, group in groupby(spoken, lambda message: message.role in _USER_ROLES + _TOOL_ROLES):
        text = "\n".join(message.text for message in group)
        if is_question:
            question = text
        elif question:
            turns.append(Record(question, text))
    return Dialogue(system, turns)
