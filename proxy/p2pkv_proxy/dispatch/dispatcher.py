"""Runs the control plane on the event loop. Nothing here waits, for a worker or for a client."""

import asyncio
import logging
import secrets
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, wraps
from typing import ParamSpec

import zmq

from p2pkv.net import keys, sockets
from p2pkv.net.addresses import interface_of, names_loopback
from p2pkv.protocol.codec import WrongVersion, encode
from p2pkv.protocol.control import (
    HEARTBEAT_INTERVAL_S,
    UPLINK,
    Command,
    Heartbeat,
    Rejection,
    Report,
    decode_to_proxy,
)
from p2pkv.protocol.requests import Output, Request
from p2pkv_proxy.core.errors import ApiError, shutting_down
from p2pkv_proxy.core.fleet import Mismatch
from p2pkv_proxy.core.hub import Hub
from p2pkv_proxy.core.policy import Policy
from p2pkv_proxy.core.routing import Route
from p2pkv_proxy.core.tracker import Deliver, Send
from p2pkv_proxy.dispatch.collector import Collector
from p2pkv_proxy.dispatch.metrics import Metrics

log = logging.getLogger(__name__)

READ_BATCH = 32  # messages read before clients get a turn
MAX_BACKLOG = 4096  # and before silence is judged
LONG_PAUSE_S = 1  # of the proxy itself, which is worth a line in the log

P = ParamSpec("P")


def _essential(method: Callable[P, None]) -> Callable[P, None]:
    """An exception here counts as uncaught, which ends a daemon.

    The event loop would log it and go on, with requests that nothing will ever answer and `/ready` at 200.
    """

    @wraps(method)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            method(*args, **kwargs)
        except Exception:
            sys.excepthook(*sys.exc_info())
            raise

    return guarded


@dataclass(slots=True)
class _Client:
    collector: Collector
    prompt: int  # its place among the HTTP request's prompts
    prompt_tokens: int
    arrived_at: float
    first_token_at: float | None = None
    last_token_at: float = 0
    tokens: int = 0


class Dispatcher:
    def __init__(
        self, host: str, port: int, identity: dict[str, str], policy: Policy, max_requests: int
    ) -> None:
        self._hub = Hub(secrets.token_hex(4), identity, policy)
        self.fleet, self.router, self._tracker = self._hub.fleet, self._hub.router, self._hub.tracker
        self.metrics = Metrics(self.fleet, self._tracker.counts)
        self._clients: dict[str, _Client] = {}
        self._max_requests = max_requests
        self.leaving = self.closed = False  # after SIGTERM: not ready, and then taking no requests either
        pair = keys.derive(keys.cluster_key())
        self._socket, _ = sockets.bind(zmq.ROUTER, host, port, "workers (--control-port)", pair)
        self._socket.router_mandatory = True  # a send to a worker that has exited then fails at once
        self._socket.router_handover = True
        self._reader = sockets.Reader(self._socket, decode_to_proxy)
        self.metrics.in_flight.set_function(lambda: len(self._clients))

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.fileno(), self._read)
        self._ticked_at = time.monotonic()
        self._tick()

    def submit(
        self,
        request: Request,
        route: Route,
        elastic: bool,
        collector: Collector,
        prompt: int,
        arrived_at: float,
    ) -> None:
        encode(request)  # if it cannot be sent, it fails here and alone, and not in `_read`
        self._clients[request.id] = _Client(collector, prompt, len(request.prompt), arrived_at)
        self.metrics.prompt_tokens.inc(len(request.prompt))
        self._tracker.open(request, route, elastic)
        self.metrics.tokenize.observe(time.monotonic() - arrived_at)
        self._read()

    @_essential
    def fail_all(self, error: ApiError) -> None:
        for request in list(self._clients):
            self._tracker.give_up(request, error)
        self._read()

    def require_room(self, prompts: int) -> None:
        if self.closed:
            raise shutting_down()
        if prompts > self._max_requests:
            raise ApiError(400, f"{prompts} prompts exceed --max-requests, {self._max_requests}", "prompt")
        if len(self._clients) + prompts > self._max_requests:
            raise ApiError(429, f"{len(self._clients)} requests are already in flight", code="overloaded")

    @_essential
    def release(self, request: str) -> None:
        """The client is done with a request. If that has not ended, its workers let go of it."""
        if request in self._clients:
            self._end(request, "cancelled", time.monotonic())
            self._tracker.close(request)
            self._read()

    @_essential
    def _read(self, everything: bool = False) -> None:
        """Act, and read until the socket is empty. Its descriptor signals edges, which a send can swallow."""
        self._act()
        bad_frames = self._reader.bad_frames
        for count, (sender, message) in enumerate(self._reader.drain(), 1):
            if isinstance(message, Report):
                self._hub.report(message, time.monotonic())
            elif isinstance(message, WrongVersion):
                sockets.send(self._socket, Rejection(str(message)), to=sender.removesuffix(UPLINK))
            elif isinstance(message, Command):
                sockets.send(self._socket, self._hub.command(message), to=sender)
            elif sender == message.info.id.encode() + UPLINK:
                self._heartbeat(message)
            self._act()
            if count == (MAX_BACKLOG if everything else READ_BATCH):
                self._loop.call_soon(self._read)
                break
        self.metrics.bad_frames.inc(self._reader.bad_frames - bad_frames)

    @_essential
    def _tick(self) -> None:
        self._loop.call_later(HEARTBEAT_INTERVAL_S, self._tick)
        now = time.monotonic()
        late_s = now - self._ticked_at - HEARTBEAT_INTERVAL_S
        self._ticked_at = now
        if late_s > HEARTBEAT_INTERVAL_S:
            self._hub.discount(late_s, now)
        if late_s > LONG_PAUSE_S:
            log.warning("this proxy did not run for %.1f s", late_s)
        self._read(everything=True)  # before judging silence: it may be we who were held up
        self._hub.tick(now)
        self._read()

    def _heartbeat(self, beat: Heartbeat) -> None:
        try:
            if beat.info.id not in self.fleet.workers:
                _check_reach(beat.info.kv_address, self._reader.origin())
            self._hub.heartbeat(beat, time.monotonic())
        except Mismatch as error:
            _log_refusal(beat.info.id, str(error))
            sockets.send(self._socket, Rejection(str(error)), to=beat.info.id.encode())
        except OSError as error:  # listing our interfaces takes a descriptor; the worker will ask again
            _log_refusal(beat.info.id, f"its address cannot be checked: {error.strerror}")

    def _act(self) -> None:
        now = time.monotonic()
        while actions := self._tracker.take_actions():
            for action in actions:
                if isinstance(action, Deliver):
                    self._deliver(action.request, action.output, now)
                elif isinstance(action, Send):
                    if not sockets.send(self._socket, action.message, to=action.worker.id.encode()):
                        self._hub.disconnected(action.worker, now)
                else:
                    self._fail(action.request, action.error, now)

    def _deliver(self, request: str, output: Output, now: float) -> None:
        client, metrics = self._clients[request], self.metrics
        client.collector.put(output, client.prompt)
        metrics.generated_tokens.inc(len(output.tokens))
        client.tokens += len(output.tokens)
        if client.first_token_at is None:
            metrics.first_token.observe(now - client.arrived_at)
            metrics.cached_tokens.inc(output.cached_tokens)
            client.first_token_at = client.last_token_at = now
        elif output.position and not output.choice:  # the other choices keep the same pace
            metrics.next_token.observe(now - client.last_token_at)
            client.last_token_at = now
        if output.last:
            metrics.duration.observe(now - client.arrived_at)
            self._end(request, str(output.finish_reason), now)

    def _fail(self, request: str, error: ApiError, now: float) -> None:
        self._clients[request].collector.fail(error)
        ours = error.status >= 500
        if ours:  # the other messages may quote the client's text
            log.warning("giving up: %r", error.message, extra={"fields": {"request": request}})
        self._end(request, "error" if ours else "rejected", now)

    def _end(self, request: str, outcome: str, now: float) -> None:
        client = self._clients.pop(request)
        self.metrics.requests.labels(outcome).inc()
        fields: dict[str, object] = {"request": request, "outcome": outcome}
        fields |= {"prompt_tokens": client.prompt_tokens, "output_tokens": client.tokens}
        for name, moment in ("first_token_ms", client.first_token_at), ("total_ms", now):
            if moment is not None:
                fields[name] = round(1000 * (moment - client.arrived_at), 1)
        log.info("ended", extra={"fields": fields})


@lru_cache(1024)  # a refused worker may ask again at every heartbeat
def _log_refusal(worker: str, reason: str) -> None:
    log.error("refused %r: %r", worker, reason)


def _check_reach(kv_address: str, origin: str) -> None:
    host = kv_address.rpartition(":")[0].strip("[]")
    if names_loopback(host) and not (names_loopback(origin) or interface_of(origin)):
        raise Mismatch(
            f"it connects from {origin} but advertises {host}, which no other machine can reach; "
            "give it --advertise-host"
        )
