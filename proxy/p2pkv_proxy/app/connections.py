"""HTTP connections: how many there may be, and how large and how slow a request on one may be.

uvicorn's httptools protocol is its fastest, but it bounds none of these. Its `limit_concurrency` would
let one client's idle connections lock all others out.
"""

import asyncio
import socket
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from p2pkv_proxy.api.errors import error_response
from p2pkv_proxy.api.json_limits import MAX_BODY_BYTES
from p2pkv_proxy.core.errors import ApiError

MAX_HEAD_BYTES = 64 << 10  # the request line and the headers
MAX_BODY_CHUNKS = 1 << 17  # of HTTP's chunked encoding; each costs a call, however short it is
MAX_PIPELINED = 64
MIN_BODY_BYTES_PER_S = 16 << 10  # a body that arrives at least this fast may outlast the read timeout
LINGER_S = (
    2  # a refused client gets this long to finish sending, because closing sooner could lose our answer
)


class Connections:
    """Owns the open connections. Only the event loop calls it.

    At the limit, a new connection replaces the one that has kept us waiting longest: idle, in the middle
    of a request, or not reading its reply. So holding connections open locks nobody out.
    """

    def __init__(self, limit: int, read_timeout_s: float, count_refusal: Callable[[ApiError], None]) -> None:
        self.read_timeout_s = read_timeout_s
        self.count_refusal = count_refusal
        self.limit = limit
        self._open: set[Connection] = set()
        self._waiting = OrderedDict[Connection, None]()  # those that wait for their client, longest first

    def add(self, connection: "Connection") -> bool:
        """Returns False if the limit is reached and every connection is being answered."""
        if len(self._open) >= self.limit:
            if not self._waiting:
                return False
            oldest = next(iter(self._waiting))
            self.remove(oldest)
            oldest.transport.abort()
        self._open.add(connection)
        self._waiting[connection] = None
        return True

    def remove(self, connection: "Connection") -> None:
        self._open.discard(connection)
        self._waiting.pop(connection, None)

    def set_waiting(self, connection: "Connection", waiting: bool) -> None:
        if not waiting:
            self._waiting.pop(connection, None)
        elif connection in self._open:
            self._waiting.setdefault(connection)


class Connection(HttpToolsProtocol):
    """One client's connection. uvicorn parses and answers its requests, and this class enforces the limits.

    It owns the byte counts and the deadline of the request that is arriving. Only the event loop calls it.
    """

    def __init__(self, connections: Connections, **settings: Any) -> None:
        super().__init__(**settings)
        self._connections = connections
        self._timer: asyncio.TimerHandle | None = None  # the read deadline, or the end of the lingering
        self._refused = False
        self._expects_data = True  # a request is due, or has begun and is incomplete
        self._head_bytes = 0  # received since the parser last completed a head or gave us some body
        self._body_bytes = 0
        self._body_chunks = 0

    # From the event loop.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self._connections.add(self):
            self._start_deadline()
        else:
            message = f"all {self._connections.limit} connections are in use (--max-connections)"
            self._refuse(ApiError(503, message, code="overloaded"))
            transport.close()  # there is no descriptor to spare for lingering

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.remove(self)
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        self._unset_keepalive_if_required()
        self._expects_data = True
        self._head_bytes += len(data)
        try:
            self._parse(data)
            _check_head_size(self._head_bytes)
        except ApiError as error:
            self._refuse(error)
            return
        if self._expects_data and not self._timer:
            self._start_deadline()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._update_waiting()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._update_waiting()

    # From the parser, and from uvicorn.

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._unset_keepalive_if_required()
        self._stop_timer()  # each request gets the whole read timeout
        self._expects_data = True
        self._body_bytes = 0
        self._body_chunks = 0

    def on_headers_complete(self) -> None:
        _check_head_size(len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers))
        self._head_bytes = 0
        if len(self.pipeline) >= MAX_PIPELINED:
            raise ApiError(429, f"more than {MAX_PIPELINED} requests are pipelined")
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._body_bytes += len(body)
        self._body_chunks += 1
        if self._body_chunks > MAX_BODY_CHUNKS:
            raise ApiError(400, f"the body came in more than {MAX_BODY_CHUNKS} chunks")
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        self._head_bytes = 0
        self._expects_data = False
        self._stop_timer()
        if self.cycle.response_complete:
            # The request was refused before its body had come, so uvicorn has started no idle timer.
            self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.transport.close)
        self._update_waiting()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._update_waiting()

    def shutdown(self) -> None:
        """Closing TLS waits for the client to close too, which an idle one never does.

        Ending the socket's input stops that wait. Unlike an abort, it still lets the unsent bytes out.
        """
        tls_socket = self.transport.get_extra_info("socket") if self.scheme == "https" else None
        super().shutdown()
        if tls_socket and self.transport.is_closing():
            with suppress(OSError), tls_socket.dup() as duplicate:  # uvloop's own has no `shutdown`
                duplicate.shutdown(socket.SHUT_RD)

    # The limits.

    def _parse(self, data: bytes) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                (head_end,) = upgrade.args
                data = self._decline_upgrade() + data[head_end:]
            except httptools.HttpParserError as error:
                if isinstance(error.__context__, ApiError):  # from one of our callbacks
                    raise error.__context__ from None
                raise ApiError(400, f"the request is not valid HTTP/1.1: {error}") from None

    def _decline_upgrade(self) -> bytes:
        """Start a new parser, and return the request's head without its `Upgrade` header.

        `curl --http2` and Java's client send that header. The old parser would treat the body that follows
        as bytes of the other protocol.
        """
        method = self.parser.get_method()
        if method == b"CONNECT":
            raise ApiError(405, "CONNECT is not supported")
        lines = [b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())]
        lines += [b"%s: %s" % (name, value) for name, value in self.headers if name != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        return b"\r\n".join([*lines, b"", b""])

    def _is_answering(self) -> bool:
        """Whether a request has fully arrived, and its reply is not complete."""
        if self.pipeline:
            return True
        cycle = self.cycle
        return bool(cycle and not cycle.more_body and not cycle.response_complete)

    def _update_waiting(self) -> None:
        self._connections.set_waiting(self, self.flow.write_paused or not self._is_answering())

    def _start_deadline(self) -> None:
        timeout_s = self._connections.read_timeout_s
        self._timer = self.loop.call_later(timeout_s, self._check_deadline, self._body_bytes)

    def _check_deadline(self, body_bytes_before: int) -> None:
        timeout_s = self._connections.read_timeout_s
        keeps_up = self._body_bytes - body_bytes_before >= MIN_BODY_BYTES_PER_S * timeout_s
        if self._is_answering() or (keeps_up and self._body_bytes <= MAX_BODY_BYTES):
            self._start_deadline()
        elif self.scope is None:  # the client has sent nothing, and so expects no answer
            self.transport.close()
        else:
            self._refuse(ApiError(408, f"the request did not arrive within {timeout_s:g} s (--read-timeout)"))

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _refuse(self, error: ApiError) -> None:
        """Answer with the error, unless a reply is already under way or given, and end the connection."""
        self._refused = True
        self._stop_timer()
        self._connections.count_refusal(error)
        cycle = self.cycle
        if self._is_answering() or self.transport.is_closing():
            self.transport.abort()
            return
        is_this_request = cycle and cycle.scope is self.scope
        if not (is_this_request and cycle.response_started):
            self.transport.write(_as_http(error))
        if is_this_request:  # its task is still reading the body
            cycle.disconnected = True
            cycle.message_event.set()
        if self.transport.can_write_eof():  # TLS cannot, so there only `connection: close` tells the client
            self.transport.write_eof()
        self.flow.resume_reading()
        self._timer = self.loop.call_later(LINGER_S, self.transport.abort)


def _check_head_size(size: int) -> None:
    if size > MAX_HEAD_BYTES:
        raise ApiError(431, f"the request line and headers are larger than {MAX_HEAD_BYTES >> 10} KiB")


def _as_http(error: ApiError) -> bytes:
    response = error_response(error)
    lines = [f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}".encode(), b"connection: close"]
    lines += [b"%s: %s" % header for header in response.raw_headers]
    return b"\r\n".join([*lines, b"", response.body])
