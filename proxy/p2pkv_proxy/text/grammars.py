"""Checks that a grammar compiles, so that a bad one gets a 400 before any stream, and reaches no worker.

The check is a trial: a compilation in another process, with limits on time and memory. Nothing tells in
advance how long one will take. So each grammar first gets a short trial, which nearly all pass. The others
start again in a second queue, with a longer limit. A cheap grammar thus never waits for a long trial.
"""

import asyncio
import itertools
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.text.grammar_trial import MEMORY_BYTES, Outcome, Result, Trial
from p2pkv_proxy.text.trial_process import TrialProcess

CACHED_GRAMMARS = 128


class QueueLimits(NamedTuple):
    cpu_seconds: float  # for one trial
    capacity: int  # in grammars, with the one that is running
    niceness: int


# Trials yield the CPU to streams. On a busy core, a short trial gets a quarter of it and a long one a tenth.
SHORT_TRIALS = QueueLimits(cpu_seconds=0.2, capacity=512, niceness=5)
LONG_TRIALS = QueueLimits(cpu_seconds=5, capacity=32, niceness=10)


class Verdict(NamedTuple):
    """Exactly one of the two is set."""

    grammar: str | None  # in llguidance's form
    error: str | None


class _TrialQueue:
    """Owns a trial process and the thread that waits for it. Only the event loop calls it.

    It runs one trial at a time, and the shortest text first.
    """

    def __init__(self, process: TrialProcess, limits: QueueLimits) -> None:
        self.limits = limits
        self._process = process
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="grammar")
        self._arrivals = itertools.count()
        # Each key is a text's length and its number of arrival. Its event is set when it may run.
        self._may_run: dict[tuple[int, int], asyncio.Event] = {}
        self._running: tuple[int, int] | None = None

    async def run(self, kind: str, text: str) -> Result:
        """Cancelling this takes the trial out of the queue, or ends it if it is running."""
        limits = self.limits
        if len(self._may_run) >= limits.capacity:
            message = f"{limits.capacity} other grammars are waiting to be compiled; try again later"
            raise ApiError(429, message, code="overloaded")
        trial = Trial(kind, text, limits.cpu_seconds, limits.niceness)
        abandoned = threading.Event()
        key = (len(text), next(self._arrivals))
        self._may_run[key] = asyncio.Event()
        try:
            self._start_next()
            await self._may_run[key].wait()
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._thread, self._process.run, trial, abandoned)
        finally:
            abandoned.set()
            del self._may_run[key]
            if self._running == key:
                self._running = None
                self._start_next()

    def _start_next(self) -> None:
        if self._running is None and self._may_run:
            self._running = min(self._may_run)
            self._may_run[self._running].set()


@dataclass
class _SharedTrial:
    task: asyncio.Task[Verdict]
    num_waiters: int = 0


class GrammarChecker:
    """Owns the verdicts and the trials in progress. Only the event loop calls it."""

    def __init__(self, tokenizer: Any) -> None:
        vocabulary = tokenizer.backend_tokenizer.to_str()
        self._short_trials = _TrialQueue(TrialProcess(vocabulary, tokenizer.eos_token_id), SHORT_TRIALS)
        self._long_trials = _TrialQueue(TrialProcess(vocabulary, tokenizer.eos_token_id), LONG_TRIALS)
        self._verdicts: OrderedDict[tuple[str, str], Verdict] = OrderedDict()
        self._trials: dict[tuple[str, str], _SharedTrial] = {}

    async def verdict(self, kind: str, text: str) -> Verdict:
        """Raises an ApiError if the grammar could not be tried. Unlike a verdict, that is not cached.

        Callers with the same grammar share one trial, which ends when the last of them is cancelled.
        """
        key = (kind, text)
        if key in self._verdicts:
            self._verdicts.move_to_end(key)
            return self._verdicts[key]
        if key not in self._trials or self._trials[key].task.done():
            self._trials[key] = _SharedTrial(asyncio.create_task(self._run_trials(kind, text)))
        trial = self._trials[key]
        trial.num_waiters += 1
        try:
            return await asyncio.shield(trial.task)
        finally:
            trial.num_waiters -= 1
            if not trial.num_waiters:
                trial.task.cancel()
                if self._trials.get(key) is trial:
                    del self._trials[key]

    async def _run_trials(self, kind: str, text: str) -> Verdict:
        result = await self._short_trials.run(kind, text)
        if result.outcome is Outcome.OUT_OF_TIME:
            result = await self._long_trials.run(kind, text)
        match result.outcome:
            case Outcome.COMPILED:
                verdict = Verdict(result.detail, None)
            case Outcome.INVALID:
                verdict = Verdict(None, result.detail)
            case Outcome.OUT_OF_TIME | Outcome.OUT_OF_SPACE:
                limits = f"{self._long_trials.limits.cpu_seconds} s or {MEMORY_BYTES >> 30} GiB"
                verdict = Verdict(None, f"it nests too deeply, or takes more than {limits}")
            case Outcome.BAD_TOKENIZER:
                reason = f"llguidance cannot read this model's tokenizer: {result.detail}"
                raise ApiError(400, f"structured output is not available, because {reason}")
            case Outcome.INTERRUPTED:
                message = f"the proxy could not try the grammar ({result.detail}); try again"
                raise ApiError(503, message, code="grammar_trial_failed")
        self._verdicts[kind, text] = verdict
        if len(self._verdicts) > CACHED_GRAMMARS:
            self._verdicts.popitem(last=False)
        return verdict
