"""Unix sockets between one user's processes, on Linux. A ZMQ frame wakes two I/O threads; these wake none.

Their names are abstract, so a killed process leaves no file. Abstract names have no permissions, so each
end checks the other's user.
"""

import os
import select
import socket
import struct
import sys
import uuid
from contextlib import suppress

AVAILABLE = sys.platform == "linux"
MAX_FRAME_BYTES = 64 << 10

_CREDENTIALS = struct.Struct("iII")  # process, user, group


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _is_ours(end: socket.socket) -> bool:
    _, user, _ = _CREDENTIALS.unpack(end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(user == os.geteuid())


class Shortcut:
    """The sending end. It never waits, and one that reaches nobody refuses every frame."""

    def __init__(self, name: str) -> None:
        self.name, self._socket = name, _socket()
        with suppress(OSError):  # as from another network namespace
            self._socket.connect(f"\0{name}")
            if _is_ours(self._socket):
                return
        self.close()

    def send(self, frame: bytes) -> bool:
        """Whether the frame now waits at the other end. If not, no part of it does."""
        try:
            return len(frame) <= MAX_FRAME_BYTES and bool(self._socket.send(frame, socket.MSG_NOSIGNAL))
        except OSError:
            return False

    def close(self) -> None:
        self._socket.close()


class Listener:
    """The receiving end of any number of shortcuts. One thread at a time may take frames."""

    def __init__(self) -> None:
        self.name, self._socket = f"p2pkv-{uuid.uuid4().hex}", _socket()
        self._socket.bind(f"\0{self.name}")
        self._socket.listen()
        self._ends: dict[int, socket.socket] = {}
        self._poller = select.epoll()
        self._poller.register(self._socket, select.EPOLLIN)
        self._paused = False  # whether an accept has failed, and waiting connections are not news

    def fileno(self) -> int:
        """Readable whenever `has_news`."""
        return self._poller.fileno()

    def has_news(self) -> bool:
        """From any thread."""
        try:
            return bool(self._poller.poll(0, 1))
        except (ValueError, OSError):  # closed meanwhile
            return False

    def take(self) -> bytes | None:
        """The next frame, if one is waiting. After a failed accept, each call tries that again."""
        if self._paused and not self._poller.closed:
            self._poller.modify(self._socket, select.EPOLLIN)
            self._paused = False
        while not self._poller.closed and (events := self._poller.poll(0, 1)):
            if (end := self._ends.get(events[0][0])) is None:
                try:
                    self._accept()
                except OSError:
                    # We are out of descriptors. The connection stays, and must not wake our reader at once.
                    self._poller.modify(self._socket, 0)
                    self._paused = True
            elif frame := end.recv(MAX_FRAME_BYTES):
                return frame
            else:
                self._poller.unregister(end)
                self._ends.pop(end.fileno()).close()
        return None

    def close(self) -> None:
        self._poller.close()
        for end in self._socket, *self._ends.values():
            end.close()

    def _accept(self) -> None:
        end, _ = self._socket.accept()
        if _is_ours(end):
            end.setblocking(False)
            self._ends[end.fileno()] = end
            self._poller.register(end, select.EPOLLIN)
        else:
            end.close()
