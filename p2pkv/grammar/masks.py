"""Builds masks on threads of its own, and shares those threads so that no request holds up another."""

import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from llguidance import LLTokenizer
from llguidance.numpy import allocate_token_bitmask
from numpy.typing import NDArray

from p2pkv.grammar.account import BUDGET_PER_TOKEN_S, BUDGET_RESERVE_S, OVER_BUDGET, Account
from p2pkv.grammar.batch import Batch, Consumer, Work
from p2pkv.grammar.events import Emit, GrammarFailed, MasksReady
from p2pkv.grammar.matcher import CompiledGrammar, GrammarMatcher

MAX_WAIT_S = 0.02  # that a step waits for its masks

# A thread takes matchers in batches, since waking llguidance's thread costs more than a typical mask.
BATCH_SIZE = 16
BATCH_S = 0.005

SUPERVISION_INTERVAL_S = 0.25
MAX_ABANDONED_THREADS = 32
LOWEST_PRIORITY = 19


class Masks(NamedTuple):
    bits: NDArray[np.int32] | None  # a row for each sample, all set if it has no mask; None if none has one
    late: set[str]  # the requests whose masks are missing


class MaskBuilder:
    """`masks` and `release` are for the step loop. One lock guards all of its state, and the accounts.

    Only one thread at a time works on a compiled grammar, because others would just wait for its lexer.
    Only `slow_threads` work for slow requests, so the other threads and cores stay free for the rest.
    """

    def __init__(self, tokenizer: LLTokenizer, threads: int, slow_threads: int) -> None:
        self._tokenizer = tokenizer
        self._slow_threads = slow_threads
        self._accounts: dict[str, Account] = {}
        self._queue: dict[Account, None] = {}  # the open accounts that have matchers
        self._awaited: set[Account] = set()  # by the present step
        self._running: dict[CompiledGrammar, Batch] = {}
        self._lock = threading.Lock()
        self._work_queued = threading.Condition(self._lock)
        self._none_awaited = threading.Condition(self._lock)
        for _ in range(threads):
            self._start_thread()
        threading.Thread(target=self._supervise, name="p2pkv-grammar-supervisor", daemon=True).start()

    def masks(self, samples: Sequence[tuple[str, object]], emit: Emit) -> Masks:
        rows = [
            (row, request, matcher)
            for row, (request, matcher) in enumerate(samples)
            if isinstance(matcher, GrammarMatcher)
        ]
        if not rows:
            return Masks(None, set())
        late = set()
        with self._lock:
            accounts = {self._enqueue(request, matcher, emit): None for _, request, matcher in rows}
            self._awaited = {account for account in accounts if account in self._queue and not account.slow}
            self._work_queued.notify()
            self._none_awaited.wait_for(lambda: not self._awaited, MAX_WAIT_S)
            for account in accounts:
                if account.matchers:
                    account.late = True
                    late.add(account.request)
        if len(late) == len(accounts):
            return Masks(None, late)
        bits = allocate_token_bitmask(len(samples), self._tokenizer.vocab_size)
        for row, request, matcher in rows:
            if request not in late:
                assert matcher.mask is not None
                bits[row] = matcher.mask
        return Masks(bits, late)

    def release(self, request: str) -> None:
        with self._lock:
            if account := self._accounts.pop(request, None):
                self._close(account)

    def _enqueue(self, request: str, matcher: GrammarMatcher, emit: Emit) -> Account:
        account = self._accounts.get(request)
        if account is None:
            account = Account(request, matcher.grammar, emit)
            self._accounts[request] = account
        if matcher.mask is None:
            account.add(matcher)
            if not account.closed:
                self._queue[account] = None
        return account

    def _close(self, account: Account) -> None:
        account.closed = True
        self._queue.pop(account, None)

    def _refuse(self, account: Account) -> None:
        if not account.closed:
            self._close(account)
            account.emit(GrammarFailed(account.request, OVER_BUDGET))

    # On the mask threads.

    def _start_thread(self) -> None:
        threading.Thread(target=self._serve, name="p2pkv-grammar-masks", daemon=True).start()

    def _serve(self) -> None:
        consumer = Consumer(self._tokenizer)
        while self._serve_batch(consumer):
            pass

    def _serve_batch(self, consumer: Consumer) -> bool:
        """Returns whether this thread is still wanted."""
        with self._lock:
            batch = Batch(self._work_queued.wait_for(self._next_works))
            self._running[batch.grammar] = batch
            if any(self._runnable()):
                self._work_queued.notify()

        batch.run(consumer)

        with self._lock:
            del self._running[batch.grammar]
            self._record(batch)
            if batch.abandoned:
                self._work_queued.notify()
            return not batch.abandoned

    def _runnable(self) -> Iterator[Account]:
        running_slow = sum(batch.slow and not batch.abandoned for batch in self._running.values())
        takes_slow = running_slow < self._slow_threads
        for account in self._queue:
            if account.grammar not in self._running and (takes_slow or not account.slow):
                yield account

    def _next_works(self) -> list[Work]:
        """Matchers of one grammar, whose requests are all slow or all not. Empty if nothing can run."""
        accounts = sorted(self._runnable(), key=lambda account: account.due)
        works: list[Work] = []
        forecast_s = 0.0
        for account in accounts:
            if account.grammar is not accounts[0].grammar or account.slow != accounts[0].slow:
                continue
            for matcher in account.matchers:
                forecast_s += matcher.cost_s
                if len(works) == BATCH_SIZE or (works and forecast_s > BATCH_S):
                    return works
                works.append(Work(account, matcher))
        return works

    def _record(self, batch: Batch) -> None:
        """Charge each request for its part, and tell the step loop what is ready or has failed."""
        now = time.monotonic()
        for work in batch.works:
            account = work.account
            account.charge(work.cost_s, work.tokens, now)
            if account.budget_s < 0:
                self._refuse(account)
            if work.matcher.mask is not None and not account.closed:
                del account.matchers[work.matcher]
                if not account.matchers:
                    self._finish(account)
            if account.slow or account not in self._queue:
                self._awaited.discard(account)
        if not self._awaited:
            self._none_awaited.notify()

    def _finish(self, account: Account) -> None:
        del self._queue[account]
        if account.late:
            account.late = False
            account.emit(MasksReady(account.request))

    # On the supervisor's thread.

    def _supervise(self) -> None:
        """One call can take minutes. Its request fails as soon as no budget could cover it."""
        while True:
            time.sleep(SUPERVISION_INTERVAL_S)
            with self._lock:
                self._stop_overruns()

    def _stop_overruns(self) -> None:
        for batch in self._running.values():
            call = batch.call
            if call is None or call.stopwatch.elapsed_s() <= BUDGET_RESERVE_S + BUDGET_PER_TOKEN_S:
                continue
            for work in call.works:
                self._refuse(work.account)
            self._retire(batch.grammar)
            abandoned = sum(each.abandoned for each in self._running.values())
            if not batch.abandoned and abandoned < MAX_ABANDONED_THREADS:
                self._abandon(batch)

    def _retire(self, grammar: CompiledGrammar) -> None:
        """Its lexer is locked until the call returns. The requests that wait for it fail over."""
        grammar.retired = True
        for account in [account for account in self._queue if account.grammar is grammar]:
            self._close(account)
            reason = "another request has stalled the grammar that they share"
            account.emit(GrammarFailed(account.request, reason, refused=False, unrelated=True))

    def _abandon(self, batch: Batch) -> None:
        """A call cannot be interrupted. Its thread finishes it on CPU time that nobody wants, and ends."""
        batch.abandoned = True
        if sys.platform == "linux":  # elsewhere a thread has no priority of its own
            with suppress(OSError):  # a sandbox may forbid it
                os.setpriority(os.PRIO_PROCESS, batch.thread_id, LOWEST_PRIORITY)
        self._start_thread()
