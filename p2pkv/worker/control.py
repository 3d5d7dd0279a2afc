"""The worker's side of the control plane. It has its own thread, so a long step never looks like a freeze."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import zmq
from msgspec import structs

from p2pkv.net import sockets
from p2pkv.protocol.codec import WrongVersion
from p2pkv.protocol.control import (
    HEARTBEAT_INTERVAL_S,
    Cancel,
    Heartbeat,
    Rejection,
    Report,
    Reserve,
    Roster,
    Submit,
    decode_to_worker,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Orphaned:
    """Nobody waits for our requests any more: the proxy is gone, or has given up on us."""


@dataclass(frozen=True)
class Peers:
    addresses: dict[str, str]


ControlEvent = Submit | Reserve | Cancel | Rejection | Orphaned | Peers


class Control:
    def __init__(
        self,
        proxy: str,
        worker_id: str,
        heartbeat: Callable[[], Heartbeat],
        emit: Callable[[ControlEvent], None],
    ) -> None:
        self._proxy, self._heartbeat, self._emit = proxy, heartbeat, emit
        self._socket = sockets.connect(zmq.DEALER, proxy, identity=worker_id, queue_early=False)
        self._reports = sockets.connect(zmq.DEALER, proxy)  # the step loop's own: no lock, and no hop
        self.reader = sockets.Reader(self._socket, decode_to_worker)
        self._roster: Roster | None = None
        self._heard_at: float | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="p2pkv-control", daemon=True)

    def start(self) -> None:
        log.info("waiting for the proxy at %s", self._proxy)
        self._thread.start()

    def report(self, report: Report) -> None:
        """One message a step, but for outputs that hold a whole prompt's or beam's worth: each goes alone."""
        outputs, start = report.outputs, 0
        for at, output in enumerate(outputs[:-1], 1):
            if output.prompt_logprobs or (output.scores and output.logprobs):
                sockets.send(
                    self._reports, Report(worker=report.worker, outputs=outputs[start:at], failures=[])
                )
                start = at
        sockets.send(self._reports, structs.replace(report, outputs=outputs[start:]))

    def close(self) -> None:
        self._closed = True
        self._reports.close()
        self._thread.join()

    def _run(self) -> None:
        next_beat = 0.0
        while not self._closed:
            for _, message in self.reader.drain(next_beat - time.monotonic()):
                self._heard_at = time.monotonic()
                if isinstance(message, Roster):
                    self._on_roster(message)
                elif isinstance(message, WrongVersion):
                    self._emit(Rejection(reason=str(message)))
                else:
                    self._emit(message)
            now = time.monotonic()
            if self._roster and self._heard_at and now - self._heard_at > self._roster.timeout_s:
                log.warning("the proxy is silent; cancelling its requests")
                self._heard_at = None
                self._emit(Orphaned())
            if now >= next_beat:
                next_beat = now + HEARTBEAT_INTERVAL_S
                sockets.send(self._socket, self._heartbeat())
        self._socket.close()

    def _on_roster(self, roster: Roster) -> None:
        last, self._roster = self._roster, roster
        if last is None or last.registration != roster.registration:
            log.info("registered with the proxy at %s", self._proxy)
            self._emit(Orphaned())
        if last is None or last.peers != roster.peers:
            self._emit(Peers(roster.peers))
