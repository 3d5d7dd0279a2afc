"""NCCL through CuPy: each link has a two-rank communicator, and a stream that does nothing else."""

import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from p2pkv.net.addresses import interface_of, is_loopback
from p2pkv.ops.driver import pause
from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.peers import Open, Piece
from p2pkv.transfer.copier import Place
from p2pkv.transfer.cuda import Streams
from p2pkv.transfer.pool import PagedPool
from p2pkv.transfer.topology import share_a_gpu
from p2pkv.transfer.wires.ends import Arrival, End, LinkError, Pair, ReceiveEnd, SendEnd

SENDER, RECEIVER = 0, 1

# Several times the default rate over sockets, and no effect on NVLink or RDMA. RAS would listen on a port.
DEFAULTS = {"NCCL_SOCKET_NTHREADS": "4", "NCCL_NSOCKS_PERTHREAD": "2", "NCCL_RAS_ENABLE": "0"}
# Two ranks on one GPU take turns, and each turn moves at most a buffer. Both ends must agree on these.
SHARED_GPU_BUFFERS = {"NCCL_BUFFSIZE": str(32 << 20), "NCCL_P2P_NET_CHUNKSIZE": str(4 << 20)}
BUFFERED_BYTES = 64 << 20  # in host memory: two channels with a buffer each
SOCKET_BYTES_PER_S = 6e9  # over loopback, for one message on a slow host
NEXT_TURN_S = 0.04  # the longest that a streamed message waits for the next one's turn, from its posting

_first_use = threading.Lock()  # taken once and kept: NCCL reads its environment once a process
_configured = threading.Event()


def interface_setting(host: str) -> dict[str, str]:
    """NCCL listens where peers reach us. For an address of no interface, as behind NAT, it chooses itself."""
    try:
        interface = "lo" if is_loopback(host) else interface_of(host)
    except SetupError:  # a name that only peers can resolve
        return {}
    return {"NCCL_SOCKET_IFNAME": f"={interface}"} if interface else {}


def configure(host: str, shares_gpu: bool) -> None:
    """Set what the user has not. This must come before any use of NCCL in the process, torch's too."""
    if _first_use.acquire(blocking=False):
        defaults = DEFAULTS | interface_setting(host)
        if shares_gpu:
            # NCCL refuses two ranks on one GPU unless they seem to be two hosts. That turns NVLink off.
            defaults |= SHARED_GPU_BUFFERS | {"NCCL_HOSTID": uuid.uuid4().hex}
        os.environ.update(defaults | {name: os.environ[name] for name in defaults if name in os.environ})
        _configured.set()
    _configured.wait()


def _configure(pair: Pair) -> dict[str, str]:
    """Returns the settings that the other end must know."""
    configure(pair.host, share_a_gpu(pair.card, pair.peer_card))
    return {name: os.environ.get(name, "") for name in (*SHARED_GPU_BUFFERS, "NCCL_HOSTID")}


def _check_settings(pair: Pair, ours: dict[str, str], theirs: dict[str, str]) -> None:
    for name in SHARED_GPU_BUFFERS:
        if ours[name] != theirs.get(name):
            raise LinkError(
                f"{name} is {theirs.get(name) or 'unset'} at the sender and {ours[name] or 'unset'} at "
                "the receiver; give every worker the same value"
            )
    if share_a_gpu(pair.card, pair.peer_card) and ours["NCCL_HOSTID"] == theirs.get("NCCL_HOSTID"):
        raise LinkError("workers that share a GPU each need an NCCL_HOSTID of their own")


class _NcclEnd(End):
    # A message has a fixed cost of milliseconds on a shared GPU, so they are large, and the next is
    # queued behind the one on the wire.
    piece_bytes = 128 << 20
    stream_bytes = 64 << 20
    window = 3

    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self._communicator: Any = None
        self._in_use = threading.Lock()
        self._stream = pair.streams.take(Streams.WIRE)

    def _join(self, nccl_id: bytes | None, rank: int) -> None:
        from cupy.cuda import Device, nccl

        Device(self._pair.device.index).use()
        self._uint8 = nccl.NCCL_UINT8
        self._communicator = nccl.NcclCommunicator(2, nccl_id, rank)

    @contextmanager
    def _using(self) -> Iterator[Any]:
        with self._in_use:
            if self._communicator is None:
                raise LinkError("the communicator was aborted")
            yield self._communicator

    def _buffer(self) -> Tensor:
        """Staging on the current stream. One size, so that torch's cache never fragments."""
        return torch.empty(self.piece_bytes // 4, dtype=torch.int32, device=self._pair.device)

    def interrupt(self) -> None:
        # Calls return in microseconds. One that does not is waiting for the peer, and the abort ends it.
        locked = self._in_use.acquire(timeout=1)
        communicator, self._communicator = self._communicator, None
        if locked:
            self._in_use.release()
        if communicator is not None:
            communicator.abort()

    def close(self) -> None:
        self.interrupt()
        self._pair.streams.give_back(self._stream, Streams.WIRE)


class NcclSend(_NcclEnd, SendEnd):
    def __init__(self, pair: Pair) -> None:
        super().__init__(pair)
        self._unconfirmed: deque[Tensor] = deque()

    def invite(self, pools: list[PagedPool]) -> dict[str, Any]:
        settings = _configure(self._pair)
        from cupy.cuda import nccl

        return {"nccl_id": nccl.get_unique_id(), "nccl_settings": settings}

    def connect(self, invitation: Open) -> None:
        self._join(invitation.nccl_id, SENDER)

    def staging(self) -> Tensor:
        # The window lets a piece start only after the one `window` before it has landed.
        if len(self._unconfirmed) == self.window:
            self._unconfirmed.popleft()
        self._unconfirmed.append(self._buffer())  # on the stream of the gather that fills it
        return self._unconfirmed[-1]

    def send(self, staging: Tensor, nbytes: int) -> None:
        with self._using() as communicator:
            communicator.send(staging.data_ptr(), nbytes, self._uint8, RECEIVER, self._stream.cuda_stream)

    def close(self) -> None:
        super().close()
        self._unconfirmed.clear()


class NcclReceive(_NcclEnd, ReceiveEnd):
    def __init__(self, pair: Pair, invitation: Open) -> None:
        # Refuse before the sender joins: nothing can call off a rank that waits for the other.
        _check_settings(pair, _configure(pair), invitation.nccl_settings or {})
        super().__init__(pair)
        self._begun: deque[torch.cuda.Event] = deque()  # one for each receive that is not yet ready
        self._crowded = 0  # how many receives in a row have filled the window

    def connect(self, invitation: Open) -> None:
        self._join(invitation.nccl_id, RECEIVER)

    def receive(self, piece: Piece, last: bool) -> Arrival:
        staging, begun, received = self._staging(), torch.cuda.Event(), torch.cuda.Event()
        due = time.monotonic()
        self._crowded = self._crowded + 1 if len(self._begun) + 1 >= self.window else 0
        if not last and self._can_wait(piece):
            # The sender is still computing, and each of our turns on the GPU stops it. NCCL's threads fill
            # its buffers from the moment of the call, so its kernel can wait instead of spinning.
            pause(self._stream.cuda_stream, piece.nbytes / SOCKET_BYTES_PER_S)
            due += NEXT_TURN_S  # and the scatter can share the turn of the next receive
        begun.record(self._stream)
        self._begun.append(begun)
        with self._using() as communicator:
            communicator.recv(staging.data_ptr(), piece.nbytes, self._uint8, SENDER, self._stream.cuda_stream)
        received.record(self._stream)

        def ready() -> bool:
            done = received.query() and (time.monotonic() >= due or self._next_has_begun())
            with self._using() as communicator:
                communicator.check_async_error()
            if done:
                self._begun.popleft()
            return bool(done)

        return Arrival(Place(staging), ready)

    def _can_wait(self, piece: Piece) -> bool:
        """Not while the window stays full: the link lags, and pauses would add up. Once is jitter."""
        shared = share_a_gpu(self._pair.card, self._pair.peer_card)
        return shared and piece.nbytes <= BUFFERED_BYTES and self._crowded < 2

    def _next_has_begun(self) -> bool:
        return len(self._begun) > 1 and bool(self._begun[1].query())

    def _staging(self) -> Tensor:
        # torch reuses a freed tensor's memory at once, trusting that the next user runs on the same
        # stream. Allocated on another stream, this buffer could be memory that queued work still uses.
        with torch.cuda.stream(self._stream):
            return self._buffer()
