"""A worker's HTTP port: its probes and its metrics.

It needs no key, so anyone may connect. One thread serves all connections, and each has one request.
"""

import asyncio
import logging
import re
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest

from p2pkv.net.addresses import listen

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 128
MAX_HEAD_BYTES = 64 << 10  # the request line and the headers
TIMEOUT_S = 10  # for a whole request and its reply
ACCEPT_RETRY_S = 0.1
_END_OF_HEAD = re.compile(rb"\n\r?\n")


class MonitoringServer:
    """Serves from a thread at once. While the weights load, the worker is healthy and not ready."""

    def __init__(self, host: str, port: int, ready: Callable[[], bool]) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._ready = ready
        self._listener = listen(host, port, "metrics (--metrics-port)")
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._connections: dict[asyncio.Task[None], socket.socket] = {}  # the oldest first
        self._loop = asyncio.SelectorEventLoop()
        threading.Thread(target=self._run, name="p2pkv-monitor", daemon=True).start()

    def _run(self) -> None:
        self._loop.run_until_complete(self._accept())

    async def _accept(self) -> None:
        while True:
            try:
                connection, _ = await self._loop.sock_accept(self._listener)
            except OSError:  # out of descriptors, most likely, and the listener then stays readable
                await self._close_oldest()
                await asyncio.sleep(ACCEPT_RETRY_S)
                continue
            # The oldest connection makes room. Otherwise idle ones could make a liveness probe fail.
            if len(self._connections) == MAX_CONNECTIONS:
                await self._close_oldest()
            task = asyncio.create_task(self._serve(connection))
            self._connections[task] = connection
            task.add_done_callback(self._release)
            await asyncio.sleep(0)  # accepting does not yield while more connections wait

    async def _close_oldest(self) -> None:
        if oldest := next(iter(self._connections), None):
            oldest.cancel()
            await asyncio.wait([oldest])

    def _release(self, task: asyncio.Task[None]) -> None:
        self._connections.pop(task).close()
        if not task.cancelled() and task.exception():
            log.error("could not answer on the metrics port", exc_info=task.exception())

    async def _serve(self, connection: socket.socket) -> None:
        with suppress(OSError):  # the client has left, or its time is up
            async with asyncio.timeout(TIMEOUT_S):
                head = await self._read_head(connection)
                await self._loop.sock_sendall(connection, self._answer(head))

    async def _read_head(self, connection: socket.socket) -> bytes | None:
        """Returns the request line and the headers, or None if they are too large."""
        head = b""
        while len(head) < MAX_HEAD_BYTES:
            received = await self._loop.sock_recv(connection, MAX_HEAD_BYTES - len(head))
            if not received:
                raise ConnectionAbortedError
            if _END_OF_HEAD.search(head[-2:] + received):
                return head + received
            head += received
        return None

    def _answer(self, head: bytes | None) -> bytes:
        if head is None:
            message = f"the headers exceed {MAX_HEAD_BYTES >> 10} KiB\n"
            return _reply(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message.encode())
        words = head.partition(b"\n")[0].split()
        if len(words) != 3:
            return _reply(HTTPStatus.BAD_REQUEST, b"this is no HTTP request\n")
        method, target, _ = words
        if method != b"GET":
            return _reply(HTTPStatus.NOT_IMPLEMENTED, b"the only method is GET\n")
        match target.partition(b"?")[0]:
            case b"/health":
                return _reply(HTTPStatus.OK, b"ok\n")
            case b"/ready" if self._ready():
                return _reply(HTTPStatus.OK, b"ready\n")
            case b"/ready":
                return _reply(HTTPStatus.SERVICE_UNAVAILABLE, b"loading, draining or with no proxy\n")
            case b"/metrics":
                return _reply(HTTPStatus.OK, generate_latest(self.registry), CONTENT_TYPE_LATEST)
        return _reply(HTTPStatus.NOT_FOUND, b"the routes are /health, /ready and /metrics\n")


def _reply(status: HTTPStatus, body: bytes, content_type: str = "text/plain") -> bytes:
    head = (
        f"HTTP/1.0 {status.value} {status.phrase}\r\n"
        f"Content-Type: {content_type}\r\n"
        f"Content-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body
