"""The worker's side of the control plane. It has its own thread, so a long step never looks like a freeze."""

import logging
import math
import threading
import time
from collections.abc import Callable

import zmq

from p2pkv.net import keys, sockets
from p2pkv.protocol.codec import WrongVersion
from p2pkv.protocol.control import (
    HEARTBEAT_INTERVAL_S,
    UPLINK_SUFFIX,
    Drain,
    Heartbeat,
    Rejection,
    decode_to_worker,
)
from p2pkv.protocol.membership import ControlEvent, Membership, Results

log = logging.getLogger(__name__)


class _ProxyConnection:
    """Two sockets to one proxy, so that the step loop can write while the control thread waits to read."""

    def __init__(self, address: str, worker_id: str) -> None:
        key_pair = keys.derive(keys.cluster_key())
        identity = worker_id.encode()
        self.downlink = sockets.connect(zmq.DEALER, address, key_pair, identity=identity, watched=True)
        self.uplink = sockets.connect(
            zmq.DEALER, address, key_pair, identity=identity + UPLINK_SUFFIX, watched=True
        )
        self.reader = sockets.Reader(self.downlink, decode_to_worker)
        self._address = address
        self._num_failures = 0
        self._handshakes = {
            socket: sockets.HandshakeMonitor(socket) for socket in (self.downlink, self.uplink)
        }

    def send_heartbeat(self, heartbeat: Heartbeat) -> None:
        failed_sockets = [socket for socket, handshakes in self._handshakes.items() if handshakes.failed()]
        for socket in failed_sockets:
            sockets.redial(socket, self._address)
        if failed_sockets:
            self._num_failures += 1
            if self._num_failures.bit_count() == 1:  # the 1st, 2nd, 4th and so on, to spare the log
                log.warning("a handshake with %s failed; has it the same %s?", self._address, keys.VARIABLE)
        if sockets.is_connected(self.downlink):  # otherwise the proxy's answer would be lost
            sockets.send(self.uplink, heartbeat)

    def close(self) -> None:
        for socket, handshakes in self._handshakes.items():
            handshakes.close()
            socket.close()


class Control:
    """Owns the sockets to the proxies, and drives the worker's membership with them and with the clock.

    Its thread reads messages and sends heartbeats. The step loop calls `report`. One lock guards the
    membership and the uplinks.
    """

    def __init__(
        self,
        membership: Membership,
        make_heartbeat: Callable[[], Heartbeat],
        is_responsive: Callable[[], bool],
        emit: Callable[[ControlEvent], None],
    ) -> None:
        self._membership = membership
        self._make_heartbeat = make_heartbeat
        self._is_responsive = is_responsive
        self._emit = emit
        self._connections = {
            address: _ProxyConnection(address, membership.worker_id) for address in membership.proxies
        }
        self._lock = threading.Lock()
        self._drain_requested = False
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="p2pkv-control", daemon=True)

    @property
    def bad_frames(self) -> int:
        return sum(connection.reader.bad_frames for connection in self._connections.values())

    def start(self) -> None:
        log.info("waiting for the proxy at %s", " and ".join(self._connections))
        self._thread.start()

    def request_drain(self) -> None:
        """This takes no lock, so a signal handler may call it."""
        self._drain_requested = True

    def report(self, results: Results) -> None:
        with self._lock:
            for proxy, report in self._membership.reports(results):
                sockets.send(self._connections[proxy].uplink, report)

    def close(self) -> None:
        self._closed = True
        self._thread.join()

    def _run(self) -> None:
        poller = zmq.Poller()
        for connection in self._connections.values():
            poller.register(connection.downlink, zmq.POLLIN)
        next_heartbeat_at = 0.0
        while not self._closed:
            poller.poll(max(0, math.ceil(1000 * (next_heartbeat_at - time.monotonic()))))
            # The time is taken before reading. If this process was frozen, the proxy is not blamed for that.
            now = time.monotonic()
            self._read_messages()
            if now >= next_heartbeat_at:
                next_heartbeat_at = now + HEARTBEAT_INTERVAL_S
                self._send_heartbeats(now)
        for connection in self._connections.values():
            connection.close()

    def _read_messages(self) -> None:
        for proxy, connection in self._connections.items():
            for _, frame in connection.reader.drain():
                message = Rejection(str(frame)) if isinstance(frame, WrongVersion) else frame
                with self._lock:
                    self._membership.on_message(proxy, message, time.monotonic())
                self._emit_events()

    def _send_heartbeats(self, now: float) -> None:
        heartbeat = self._make_heartbeat()
        with self._lock:
            if self._drain_requested:
                self._membership.drain(Drain(), now)
            self._membership.tick(now, idle=heartbeat.stats.is_idle)
            if self._is_responsive():
                for proxy, numbered_heartbeat in self._membership.heartbeats(heartbeat):
                    self._connections[proxy].send_heartbeat(numbered_heartbeat)
        self._emit_events()

    def _emit_events(self) -> None:
        """Only this thread touches the events. It holds no lock here, since `emit` may hash a long prompt."""
        for event in self._membership.events:
            self._emit(event)
        self._membership.events.clear()
