"""The sockets at which the control messages of all of an engine's peers arrive."""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import zmq

from p2pkv.net import sockets, unix_sockets
from p2pkv.net.keys import Keys
from p2pkv.protocol.peers import Envelope, decode_envelope
from p2pkv.transfer.channel.peer_channel import Channel
from p2pkv.transfer.cuda import on_device

log = logging.getLogger(__name__)

FindChannel = Callable[[str], Channel | None]  # by the peer's name


@contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """An interrupt could leave one of the engine's locks held, or a message half handled."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    interrupted_frames = []
    signal.signal(signal.SIGINT, lambda _, frame: interrupted_frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if interrupted_frames:
            handler(signal.SIGINT, interrupted_frames[0])


class Mailbox:
    """Owns an engine's listening sockets, and gives each envelope to the channel of its sender.

    The engine's thread calls `read`, and any thread may call `poll`. A reader holds the read lock from a
    frame's receipt to its delivery, which keeps the frames in order. It takes the engine's lock inside that.
    """

    def __init__(
        self, host: str, port: int, keys: Keys | None, device: torch.device, find_channel: FindChannel
    ) -> None:
        self._zmq_socket, self.port = sockets.bind(zmq.PULL, host, port, "KV control (--kv-port)", keys)
        self._reader = sockets.Reader(self._zmq_socket, decode_envelope)
        self._poller = zmq.Poller()
        self._poller.register(self._zmq_socket, zmq.POLLIN)
        self._unix_listener: unix_sockets.UnixListener | None = None
        self.unix_socket: str | None = None  # the listener's name
        if unix_sockets.AVAILABLE:
            self._unix_listener = unix_sockets.UnixListener()
            self.unix_socket = self._unix_listener.name
            self._poller.register(self._unix_listener.fileno(), zmq.POLLIN)
        self._device = device
        self._find_channel = find_channel
        self._read_lock = threading.Lock()

    @property
    def bad_frames(self) -> int:
        return self._reader.bad_frames

    def read(self, wait_s: float, max_read_s: float) -> None:
        """Wait up to `wait_s` for a message. Then read until none is left, or `max_read_s` have passed."""
        self._poller.poll(max(0, math.ceil(1000 * wait_s)))
        deadline = time.monotonic() + max_read_s
        with self._read_lock:
            for _, envelope in self._reader.drain():
                # The reorder buffer needs every frame that was sent before this one by the Unix socket.
                while self._read_unix_frame():
                    pass
                if isinstance(envelope, Envelope) and (channel := self._find_channel(envelope.sender)):
                    channel.receive(envelope, False, time.monotonic())
                if time.monotonic() > deadline:
                    return
            while time.monotonic() < deadline and self._read_unix_frame():
                pass

    def poll(self, is_pending: Callable[[], bool], seconds: float) -> None:
        """Read the Unix socket on the caller's thread without sleeping, while `is_pending` and time is left.

        A core that has slept wakes with cold caches, and then takes longer to launch a copy than the GPU
        takes to run it.
        """
        if self._unix_listener is None or not is_pending():
            return
        is_readable = self._unix_listener.is_readable
        deadline = time.monotonic() + seconds
        with _ctrl_c_deferred(), on_device(self._device):
            while is_pending() and time.monotonic() < deadline:
                if not is_readable():
                    continue
                if self._read_lock.locked():
                    return  # another thread is reading, and spinning here would take the GIL from it
                try:
                    with self._read_lock:
                        self._read_unix_frame()
                except Exception:  # the fault may have nothing to do with this caller's transfer
                    log.exception("the transfer engine met a fault")

    def close(self) -> None:
        if self._unix_listener:
            with self._read_lock:
                self._unix_listener.close()
        sockets.unlisten(self._zmq_socket)

    def _read_unix_frame(self) -> bool:
        """Returns whether there was a frame."""
        frame = self._unix_listener.receive() if self._unix_listener else None
        if frame is None:
            return False
        envelope = self._reader.decode(frame)
        if isinstance(envelope, Envelope) and (channel := self._find_channel(envelope.sender)):
            channel.receive(envelope, True, time.monotonic())
        return True
