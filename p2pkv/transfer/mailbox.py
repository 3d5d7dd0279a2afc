"""Where an engine's control messages arrive. Its thread reads them, and so may a caller who waits anyway."""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import zmq

from p2pkv.net import shortcuts, sockets
from p2pkv.net.keys import Keys
from p2pkv.protocol.peers import Envelope, decode_envelope
from p2pkv.transfer.cuda import on_device

log = logging.getLogger(__name__)

Deliver = Callable[[Envelope, bool], None]  # with whether it came by a shortcut


@contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """An interrupt could leave one of the engine's locks held, or a message half acted on."""
    handler, frames = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])


class Mailbox:
    def __init__(
        self, host: str, port: int, keys: Keys | None, device: torch.device, deliver: Deliver
    ) -> None:
        self._socket, self.port = sockets.bind(zmq.PULL, host, port, "KV control (--kv-port)", keys)
        self._reader = sockets.Reader(self._socket, decode_envelope)
        self._listener = shortcuts.Listener() if shortcuts.AVAILABLE else None
        self.shortcut = self._listener.name if self._listener else None
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        if self._listener:
            self._poller.register(self._listener.fileno(), zmq.POLLIN)
        self._device, self._deliver = device, deliver
        self._reading = threading.Lock()  # held from a frame's receipt to its delivery, to keep their order

    @property
    def bad_frames(self) -> int:
        return self._reader.bad_frames

    def read(self, wait_s: float, most_s: float) -> None:
        """On the engine's thread: wait for a message, and then read all there are, for at most `most_s`."""
        self._poller.poll(max(0, math.ceil(1000 * wait_s)))
        enough = time.monotonic() + most_s
        with self._reading:
            for _, envelope in self._reader.drain():
                while self._read_shortcut():
                    pass
                if isinstance(envelope, Envelope):
                    self._deliver(envelope, False)
                if time.monotonic() > enough:
                    return
            while time.monotonic() < enough and self._read_shortcut():
                pass

    def poll(self, pending: Callable[[], bool], seconds: float) -> None:
        """On a caller's thread: read the shortcuts without sleeping, while `pending`, for at most this long.

        A core that has slept wakes with cold caches, and then takes longer over a copy than the GPU does.
        """
        if self._listener is None or not pending():
            return
        has_news, enough = self._listener.has_news, time.monotonic() + seconds
        with _ctrl_c_deferred(), on_device(self._device):
            while pending() and time.monotonic() < enough:
                if has_news():
                    if self._reading.locked():
                        return  # the other reader needs the GIL more than we do
                    try:
                        with self._reading:
                            self._read_shortcut()
                    except Exception:  # it may have nothing to do with this caller's transfer
                        log.exception("the transfer engine met a fault")

    def close(self) -> None:
        if self._listener:
            with self._reading:
                self._listener.close()
        sockets.unlisten(self._socket)

    def _read_shortcut(self) -> bool:
        frame = self._listener.take() if self._listener else None
        if frame and isinstance(envelope := self._reader.decode(frame), Envelope):
            self._deliver(envelope, True)
        return frame is not None
