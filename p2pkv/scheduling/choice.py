"""One sample or beam: its tokens, and all that follows from them. It knows nothing of KV."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

from p2pkv.protocol.requests import ChoiceState, FinishReason, Penalties, Request
from p2pkv.scheduling.edits import Edits

Spell = Callable[[int], bytes]


class Matcher(Protocol):
    """A place in a grammar."""

    eos_ids: frozenset[int]  # what it allows once the grammar is complete

    def advance(self, token: int) -> None: ...

    def fork(self) -> Self: ...

    def error(self) -> str: ...


class Rules:
    """What the choices of one request share."""

    def __init__(self, request: Request, eos_ids: frozenset[int], spell: Spell | None = None) -> None:
        self.request = request
        self.spell = spell if request.stop_strings else None
        self.stop_tokens = frozenset(request.stop_tokens or ())
        self.end_ids = self.stop_tokens if request.ignore_eos else self.stop_tokens | eos_ids
        self.stop_strings = [text.encode() for text in request.stop_strings or ()]
        # Special tokens have no text, unless a stop string names them.
        self.special_texts = {
            token: text.encode() for token, text in (request.stop_special_texts or {}).items()
        }
        self.longest_stop = max(map(len, self.stop_strings), default=0)
        # How many continuations of each beam can matter: twice the width, however many of them end.
        self.candidates = 2 * request.width + len(self.end_ids) if request.beams else 0


@dataclass(slots=True, eq=False)
class Choice:
    rules: Rules
    index: int
    tokens: list[int]
    logprobs: list[bytes]
    edits: Edits | None
    matcher: Matcher | None
    tail: bytes = b""  # the end of the text, for stop strings that span tokens
    score: float = 0.0  # a beam's summed log-probs, after biases and penalties
    cumulative_logprob: float = 0.0  # and before
    finish_reason: FinishReason | None = None
    stop: str | int | None = None
    delivered: int = 0  # tokens that the proxy is known to have; `logprobs` begin after them

    @classmethod
    def first(cls, rules: Rules, matcher: Matcher | None = None) -> "Choice":
        request, edits = rules.request, None
        if request.penalties or request.min_tokens:
            withheld = rules.end_ids if request.min_tokens else frozenset()
            edits = Edits(request.penalties or Penalties(), request.prompt, withheld)
        return cls(rules, 0, [], [], edits, matcher)

    def fork(self, index: int = 0) -> "Choice":
        edits = self.edits.fork() if self.edits else None
        matcher = self.matcher.fork() if self.matcher else None
        scores = self.score, self.cumulative_logprob
        return Choice(self.rules, index, self.tokens[:], self.logprobs[:], edits, matcher, self.tail, *scores)

    def commit(self, token: int, logprobs: bytes | None) -> None:
        """Every token passes through here, the first included, on whichever worker it was sampled."""
        rules, request = self.rules, self.rules.request
        self.tokens.append(token)
        if logprobs:
            self.logprobs.append(logprobs)
        if self.matcher:
            self.matcher.advance(token)
        if self.edits:
            self.edits.count(token)
            if len(self.tokens) == request.min_tokens:
                self.edits.allow_withheld()

        if token in rules.end_ids:
            self.finish_reason, self.stop = "stop", token if token in rules.stop_tokens else None
        elif rules.spell and (found := self._spell(rules.special_texts.get(token) or rules.spell(token))):
            self.finish_reason, self.stop = "stop", found.decode()
        elif len(self.tokens) == request.max_tokens:
            self.finish_reason = "length"

    def state(self, delivered: int = 0) -> ChoiceState:
        delivered = max(delivered, self.delivered)
        return ChoiceState(
            tokens=self.tokens,
            delivered=delivered,
            logprobs=self.logprobs[delivered - self.delivered :] or None,
            score=self.score,
            cumulative_logprob=self.cumulative_logprob,
            finish_reason=self.finish_reason,
        )

    def replayed(self, index: int, state: ChoiceState) -> "Choice":
        """A fork of this empty choice that has taken each of the state's tokens once, up to its end."""
        choice = self.fork(index)
        for token in state.tokens:
            if not choice.finish_reason:
                choice.commit(token, None)
        choice.delivered, choice.logprobs = state.delivered, list(state.logprobs or ())
        choice.score, choice.cumulative_logprob = state.score, state.cumulative_logprob
        return choice

    def _spell(self, added: bytes) -> bytes | None:
        """Extend the text. Of the stop strings that this completes, give the one that starts first."""
        known, text = len(self.tail), self.tail + added
        self.tail = text[-self.rules.longest_stop :]
        if len(self.tokens) <= self.rules.request.min_tokens:
            return None
        starts = ((text.find(stop, max(0, known - len(stop) + 1)), stop) for stop in self.rules.stop_strings)
        return min((found for found in starts if found[0] >= 0), default=(0, None))[1]
