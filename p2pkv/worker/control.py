"""The worker's side of the control plane. It has its own thread, so a long step never looks like a freeze."""

import logging
import math
import threading
import time
from collections.abc import Callable

import zmq

from p2pkv.net import keys, sockets
from p2pkv.protocol.codec import WrongVersion
from p2pkv.protocol.control import HEARTBEAT_INTERVAL_S, UPLINK, Drain, Heartbeat, Rejection, decode_to_worker
from p2pkv.protocol.membership import ControlEvent, Membership
from p2pkv.protocol.requests import Failure, Left, Output

log = logging.getLogger(__name__)


class _Line:
    """Two sockets to one proxy, so that the step loop can write while the control thread waits to read."""

    def __init__(self, address: str, worker: str) -> None:
        pair, name = keys.derive(keys.cluster_key()), worker.encode()
        self.down = sockets.connect(zmq.DEALER, address, pair, identity=name, watched=True)
        self.up = sockets.connect(zmq.DEALER, address, pair, identity=name + UPLINK, watched=True)
        self.reader = sockets.Reader(self.down, decode_to_worker)
        self._address, self._failures = address, 0
        self._handshakes = {socket: sockets.Handshakes(socket) for socket in (self.down, self.up)}

    def beat(self, heartbeat: Heartbeat) -> None:
        if failed := [socket for socket, handshakes in self._handshakes.items() if handshakes.failed()]:
            for socket in failed:
                sockets.redial(socket, self._address)
            self._failures += 1
            if self._failures.bit_count() == 1:
                log.warning("a handshake with %s failed; has it the same %s?", self._address, keys.VARIABLE)
        if sockets.is_connected(self.down):  # or the proxy's answer would find nobody
            sockets.send(self.up, heartbeat)

    def close(self) -> None:
        for socket, handshakes in self._handshakes.items():
            handshakes.close()
            socket.close()


class Control:
    def __init__(
        self,
        membership: Membership,
        heartbeat: Callable[[], Heartbeat],
        responsive: Callable[[], bool],
        emit: Callable[[ControlEvent], None],
    ) -> None:
        self.leaving = False  # a signal handler may set this
        self._membership, self._heartbeat, self._emit = membership, heartbeat, emit
        self._responsive = responsive
        self._lines = {address: _Line(address, membership.worker) for address in membership.proxies}
        self._lock = threading.Lock()  # for the membership and the uplinks
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="p2pkv-control", daemon=True)

    @property
    def bad_frames(self) -> int:
        return sum(line.reader.bad_frames for line in self._lines.values())

    def start(self) -> None:
        log.info("waiting for the proxy at %s", " and ".join(self._lines))
        self._thread.start()

    def report(self, outputs: list[Output], failures: list[Failure], left: list[Left]) -> None:
        with self._lock:
            for proxy, report in self._membership.reports(outputs, failures, left):
                sockets.send(self._lines[proxy].up, report)

    def close(self) -> None:
        self._closed = True
        self._thread.join()

    def _run(self) -> None:
        poller, next_beat = zmq.Poller(), 0.0
        for line in self._lines.values():
            poller.register(line.down, zmq.POLLIN)
        while not self._closed:
            poller.poll(max(0, math.ceil(1000 * (next_beat - time.monotonic()))))
            now = time.monotonic()  # before reading: it may be we who were frozen, and not the proxy
            for proxy, line in self._lines.items():
                for _, message in line.reader.drain():
                    heard = Rejection(str(message)) if isinstance(message, WrongVersion) else message
                    with self._lock:
                        self._membership.hear(proxy, heard, time.monotonic())
                        self._pass_on()
            if now >= next_beat:
                next_beat = now + HEARTBEAT_INTERVAL_S
                self._beat(now)
        for line in self._lines.values():
            line.close()

    def _beat(self, now: float) -> None:
        beat, membership = self._heartbeat(), self._membership
        with self._lock:
            if self.leaving:
                membership.drain(Drain(), now)
            membership.tick(now, idle=not (beat.stats.running or beat.stats.waiting))
            self._pass_on()
            for proxy, completed in membership.heartbeats(beat) if self._responsive() else []:
                self._lines[proxy].beat(completed)

    def _pass_on(self) -> None:
        for event in self._membership.events:
            self._emit(event)
        self._membership.events.clear()
