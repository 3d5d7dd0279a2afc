"""The work that clients ask of the whole fleet. It comes from the workers, so every proxy sees all of it."""

from collections import deque
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from p2pkv.protocol.control import WorkerStats
from p2pkv_proxy.core.worker import Worker

# A few requests say little about a load. So the window grows until it has as many as this rate would bring.
MIN_PROMPTS_PER_S = 10
MAX_WINDOW_GROWTH = 20


class FleetDemand(NamedTuple):
    """All but the last are counts for each second. Prompt tokens that are reused do not count."""

    prompt_tokens: float
    attention_pairs: float
    output_tokens: float
    context_tokens: float  # that decodes read
    mean_prompt_tokens: float


class Measurement(NamedTuple):
    demand: FleetDemand
    window_s: float
    is_sure: bool  # whether the window has enough requests, or cannot grow any more


def _totals(stats: WorkerStats) -> NDArray[np.int64]:
    """Queued work counts too. Otherwise an overloaded fleet would seem to be asked only for what it does."""
    num_computed_tokens = stats.prompt_tokens_computed + stats.tokens_recomputed
    return np.array(
        [
            num_computed_tokens + stats.queued_prompt_tokens,
            stats.attention_pairs_computed + stats.queued_attention_pairs,
            stats.tokens_generated,
            stats.context_tokens_read,
            num_computed_tokens,
            stats.prompts_started,
        ]
    )


class DemandMeter:
    """Owns the last window's readings of the workers' counters. Only the event loop calls it."""

    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        self._workers: set[Worker] = set()
        self._readings = deque[tuple[float, NDArray[np.int64]]]()

    def read(self, workers: Collection[Worker], now: float) -> Measurement | None:
        """None until the same workers have been read for a whole window."""
        if self._workers != set(workers):
            self._workers = set(workers)
            self._readings.clear()
        if not workers:
            return None
        totals = np.sum([_totals(worker.heartbeat.stats) for worker in workers], axis=0)
        self._readings.append((now, totals))

        def is_sure(since: float, earlier_totals: NDArray[np.int64]) -> bool:
            has_enough = totals[-1] - earlier_totals[-1] >= MIN_PROMPTS_PER_S * self._window_s
            return now - since >= self._window_s * (1 if has_enough else MAX_WINDOW_GROWTH)

        while len(self._readings) > 1 and is_sure(*self._readings[1]):
            self._readings.popleft()
        earlier_at, earlier_totals = self._readings[0]
        window_s = now - earlier_at
        if window_s < self._window_s:
            return None
        rates = np.maximum(0, totals - earlier_totals) / window_s
        prompt_tokens, attention_pairs, output_tokens, context_tokens, computed, prompts = rates.tolist()
        mean_prompt_tokens = computed / max(prompts, 1 / window_s)
        demand = FleetDemand(
            prompt_tokens, attention_pairs, output_tokens, context_tokens, mean_prompt_tokens
        )
        return Measurement(demand, window_s, is_sure(earlier_at, earlier_totals))
