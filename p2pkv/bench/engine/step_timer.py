"""Measures the wall time of the real step loop, without a proxy.

The time includes scheduling, launching the kernels and encoding the outputs. It leaves out hashing the
prompt, which a worker does on another thread.
"""

import statistics
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from p2pkv.bench.models import fresh_prompt
from p2pkv.grammar.grammars import Grammars
from p2pkv.protocol.codec import encode
from p2pkv.protocol.control import PeerList, Submit
from p2pkv.protocol.membership import Membership, Results
from p2pkv.protocol.requests import Request
from p2pkv.runner.runner import ModelRunner
from p2pkv.scheduling.config import SchedulerConfig
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.worker.loop import Inbox, StepLoop, with_hashes

NUM_TIMED_STEPS = 64  # the sequences reach the stated context length halfway through these
MIN_PREFILL_REPEATS = 3
MAX_PREFILL_REPEATS = 21
PREFILL_TIMING_S = 1.5


class StepTimer:
    """Owns a colocated worker's scheduler and step loop, and runs them on the calling thread.

    The scheduler holds no request between two measurements.
    """

    def __init__(
        self, runner: ModelRunner, grammars: Grammars | None, config: SchedulerConfig | None = None
    ) -> None:
        self._scheduler = Scheduler(config or runner.config)
        self._membership = Membership("bench", "colocated", ["nowhere"], drain_timeout_s=1)
        self._membership.on_message("nowhere", PeerList("bench/1", 0, {}, [], timeout_s=1), now=0)
        self._inbox = Inbox()
        self._loop = StepLoop(self._scheduler, runner, self._inbox, self._report, grammars=grammars)
        self._answered: set[str] = set()  # the requests that have had a first token

    def prefill_ms(self, prompt_len: int, cached: list[int] | None = None) -> float:
        """The time to compute this many new tokens, after a prefix that is in the cache."""
        if cached:
            self.cache_prefix(cached)
        times: list[float] = []
        while len(times) < MIN_PREFILL_REPEATS or (
            len(times) < MAX_PREFILL_REPEATS and sum(times) < PREFILL_TIMING_S
        ):
            request = Request(
                id=_new_request_id(), prompt=(cached or []) + fresh_prompt(prompt_len), max_tokens=1
            )
            event = with_hashes(Submit(request), self._scheduler.config)
            start = time.perf_counter()
            self._inbox.put(event)
            self._run_until_idle()
            times.append(time.perf_counter() - start)
        return 1000 * statistics.median(times)

    def cache_prefix(self, prefix: list[int]) -> None:
        self._scheduler.submit(Request(id=_new_request_id(), prompt=prefix, max_tokens=1))
        self._run_until_idle()

    def first_tokens_beside_ms(self, prompt_len: int, long_prompt_len: int) -> list[float]:
        """While one long prompt is computed, short ones arrive. Each comes just after a step has begun."""
        long_request = Request(id=_new_request_id(), prompt=fresh_prompt(long_prompt_len), max_tokens=1)
        self._answered.clear()
        self._scheduler.submit(long_request)
        self._run_steps(1)
        times = []
        while long_request.id not in self._answered:
            request = Request(id=_new_request_id(), prompt=fresh_prompt(prompt_len), max_tokens=1)
            start = time.perf_counter()
            self._scheduler.submit(request)
            while request.id not in self._answered:
                self._run_steps(1)
            times.append(1000 * (time.perf_counter() - start))
        self._run_until_idle()
        return times

    def decode_ms(self, num_requests: int, context_len: int, **request_fields: Any) -> float:
        """The mean time of a step that decodes all the requests."""
        with self.decoding(num_requests, context_len, **request_fields) as num_seqs:
            return self.step_ms(num_seqs)

    def decoding(
        self, num_requests: int, context_len: int, **request_fields: Any
    ) -> AbstractContextManager[int]:
        """`decoding_prompts`, with fresh prompts that all reach this context."""
        num_prefill_steps = num_requests * context_len // self._scheduler.config.max_num_batched_tokens
        prompts = []
        for index in range(num_requests):
            # An early request decodes while the later prompts are computed, so it gets a shorter prompt.
            head_start = num_prefill_steps * (num_requests - 1 - index) // num_requests
            prompts.append(fresh_prompt(context_len - NUM_TIMED_STEPS // 2 - 4 - head_start))
        return self.decoding_prompts(prompts, **request_fields)

    @contextmanager
    def decoding_prompts(self, prompts: list[list[int]], **request_fields: Any) -> Iterator[int]:
        """Within it, the requests are all decoding. Yields their number of sequences."""
        requests = [
            Request(
                id=_new_request_id(),
                prompt=prompt,
                max_tokens=4 * NUM_TIMED_STEPS,
                ignore_eos=True,
                **request_fields,
            )
            for prompt in prompts
        ]
        for request in requests:
            self._scheduler.submit(request)
        num_seqs = sum(request.num_seqs for request in requests)
        while self._run_steps(1) < num_seqs:  # until every sequence is decoding
            pass
        self._run_steps(3)
        yield num_seqs
        num_running = self._scheduler.stats().running
        if num_running != len(requests):
            raise RuntimeError(f"only {num_running} of {len(requests)} requests were running")
        for request in requests:
            self._scheduler.cancel(request.id)
        self._run_until_idle()

    def step_ms(self, num_seqs: int) -> float:
        start = time.perf_counter()
        num_generated = self._run_steps(NUM_TIMED_STEPS)
        elapsed = time.perf_counter() - start
        # A sequence skips a step if its grammar's mask is late. Dividing by tokens counts that as lost time.
        return 1000 * elapsed * num_seqs / num_generated

    def run_step(self) -> None:
        self._run_steps(1)

    def _run_steps(self, num_steps: int) -> int:
        """Return the number of tokens that they generated."""
        before = self._scheduler.counters.tokens_generated
        for _ in range(num_steps):
            self._loop.step()
        return self._scheduler.counters.tokens_generated - before

    def _run_until_idle(self) -> None:
        while self._loop.step():
            pass

    def _report(self, results: Results) -> None:
        for _, report in self._membership.reports(results):
            encode(report)
        self._answered.update(output.request_id for output in results.outputs if not output.position)
        if results.failures:
            raise RuntimeError(results.failures[0].reason)


def _new_request_id() -> str:
    return f"bench/{uuid.uuid4().hex}"
