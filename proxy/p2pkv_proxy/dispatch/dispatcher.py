"""Runs the control plane on the event loop. Nothing here waits, for a worker or for a client."""

import asyncio
import logging
import secrets
import time
from dataclasses import dataclass

import zmq

from p2pkv.net import sockets
from p2pkv.protocol.codec import WrongVersion
from p2pkv.protocol.control import HEARTBEAT_INTERVAL_S, Heartbeat, Rejection, Report, decode_to_proxy
from p2pkv.protocol.requests import Output, Request
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.core.fleet import Fleet, Mismatch, Worker
from p2pkv_proxy.core.ledger import Ledger, Send
from p2pkv_proxy.core.routing import Route
from p2pkv_proxy.dispatch.collector import Collector
from p2pkv_proxy.dispatch.metrics import Metrics

log = logging.getLogger(__name__)

READ_BATCH = 32  # messages read before clients get a turn


@dataclass(slots=True)
class _Client:
    collector: Collector
    prompt: int  # its place among the HTTP request's prompts
    arrived_at: float
    last_token_at: float | None = None


class Dispatcher:
    def __init__(
        self, host: str, port: int, identity: dict[str, str], timeout_s: float, max_requests: int
    ) -> None:
        self.fleet = Fleet(secrets.token_hex(8), identity, timeout_s)
        self.metrics = Metrics()
        self._ledger = Ledger()
        self._clients: dict[str, _Client] = {}
        self._max_requests = max_requests
        self._socket, _ = sockets.bind(zmq.ROUTER, host, port, "workers (--control-port)")
        self._socket.router_mandatory = True  # a send to a worker that has exited then fails at once
        self._socket.router_handover = True
        self._reader = sockets.Reader(self._socket, decode_to_proxy)
        self.metrics.in_flight.set_function(lambda: len(self._clients))

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.fileno(), self._read)
        self._tick()

    def submit(
        self, request: Request, route: Route, collector: Collector, prompt: int, arrived_at: float
    ) -> None:
        self._clients[request.id] = _Client(collector, prompt, arrived_at)
        self.metrics.prompt_tokens.inc(len(request.prompt))
        self._ledger.open(request, route)
        self._read()

    def require_room(self, prompts: int) -> None:
        if prompts > self._max_requests:
            raise ApiError(400, f"{prompts} prompts exceed --max-requests, {self._max_requests}", "prompt")
        if len(self._clients) + prompts > self._max_requests:
            raise ApiError(429, f"{len(self._clients)} requests are already in flight", code="overloaded")

    def release(self, request: str) -> None:
        """The client is done with a request. If that has not ended, its workers let go of it."""
        if self._clients.pop(request, None):
            self.metrics.requests.labels("cancelled").inc()
            self._ledger.close(request)
            self._read()

    def _read(self) -> None:
        """Act, and read until the socket is empty. Its descriptor signals edges, which a send can swallow."""
        self._act()
        bad_frames = self._reader.bad_frames
        for count, (sender, message) in enumerate(self._reader.drain(), 1):
            if isinstance(message, Report):
                self._ledger.report(message)
            elif isinstance(message, WrongVersion):
                sockets.send(self._socket, Rejection(reason=str(message)), to=sender)
            elif sender == message.info.id.encode():
                self._heartbeat(message)
            self._act()
            if count == READ_BATCH:
                self._loop.call_soon(self._read)
                break
        self.metrics.bad_frames.inc(self._reader.bad_frames - bad_frames)

    def _tick(self) -> None:
        self._loop.call_later(HEARTBEAT_INTERVAL_S, self._tick)
        self._read()  # before judging silence: it may be we who were held up
        for worker in self.fleet.silent(time.monotonic()):
            self._lose(worker, "stopped answering")
        self._send_rosters()
        self._read()

    def _heartbeat(self, beat: Heartbeat) -> None:
        info = beat.info
        try:
            if self.fleet.heartbeat(beat, time.monotonic()):
                log.info("%r joined on %r", info.id, info.device)
                self.metrics.workers.labels(info.role).inc()
                self._send_rosters()
        except Mismatch as error:
            log.error("refused %r: %r", info.id, str(error))
            sockets.send(self._socket, Rejection(reason=str(error)), to=info.id.encode())

    def _send_rosters(self) -> None:
        for worker in list(self.fleet.workers.values()):
            if not sockets.send(self._socket, self.fleet.roster(worker), to=worker.info.id.encode()):
                self._lose(worker, "disconnected")

    def _lose(self, worker: Worker, why: str) -> None:
        if self.fleet.workers.pop(worker.info.id, None):
            log.warning("%r %s", worker.info.id, why)
            self.metrics.workers.labels(worker.info.role).dec()
            self.metrics.workers_lost.inc()
        self._ledger.lose(worker, why)

    def _act(self) -> None:
        now = time.monotonic()
        while self._ledger.actions:
            actions, self._ledger.actions = self._ledger.actions, []
            for action in actions:
                if isinstance(action, Output):
                    self._deliver(action, now)
                elif isinstance(action, Send):
                    if not sockets.send(self._socket, action.message, to=action.worker.info.id.encode()):
                        self._lose(action.worker, "disconnected")
                else:
                    log.warning("request %s failed: %r", action.request, action.error.message)
                    self.metrics.requests.labels("error").inc()
                    self._clients.pop(action.request).collector.fail(action.error)

    def _deliver(self, output: Output, now: float) -> None:
        client, metrics = self._clients[output.request], self.metrics
        client.collector.put(output, client.prompt)
        metrics.generated_tokens.inc(len(output.tokens))
        if client.last_token_at is None:
            metrics.first_token.observe(now - client.arrived_at)
            metrics.cached_tokens.inc(output.cached_tokens)
            client.last_token_at = now
        elif output.position and not output.choice:  # the other choices keep the same pace
            metrics.next_token.observe(now - client.last_token_at)
            client.last_token_at = now
        if output.last:
            metrics.duration.observe(now - client.arrived_at)
            metrics.requests.labels(output.finish_reason).inc()
            del self._clients[output.request]
