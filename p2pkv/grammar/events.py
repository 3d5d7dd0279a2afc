"""The events that the grammar threads send to the step loop."""

from collections.abc import Callable
from dataclasses import dataclass

from p2pkv.grammar.matcher import GrammarMatcher


@dataclass(frozen=True, slots=True)
class Compiled:
    """A request's grammar is compiled. The matcher is the request's own, and has seen no token."""

    request_id: str
    matcher: GrammarMatcher


@dataclass(frozen=True, slots=True)
class MasksReady:
    """A request's masks were late for a step, and have now all been built."""

    request_id: str


@dataclass(frozen=True, slots=True)
class GrammarFailed:
    request_id: str
    reason: str
    refused: bool = True  # the request itself is the cause, so another worker would fail it too
    unrelated: bool = False  # another request is the cause


GrammarEvent = Compiled | MasksReady | GrammarFailed
# Any grammar thread may call it while holding a lock, so it must not block.
Emit = Callable[[GrammarEvent], None]
