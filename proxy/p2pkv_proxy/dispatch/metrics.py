"""The proxy's Prometheus metrics. No label takes a value that a client chose."""

from collections.abc import Iterator
from itertools import product
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from p2pkv.protocol.control import Role
from p2pkv.protocol.prefixes import Tier
from p2pkv.protocol.stages import BUCKETS_S, STAGE_METRIC
from p2pkv_proxy.core.balancing.balancer import Balancer
from p2pkv_proxy.core.balancing.decision import Cause
from p2pkv_proxy.core.control_plane import ControlPlane
from p2pkv_proxy.core.errors import ApiError

_OUTCOMES = "stop", "length", "cancelled", "rejected", "error"
_REFUSAL_STATUSES = 400, 401, 403, 404, 405, 408, 413, 429, 431, 503
_COUNTS = {
    "workers_lost": "Workers that disconnected, fell silent or lost messages.",
    "failovers": "Attempts that failed and were made again.",
    "moves": "Running requests that migrated with their KV, in a drain or after a role fallback.",
    "local_prefills": "Requests that a split ran on one worker, for a target or --local-prefill-tokens.",
    "fallback_requests": "Attempts that a prefill or decode worker ran alone, for want of the other role.",
    "pulls_named": "Attempts whose worker was told to pull a prefix from a peer.",
    "pulls_skipped_no_link": "Attempts whose best source of a prefix had no open link to their worker.",
    "pulls_skipped_slower": "Attempts that passed a source over, because computing was quicker.",
    "prefixes_dropped": "Prefixes that every worker was told to drop, because their KV may be damaged.",
}


class _HubMetrics(Collector):
    """Reads the control plane's counts at each scrape, so the core needs no Prometheus client."""

    def __init__(self, control_plane: ControlPlane) -> None:
        self._control_plane = control_plane

    def collect(self) -> Iterator[Metric]:
        fleet = self._control_plane.fleet
        counts = self._control_plane.counts()
        for name, description in _COUNTS.items():
            yield CounterMetricFamily(f"p2pkv_{name}", description, counts[name])
        roles = [worker.info.role for worker in fleet.workers.values()]
        workers = GaugeMetricFamily("p2pkv_workers", "Registered workers.", labels=["role"])
        for role in get_args(Role):
            workers.add_metric([role], roles.count(role))
        yield workers
        indexed = GaugeMetricFamily(
            "p2pkv_indexed_blocks", "Blocks that this proxy knows its workers to hold.", labels=["tier"]
        )
        for tier in get_args(Tier):
            indexed.add_metric(
                [tier], sum(worker.index.num_blocks(tier) for worker in fleet.workers.values())
            )
        yield indexed
        num_placements = fleet.topology().count_placements()
        yield GaugeMetricFamily(
            "p2pkv_paths", "Pairs with an open link, and workers that do both phases.", num_placements
        )
        yield GaugeMetricFamily(
            "p2pkv_role_fallback",
            "1 while workers do both phases for want of a role.",
            fleet.in_role_fallback,
        )
        if balancer := self._control_plane.balancer:
            yield from _balancing(balancer)


def _balancing(balancer: Balancer) -> Iterator[Metric]:
    yield GaugeMetricFamily(
        "p2pkv_workers_needed",
        "Workers that the load needs, to meet the targets.",
        balancer.num_workers_needed,
    )
    yield GaugeMetricFamily(
        "p2pkv_balancer_lease", "1 while this proxy changes the roles.", balancer.holds_lease
    )
    changes = CounterMetricFamily(
        "p2pkv_role_changes", "Roles that this proxy's balancer has ordered.", labels=["role", "cause"]
    )
    for role, cause in product(get_args(Role), get_args(Cause)):
        changes.add_metric([role, cause], balancer.role_changes[role, cause])
    yield changes


class Metrics:
    """Owns the registry that `/metrics` serves. Only the event loop updates it and reads it."""

    def __init__(self, control_plane: ControlPlane) -> None:
        registry = CollectorRegistry()
        registry.register(_HubMetrics(control_plane))
        ProcessCollector(registry=registry)
        self.registry = registry

        def seconds(name: str, description: str) -> Histogram:
            return Histogram(f"p2pkv_{name}_seconds", description, buckets=BUCKETS_S, registry=registry)

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"p2pkv_{name}", description, labels, registry=registry)

        self.first_token = seconds("time_to_first_token", "From a request's arrival to its first token.")
        self.next_token = seconds(
            "inter_token_latency", "Between a request's tokens, as they reach the proxy."
        )
        self.duration = seconds("request_duration", "From a request's arrival to its last token.")
        stages = Histogram(*STAGE_METRIC, ["stage"], buckets=BUCKETS_S, registry=registry)
        self.tokenize = stages.labels("tokenize")
        self.requests = counter("requests", "Routed requests, by how they ended.", "outcome")
        self.refusals = counter("refusals", "Requests refused before routing, by HTTP status.", "status")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of routed requests.")
        self.cached_tokens = counter(
            "cached_prompt_tokens", "Prompt tokens that were reused, from any cache."
        )
        self.generated_tokens = counter("generated_tokens", "Tokens that workers returned.")
        self.ignored_fields = counter("ignored_fields", "Unknown fields in bodies of Responses and Messages.")
        self.bad_frames = counter("bad_frames", "Control frames that were dropped as malformed.")
        # A series must exist before its first event, or rates and alerts miss that event.
        for outcome in _OUTCOMES:
            self.requests.labels(outcome)
        for status in _REFUSAL_STATUSES:
            self.refusals.labels(status)
        self.in_flight = Gauge(
            "p2pkv_requests_in_flight", "Requests routed and not ended.", registry=registry
        )

    def count_refusal(self, error: ApiError) -> None:
        self.refusals.labels(error.status).inc()
