"""What the grammar threads tell the step loop."""

from collections.abc import Callable
from dataclasses import dataclass

from p2pkv.grammar.matcher import GrammarMatcher


@dataclass(frozen=True, slots=True)
class Compiled:
    request: str
    matcher: GrammarMatcher


@dataclass(frozen=True, slots=True)
class MasksReady:
    """The masks that were late for a step have all been built."""

    request: str


@dataclass(frozen=True, slots=True)
class GrammarFailed:
    request: str
    reason: str
    refused: bool = True  # the request itself is the cause, so another worker would fail it too
    unrelated: bool = False  # another request is the cause


GrammarEvent = Compiled | MasksReady | GrammarFailed
Emit = Callable[[GrammarEvent], None]
