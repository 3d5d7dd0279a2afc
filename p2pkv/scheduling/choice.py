"""A choice is one sample or one beam: its tokens, and all that follows from them. It knows nothing of KV."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from p2pkv.protocol.requests import ChoiceState, FinishReason, Penalties, Request
from p2pkv.scheduling.penalties import PenaltyTable

# Gives the bytes that a token adds to a text.
BytesOfToken = Callable[[int], bytes]


class Matcher(Protocol):
    """A choice's position in its grammar."""

    eos_ids: frozenset[int]  # the tokens that it allows once the grammar is complete

    def advance(self, tokens: list[int]) -> None: ...

    def fork(self) -> Self: ...

    def error(self) -> str: ...


def _as_bitmask(token_ids: list[int]) -> NDArray[np.int32]:
    is_set = np.zeros((max(token_ids) // 32 + 1) * 32, np.bool_)
    is_set[token_ids] = True
    return np.packbits(is_set, bitorder="little").view(np.int32)


class ChoiceOptions:
    """A request's options, prepared once for all of its choices."""

    def __init__(
        self, params: Request, eos_ids: frozenset[int], bytes_of_token: BytesOfToken | None = None
    ) -> None:
        self.params = params
        self.stop_token_ids = frozenset(params.stop_tokens or ())
        # Every token that finishes a choice.
        self.end_token_ids = self.stop_token_ids if params.ignore_eos else self.stop_token_ids | eos_ids

        self.stop_strings = [text.encode() for text in params.stop_strings or ()]
        self.longest_stop_string = max(map(len, self.stop_strings), default=0)
        self._bytes_of_token = bytes_of_token
        # Special tokens have no text, unless a stop string names them.
        special_texts = params.stop_special_texts or {}
        self._special_bytes = {token: text.encode() for token, text in special_texts.items()}

        # A bit for each token up to the highest that is allowed, as in a grammar's mask.
        self.allowed_mask = _as_bitmask(params.allowed_tokens) if params.allowed_tokens else None

        # The search looks at twice as many candidates as it has beams, besides those that would finish.
        self.num_beam_candidates = 2 * params.num_seqs + len(self.end_token_ids) if params.beams else 0

    def bytes_of(self, token: int) -> bytes:
        assert self._bytes_of_token, "a worker without a tokenizer refuses stop strings"
        return self._special_bytes.get(token) or self._bytes_of_token(token)


@dataclass(slots=True, eq=False)
class Choice:
    """Owns its tokens. The penalties, the grammar's position and the stop matching follow from them."""

    options: ChoiceOptions
    index: int
    tokens: list[int]
    logprobs: list[bytes]  # one for each token after the first `num_delivered`, if they were asked for
    penalties: PenaltyTable | None
    matcher: Matcher | None
    text_tail: bytes = b""  # the end of the text, for stop strings that span tokens
    score: float = 0.0  # a beam's summed log-probs, after biases and penalties
    cumulative_logprob: float = 0.0  # the same sum, before them
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the stop string or stop token that finished it
    num_delivered: int = 0  # tokens that the proxy is known to have

    @classmethod
    def empty(cls, options: ChoiceOptions, matcher: Matcher | None = None) -> "Choice":
        params = options.params
        penalties = None
        if params.penalties or params.min_tokens:
            suppressed = options.end_token_ids if params.min_tokens else frozenset()
            penalties = PenaltyTable(params.penalties or Penalties(), params.prompt, suppressed)
        return cls(options, index=0, tokens=[], logprobs=[], penalties=penalties, matcher=matcher)

    def fork(self, index: int = 0) -> "Choice":
        return Choice(
            options=self.options,
            index=index,
            tokens=self.tokens[:],
            logprobs=self.logprobs[:],
            penalties=self.penalties.fork() if self.penalties else None,
            matcher=self.matcher.fork() if self.matcher else None,
            text_tail=self.text_tail,
            score=self.score,
            cumulative_logprob=self.cumulative_logprob,
        )

    def append(self, token: int, logprobs: bytes | None) -> None:
        """Add a token, and find out whether it finishes the choice."""
        options = self.options
        self._take_in([token])
        if logprobs:
            self.logprobs.append(logprobs)
        if token in options.end_token_ids:
            self.finish_reason = "stop"
            self.stop_reason = token if token in options.stop_token_ids else None
        elif options.stop_strings and (stop_string := self._extend_text(options.bytes_of(token))):
            self.finish_reason = "stop"
            self.stop_reason = stop_string.decode()
        elif len(self.tokens) == options.params.max_tokens:
            self.finish_reason = "length"

    def to_state(self, num_delivered: int = 0) -> ChoiceState:
        """The choice as a handoff carries it. It leaves out the log-probs that the proxy already has."""
        num_delivered = max(num_delivered, self.num_delivered)
        return ChoiceState(
            tokens=self.tokens,
            delivered=num_delivered,
            logprobs=self.logprobs[num_delivered - self.num_delivered :] or None,
            score=self.score,
            cumulative_logprob=self.cumulative_logprob,
            finish_reason=self.finish_reason,
        )

    def replay(self, index: int, state: ChoiceState) -> "Choice":
        """Fork this empty choice, and bring the fork to where the state's tokens lead.

        Only the last token may finish it, so the others are taken in together. If one of them does finish
        it, the fork does not get the last token.
        """
        choice = self.fork(index)
        if choice._extend_unfinished(state.tokens[:-1]):
            choice.append(state.tokens[-1], None)
        choice.num_delivered = state.delivered
        choice.logprobs = list(state.logprobs or ())
        choice.score = state.score
        choice.cumulative_logprob = state.cumulative_logprob
        return choice

    def _extend_unfinished(self, tokens: list[int]) -> bool:
        """Add many tokens to an empty choice. Returns False if it would have finished at one of them."""
        options = self.options
        if len(tokens) >= options.params.max_tokens or not options.end_token_ids.isdisjoint(tokens):
            return False
        # A stop string counts only if it ends after `min_tokens`.
        min_tokens = options.params.min_tokens
        for part in tokens[:min_tokens], tokens[min_tokens:]:
            self._take_in(part)
            if options.stop_strings and self._extend_text(b"".join(map(options.bytes_of, part))):
                return False
        return True

    def _take_in(self, tokens: list[int]) -> None:
        """Every token passes through here, whichever worker sampled it."""
        num_before = len(self.tokens)
        self.tokens += tokens
        if self.matcher:
            self.matcher.advance(tokens)
        if self.penalties:
            self.penalties.add_output_tokens(tokens)
            if num_before < self.options.params.min_tokens <= len(self.tokens):
                self.penalties.stop_suppressing()

    def _extend_text(self, added: bytes) -> bytes | None:
        """Add to the text. Returns the stop string that starts first, of those that this completes."""
        old_length = len(self.text_tail)
        text = self.text_tail + added
        self.text_tail = text[-self.options.longest_stop_string :]
        if len(self.tokens) <= self.options.params.min_tokens:
            return None
        matches = []
        for stop_string in self.options.stop_strings:
            start = text.find(stop_string, max(0, old_length - len(stop_string) + 1))
            if start >= 0:
                matches.append((start, stop_string))
        if not matches:
            return None
        _, first_match = min(matches)
        return first_match
