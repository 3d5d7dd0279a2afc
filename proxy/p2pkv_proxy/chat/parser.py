"""Splits one choice's text into reasoning, an answer and tool calls, as it is generated.

It is fed one token's text at a time, so its result cannot depend on how tokens were grouped on their way, or
on which worker sampled them. Whatever is not a well-formed call stays text.
"""

import re
import secrets
import string
from dataclasses import dataclass
from enum import Enum, auto

from p2pkv_proxy.chat.calls import Call, CallReader
from p2pkv_proxy.chat.formats import ReasoningFormat, ToolFormat
from p2pkv_proxy.chat.regions import DEFAULT_REGION, Piece, RegionSplitter, RegionTemplate
from p2pkv_proxy.generation.events import Event, Reasoning, Text, ToolCall
from p2pkv_proxy.generation.request import Json

SHORT_ID_LENGTH = 9
# These keep the time linear in the output. An incomplete call is read again only once its text has grown by
# this factor, less the slack. After this many openers that began no call, the rest of a reply is text.
REREAD_GROWTH = 1.1
REREAD_SLACK = 256  # so a call of up to 2,560 characters is read whenever it may be complete
MAX_FALSE_OPENERS = 16

_ID_CHARACTERS = string.ascii_letters + string.digits


class ReasoningState(Enum):
    """Where the prompt leaves the model."""

    MAY_BEGIN = auto()
    OPEN = auto()
    OVER = auto()


class ReasoningSyntax:
    def __init__(self, reasoning_format: ReasoningFormat) -> None:
        self.format = reasoning_format
        # Reasoning can only begin a reply. A later tag is part of the answer.
        opener = rf"\A\s*{re.escape(reasoning_format.begin)}"
        fields = reasoning_format.fields or {
            "reasoning": {"open_pattern": opener, "close": reasoning_format.end}
        }
        self.template = RegionTemplate(fields, reasoning_format.begin[0] + reasoning_format.end[0])


class CallSyntax:
    def __init__(self, tool_format: ToolFormat, has_grammar: bool, constrains_answer: bool) -> None:
        self.format = tool_format
        # A grammar does not reach into the reasoning, so under one, a call in there would escape it.
        self.allows_calls_in_reasoning = not has_grammar
        first_characters = "".join(marker[:1] or "{" for marker in tool_format.markers)
        # A constrained answer is never followed by calls, and what looks like one inside it is none.
        anchor = r"\A\s*" if constrains_answer else ""
        opener = f"{anchor}(?={tool_format.opener})"
        self.template = RegionTemplate({"calls": {"open_pattern": opener}}, first_characters)
        self.reader = CallReader(tool_format, has_grammar)


@dataclass(frozen=True, kw_only=True)
class ReplySyntax:
    """What to expect in the replies to one prompt."""

    reasoning: ReasoningSyntax | None  # None if reasoning is not split off
    reasoning_state: ReasoningState
    calls: CallSyntax | None  # None if no tool may be called
    schemas: dict[str, Json]  # of each tool's parameters
    allows_several_calls: bool


class _CallSplitter:
    """Owns the text of a call that is not complete yet."""

    def __init__(self, syntax: CallSyntax, schemas: dict[str, Json]) -> None:
        self._syntax = syntax
        self._schemas = schemas
        self._num_false_openers = 0
        self._start_over()

    def _start_over(self) -> None:
        self._regions = RegionSplitter(self._syntax.template)
        self._held: list[str] = []
        self._held_length = 0
        self._reread_length = 0.0

    def passes(self, text: str) -> bool:
        return not self._held and self._regions.passes(text)

    def feed(self, text: str) -> list[str | Call]:
        parts = self._split(text)
        last_character = self._syntax.reader.last_character
        if last_character and last_character in text and self._held_length > self._reread_length:
            calls, rest = self._syntax.reader.read("".join(self._held), self._schemas, is_final=False)
            self._reread_length = REREAD_GROWTH * self._held_length - REREAD_SLACK
            if calls:
                self._start_over()
                parts += [*calls, *self._split(rest)]
        return parts

    def flush(self) -> list[str | Call]:
        """No more text belongs with what has been fed."""
        parts: list[str | Call] = []
        while True:
            parts += self._hold_calls(self._regions.finish())
            text = "".join(self._held)
            self._start_over()
            if not text:
                return parts
            calls, rest = self._syntax.reader.read(text, self._schemas, is_final=True)
            if not calls:
                # The first character goes out as text, so that the search moves past this opener.
                self._num_false_openers += 1
                parts.append(text[0])
                rest = text[1:]
            parts += [*calls, *self._split(rest)]

    def _split(self, text: str) -> list[str | Call]:
        if not text:
            return []
        if self._num_false_openers >= MAX_FALSE_OPENERS:
            return [text]
        return self._hold_calls([("calls", text)] if self._held else self._regions.feed(text))

    def _hold_calls(self, pieces: list[Piece]) -> list[str | Call]:
        texts: list[str | Call] = []
        for region, text in pieces:
            if text and region == DEFAULT_REGION:
                texts.append(text)
            elif text:
                self._held.append(text)
                self._held_length += len(text)
        return texts


class ReplyParser:
    """Owns the text that is held back for one choice. One thread at a time may call it.

    Whitespace before a marker is dropped, and so are the newlines between a marker and the first text.
    """

    def __init__(self, syntax: ReplySyntax) -> None:
        self._syntax = syntax
        self._regions = None
        self._kind: type[Text | Reasoning] = Text
        self._follows_marker = False
        if syntax.reasoning:
            reasoning_format = syntax.reasoning.format
            if syntax.reasoning_state is ReasoningState.OPEN:
                self._regions = RegionSplitter(syntax.reasoning.template, prefix=reasoning_format.begin)
                self._kind = Reasoning
            elif syntax.reasoning_state is ReasoningState.MAY_BEGIN or reasoning_format.frames_answer:
                self._regions = RegionSplitter(syntax.reasoning.template)
        self._calls = _CallSplitter(syntax.calls, syntax.schemas) if syntax.calls else None
        self._whitespace = ""  # at the end of the text so far
        self._kinds_begun: set[type[Text | Reasoning]] = set()
        self._events: list[Event] = []
        self._texts: list[str] = []  # of the event that follows those
        self._num_tokens = 0
        self.num_reasoning_tokens = 0  # up to the last token of the reasoning's closing tag
        self.num_calls = 0

    def add_token(self, text: str) -> None:
        """`text` is what the token has added, which may be nothing."""
        self._num_tokens += 1
        if self._kind is Reasoning:
            self.num_reasoning_tokens = self._num_tokens
        if not text:
            return
        if self._regions is None or self._regions.passes(text):
            self._add_to_region(text)
        else:
            self._add_pieces(self._regions.feed(text))

    def finish(self) -> None:
        if self._regions:
            self._add_pieces(self._regions.finish())
        self._flush_calls()
        if self._whitespace and not self._follows_marker:
            self._texts.append(self._whitespace)

    def take_events(self) -> list[Event]:
        self._end_event()
        events = self._events
        self._events = []
        return events

    def _add_pieces(self, pieces: list[Piece]) -> None:
        for region, text in pieces:
            if text:
                self._add_to_region(text)
                continue
            # A piece without text marks the start of another region.
            self._flush_calls()
            self._end_event()
            self._whitespace = ""
            self._follows_marker = True
            self._kind = Reasoning if region == "reasoning" else Text
            if self._kind is Reasoning:
                self.num_reasoning_tokens = self._num_tokens

    def _add_to_region(self, text: str) -> None:
        syntax = self._syntax.calls
        may_call = syntax and (self._kind is Text or syntax.allows_calls_in_reasoning)
        if self._calls and may_call and not self._calls.passes(text):
            self._add_parts(self._calls.feed(text))
        else:
            self._add_text(text)

    def _flush_calls(self) -> None:
        if self._calls:
            self._add_parts(self._calls.flush())

    def _add_parts(self, parts: list[str | Call]) -> None:
        for part in parts:
            if isinstance(part, str):
                self._add_text(part)
                continue
            self._whitespace = ""
            self._follows_marker = True
            if self._syntax.allows_several_calls or not self.num_calls:
                self.num_calls += 1
                self._end_event()
                self._events.append(ToolCall(self._new_call_id(), part.name, part.arguments))

    def _add_text(self, text: str) -> None:
        words = text.rstrip()
        if not words:
            self._whitespace += text
            return
        ready = self._whitespace + words
        self._whitespace = text[len(words) :]
        if self._follows_marker:
            self._follows_marker = False
            if self._kind not in self._kinds_begun:
                ready = ready.lstrip("\n")
        self._kinds_begun.add(self._kind)
        self._texts.append(ready)

    def _end_event(self) -> None:
        if not self._texts:
            return
        text = "".join(self._texts)
        self._texts = []
        last = self._events[-1] if self._events else None
        if isinstance(last, Text | Reasoning) and type(last) is self._kind:
            last.text += text
        else:
            self._events.append(self._kind(text))

    def _new_call_id(self) -> str:
        assert self._syntax.calls
        if self._syntax.calls.format.has_short_ids:
            return "".join(secrets.choice(_ID_CHARACTERS) for _ in range(SHORT_ID_LENGTH))
        return f"call_{secrets.token_hex(12)}"
