"""Gives the control plane a socket and a clock, and carries out its actions."""

import asyncio
import logging
import secrets
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, wraps
from typing import NamedTuple, ParamSpec
from urllib.parse import quote

import zmq

from p2pkv.net import keys, sockets
from p2pkv.net.addresses import interface_of, names_loopback
from p2pkv.protocol.codec import WrongVersion, encode
from p2pkv.protocol.control import (
    HEARTBEAT_INTERVAL_S,
    UPLINK_SUFFIX,
    Command,
    Heartbeat,
    Rejection,
    Report,
    decode_to_proxy,
)
from p2pkv.protocol.requests import Output, Request
from p2pkv_proxy.core.control_plane import ControlPlane
from p2pkv_proxy.core.errors import ApiError, shutting_down
from p2pkv_proxy.core.fleet import WorkerRefused
from p2pkv_proxy.core.outbox import Deliver, EndReset, Send
from p2pkv_proxy.core.placement import Placement
from p2pkv_proxy.core.policy import Policy
from p2pkv_proxy.dispatch.collector import Collector
from p2pkv_proxy.dispatch.metrics import Metrics

log = logging.getLogger(__name__)

MESSAGES_PER_READ = 32  # after this many, the clients' tasks get to run
MESSAGES_BEFORE_TICK = 4096  # a tick reads up to this many before it judges which workers are silent
LOGGED_PAUSE_S = 1  # a longer pause of the proxy itself is logged

P = ParamSpec("P")


def _exit_on_exception(method: Callable[P, None]) -> Callable[P, None]:
    """Treat an exception in the method as uncaught, which ends the daemon.

    The event loop would only log it. `/ready` would then stay at 200, while open requests got no answer.
    """

    @wraps(method)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            method(*args, **kwargs)
        except Exception:
            sys.excepthook(*sys.exc_info())
            raise

    return guarded


class Origin(NamedTuple):
    """What is known of a request before its body is read."""

    arrived_at: float
    client_request_id: str | None  # it is only logged, since two clients may send the same one


def loggable(text: str) -> str:
    """A client's text, in a form that cannot pass for another field or line of the log."""
    return quote(text[:256], safe="/:@")


@dataclass(slots=True)
class _InFlight:
    """Where one request's output goes, and what its metrics and its log line need."""

    collector: Collector
    prompt_index: int  # among the prompts of its HTTP request
    num_prompt_tokens: int
    origin: Origin
    first_token_at: float | None = None
    last_token_at: float = 0
    num_output_tokens: int = 0


class Dispatcher:
    """Owns the control socket and the control plane, and knows the collector of each request in flight.

    Only the event loop calls it, and it never waits for a worker or for a client. Every method that calls
    the control plane ends with `_poll`, which carries out its actions.
    """

    def __init__(
        self, host: str, port: int, identity: dict[str, str], policy: Policy, max_requests: int
    ) -> None:
        self._control_plane = ControlPlane(secrets.token_hex(4), identity, policy)
        self.fleet = self._control_plane.fleet
        self.router = self._control_plane.router
        self.status = self._control_plane.status
        self.is_shutting_down = False
        self.accepts_requests = True
        self._max_requests = max_requests
        self._in_flight: dict[str, _InFlight] = {}
        self._resets: dict[str, asyncio.Future[ApiError | None]] = {}
        self.metrics = Metrics(self._control_plane)
        self.metrics.in_flight.set_function(lambda: len(self._in_flight))

        key_pair = keys.derive(keys.cluster_key())
        self._socket, _ = sockets.bind(zmq.ROUTER, host, port, "workers (--control-port)", key_pair)
        self._socket.router_mandatory = True  # a send to a worker that has exited then fails at once
        self._socket.router_handover = True  # a worker that reconnects replaces its old connection
        self._reader = sockets.Reader(self._socket, decode_to_proxy)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.fileno(), self._poll)
        self._last_tick = time.monotonic()
        self._tick()

    # Calls for clients.

    def require_room(self, num_prompts: int) -> None:
        """Raises the error for the client unless this many more requests may be submitted."""
        if not self.accepts_requests:
            raise shutting_down()
        if num_prompts > self._max_requests:
            message = f"{num_prompts} prompts exceed --max-requests, {self._max_requests}"
            raise ApiError(400, message, "prompt")
        if len(self._in_flight) + num_prompts > self._max_requests:
            raise ApiError(429, f"{len(self._in_flight)} requests are already in flight", code="overloaded")

    def submit(
        self,
        request: Request,
        placement: Placement,
        may_shorten: bool,
        collector: Collector,
        prompt_index: int,
        origin: Origin,
    ) -> None:
        # A request that cannot be encoded must fail here. In `_poll` it would end the whole proxy.
        encode(request)
        self._in_flight[request.id] = _InFlight(collector, prompt_index, len(request.prompt), origin)
        self.metrics.prompt_tokens.inc(len(request.prompt))
        self._control_plane.tracker.open(request, placement, may_shorten)
        self.metrics.tokenize.observe(time.monotonic() - origin.arrived_at)
        self._poll()

    @_exit_on_exception
    def release(self, request_id: str) -> None:
        """The client is done with a request. If that is still running, it is cancelled on its workers."""
        if request_id in self._in_flight:
            self._finish(request_id, "cancelled", time.monotonic())
            self._control_plane.tracker.close(request_id)
            self._poll()

    async def reset_prefix_cache(self) -> None:
        """Return once every worker has emptied its tiers. Raises a 503 that names a worker that has not."""
        reset_id = self._control_plane.caches.begin_reset(time.monotonic())
        outcome = self._loop.create_future()
        self._resets[reset_id] = outcome
        self._poll()
        if error := await asyncio.shield(outcome):
            raise error

    # The three stages of a shutdown.

    def begin_shutdown(self) -> None:
        """`/ready` fails from now on, but requests are still taken while load balancers notice."""
        self.is_shutting_down = True

    def stop_accepting_requests(self) -> None:
        self.accepts_requests = False

    @_exit_on_exception
    def fail_all(self, error: ApiError) -> None:
        for request_id in list(self._in_flight):
            self._control_plane.tracker.give_up(request_id, error)
        self._poll()

    # The socket and the clock.

    @_exit_on_exception
    def _poll(self, max_messages: int = MESSAGES_PER_READ) -> None:
        """Carry out its actions, and give it the messages that have come.

        Every send must be followed by a read. ZMQ's descriptor signals only changes, and a send can consume
        the signal of a message that has just arrived.
        """
        self._carry_out_actions()
        bad_frames_before = self._reader.bad_frames
        for count, (sender, message) in enumerate(self._reader.drain(), 1):
            if isinstance(message, Report):
                self._control_plane.report(message, time.monotonic())
            elif isinstance(message, WrongVersion):
                sockets.send(self._socket, Rejection(str(message)), to=sender.removesuffix(UPLINK_SUFFIX))
            elif isinstance(message, Command):
                sockets.send(self._socket, self._control_plane.command(message), to=sender)
            elif sender == message.info.id.encode() + UPLINK_SUFFIX:
                self._on_heartbeat(message)
            self._carry_out_actions()
            if count == max_messages:
                self._loop.call_soon(self._poll)
                break
        self.metrics.bad_frames.inc(self._reader.bad_frames - bad_frames_before)

    @_exit_on_exception
    def _tick(self) -> None:
        self._loop.call_later(HEARTBEAT_INTERVAL_S, self._tick)
        now = time.monotonic()
        late_s = now - self._last_tick - HEARTBEAT_INTERVAL_S
        self._last_tick = now
        if late_s > HEARTBEAT_INTERVAL_S:
            self._control_plane.discount_pause(late_s, now)
        if late_s > LOGGED_PAUSE_S:
            log.warning("this proxy did not run for %.1f s", late_s)
        # If the proxy was held up, the heartbeats of workers that seem silent are waiting in the socket.
        self._poll(MESSAGES_BEFORE_TICK)
        self._control_plane.tick(now)
        self._poll()

    def _on_heartbeat(self, heartbeat: Heartbeat) -> None:
        worker_id = heartbeat.info.id
        try:
            if worker_id not in self.fleet.workers:
                _check_reachable(heartbeat.info.kv_address, self._reader.origin())
            self._control_plane.heartbeat(heartbeat, time.monotonic())
        except WorkerRefused as error:
            _log_refusal_once(worker_id, str(error))
            sockets.send(self._socket, Rejection(str(error)), to=worker_id.encode())
        except OSError as error:
            # Listing our interfaces needs a free descriptor. The worker's next heartbeat tries again.
            _log_refusal_once(worker_id, f"its address cannot be checked: {error.strerror}")

    # The control plane's actions.

    def _carry_out_actions(self) -> None:
        now = time.monotonic()
        while actions := self._control_plane.take_actions():
            num_tokens = 0  # a counter takes a lock, so it is raised once for a whole report
            for action in actions:
                if isinstance(action, Deliver):
                    num_tokens += len(action.output.tokens)
                    self._deliver(action.request_id, action.output, now)
                elif isinstance(action, Send):
                    if not sockets.send(self._socket, action.message, to=action.worker.id.encode()):
                        self._control_plane.on_send_failed(action.worker, now)
                elif isinstance(action, EndReset):
                    self._resets.pop(action.reset_id).set_result(action.error)
                else:
                    self._fail(action.request_id, action.error, now)
            self.metrics.generated_tokens.inc(num_tokens)

    def _deliver(self, request_id: str, output: Output, now: float) -> None:
        in_flight = self._in_flight[request_id]
        metrics = self.metrics
        in_flight.collector.put(output, in_flight.prompt_index)
        in_flight.num_output_tokens += len(output.tokens)
        if in_flight.first_token_at is None:
            metrics.first_token.observe(now - in_flight.origin.arrived_at)
            metrics.cached_tokens.inc(output.cached_tokens)
            in_flight.first_token_at = now
            in_flight.last_token_at = now
        elif output.position > 0 and output.choice == 0:  # the other choices keep the same pace
            metrics.next_token.observe(now - in_flight.last_token_at)
            in_flight.last_token_at = now
        if output.last:
            metrics.duration.observe(now - in_flight.origin.arrived_at)
            self._finish(request_id, str(output.finish_reason), now)

    def _fail(self, request_id: str, error: ApiError, now: float) -> None:
        self._in_flight[request_id].collector.fail(error)
        if error.status >= 500:
            log.warning("giving up: %r", error.message, extra={"fields": {"request": request_id}})
            self._finish(request_id, "error", now)
        else:  # this message is not logged, because it may quote the client's text
            self._finish(request_id, "rejected", now)

    def _finish(self, request_id: str, outcome: str, now: float) -> None:
        in_flight = self._in_flight.pop(request_id)
        self.metrics.requests.labels(outcome).inc()
        fields: dict[str, object] = {
            "request": request_id,
            "outcome": outcome,
            "prompt_tokens": in_flight.num_prompt_tokens,
            "output_tokens": in_flight.num_output_tokens,
        }
        if client_request_id := in_flight.origin.client_request_id:
            fields["client_request"] = loggable(client_request_id)
        if in_flight.first_token_at is not None:
            fields["first_token_ms"] = round(
                1000 * (in_flight.first_token_at - in_flight.origin.arrived_at), 1
            )
        fields["total_ms"] = round(1000 * (now - in_flight.origin.arrived_at), 1)
        log.info("ended", extra={"fields": fields})


@lru_cache(1024)  # a refused worker may ask again with every heartbeat
def _log_refusal_once(worker_id: str, reason: str) -> None:
    log.error("refused %r: %r", worker_id, reason)


def _check_reachable(kv_address: str, origin: str) -> None:
    """Refuse a worker on another machine that advertises a loopback address."""
    host_part, _, _ = kv_address.rpartition(":")
    host = host_part.strip("[]")
    if names_loopback(host) and not (names_loopback(origin) or interface_of(origin)):
        raise WorkerRefused(
            f"it connects from {origin} but advertises {host}, which no other machine can reach; "
            "give it --advertise-host"
        )
