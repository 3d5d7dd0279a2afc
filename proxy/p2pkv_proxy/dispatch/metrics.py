"""The proxy's Prometheus metrics. No label takes a value that a client chose."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (
    0.001,
    0.0025,
    0.005,
    0.0075,
    0.01,
    0.015,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    60,
    300,
)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def seconds(name: str, text: str) -> Histogram:
            return Histogram(f"p2pkv_{name}_seconds", text, buckets=_SECONDS, registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"p2pkv_{name}", text, labels, registry=registry)

        self.first_token = seconds("time_to_first_token", "From a request's arrival to its first token.")
        self.next_token = seconds(
            "inter_token_latency", "Between a request's tokens, as they reach the proxy."
        )
        self.duration = seconds("request_duration", "From a request's arrival to its last token.")
        self.requests = counter("requests", "Routed requests, by how they ended.", "outcome")
        self.refusals = counter("refusals", "Requests refused before routing, by HTTP status.", "status")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of routed requests.")
        self.cached_tokens = counter("cached_prompt_tokens", "Prompt tokens found in prefill's cache.")
        self.generated_tokens = counter("generated_tokens", "Tokens that workers returned.")
        self.workers_lost = counter("workers_lost", "Workers that disconnected or fell silent.")
        self.bad_frames = counter("bad_frames", "Control frames that were dropped as malformed.")
        self.in_flight = Gauge(
            "p2pkv_requests_in_flight", "Requests routed and not ended.", registry=registry
        )
        self.workers = Gauge("p2pkv_workers", "Registered workers.", ["role"], registry=registry)
