"""A worker's HTTP port: its probes and its metrics."""

import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest

from p2pkv.net.addresses import listen


class Monitor:
    """Serves from a thread at once. While the weights load, the worker is healthy and not ready."""

    def __init__(self, host: str, port: int, ready: Callable[[], bool]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                status, kind, body = 404, "text/plain", b"the routes are /health, /ready and /metrics\n"
                match self.path.partition("?")[0]:
                    case "/health":
                        status, body = 200, b"ok\n"
                    case "/ready" if ready():
                        status, body = 200, b"ready\n"
                    case "/ready":
                        status, body = 503, b"loading, draining or with no proxy\n"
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
