"""NCCL: each link has a two-rank communicator, and a stream that does nothing else."""

import os
import threading
import time
import uuid
from collections import deque
from typing import Any

import torch
import torch.cuda.nccl
from torch import Tensor

from p2pkv.net.addresses import interface_of, is_loopback
from p2pkv.ops.driver import pause
from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.peers import Open, Opened, Piece
from p2pkv.transfer.copier import Place
from p2pkv.transfer.cuda import Streams
from p2pkv.transfer.pool import PagedPool
from p2pkv.transfer.topology import share_a_gpu
from p2pkv.transfer.transports.ends import Arrival, End, LinkError, Pair, ReceiveEnd, SendEnd
from p2pkv.transfer.transports.nccl_communicator import ID_BYTES, Communicator, create_id, release_id, version
from p2pkv.transfer.transports.nccl_conf import current_settings, without_user_settings

SENDER, RECEIVER = 0, 1

# Several times the default rate over sockets, and no effect on NVLink or RDMA. RAS would listen on a port.
DEFAULTS = {"NCCL_SOCKET_NTHREADS": "4", "NCCL_NSOCKS_PERTHREAD": "2", "NCCL_RAS_ENABLE": "0"}
# Two ranks on one GPU take turns, and each turn moves at most a buffer. Both ends must agree on these.
SHARED_GPU_BUFFERS = {"NCCL_BUFFSIZE": str(32 << 20), "NCCL_P2P_NET_CHUNKSIZE": str(4 << 20)}
NVLS_PER_COMMUNICATOR = (2, 32)  # the first NCCL in which one communicator can switch NVLS off
NVSWITCH_GPUS = 8  # in one machine
BUFFERED_BYTES = 64 << 20  # in host memory: two channels with a buffer each
SOCKET_BYTES_PER_S = 6e9  # over loopback, for one message on a slow host
NEXT_TURN_S = 0.04  # the longest that a streamed message waits for the next one's turn, from its posting

_configuring = threading.Lock()
_configured = threading.Event()  # NCCL reads its environment once a process


def interface_setting(host: str) -> dict[str, str]:
    """NCCL listens where peers reach us. For an address of no interface, as behind NAT, it chooses itself."""
    try:
        interface = "lo" if is_loopback(host) else interface_of(host)
    except SetupError:  # a name that only peers can resolve
        return {}
    return {"NCCL_SOCKET_IFNAME": f"={interface}"} if interface else {}


def nvls_setting(nccl_version: tuple[int, ...], ranks: int) -> dict[str, str]:
    """Keep NVLS off our links, for the whole process if there is no other way.

    NCCL sets NVLS up between any two GPUs of an NVSwitch machine, though sends never use it. That takes
    one of the switch's few multicast slots, and fails between network namespaces. It is enough that one end
    has it off. A worker that fills its machine has no such link, and its all-reduces gain from NVLS.
    """
    if nccl_version >= NVLS_PER_COMMUNICATOR or ranks >= NVSWITCH_GPUS:
        return {}
    return {"NCCL_NVLS_ENABLE": "0"}


def configure(host: str, shares_gpu: bool, ranks: int = 1) -> None:
    """Set what the user has not. This must come before any use of NCCL in the process, torch's too."""
    with _configuring:
        if _configured.is_set():
            return
        defaults = DEFAULTS | interface_setting(host) | nvls_setting(torch.cuda.nccl.version(), ranks)
        if shares_gpu:
            # NCCL refuses two ranks on one GPU unless they seem to be two hosts. That turns NVLink off.
            defaults |= SHARED_GPU_BUFFERS | {"NCCL_HOSTID": uuid.uuid4().hex}
        os.environ.update(without_user_settings(defaults))
        _configured.set()


def _configure(pair: Pair) -> dict[str, str]:
    """Returns the settings that the other end must know."""
    configure(pair.host, share_a_gpu(pair.card, pair.peer_card))
    settings = current_settings()
    return {name: settings.get(name, "") for name in (*SHARED_GPU_BUFFERS, "NCCL_HOSTID")}


def _check_invitation(pair: Pair, invitation: Open) -> None:
    """NCCL would fail on these too, or hang, but without saying why."""
    ours = _configure(pair)
    theirs = invitation.nccl_settings or {}
    if invitation.nccl_version != version():
        raise LinkError(
            f"the sender has NCCL {invitation.nccl_version} and the receiver has NCCL {version()}, but NCCL "
            "joins only equal versions; install the same torch on every worker"
        )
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
        self._communicator = Communicator()
        self._stream = pair.streams.take(Streams.WIRE)

    def _buffer(self) -> Tensor:
        """Staging on the current stream. One size, so that torch's cache never fragments."""
        return torch.empty(self.piece_bytes // 4, dtype=torch.int32, device=self._pair.device)

    def interrupt(self) -> None:
        self._communicator.abort()

    def close(self) -> None:
        self.interrupt()
        self._pair.streams.give_back(self._stream, Streams.WIRE)


class NcclSend(_NcclEnd, SendEnd):
    def __init__(self, pair: Pair) -> None:
        super().__init__(pair)
        self._unconfirmed: deque[Tensor] = deque()

    def invite(self, pools: list[PagedPool]) -> dict[str, Any]:
        settings = _configure(self._pair)
        return {"nccl_version": version(), "nccl_settings": settings}

    def connect(self, invitation: Open, answer: Opened) -> None:
        if answer.nccl_id is None or len(answer.nccl_id) != ID_BYTES:
            raise LinkError("the receiver gave no NCCL id")
        self._communicator.join(answer.nccl_id, SENDER)

    def staging(self) -> Tensor:
        # The window lets a piece start only after the one `window` before it has landed.
        if len(self._unconfirmed) == self.window:
            self._unconfirmed.popleft()
        self._unconfirmed.append(self._buffer())  # on the stream of the gather that fills it
        return self._unconfirmed[-1]

    def send(self, staging: Tensor, nbytes: int) -> None:
        self._communicator.send(staging.data_ptr(), nbytes, RECEIVER, self._stream.cuda_stream)

    def close(self) -> None:
        super().close()
        self._unconfirmed.clear()


class NcclReceive(_NcclEnd, ReceiveEnd):
    def __init__(self, pair: Pair) -> None:
        super().__init__(pair)
        self._pending_id: bytes | None = None  # until both ranks have joined with it
        self._begun: deque[torch.cuda.Event] = deque()  # one for each receive that is not yet ready
        self._crowded = 0  # how many receives in a row have filled the window

    def answer(self, invitation: Open) -> dict[str, Any]:
        """An id holds a thread and a socket, so none is made for a link that is refused."""
        _check_invitation(self._pair, invitation)
        self._pending_id = create_id()
        return {"nccl_id": self._pending_id}

    def connect(self, invitation: Open) -> None:
        assert self._pending_id
        self._communicator.join(self._pending_id, RECEIVER)
        self._pending_id = None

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
        self._communicator.receive(staging.data_ptr(), piece.nbytes, SENDER, self._stream.cuda_stream)
        received.record(self._stream)

        def ready() -> bool:
            done = received.query() and (time.monotonic() >= due or self._next_has_begun())
            self._communicator.check()
            if done:
                self._begun.popleft()
            return bool(done)

        return Arrival(Place(staging), ready)

    def close(self) -> None:
        super().close()
        if self._pending_id:
            release_id(self._pending_id)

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
