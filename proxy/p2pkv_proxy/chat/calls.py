"""Reads tool calls from text that begins with a format's opener.

transformers' parser finds where calls begin. It cannot tell where they end, because it would take a closing
tag inside a JSON string for the end, and it does not follow a schema's references to an argument's type.
"""

import json
import re
from typing import Any, NamedTuple

from p2pkv_proxy.chat.arguments import JSON_DECODER, Argument, ParameterSchema
from p2pkv_proxy.chat.formats import Tags, ToolFormat
from p2pkv_proxy.generation.request import TOOL_NAME_PATTERN, Json

_SPACE = re.compile(r"\s*")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class _Malformed(ValueError):
    """The text is no call, or not yet a complete one."""


def _loosely(text: str) -> str:
    """A regex for the text, with any whitespace before it, within it and between its tags."""
    words = text.replace("><", "> <").split()
    return "".join(rf"\s*{re.escape(word)}" for word in words)


class _TagReader:
    """Reads arguments that each have their own tags."""

    def __init__(self, tags: Tags, call_end: str, has_grammar: bool) -> None:
        self._tags_tell_strings = tags.json_key_end is not None
        key_ends = f"(?P<string>{_loosely(tags.key_end)})"
        if tags.json_key_end:
            key_ends += f"|{_loosely(tags.json_key_end)}"
        # Where a value has lines of its own, the newline on each side of it belongs to the tags.
        newline = r"\n?" if tags.key_end.endswith("\n") else ""
        self._key = re.compile(rf"{_loosely(tags.key_begin)}(?P<name>[^<>\n]+?)(?:{key_ends}){newline}")
        # Without a grammar the whitespace varies, and a closing tag counts only if another tag follows it.
        follower = f"{_loosely(tags.key_begin)}|{_loosely(call_end.split()[0])}"
        loose_end = rf"{newline}{re.escape(tags.value_end.strip())}(?={follower})"
        self._value_end = re.compile(re.escape(tags.value_end) if has_grammar else loose_end)

    def read(self, text: str, position: int, parameters: Json) -> tuple[Json, int]:
        arguments = {}
        while key := self._key.match(text, position):
            value_end = self._value_end.search(text, key.end())
            if value_end is None:
                raise _Malformed
            name = key["name"].strip()
            is_string = key["string"] is not None if self._tags_tell_strings else None
            arguments[name] = Argument(text[key.end() : value_end.start()], is_string)
            position = value_end.end()
        return ParameterSchema(parameters).typed_values(arguments), position


class CallReader:
    """A format's compiled patterns. Any thread may use it."""

    def __init__(self, tool_format: ToolFormat, has_grammar: bool) -> None:
        self._format = tool_format
        markers = "|".join(map(re.escape, tool_format.markers))
        self._begin = re.compile(tool_format.begin_pattern or f"(?:{markers}){_loosely(tool_format.begin)}")
        name_end = tool_format.name_end_pattern or _loosely(tool_format.name_end or "")
        self._name = re.compile(rf"\s*({TOOL_NAME_PATTERN}){name_end}")
        self._tags = None
        if tool_format.tags:
            self._tags = _TagReader(tool_format.tags, tool_format.call_end, has_grammar)
        self._call_end = re.compile(_loosely(tool_format.call_end))
        self._separator = re.compile(_loosely(tool_format.separator or ""))
        self._end = re.compile(_loosely(tool_format.end))
        # Until this character has come, no call can be complete. Without one, only the reply's end tells.
        self.last_character = (tool_format.end or tool_format.call_end).strip()[-1:]

    def read(self, text: str, schemas: dict[str, Json], is_final: bool) -> tuple[list[Call], str]:
        """The calls at the start of the text, and the text after them. `schemas` has each tool's parameters.

        If more text may follow, there are calls only once all that belong together are complete.
        """
        calls = []
        position = 0
        try:
            call, position = self._read_call(text, _skip(self._begin, text, 0), schemas, is_final)
            calls.append(call)
            while self._format.end and not self._end.match(text, position):
                start = _skip(self._separator, text, position)
                call, position = self._read_call(text, start, schemas, is_final)
                calls.append(call)
            position = _skip(self._end, text, position)
        except (ValueError, RecursionError):
            if not is_final:
                return [], text
        return calls, text[position:]

    def _read_call(self, text: str, start: int, schemas: dict[str, Json], is_final: bool) -> tuple[Call, int]:
        if self._format.name_end is None:
            envelope, position = _read_object(text, start)
            name = envelope.get("name")
            arguments = envelope.get("arguments", envelope.get("parameters", {}))
            if isinstance(arguments, str):  # some models encode them twice
                arguments = JSON_DECODER.decode(arguments or "{}")
        elif named := self._name.match(text, start):
            name = named[1]
            if self._tags:
                arguments, position = self._tags.read(text, named.end(), schemas.get(name, {}))
            else:
                arguments, position = _read_object(text, named.end())
        else:
            raise _Malformed
        if not (
            isinstance(name, str) and re.fullmatch(TOOL_NAME_PATTERN, name) and isinstance(arguments, dict)
        ):
            raise _Malformed
        if self._format.may_lack_marker and name not in schemas:  # it may then be any JSON answer
            raise _Malformed
        # A whole JSON object at the reply's end is complete without its closing tag.
        ends_reply = is_final and not self._tags and _skip(_SPACE, text, position) == len(text)
        if not ends_reply:
            position = _skip(self._call_end, text, position)
        return Call(name, _encode(arguments)), position


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    if match is None:
        raise _Malformed
    return match.end()


def _read_object(text: str, start: int) -> tuple[Json, int]:
    value, position = JSON_DECODER.raw_decode(text, _skip(_SPACE, text, start))
    if not isinstance(value, dict):
        raise _Malformed
    return value, position


def _encode(arguments: dict[str, Any]) -> str:
    """A lone surrogate becomes U+FFFD, because no reply could be written with it."""
    return _SURROGATE.sub("\ufffd", json.dumps(arguments, ensure_ascii=False, allow_nan=False))
