"""The metrics of one load, with the keys and the definitions of vLLM's result file."""

from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from p2pkv.bench.serve.client import Reply
from p2pkv.bench.serve.load import LoadResult
from p2pkv.bench.serve.prompts import Json

TURN_LATENCIES = "first_turn_ttft", "later_turn_ttft"

# A request's values for each kind of latency, in seconds. "itl" has many values, and "tpot" may have none.
_Latencies = dict[str, list[float]]


class Metrics:
    """Failed requests count only as failures. They are left out of the latencies and the token totals."""

    def __init__(
        self,
        load: LoadResult,
        limits_ms: dict[str, float],
        count_tokens: Callable[[str], int],
        possible_hit_rate: float | None = None,
    ) -> None:
        self.load = load
        self._possible_hit_rate = possible_hit_rate
        self._limits_ms = limits_ms
        # These three lists have an entry for each request that succeeded.
        self._completed = load.completed
        self._output_lens = [_output_len(reply, count_tokens) for reply in self._completed]
        self._latencies = list(map(_latencies, self._completed, self._output_lens))
        self._num_good = sum(_meets_limits(latencies, limits_ms) for latencies in self._latencies)

    @property
    def attainment(self) -> float:
        """The share of all requests that succeeded within the --goodput limits."""
        return self._num_good / len(self.load.replies)

    @property
    def mean_in_flight(self) -> float:
        return sum(self.values_ms("e2el")) / 1000 / self.load.duration_s

    @property
    def errors(self) -> Counter[str]:
        return Counter(reply.error for reply in self.load.replies if reply.error)

    def values_ms(self, latency_name: str) -> list[float]:
        return [1000 * value for latencies in self._latencies for value in latencies[latency_name]]

    def summary(self, latency_names: list[str], percentiles: list[float]) -> Json:
        duration_s = self.load.duration_s
        num_completed = len(self._completed)
        num_input_tokens = sum(_input_len(reply) for reply in self._completed)
        num_output_tokens = sum(self._output_lens)
        summary: Json = {
            "duration": duration_s,
            "completed": num_completed,
            "failed": len(self.load.replies) - num_completed,
            "total_input_tokens": num_input_tokens,
            "total_output_tokens": num_output_tokens,
            "request_throughput": num_completed / duration_s,
            "request_goodput": self._num_good / duration_s if self._limits_ms else None,
            "input_throughput": num_input_tokens / duration_s,
            "output_throughput": num_output_tokens / duration_s,
            "total_token_throughput": (num_input_tokens + num_output_tokens) / duration_s,
            **self._peaks(),
            "rtfx": 0.0,  # vLLM's speed for audio models, which is always in its file
            "goodput_attainment": self.attainment if self._limits_ms else None,
            "cache_hit_rate": self._cache_hit_rate(num_input_tokens),
            "possible_cache_hit_rate": self._possible_hit_rate,
            "requests_too_long": self.load.num_too_long,
        }
        for name in latency_names:
            values = self.values_ms(name) or [0.0]
            summary[f"mean_{name}_ms"] = float(np.mean(values))
            summary[f"median_{name}_ms"] = float(np.median(values))
            summary[f"std_{name}_ms"] = float(np.std(values))
            for percentile in percentiles:
                summary[f"p{percentile:g}_{name}_ms"] = float(np.percentile(values, percentile))
        canaries = self.load.canaries
        if canaries:
            summary["canaries"] = canaries.num_sent
            summary["canary_worst_gap"] = min(canaries.worst_gap, 1e9)  # JSON has no infinity
            summary["canaries_garbled"] = len(canaries.garbled)
            summary["canaries_failed"] = len(canaries.failed)
        return summary

    def conversation_totals(self) -> Json:
        replies = self.load.replies
        num_conversations = sum(reply.turn == 0 for reply in replies)
        num_failed = len(replies) - len(self._completed)  # a conversation ends at its first failure
        return {
            "num_conversations": num_conversations,
            "conversations_completed": num_conversations - num_failed,
            "conversations_failed": num_failed,
            "avg_turns_completed": len(self._completed) / num_conversations,
        }

    def details(self) -> Json:
        """Lists with an entry for each request, failed or not, in the order sent."""
        replies = self.load.replies
        completed_output_lens = iter(self._output_lens)
        return {
            "input_lens": [_input_len(reply) for reply in replies],
            "output_lens": [0 if reply.error else next(completed_output_lens) for reply in replies],
            "start_times": [reply.sent_at for reply in replies],
            "queue_times": [reply.queued_s for reply in replies],
            "ttfts": [reply.arrivals[0] - reply.sent_at if reply.arrivals else 0.0 for reply in replies],
            "itls": [_gaps(reply) for reply in replies],
            "latencies": [reply.arrivals[-1] - reply.sent_at if reply.arrivals else 0.0 for reply in replies],
            "generated_texts": [reply.text for reply in replies],
            "errors": [reply.error for reply in replies],
            "cached_tokens": [reply.cached_tokens for reply in replies],
            "conversations": [reply.conversation for reply in replies],
            "turns": [reply.turn for reply in replies],
        }

    def _cache_hit_rate(self, num_input_tokens: int) -> float | None:
        """None if the server does not report cached tokens."""
        cached_counts = [reply.cached_tokens for reply in self._completed if reply.cached_tokens is not None]
        if not cached_counts or not num_input_tokens:
            return None
        return sum(cached_counts) / num_input_tokens

    def _peaks(self) -> Json:
        """The busiest whole second, counted from the first request.

        An event may hold several tokens, so a request's tokens are spread evenly over its events.
        """
        start = min((reply.sent_at for reply in self._completed), default=0)
        tokens_by_second: defaultdict[int, float] = defaultdict(float)
        requests_by_second: Counter[int] = Counter()
        for reply, output_len in zip(self._completed, self._output_lens, strict=True):
            first_second = int(reply.sent_at - start)
            last_second = int(reply.arrivals[-1] - start)
            requests_by_second.update(range(first_second, last_second + 1))
            events_by_second = Counter(int(arrived_at - start) for arrived_at in reply.arrivals)
            for second, num_events in events_by_second.items():
                tokens_by_second[second] += output_len * num_events / len(reply.arrivals)
        return {
            "max_output_tokens_per_s": max(tokens_by_second.values(), default=0.0),
            "max_concurrent_requests": max(requests_by_second.values(), default=0),
        }


def _input_len(reply: Reply) -> int:
    return reply.usage.prompt_tokens or reply.prompt.num_tokens


def _output_len(reply: Reply, count_tokens: Callable[[str], int]) -> int:
    if reply.usage.completion_tokens is not None:
        return reply.usage.completion_tokens
    return count_tokens(reply.text)


def _gaps(reply: Reply) -> list[float]:
    return [later - earlier for earlier, later in pairwise(reply.arrivals)]


def _latencies(reply: Reply, output_len: int) -> _Latencies:
    first_at = reply.arrivals[0]
    last_at = reply.arrivals[-1]
    ttft = [first_at - reply.sent_at]
    return {
        "ttft": ttft,
        "first_turn_ttft": [] if reply.turn else ttft,
        "later_turn_ttft": ttft if reply.turn else [],
        "tpot": [(last_at - first_at) / (output_len - 1)] if output_len > 1 else [],
        "itl": _gaps(reply),
        "e2el": [last_at - reply.sent_at],
        "client_queue_time": [reply.queued_s],
        "e2el_including_client_queue": [last_at - reply.sent_at + reply.queued_s],
    }


def _meets_limits(latencies: _Latencies, limits_ms: dict[str, float]) -> bool:
    return all(1000 * value <= limit for name, limit in limits_ms.items() for value in latencies[name])
