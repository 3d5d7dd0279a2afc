"""What a model has produced, in terms that belong to no HTTP API."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from p2pkv.protocol.requests import BeamScores


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class ToolCall:
    """A call is given out only when it is complete, so its arguments are always a JSON object."""

    id: str
    name: str
    arguments: str


Event = Text | Reasoning | ToolCall


class Finish(NamedTuple):
    reason: Literal["stop", "length", "tool_calls"]
    stop: str | int | None  # the stop string or the stop token
    scores: BeamScores | None


class ScoredTokens(NamedTuple):
    """Consecutive tokens with their log-prob records. A prompt's first token has no record."""

    tokens: list[int]
    records: Sequence[bytes | None]
    offsets: list[int]  # where each starts in the choice's text


@dataclass(slots=True)
class ChoiceUpdate:
    """All that one choice has gained since its last update. No two neighbouring texts are of one kind."""

    index: int
    events: list[Event]
    tokens: list[int]
    logprobs: ScoredTokens | None = None
    prompt_logprobs: list[bytes] | None = None  # in the first update, from the prompt's second token on
    finish: Finish | None = None


@dataclass(slots=True)
class Usage:
    """The tokens of all prompts and choices so far."""

    prompt_tokens: int
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int | None = None  # None unless reasoning is split off
