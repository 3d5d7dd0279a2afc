"""A worker's HTTP port: its probes, and statistics that are read when scraped and cost the loop nothing."""

import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from p2pkv.net.addresses import listen
from p2pkv.protocol.control import WorkerInfo, WorkerStats

GAUGES = {
    "running": ("requests_running", "Requests that hold blocks."),
    "waiting": ("requests_waiting", "Requests that wait for blocks."),
    "blocks_in_use": ("blocks_in_use", "KV blocks that are held. Evictable cached blocks are not."),
    "state_slots_in_use": ("state_slots_in_use", "Recurrent states that are held. Idle snapshots are not."),
    "staging_bytes": ("staging_bytes", "Bytes of the transfer messages now under way."),
}
COUNTERS = {
    "prompt_tokens_computed": ("prompt_tokens_computed", "Prompt tokens computed here for the first time."),
    "tokens_recomputed": ("tokens_recomputed", "Tokens computed again after a preemption or failover."),
    "tokens_generated": ("tokens_generated", "Tokens sampled."),
    "cached_tokens": ("cached_tokens", "Prompt tokens that the prefix cache spared computing."),
    "preemptions": ("preemptions", "Times that a request gave up its blocks to an older one."),
    "requests_moved": ("requests_moved", "Running requests that a drain handed to a peer."),
    "dead_ends": ("dead_ends", "Samples and beams for which a grammar or a ban left no token."),
    "kv_bytes_sent": ("kv_sent_bytes", "KV and recurrent state sent to peers."),
    "kv_bytes_received": ("kv_received_bytes", "KV and recurrent state received from peers."),
    "checksum_mismatches": ("checksum_mismatches", "Messages that failed --verify-kv."),
    "copy_violations": ("copy_violations", "Tokens and states not copied for an address out of bounds."),
    "links_broken": ("links_broken", "Open links that were closed."),
    "bad_frames": ("bad_frames", "Control frames that were dropped as malformed."),
}


class _Stats(Collector):
    def __init__(self, stats: Callable[[], WorkerStats], info: WorkerInfo) -> None:
        self._stats, self._info = stats, info

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        yield GaugeMetricFamily("p2pkv_worker_blocks", "KV blocks in the pool.", self._info.blocks_total)
        slots = self._info.state_slots_total
        yield GaugeMetricFamily("p2pkv_worker_state_slots", "Recurrent states in the pool.", slots)
        for family, table in (GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS):
            for field, (name, text) in table.items():
                yield family(f"p2pkv_worker_{name}", text, getattr(stats, field))


class Monitor:
    """Serves from a thread at once. While the weights load, the worker is healthy and not ready."""

    def __init__(self, host: str, port: int, ready: Callable[[], bool]) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                status, kind, body = 404, "text/plain", b"the routes are /health, /ready and /metrics\n"
                match self.path.partition("?")[0]:
                    case "/health":
                        status, body = 200, b"ok\n"
                    case "/ready":
                        status, body = (
                            (200, b"ready\n") if ready() else (503, b"loading, draining or with no proxy\n")
                        )
                    case "/metrics":
                        status, kind, body = 200, CONTENT_TYPE_LATEST, generate_latest(registry)
                self.send_response(status)
                self.send_header("Content-Type", kind)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_: object, **__: object) -> None:
                pass

        listener = listen(host, port, "metrics (--metrics-port)")
        self.port: int = listener.getsockname()[1]
        server = ThreadingHTTPServer((host, self.port), Handler, bind_and_activate=False)
        server.socket.close()
        server.socket = listener
        threading.Thread(target=server.serve_forever, args=(None,), name="p2pkv-monitor", daemon=True).start()

    def export(self, stats: Callable[[], WorkerStats], info: WorkerInfo) -> None:
        self._registry.register(_Stats(stats, info))
