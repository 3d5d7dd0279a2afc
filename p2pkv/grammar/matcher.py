"""A choice's position in its grammar. The step loop records tokens and forks, and other threads parse."""

import queue
import threading
import time
from collections import deque
from dataclasses import dataclass
from weakref import WeakSet

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

# A thread that has held the GIL for this long sleeps for a multiple of that time, so the step loop can run.
LONG_GIL_HOLD_S = 0.001
SLEEP_FACTOR = 4


class ParserDisposer:
    """Frees parsers on a thread of its own, a few at a time. Any thread may call `discard`.

    Freeing a parser holds the GIL, and one request with many samples can leave gigabytes of parsers.
    """

    def __init__(self) -> None:
        self._parsers = queue.SimpleQueue[LLMatcher]()
        threading.Thread(target=self._run, name="p2pkv-grammar-disposer", daemon=True).start()

    def discard(self, parser: LLMatcher) -> None:
        self._parsers.put(parser)

    def _run(self) -> None:
        # The queue holds a parser's last reference, so taking the parser out frees it.
        while True:
            started = time.thread_time()
            self._parsers.get()
            while not self._parsers.empty() and time.thread_time() - started < LONG_GIL_HOLD_S:
                self._parsers.get()
            held_s = time.thread_time() - started
            time.sleep(SLEEP_FACTOR * max(LONG_GIL_HOLD_S, held_s))


@dataclass(eq=False)
class CompiledGrammar:
    """What all matchers of one compilation share. It also stands for the lexer that they share."""

    num_mask_words: int
    disposer: ParserDisposer
    is_reusable: bool = True

    def stop_reuse(self) -> None:
        """The lexer may be broken or stuck, so new requests must compile again. Any thread may call this."""
        self.is_reusable = False


class _ParserState:
    """One of llguidance's parsers, with its mask. Forks of a matcher share it until they consume a token."""

    def __init__(self, parser: LLMatcher, grammar: CompiledGrammar) -> None:
        self.parser = parser
        self.matchers = WeakSet[GrammarMatcher]()  # those that share it
        self.mask: NDArray[np.int32] | None = None  # None until it is built for the parser's position
        self.error = ""
        self._grammar = grammar
        # Every mask is written to this one buffer, because an allocation costs more than a typical mask.
        self._buffer = np.empty(grammar.num_mask_words, np.int32)
        self._buffer_address = self._buffer.ctypes.data

    def __del__(self) -> None:
        self._grammar.disposer.discard(self.parser)

    def build_mask(self) -> None:
        self.parser.unsafe_compute_mask_ptr(self._buffer_address, self._buffer.nbytes)
        if self.parser.is_error():
            # A parser that has failed allows EOS, which would make a broken text look finished.
            self._buffer.fill(0)
            self.error = self.parser.get_error()
            self._grammar.stop_reuse()
        self.mask = self._buffer


class GrammarMatcher:
    """Owns one choice's position in its grammar: a parser, and the tokens that it has yet to consume.

    It has no lock. It belongs to the step loop, except from the time that the loop asks for its mask until
    that mask is built. For that time it belongs to the mask threads.
    """

    def __init__(self, grammar: CompiledGrammar, eos_ids: frozenset[int], state: _ParserState) -> None:
        self.grammar = grammar
        self.eos_ids = eos_ids
        self.pending_tokens = deque[int]()
        self.forecast_s = 0.0  # the CPU time of its last token and mask, which predicts that of the next
        self._state = state
        state.matchers.add(self)

    @classmethod
    def at_start(
        cls, parser: LLMatcher, grammar: CompiledGrammar, eos_ids: frozenset[int]
    ) -> "GrammarMatcher":
        return cls(grammar, eos_ids, _ParserState(parser, grammar))

    # For the step loop. None of these calls llguidance.

    def advance(self, tokens: list[int]) -> None:
        self.pending_tokens.extend(tokens)

    def fork(self) -> "GrammarMatcher":
        child = GrammarMatcher(self.grammar, self.eos_ids, self._state)
        child.pending_tokens.extend(self.pending_tokens)
        child.forecast_s = self.forecast_s
        return child

    def error(self) -> str:
        """Why llguidance gave up on this matcher, or an empty string."""
        return self._state.error

    @property
    def mask(self) -> NDArray[np.int32] | None:
        """A bit for each token that may come next, or None until it is built. The next mask overwrites it."""
        return None if self.pending_tokens else self._state.mask

    # For the grammar threads.

    def unshare_parser(self) -> float:
        """Copy the parser if another matcher uses it too. Returns the CPU time of the copy."""
        shared_state = self._state
        if len(shared_state.matchers) == 1:
            return 0.0
        started = time.thread_time()
        self._state = _ParserState(shared_state.parser.deep_copy(), self.grammar)
        self._state.matchers.add(self)
        shared_state.matchers.discard(self)
        held_s = time.thread_time() - started
        if held_s > LONG_GIL_HOLD_S:
            time.sleep(SLEEP_FACTOR * held_s)
        return held_s

    def take_token(self) -> tuple[LLMatcher, int]:
        """Return the parser, which must be unshared, and the next token. The caller must feed that in."""
        state = self._state
        state.mask = None
        return state.parser, self.pending_tokens.popleft()

    def build_mask(self) -> None:
        self._state.build_mask()
