"""Builds masks on a pool of threads, and shares those threads so that no request holds up another."""

import os
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from llguidance import LLTokenizer
from llguidance.numpy import allocate_token_bitmask
from numpy.typing import NDArray

from p2pkv.grammar.batch import Batch, BatchItem, TokenConsumer
from p2pkv.grammar.events import Emit
from p2pkv.grammar.mask_request import BUDGET_PER_TOKEN_S, MAX_BUDGET_S, OVER_BUDGET, MaskRequest
from p2pkv.grammar.matcher import CompiledGrammar, GrammarMatcher

MAX_WAIT_S = 0.02  # the longest that a step waits for its masks

# A thread takes matchers in batches, because waking llguidance's thread costs more than a typical mask.
MAX_BATCH_SIZE = 128
MAX_BATCH_FORECAST_S = 0.005

WATCHDOG_INTERVAL_S = 0.25
MAX_ABANDONED_THREADS = 32
LOWEST_PRIORITY = 19


class Masks(NamedTuple):
    # A row for each sample, with every bit set if the sample has no mask. None if no sample has one.
    bits: NDArray[np.int32] | None
    late: set[str]  # the ids of the requests whose masks are missing


class MaskBuilder:
    """Owns the mask threads, their queue of requests, and a watchdog that replaces stuck threads.

    The step loop calls `masks` and `release`. One lock guards the builder's state and every `MaskRequest`,
    and no thread holds it during a call into llguidance. Two rules keep requests from delaying each other:

    - Only one thread at a time works on a compiled grammar, because a second would just wait for its lexer.
    - At most `max_slow_threads` work for slow requests, so the other threads and cores stay free.
    """

    def __init__(self, tokenizer: LLTokenizer, num_threads: int, max_slow_threads: int) -> None:
        self._tokenizer = tokenizer
        self._max_slow_threads = max_slow_threads
        (self._allow_all,) = allocate_token_bitmask(1, tokenizer.vocab_size)
        self._requests: dict[str, MaskRequest] = {}
        # An ordered set of the open requests that lack a mask. A request stays in it while its batch runs.
        self._queue: dict[MaskRequest, None] = {}
        self._awaited: set[MaskRequest] = set()  # the requests that the present step waits for
        self._running: dict[CompiledGrammar, Batch] = {}
        self._lock = threading.Lock()
        self._work_queued = threading.Condition(self._lock)
        self._none_awaited = threading.Condition(self._lock)
        for _ in range(num_threads):
            self._start_mask_thread()
        threading.Thread(target=self._run_watchdog, name="p2pkv-grammar-watchdog", daemon=True).start()

    # On the step loop.

    def masks(self, samples: Sequence[tuple[str, object]], emit: Emit) -> Masks:
        constrained_rows = [
            (row, request_id, matcher)
            for row, (request_id, matcher) in enumerate(samples)
            if isinstance(matcher, GrammarMatcher)
        ]
        if not constrained_rows:
            return Masks(None, set())

        with self._lock:
            requests = {
                self._enqueue(request_id, matcher, emit) for _, request_id, matcher in constrained_rows
            }
            late_ids = self._wait_for_masks(requests)
        if len(late_ids) == len(requests):
            return Masks(None, late_ids)

        masks = [self._allow_all] * len(samples)
        for row, request_id, matcher in constrained_rows:
            if request_id not in late_ids:
                masks[row] = matcher.mask
        return Masks(np.concatenate(masks).reshape(len(samples), -1), late_ids)

    def release(self, request_id: str) -> None:
        with self._lock:
            if request := self._requests.pop(request_id, None):
                request.close()
                self._queue.pop(request, None)

    def _enqueue(self, request_id: str, matcher: GrammarMatcher, emit: Emit) -> MaskRequest:
        request = self._requests.get(request_id)
        if request is None:
            request = MaskRequest(request_id, matcher.grammar, emit)
            self._requests[request_id] = request
        if matcher.mask is None:
            request.add(matcher)
            if not request.is_closed:
                self._queue[request] = None
        return request

    def _wait_for_masks(self, requests: set[MaskRequest]) -> set[str]:
        """Wait briefly, and never for a slow request. Returns the ids of the requests that are late."""
        self._awaited = {request for request in requests if request in self._queue and not request.is_slow}
        self._work_queued.notify()
        self._none_awaited.wait_for(lambda: not self._awaited, MAX_WAIT_S)
        late_ids = set()
        for request in requests:
            if request.waiting_matchers:
                request.mark_late()
                late_ids.add(request.id)
        return late_ids

    # On the mask threads.

    def _start_mask_thread(self) -> None:
        threading.Thread(target=self._run_mask_thread, name="p2pkv-grammar-masks", daemon=True).start()

    def _run_mask_thread(self) -> None:
        consumer = TokenConsumer(self._tokenizer)
        while self._run_next_batch(consumer):
            pass

    def _run_next_batch(self, consumer: TokenConsumer) -> bool:
        """Returns False if the watchdog has replaced this thread."""
        with self._lock:
            runnable = self._work_queued.wait_for(self._runnable_requests)
            batch = Batch(_select_items(runnable))
            self._running[batch.grammar] = batch
            if any(request.grammar is not batch.grammar for request in runnable):
                self._work_queued.notify()

        batch.run(consumer)

        with self._lock:
            del self._running[batch.grammar]
            self._record(batch)
            if batch.is_abandoned:
                self._work_queued.notify()  # this thread ends, so another must take what is queued
            return not batch.is_abandoned

    def _runnable_requests(self) -> list[MaskRequest]:
        running = self._running
        num_slow_threads = sum(batch.is_slow and not batch.is_abandoned for batch in running.values())
        may_run_slow = num_slow_threads < self._max_slow_threads
        return [
            request
            for request in self._queue
            if request.grammar not in running and (may_run_slow or not request.is_slow)
        ]

    def _record(self, batch: Batch) -> None:
        """Charge each request for its items, and wake the step loop once it has nothing left to wait for."""
        now = time.monotonic()
        for item in batch.items:
            request = item.request
            request.charge(item.cost_s, item.num_tokens, now)
            if request.budget_s < 0:
                request.fail(OVER_BUDGET, is_culprit=True)
            if item.matcher.mask is not None and not request.is_closed:
                request.on_mask_built(item.matcher)
            if request.is_closed or not request.waiting_matchers:
                self._queue.pop(request, None)
                self._awaited.discard(request)
            elif request.is_slow:
                self._awaited.discard(request)
        if not self._awaited:
            self._none_awaited.notify()

    # On the watchdog's thread.

    def _run_watchdog(self) -> None:
        """One call can take minutes, so its requests fail as soon as no budget could cover it."""
        while True:
            time.sleep(WATCHDOG_INTERVAL_S)
            with self._lock:
                self._give_up_on_stuck_batches()

    def _give_up_on_stuck_batches(self) -> None:
        for batch in self._running.values():
            stuck_items = batch.stuck_items(MAX_BUDGET_S + BUDGET_PER_TOKEN_S)
            if not stuck_items:
                continue
            for item in stuck_items:
                item.request.fail(OVER_BUDGET, is_culprit=True)
            self._give_up_on_grammar(batch.grammar)
            num_abandoned = sum(other.is_abandoned for other in self._running.values())
            if not batch.is_abandoned and num_abandoned < MAX_ABANDONED_THREADS:
                self._replace_thread(batch)

    def _give_up_on_grammar(self, grammar: CompiledGrammar) -> None:
        """Its lexer stays locked until the stuck call returns, so the requests that wait for it fail over."""
        grammar.stop_reuse()
        for request in list(self._queue):
            if request.grammar is grammar:
                del self._queue[request]
                request.fail("another request has stalled the grammar that they share", is_culprit=False)

    def _replace_thread(self, batch: Batch) -> None:
        """A call cannot be interrupted. Its thread finishes it at the lowest priority, and then ends."""
        batch.abandon()
        if sys.platform == "linux":  # elsewhere a thread has no priority of its own
            with suppress(OSError):  # a sandbox may forbid it
                os.setpriority(os.PRIO_PROCESS, batch.thread_id, LOWEST_PRIORITY)
        self._start_mask_thread()


def _select_items(runnable: list[MaskRequest]) -> list[BatchItem]:
    """Start a batch with the request that is due first, and fill it from requests that are like that one.

    The requests of a batch have the same grammar, and either all of them are slow or none is.
    """
    due_at = attrgetter("due_at")
    first = min(runnable, key=due_at)
    alike = [
        request
        for request in runnable
        if request.grammar is first.grammar and request.is_slow == first.is_slow
    ]
    items: list[BatchItem] = []
    forecast_s = 0.0
    for request in sorted(alike, key=due_at):
        for matcher in request.waiting_matchers:
            forecast_s += matcher.forecast_s
            if len(items) == MAX_BATCH_SIZE or (items and forecast_s > MAX_BATCH_FORECAST_S):
                return items
            items.append(BatchItem(request, matcher))
    return items
