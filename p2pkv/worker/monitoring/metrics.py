"""A worker's heartbeat as Prometheus metrics. It is taken when scraped, and costs the step loop nothing."""

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from p2pkv.protocol.control import PULL_OUTCOMES, Heartbeat, LinkStatus, WorkerStats
from p2pkv.protocol.membership import Membership

# For each field of `WorkerStats`, its metric's name and help text.
GAUGES = {
    "running": ("requests_running", "Requests that hold blocks."),
    "waiting": ("requests_waiting", "Requests that wait for blocks."),
    "blocks_in_use": ("blocks_in_use", "KV blocks that are held. Evictable cached blocks are not."),
    "blocks_cached": ("blocks_cached", "KV blocks that the prefix cache knows, held or not."),
    "host_blocks_cached": ("host_blocks_cached", "KV blocks that the host tier holds."),
    "host_blocks_in_use": ("host_blocks_in_use", "Blocks of the host tier that a copy or a pull has pinned."),
    "queued_prompt_tokens": ("queued_prompt_tokens", "Prompt tokens that are yet to be computed here."),
    "window_blocks_in_use": ("window_blocks_in_use", "Blocks of sliding-window layers that are held."),
    "state_slots_in_use": ("state_slots_in_use", "Recurrent states that are held. Idle snapshots are not."),
    "staging_bytes": ("staging_bytes", "Bytes of the transfer messages now under way."),
}
COUNTERS = {
    "steps": ("steps", "Steps of the model."),
    "prompt_tokens_computed": ("prompt_tokens_computed", "Prompt tokens computed here for the first time."),
    "tokens_recomputed": ("tokens_recomputed", "Tokens computed again after a preemption or failover."),
    "tokens_generated": ("tokens_generated", "Tokens sampled."),
    "cached_tokens": ("cached_tokens", "Prompt tokens that were reused, from any source."),
    "host_copies_failed": ("host_copies_failed", "Copies to or from the host tier that failed."),
    "preemptions": ("preemptions", "Times that a request gave up its blocks because the pool was full."),
    "requests_moved": ("requests_moved", "Running requests that migrated from this worker to a peer."),
    "dead_ends": ("dead_ends", "Samples and beams for which a grammar or a ban left no token."),
    "kv_bytes_sent": ("kv_sent_bytes", "KV and recurrent state sent to peers."),
    "kv_bytes_received": ("kv_received_bytes", "KV and recurrent state received from peers."),
    "checksum_mismatches": ("checksum_mismatches", "Messages that failed --verify-kv."),
    "copy_violations": ("copy_violations", "Tokens and states not copied for an address out of bounds."),
    "links_broken": ("links_broken", "Open links that broke."),
    "bad_frames": ("bad_frames", "Control frames that were dropped as malformed."),
}
LINK_COUNTERS = {
    "sent_bytes": "KV and recurrent state that has landed at the peer.",
    "busy_seconds": "Time with a message under way.",
    "breaks": "Times that the open link broke.",
}


class WorkerMetrics(Collector):
    def __init__(self, make_heartbeat: Callable[[], Heartbeat], membership: Membership) -> None:
        self._make_heartbeat = make_heartbeat
        self._membership = membership

    def collect(self) -> Iterator[Metric]:
        heartbeat = self._make_heartbeat()
        membership = self._membership
        info = heartbeat.info
        names = {"id": info.id, "role": membership.role, "device": info.device}
        yield InfoMetricFamily("p2pkv_worker", "The worker behind this instance.", names)
        yield GaugeMetricFamily(
            "p2pkv_worker_ready", "1 while registered and not draining.", membership.ready
        )
        yield GaugeMetricFamily("p2pkv_worker_blocks", "KV blocks in the pool.", info.blocks_total)
        yield GaugeMetricFamily(
            "p2pkv_worker_window_blocks",
            "Blocks in the sliding-window layers' pool.",
            info.window_blocks_total,
        )
        yield GaugeMetricFamily(
            "p2pkv_worker_state_slots", "Recurrent states in the pool.", info.state_slots_total
        )
        yield GaugeMetricFamily(
            "p2pkv_worker_host_blocks", "KV blocks in the host tier.", info.host_blocks_total
        )
        for family, table in (GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS):
            for field, (name, text) in table.items():
                yield family(f"p2pkv_worker_{name}", text, getattr(heartbeat.stats, field))
        yield from _reuse(heartbeat.stats)
        yield from _links(heartbeat.links)


def _reuse(stats: WorkerStats) -> Iterator[Metric]:
    tokens_by_source = {
        "gpu": stats.device_tokens,
        "host": stats.host_tokens,
        "peer": stats.peer_tokens,
        "computed": stats.prompt_tokens_computed,
    }
    tokens = CounterMetricFamily(
        "p2pkv_worker_prompt_tokens", "Prompt tokens, by where their KV came from.", labels=["source"]
    )
    for source, count in tokens_by_source.items():
        tokens.add_metric([source], count)
    pulls = CounterMetricFamily(
        "p2pkv_worker_pulls", "Pulls from peers, by how they ended.", labels=["outcome"]
    )
    for outcome in PULL_OUTCOMES:
        pulls.add_metric([outcome], getattr(stats, f"pulls_{outcome}"))
    yield from (tokens, pulls)


def _links(links: list[LinkStatus]) -> Iterator[Metric]:
    """A peer's series disappear when it leaves, so their number is bounded by the fleet's size."""
    up = GaugeMetricFamily("p2pkv_link_up", "1 while the link to a peer is open.", labels=["peer"])
    transports = InfoMetricFamily("p2pkv_link", "The transport of an open link.", labels=["peer"])
    for link in links:
        up.add_metric([link.peer], link.state == "open")
        if link.transport:
            transports.add_metric([link.peer], {"transport": link.transport})
    yield from (up, transports)
    for name, text in LINK_COUNTERS.items():
        counter = CounterMetricFamily(f"p2pkv_link_{name}", text, labels=["peer"])
        for link in links:
            counter.add_metric([link.peer], getattr(link, name))
        yield counter
