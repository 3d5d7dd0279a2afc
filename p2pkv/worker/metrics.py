"""A worker's statistics for Prometheus. They are read when scraped, and cost the step loop nothing."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from p2pkv.net.addresses import listen_error
from p2pkv.protocol.control import WorkerStats

GAUGES = {
    "running": ("requests_running", "Requests that hold blocks."),
    "waiting": ("requests_waiting", "Requests that wait for blocks."),
    "blocks_in_use": ("blocks_in_use", "KV blocks that are held. Evictable cached blocks are not."),
    "staging_bytes": ("staging_bytes", "Bytes of the transfer messages now under way."),
}
COUNTERS = {
    "prompt_tokens_computed": ("prompt_tokens_computed", "Prompt tokens computed here for the first time."),
    "tokens_recomputed": ("tokens_recomputed", "Tokens computed again after a preemption."),
    "tokens_generated": ("tokens_generated", "Tokens sampled."),
    "cached_tokens": ("cached_tokens", "Prompt tokens that the prefix cache spared computing."),
    "preemptions": ("preemptions", "Times that a request gave up its blocks to an older one."),
    "dead_ends": ("dead_ends", "Samples and beams for which a grammar or a ban left no token."),
    "kv_bytes_sent": ("kv_sent_bytes", "KV sent to peers."),
    "kv_bytes_received": ("kv_received_bytes", "KV received from peers."),
    "checksum_mismatches": ("checksum_mismatches", "Messages that failed --verify-kv."),
    "copy_violations": ("copy_violations", "Tokens that a copy skipped for an address out of bounds."),
    "links_broken": ("links_broken", "Open links that were closed."),
    "bad_frames": ("bad_frames", "Control frames that were dropped as malformed."),
}


class _Stats(Collector):
    def __init__(self, stats: Callable[[], WorkerStats], blocks_total: int) -> None:
        self._stats, self._blocks_total = stats, blocks_total

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        yield GaugeMetricFamily("p2pkv_worker_blocks", "KV blocks in the pool.", self._blocks_total)
        for family, table in (GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS):
            for field, (name, text) in table.items():
                yield family(f"p2pkv_worker_{name}", text, getattr(stats, field))


def serve_metrics(host: str, port: int, stats: Callable[[], WorkerStats], blocks_total: int) -> int:
    """Serve `/metrics` from a thread, and return the port."""
    registry = CollectorRegistry()
    registry.register(_Stats(stats, blocks_total))
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise listen_error(host, port, "metrics (--metrics-port)", error.strerror) from error
    return server.server_port
