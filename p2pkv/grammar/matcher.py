"""A choice's place in its grammar. The step loop only records tokens and forks; other threads do the work.

Three facts about llguidance shape this package:

- A call cannot be interrupted, and an ambiguous grammar can make one take minutes.
- All copies of a compiled grammar share one lexer, behind a lock. An error in it fails them all.
- Compiling and building a mask release the GIL. Copying and freeing a parser do not, and take time in
  proportion to its history. Consuming a token releases it only in a batch of two or more.
"""

import queue
import threading
import time
from collections import deque
from dataclasses import dataclass
from weakref import WeakSet

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

LONG_HOLD_S = 0.001  # of the GIL
REST_FACTOR = 4  # after a long hold, a thread leaves the GIL to the step loop for this many times as long


class Janitor:
    """Frees parsers on its own thread, a few at a time. One wide request can leave gigabytes of them."""

    def __init__(self) -> None:
        self._parsers = queue.SimpleQueue[LLMatcher]()
        threading.Thread(target=self._run, name="p2pkv-grammar-janitor", daemon=True).start()

    def discard(self, parser: LLMatcher) -> None:
        self._parsers.put(parser)

    def _run(self) -> None:
        while True:
            started = time.thread_time()
            self._parsers.get()
            while not self._parsers.empty() and time.thread_time() - started < LONG_HOLD_S:
                self._parsers.get()
            time.sleep(REST_FACTOR * max(LONG_HOLD_S, time.thread_time() - started))


@dataclass(eq=False)
class CompiledGrammar:
    """What the matchers of one compilation share."""

    mask_words: int
    janitor: Janitor
    retired: bool = False  # the shared lexer may be broken or stuck, so new requests compile it again


class _ParserState:
    """A parser and its mask. Forks share one until they take different tokens."""

    def __init__(self, parser: LLMatcher, janitor: Janitor) -> None:
        self.parser = parser
        self.mask: NDArray[np.int32] | None = None
        self.error = ""
        self.users = WeakSet[GrammarMatcher]()
        self._janitor = janitor

    def __del__(self) -> None:
        self._janitor.discard(self.parser)


class GrammarMatcher:
    """Belongs to the step loop, except from when its mask is asked for until that mask is built."""

    def __init__(self, grammar: CompiledGrammar, eos_ids: frozenset[int], state: _ParserState) -> None:
        self.grammar = grammar
        self.eos_ids = eos_ids
        self.pending = deque[int]()  # tokens that the parser has yet to consume
        self.cost_s = 0.0  # the CPU time of its last token, as a forecast for the next
        self._state = state
        state.users.add(self)

    @classmethod
    def first(cls, parser: LLMatcher, grammar: CompiledGrammar, eos_ids: frozenset[int]) -> "GrammarMatcher":
        return cls(grammar, eos_ids, _ParserState(parser, grammar.janitor))

    # For the step loop. None of these calls llguidance.

    def advance(self, token: int) -> None:
        self.pending.append(token)

    def fork(self) -> "GrammarMatcher":
        twin = GrammarMatcher(self.grammar, self.eos_ids, self._state)
        twin.pending.extend(self.pending)
        twin.cost_s = self.cost_s
        return twin

    def error(self) -> str:
        return self._state.error

    @property
    def mask(self) -> NDArray[np.int32] | None:
        """A bit for each token that may come next, or None if that is yet to be worked out."""
        return None if self.pending else self._state.mask

    # For a grammar thread.

    def take_token(self) -> tuple[LLMatcher, int]:
        """The next pending token, and a parser that no other matcher uses, which must consume it."""
        shared = self._state
        if len(shared.users) > 1:
            started = time.thread_time()
            self._state = _ParserState(shared.parser.deep_copy(), self.grammar.janitor)
            self._state.users.add(self)
            shared.users.discard(self)
            held_s = time.thread_time() - started
            if held_s > LONG_HOLD_S:
                time.sleep(REST_FACTOR * held_s)
        self._state.mask = None
        return self._state.parser, self.pending.popleft()

    def build_mask(self) -> None:
        state = self._state
        mask = np.frombuffer(state.parser.compute_bitmask(), np.int32, self.grammar.mask_words)
        if state.parser.is_error():
            # A parser that has failed allows EOS, which would pass a broken text off as finished.
            mask = np.zeros_like(mask)
            state.error = state.parser.get_error()
            self.grammar.retired = True
        state.mask = mask
