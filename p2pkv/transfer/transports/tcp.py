"""TCP: one connection a link, and one staging buffer at each end, pinned when the pool is on a GPU.

The socket reads and writes a CPU's pool itself. The bytes are the same either way, so each end chooses alone.
"""

import contextlib
import socket
import threading
import time
from abc import abstractmethod
from concurrent.futures import Future

import torch
from torch import Tensor

from p2pkv.net.addresses import ACCEPT_PAUSE_S, listen
from p2pkv.protocol.peers import Open, Opened, Piece
from p2pkv.transfer.copier import Place
from p2pkv.transfer.pool import PagedPool
from p2pkv.transfer.transports.ends import Arrival, End, LinkError, Pair, ReceiveEnd, SendEnd

LINK_ID_BYTES = 32
GREETING_TIMEOUT_S = 5
MIN_RUN_BYTES = 4096  # to list a shorter block for the socket costs more than to copy it
MAX_RUNS = 1024  # in one system call


class DataPort:
    """The engine's listener. A connection begins with its link's id, and is dropped unless that is due."""

    def __init__(self, host: str, port: int) -> None:
        self._socket = listen(host, port, "KV data (--kv-data-port)")
        self.port: int = self._socket.getsockname()[1]
        self.due: dict[bytes, Future[socket.socket | None]] = {}
        threading.Thread(target=self._accept, name="p2pkv-data-port", daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _accept(self) -> None:
        while self._socket.fileno() >= 0:
            try:
                connection, _ = self._socket.accept()
                threading.Thread(target=self._greet, args=(connection,), daemon=True).start()
            except (OSError, RuntimeError):  # we are out of descriptors or of threads, or were closed
                time.sleep(ACCEPT_PAUSE_S)

    def _greet(self, connection: socket.socket) -> None:
        try:
            connection.settimeout(GREETING_TIMEOUT_S)
            waiter = self.due.pop(connection.recv(LINK_ID_BYTES, socket.MSG_WAITALL))
        except (OSError, KeyError):
            connection.close()
        else:
            waiter.set_result(connection)


class _TcpEnd(End):
    piece_bytes, stream_bytes = 16 << 20, 4 << 20
    window = 8
    _socket: socket.socket | None = None

    def __init__(self, pair: Pair) -> None:
        self._pair = pair

    def _adopt(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.settimeout(None)  # deadlines are the link's
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        pinned = self._pair.device.type == "cuda"  # the copy kernels then reach it directly
        self._buffer = torch.empty(self.piece_bytes // 4, dtype=torch.int32, pin_memory=pinned)
        self._bytes = self._buffer.numpy().data.cast("B")

    def reaches(self, pool: PagedPool) -> bool:
        return self._pair.device.type == "cpu" and pool.block_size * pool.row_bytes >= MIN_RUN_BYTES

    def move(self, runs: list[memoryview]) -> None:
        assert self._socket
        at = 0
        while at < len(runs):
            if not (count := self._move_some(self._socket, runs[at : at + MAX_RUNS])):
                raise LinkError("the sender closed the connection")
            while at < len(runs) and count >= len(runs[at]):
                count, at = count - len(runs[at]), at + 1
            if count:
                runs[at] = runs[at][count:]

    @abstractmethod
    def _move_some(self, connection: socket.socket, runs: list[memoryview]) -> int: ...

    def interrupt(self) -> None:
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._socket:
            self._socket.close()


class TcpSend(_TcpEnd, SendEnd):
    def connect(self, invitation: Open, answer: Opened) -> None:
        pair = self._pair
        connection = socket.create_connection((pair.peer_host, pair.peer_card.data_port), pair.timeout_s)
        self._adopt(connection)
        connection.sendall(invitation.link.encode())

    def staging(self) -> Tensor:
        return self._buffer

    def send(self, staging: Tensor, nbytes: int) -> None:
        self.move([self._bytes[:nbytes]])

    def _move_some(self, connection: socket.socket, runs: list[memoryview]) -> int:
        return connection.sendmsg(runs)


class TcpReceive(_TcpEnd, ReceiveEnd):
    def __init__(self, pair: Pair, port: DataPort, link: str) -> None:
        super().__init__(pair)
        self._port, self._link = port, link.encode()
        self._connection = port.due[self._link] = Future()

    def connect(self, invitation: Open) -> None:
        connection = self._connection.result()
        if connection is None:
            raise LinkError("the sender never connected")
        self._adopt(connection)

    def receive(self, piece: Piece, last: bool) -> Arrival:
        self.move([self._bytes[: piece.nbytes]])
        return Arrival(Place(self._buffer))

    def _move_some(self, connection: socket.socket, runs: list[memoryview]) -> int:
        return connection.recvmsg_into(runs, 0, socket.MSG_WAITALL)[0]

    def interrupt(self) -> None:
        if waiter := self._port.due.pop(self._link, None):
            waiter.set_result(None)
        super().interrupt()
