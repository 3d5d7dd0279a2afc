"""What a mask thread does in one go: a few matchers of one grammar, with the CPU time of each measured."""

import threading
import time
from dataclasses import dataclass

from llguidance import LLExecutor, LLMatcher, LLTokenizer

from p2pkv.grammar.account import SLOW_S, Account
from p2pkv.grammar.matcher import GrammarMatcher


class Stopwatch:
    """Bounds the CPU time of any one thread since it was made, for threads whose own clock we cannot read.

    A thread uses no more than the wall time, and no more than its process, whose clock stands still while
    it is paused or starved.
    """

    def __init__(self) -> None:
        self._wall_started = time.monotonic()
        self._process_started = time.process_time()

    def elapsed_s(self) -> float:
        return min(time.monotonic() - self._wall_started, time.process_time() - self._process_started)


class Consumer:
    """Feeds tokens to parsers without holding the GIL, on a thread of llguidance's."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._executor = LLExecutor(1)
        # Makes a batch of two out of one. An empty grammar is an error, so this parser does no work.
        self._filler = LLMatcher(tokenizer, "", log_level=0), 0

    def consume(self, tokens: list[tuple[LLMatcher, int]]) -> None:
        # With ignore_eos, a complete text goes on with one EOS after another.
        tokens = [(parser, token) for parser, token in tokens if not parser.is_stopped()]
        if tokens:
            self._executor.consume_token_par([*tokens, self._filler])


@dataclass(slots=True)
class Work:
    """One matcher's part in a batch."""

    account: Account
    matcher: GrammarMatcher
    tokens: int = 0
    cost_s: float = 0.0


@dataclass(frozen=True, slots=True)
class Call:
    """A call into llguidance that is under way."""

    works: list[Work]
    stopwatch: Stopwatch


class Batch:
    """Made and run by one mask thread. The supervisor reads `call`, and sets `abandoned` under the lock."""

    def __init__(self, works: list[Work]) -> None:
        self.works = works
        self.grammar = works[0].account.grammar
        self.slow = works[0].account.slow
        self.thread_id = threading.get_native_id()
        self.call: Call | None = None
        self.abandoned = False  # another thread has taken this one's place

    def run(self, consumer: Consumer) -> None:
        self._consume(consumer)
        self._build_masks()
        self.call = None

    def _consume(self, consumer: Consumer) -> None:
        """One pending token of each matcher. Only a request that is being restored has more."""
        works = [work for work in self.works if work.matcher.pending]
        tokens = []
        for work in works:
            started = time.thread_time()
            tokens.append(work.matcher.take_token())
            work.cost_s = time.thread_time() - started
            work.tokens = 1
        self.call = Call(works, Stopwatch())
        consumer.consume(tokens)
        consumed_s = self.call.stopwatch.elapsed_s()
        for work in works:
            work.cost_s += consumed_s / len(works)
            work.matcher.cost_s = work.cost_s

    def _build_masks(self) -> None:
        spent_s = 0.0
        for work in self.works:
            if self.abandoned or spent_s > SLOW_S:
                return  # the forecast was far too low, so the other masks queue again
            if work.matcher.pending:
                continue
            self.call = Call([work], Stopwatch())
            started = time.thread_time()
            work.matcher.build_mask()
            cost_s = time.thread_time() - started
            work.cost_s += cost_s
            work.matcher.cost_s += cost_s
            spent_s += cost_s
