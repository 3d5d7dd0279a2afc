"""A run's figures, under the keys of vLLM's result file and by its definitions."""

from collections import Counter
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from p2pkv.bench.serve.load import Run
from p2pkv.bench.serve.server import Json, Reply


class Figures:
    def __init__(self, run: Run, limits_ms: dict[str, float], count_tokens: Callable[[str], int]) -> None:
        self.run, self._limits_ms = run, limits_ms
        self._replies = [reply for reply in run.replies if not reply.error]
        self._tokens = [_output_tokens(reply, count_tokens) for reply in self._replies]
        self._latencies = list(map(_latencies, self._replies, self._tokens))
        self._good = sum(
            all(1000 * value <= limit for name, limit in limits_ms.items() for value in each[name])
            for each in self._latencies
        )

    @property
    def attainment(self) -> float:
        """The share of all requests that succeeded within the limits."""
        return self._good / len(self.run.replies)

    @property
    def mean_in_flight(self) -> float:
        return sum(self.values_ms("e2el")) / 1000 / self.run.duration_s

    @property
    def errors(self) -> Counter[str]:
        return Counter(reply.error for reply in self.run.replies if reply.error)

    def values_ms(self, latency: str) -> list[float]:
        return [1000 * value for each in self._latencies for value in each[latency]]

    def summary(self, latencies: list[str], percentiles: list[float]) -> Json:
        seconds, completed = self.run.duration_s, len(self._replies)
        inputs, outputs = sum(map(_prompt_tokens, self._replies)), sum(self._tokens)
        details = [reply.usage.prompt_tokens_details for reply in self._replies]
        cached = [each.cached_tokens for each in details if each and each.cached_tokens is not None]
        summary: Json = {
            "duration": seconds,
            "completed": completed,
            "failed": len(self.run.replies) - completed,
            "total_input_tokens": inputs,
            "total_output_tokens": outputs,
            "request_throughput": completed / seconds,
            "request_goodput": self._good / seconds if self._limits_ms else None,
            "input_throughput": inputs / seconds,
            "output_throughput": outputs / seconds,
            "total_token_throughput": (inputs + outputs) / seconds,
            **self._peaks(),
            "rtfx": 0.0,  # seconds of audio a second
            "goodput_attainment": self.attainment if self._limits_ms else None,
            "cache_hit_rate": sum(cached) / inputs if cached and inputs else None,
        }
        for name in latencies:
            values = self.values_ms(name) or [0.0]
            figures = {"mean": np.mean(values), "median": np.median(values), "std": np.std(values)}
            figures |= {f"p{each:g}": np.percentile(values, each) for each in percentiles}
            summary |= {f"{figure}_{name}_ms": float(value) for figure, value in figures.items()}
        if tally := self.run.canaries:
            summary |= {"canaries": tally.sent, "canary_worst_gap": min(tally.worst_gap, 1e9)}
            summary |= {"canaries_garbled": len(tally.garbled), "canaries_failed": len(tally.failed)}
        return summary

    def details(self) -> Json:
        """An entry for each request, in the order sent."""
        replies, tokens = self.run.replies, iter(self._tokens)
        return {
            "input_lens": [_prompt_tokens(each) for each in replies],
            "output_lens": [0 if each.error else next(tokens) for each in replies],
            "start_times": [each.sent_at for each in replies],
            "queue_times": [each.queued_s for each in replies],
            "ttfts": [each.arrivals[0] - each.sent_at if each.arrivals else 0.0 for each in replies],
            "itls": [[later - earlier for earlier, later in pairwise(each.arrivals)] for each in replies],
            "latencies": [each.arrivals[-1] - each.sent_at if each.arrivals else 0.0 for each in replies],
            "generated_texts": ["".join(each.texts) for each in replies],
            "errors": [each.error for each in replies],
        }

    def _peaks(self) -> Json:
        """Over whole seconds from the first request. An event may hold several tokens."""
        start = min((reply.sent_at for reply in self._replies), default=0)
        tokens, requests = dict[int, float](), Counter[int]()
        for reply, count in zip(self._replies, self._tokens, strict=True):
            requests.update(range(int(reply.sent_at - start), int(reply.arrivals[-1] - start) + 1))
            for second, events in Counter(int(moment - start) for moment in reply.arrivals).items():
                tokens[second] = tokens.get(second, 0) + count * events / len(reply.arrivals)
        return {
            "max_output_tokens_per_s": max(tokens.values(), default=0.0),
            "max_concurrent_requests": max(requests.values(), default=0),
        }


def _prompt_tokens(reply: Reply) -> int:
    return reply.usage.prompt_tokens or reply.prompt.tokens


def _output_tokens(reply: Reply, count_tokens: Callable[[str], int]) -> int:
    counted = reply.usage.completion_tokens
    return count_tokens("".join(reply.texts)) if counted is None else counted


def _latencies(reply: Reply, tokens: int) -> dict[str, list[float]]:
    """Of a request that succeeded, in seconds."""
    first, last = reply.arrivals[0], reply.arrivals[-1]
    return {
        "ttft": [first - reply.sent_at],
        "tpot": [(last - first) / (tokens - 1)] if tokens > 1 else [],
        "itl": [later - earlier for earlier, later in pairwise(reply.arrivals)],
        "e2el": [last - reply.sent_at],
        "client_queue_time": [reply.queued_s],
        "e2el_including_client_queue": [last - reply.sent_at + reply.queued_s],
    }
