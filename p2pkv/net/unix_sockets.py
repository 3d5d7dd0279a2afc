"""Unix sockets between one user's processes, on Linux. They are quicker than ZMQ, which wakes two threads.

Their names are abstract, so a killed process leaves no file. Abstract names have no permissions, so each
end checks that the other belongs to the same user.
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


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    return bool(user == os.geteuid())


class UnixSender:
    """Owns one connection to a `UnixListener`. It never waits. One thread at a time may use it.

    If it cannot connect, it refuses every frame.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._socket = _new_socket()
        with suppress(OSError):  # for example, the listener is in another network namespace
            self._socket.connect(f"\0{name}")
            if _is_same_user(self._socket):
                return
        self.close()

    def send(self, frame: bytes) -> bool:
        """Returns whether the frame was sent. A frame is never sent in part."""
        if len(frame) > MAX_FRAME_BYTES:
            return False
        try:
            return self._socket.send(frame, socket.MSG_NOSIGNAL) > 0
        except OSError:
            return False

    def close(self) -> None:
        self._socket.close()


class UnixListener:
    """Owns a listening socket and the connections to it. One thread at a time may receive or close."""

    def __init__(self) -> None:
        self.name = f"p2pkv-{uuid.uuid4().hex}"
        self._socket = _new_socket()
        self._socket.bind(f"\0{self.name}")
        self._socket.listen()
        self._connections: dict[int, socket.socket] = {}  # by descriptor
        self._poller = select.epoll()
        self._poller.register(self._socket, select.EPOLLIN)
        self._accepts_paused = False

    def fileno(self) -> int:
        """A descriptor that polls as readable whenever `is_readable` is true."""
        return self._poller.fileno()

    def is_readable(self) -> bool:
        """Whether `receive` has anything to do. Any thread may ask."""
        try:
            return bool(self._poller.poll(0, 1))
        except (ValueError, OSError):  # another thread has closed the listener
            return False

    def receive(self) -> bytes | None:
        """The next frame, if one is waiting. This also accepts new connections."""
        if self._accepts_paused and not self._poller.closed:
            self._poller.modify(self._socket, select.EPOLLIN)
            self._accepts_paused = False
        while not self._poller.closed:
            events = self._poller.poll(0, 1)
            if not events:
                break
            descriptor, _ = events[0]
            connection = self._connections.get(descriptor)
            if connection is None:
                self._accept_or_pause()
            elif frame := connection.recv(MAX_FRAME_BYTES):
                return frame
            else:  # the sender has closed it
                self._poller.unregister(connection)
                del self._connections[descriptor]
                connection.close()
        return None

    def close(self) -> None:
        self._poller.close()
        self._socket.close()
        for connection in self._connections.values():
            connection.close()

    def _accept_or_pause(self) -> None:
        try:
            connection, _ = self._socket.accept()
            if _is_same_user(connection):
                connection.setblocking(False)
                self._connections[connection.fileno()] = connection
                self._poller.register(connection, select.EPOLLIN)
            else:
                connection.close()
        except OSError:
            # The process is out of descriptors. The connection goes on waiting, and would wake the reader
            # again at once. So it is ignored until the next call of `receive`.
            self._poller.modify(self._socket, 0)
            self._accepts_paused = True
