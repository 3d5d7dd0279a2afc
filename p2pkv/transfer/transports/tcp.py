"""TCP: each link has one connection, and each end takes a staging buffer for one piece at a time.

The socket reads and writes a pool in host memory in place. The bytes are the same with or without staging, so
each end chooses for itself.
"""

import contextlib
import socket
import threading
import time
from abc import abstractmethod
from concurrent.futures import Future

from torch import Tensor

from p2pkv.net.addresses import ACCEPT_PAUSE_S, listen
from p2pkv.protocol.peers import Open, Opened, Piece
from p2pkv.transfer.copier import Location
from p2pkv.transfer.pool import PagedPool, fp8_view_of
from p2pkv.transfer.staging import HOST_BUFFER_BYTES
from p2pkv.transfer.transports.endpoint import (
    Arrival,
    Endpoint,
    LinkConfig,
    LinkError,
    ReceiveEndpoint,
    SendEndpoint,
)

LINK_ID_BYTES = 32
LINK_ID_TIMEOUT_S = 5
MIN_RUN_BYTES = 4096  # for a smaller block, listing it for the socket costs more than copying it
MAX_RUNS = 1024  # in one system call


class DataPort:
    """Owns the engine's listener for TCP links, and the thread that accepts on it. Any thread may call it.

    A connection begins with the id of its link, and is dropped unless that link is expected.
    """

    def __init__(self, host: str, port: int) -> None:
        self._socket = listen(host, port, "KV data (--kv-data-port)")
        _, port, *_ = self._socket.getsockname()
        self.port = port
        # Whichever thread pops a future is the one that completes it, so this needs no lock.
        self._expected: dict[bytes, Future[socket.socket | None]] = {}
        threading.Thread(target=self._accept, name="p2pkv-data-port", daemon=True).start()

    def expect(self, link_id: str) -> Future[socket.socket | None]:
        """The future gives the link's connection, or None after `stop_expecting`."""
        connection: Future[socket.socket | None] = Future()
        self._expected[link_id.encode()] = connection
        return connection

    def stop_expecting(self, link_id: str) -> None:
        if connection := self._expected.pop(link_id.encode(), None):
            connection.set_result(None)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _accept(self) -> None:
        while self._socket.fileno() >= 0:
            try:
                connection, _ = self._socket.accept()
                threading.Thread(target=self._hand_to_link, args=(connection,), daemon=True).start()
            except (OSError, RuntimeError):  # the process is out of descriptors or threads, or we are closed
                time.sleep(ACCEPT_PAUSE_S)

    def _hand_to_link(self, connection: socket.socket) -> None:
        try:
            connection.settimeout(LINK_ID_TIMEOUT_S)
            link_id = connection.recv(LINK_ID_BYTES, socket.MSG_WAITALL)
            expected = self._expected.pop(link_id)
        except (OSError, KeyError):
            connection.close()
        else:
            expected.set_result(connection)


class _TcpEndpoint(Endpoint):
    """Owns one end of the connection."""

    piece_bytes = HOST_BUFFER_BYTES
    stream_bytes = 4 << 20
    window = 8

    def __init__(self, config: LinkConfig) -> None:
        self._config = config
        self._socket: socket.socket | None = None

    def can_transfer_in_place(self, pool: PagedPool) -> bool:
        if pool.words.is_cuda or fp8_view_of(pool):
            return False
        return pool.block_size * pool.row_bytes >= MIN_RUN_BYTES

    def transfer_in_place(self, runs: list[memoryview]) -> None:
        assert self._socket
        index = 0  # of the first run that is not complete
        while index < len(runs):
            nbytes = self._transfer_some(self._socket, runs[index : index + MAX_RUNS])
            if not nbytes:
                raise LinkError("the sender closed the connection")
            while index < len(runs) and nbytes >= len(runs[index]):
                nbytes -= len(runs[index])
                index += 1
            if nbytes:
                runs[index] = runs[index][nbytes:]

    def interrupt(self) -> None:
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    @abstractmethod
    def _transfer_some(self, connection: socket.socket, runs: list[memoryview]) -> int:
        """Make one system call, and return how many bytes it sent or received."""

    def _set_up(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.settimeout(None)  # the link has the deadlines
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _transfer_staged(self, staging: Tensor, nbytes: int) -> None:
        self.transfer_in_place([staging.numpy().data.cast("B")[:nbytes]])


class TcpSendEndpoint(_TcpEndpoint, SendEndpoint):
    reads_staging_until_landed = False

    def connect(self, invitation: Open, answer: Opened) -> None:
        address = (self._config.peer_host, self._config.peer_info.data_port)
        connection = socket.create_connection(address, self._config.timeout_s)
        self._set_up(connection)
        connection.sendall(invitation.link.encode())

    def send(self, staging: Tensor, nbytes: int) -> None:
        self._transfer_staged(staging, nbytes)

    def _transfer_some(self, connection: socket.socket, runs: list[memoryview]) -> int:
        return connection.sendmsg(runs)


class TcpReceiveEndpoint(_TcpEndpoint, ReceiveEndpoint):
    def __init__(self, config: LinkConfig, data_port: DataPort, link_id: str) -> None:
        super().__init__(config)
        self._data_port = data_port
        self._link_id = link_id
        self._connection = data_port.expect(link_id)

    def connect(self, invitation: Open) -> None:
        connection = self._connection.result()
        if connection is None:
            raise LinkError("the sender never connected")
        self._set_up(connection)

    def receive(self, piece: Piece, is_last: bool, staging: Tensor | None) -> Arrival:
        assert staging is not None
        self._transfer_staged(staging, piece.nbytes)
        return Arrival(Location(staging))

    def interrupt(self) -> None:
        self._data_port.stop_expecting(self._link_id)
        super().interrupt()

    def _transfer_some(self, connection: socket.socket, runs: list[memoryview]) -> int:
        nbytes, *_ = connection.recvmsg_into(runs, 0, socket.MSG_WAITALL)
        return nbytes
