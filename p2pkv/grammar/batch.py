"""A mask thread's unit of work: matchers of one grammar, which consume their tokens and then get masks.

A typical token and its mask cost llguidance about 2 microseconds. The Python around them costs more than
that, so the loops here read a clock at most once for each matcher.
"""

import threading
import time
from dataclasses import dataclass

from llguidance import LLExecutor, LLMatcher, LLTokenizer

from p2pkv.grammar.mask_request import SLOW_STEP_S, MaskRequest
from p2pkv.grammar.matcher import GrammarMatcher

# A restored request has thousands of pending tokens. One batch consumes them for only this long, because
# the other requests with the same grammar wait meanwhile.
MAX_CONSUME_S = 0.001


class Stopwatch:
    """Gives an upper bound on the CPU time that any one thread has used since the stopwatch was made.

    It is for threads whose own clock we cannot read. A thread uses no more than the wall time. It also uses
    no more than its process, whose clock stands still while the process is paused or starved.
    """

    def __init__(self) -> None:
        self._wall_started = time.monotonic()
        self._process_started = time.process_time()

    def elapsed_s(self) -> float:
        return min(time.monotonic() - self._wall_started, time.process_time() - self._process_started)


class TokenConsumer:
    """Feeds tokens to parsers without holding the GIL, on a thread of llguidance's. One per mask thread."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._executor = LLExecutor(1)
        # llguidance keeps the GIL for a batch of one, so every batch gets this extra entry. An empty grammar
        # is an error, so its parser does no work.
        self._padding = (LLMatcher(tokenizer, "", log_level=0), 0)

    def consume(self, parsers_and_tokens: list[tuple[LLMatcher, int]]) -> None:
        # With ignore_eos, a complete text goes on with one EOS after another, which a parser would reject.
        entries = [(parser, token) for parser, token in parsers_and_tokens if not parser.is_stopped()]
        if entries:
            entries.append(self._padding)
            self._executor.consume_token_par(entries)


@dataclass(slots=True)
class BatchItem:
    """One matcher in a batch, with what the batch has done for it so far."""

    request: MaskRequest
    matcher: GrammarMatcher
    num_tokens: int = 0  # consumed
    cost_s: float = 0.0


class Batch:
    """Owns its items and their matchers while it runs. One mask thread makes it and calls `run`.

    The watchdog's thread may call `stuck_items` and `abandon` at any time.
    """

    def __init__(self, items: list[BatchItem]) -> None:
        self.items = items
        self.grammar = items[0].request.grammar
        self.is_slow = items[0].request.is_slow
        self.thread_id = threading.get_native_id()
        self.is_abandoned = False
        # The items that llguidance is working on, and the time since about the start of that call. They
        # share one attribute so that the watchdog never sees one without the other.
        self._call: tuple[list[BatchItem], Stopwatch] | None = None

    def run(self, consumer: TokenConsumer) -> None:
        """It may stop early. The matchers that then lack a mask are still queued, and join a later batch."""
        self._consume_tokens(consumer)
        self._build_masks()
        self._call = None

    def stuck_items(self, limit_s: float) -> list[BatchItem]:
        """The items of the present call into llguidance, if that call has run for longer than the limit."""
        call = self._call
        if call is None:
            return []
        items, stopwatch = call
        return items if stopwatch.elapsed_s() > limit_s else []

    def abandon(self) -> None:
        """Another thread replaces this batch's thread, so stop after the present call."""
        self.is_abandoned = True

    def _consume_tokens(self, consumer: TokenConsumer) -> None:
        """One call takes one token of each matcher, and its time is shared equally among them."""
        items = [item for item in self.items if item.matcher.pending_tokens]
        for item in items:
            item.cost_s = item.matcher.unshare_parser()
        stopwatch = Stopwatch()
        elapsed_s = 0.0
        while items and elapsed_s < MAX_CONSUME_S:
            self._call = (items, stopwatch)
            consumer.consume([item.matcher.take_token() for item in items])
            call_s = stopwatch.elapsed_s() - elapsed_s
            elapsed_s += call_s
            share_s = call_s / len(items)
            for item in items:
                item.num_tokens += 1
                item.cost_s += share_s
                item.matcher.forecast_s = item.cost_s / item.num_tokens
            items = [item for item in items if item.matcher.pending_tokens]

    def _build_masks(self) -> None:
        # The watchdog times every call from this one start. No mask begins after the deadline, so it
        # overstates a call's time by at most `SLOW_STEP_S`.
        stopwatch = Stopwatch()
        deadline = time.monotonic() + SLOW_STEP_S
        started = time.thread_time()
        for item in self.items:
            matcher = item.matcher
            if matcher.pending_tokens:
                continue
            if self.is_abandoned:
                return
            self._call = ([item], stopwatch)
            matcher.build_mask()
            ended = time.thread_time()
            item.cost_s += ended - started
            matcher.forecast_s += ended - started
            started = ended
            if time.monotonic() > deadline:  # the forecast was far too low
                return
