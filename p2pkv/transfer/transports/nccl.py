"""NCCL: each link has a communicator of two ranks, and a stream that does nothing else.

Two processes on one GPU run in alternating time slices. The receiver then delays some of its work, so that
it takes fewer slices from a sender that is still computing.
"""

import os
import threading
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
from p2pkv.transfer.copier import Location
from p2pkv.transfer.cuda import StreamPool
from p2pkv.transfer.pool import PagedPool
from p2pkv.transfer.staging import DEVICE_BUFFER_BYTES, MAX_BUFFERS_PER_LINK
from p2pkv.transfer.topology import share_a_gpu
from p2pkv.transfer.transports.endpoint import (
    Arrival,
    Endpoint,
    LinkConfig,
    LinkError,
    ReceiveEndpoint,
    SendEndpoint,
)
from p2pkv.transfer.transports.nccl_communicator import ID_BYTES, Communicator, create_id, release_id, version
from p2pkv.transfer.transports.nccl_conf import current_settings, without_user_settings

SENDER_RANK = 0
RECEIVER_RANK = 1

# The first two give several times the default rate over sockets, and do not affect NVLink or RDMA. NCCL's
# RAS subsystem would listen on a port.
DEFAULTS = {"NCCL_SOCKET_NTHREADS": "4", "NCCL_NSOCKS_PERTHREAD": "2", "NCCL_RAS_ENABLE": "0"}
# On a shared GPU, one time slice transfers at most a buffer. Both ends must agree on these sizes.
SHARED_GPU_BUFFERS = {"NCCL_BUFFSIZE": str(32 << 20), "NCCL_P2P_NET_CHUNKSIZE": str(4 << 20)}
NVLS_PER_COMMUNICATOR = (2, 32)  # the first NCCL version in which one communicator can switch NVLS off
NVSWITCH_GPUS = 8  # in one machine

BUFFERED_BYTES = 64 << 20  # what NCCL can hold in host memory on a shared GPU: two channels, each a buffer
SOCKET_BYTES_PER_S = 6e9  # over loopback, for one piece on a slow host
MAX_SCATTER_DELAY_S = 0.04  # counted from the posting of the piece's receive

_configure_lock = threading.Lock()
_configured = threading.Event()  # NCCL reads its environment only once in a process


def interface_setting(host: str) -> dict[str, str]:
    """Make NCCL listen where peers reach us. Behind NAT no interface has that address, and NCCL chooses."""
    try:
        interface = "lo" if is_loopback(host) else interface_of(host)
    except SetupError:  # a name that only peers can resolve
        return {}
    return {"NCCL_SOCKET_IFNAME": f"={interface}"} if interface else {}


def nvls_setting(nccl_version: tuple[int, ...], ranks: int) -> dict[str, str]:
    """Keep NVLS off our links, by switching it off for the whole process if there is no other way.

    NCCL sets NVLS up between any two GPUs of an NVSwitch machine, though sends never use it. That takes
    one of the switch's few multicast slots, and fails between network namespaces. It is enough that one end
    has it off. A worker that fills its machine has no such link, and its all-reduces gain from NVLS.
    """
    if nccl_version >= NVLS_PER_COMMUNICATOR or ranks >= NVSWITCH_GPUS:
        return {}
    return {"NCCL_NVLS_ENABLE": "0"}


def configure(host: str, shares_gpu: bool, ranks: int = 1) -> None:
    """Set the variables that the user has not. Call it before anything in the process uses NCCL."""
    with _configure_lock:
        if _configured.is_set():
            return
        defaults = DEFAULTS | interface_setting(host) | nvls_setting(torch.cuda.nccl.version(), ranks)
        if shares_gpu:
            # NCCL refuses two ranks on one GPU, unless they seem to be on two hosts. That turns NVLink off.
            defaults |= SHARED_GPU_BUFFERS | {"NCCL_HOSTID": uuid.uuid4().hex}
        os.environ.update(without_user_settings(defaults))
        _configured.set()


def _configure_for_link(config: LinkConfig) -> dict[str, str]:
    """Returns the settings that the two ends must compare."""
    configure(config.host, share_a_gpu(config.info, config.peer_info))
    settings = current_settings()
    return {name: settings.get(name, "") for name in (*SHARED_GPU_BUFFERS, "NCCL_HOSTID")}


def _check_invitation(config: LinkConfig, invitation: Open) -> None:
    """NCCL would fail or hang in these cases too, but without saying why."""
    ours = _configure_for_link(config)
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
    if share_a_gpu(config.info, config.peer_info) and ours["NCCL_HOSTID"] == theirs.get("NCCL_HOSTID"):
        raise LinkError("workers that share a GPU each need an NCCL_HOSTID of their own")


class _NcclEndpoint(Endpoint):
    """Owns a communicator and its stream. No two endpoints share either, so none can block another."""

    # On a shared GPU each piece has a fixed cost of milliseconds. So pieces are large, and the next one is
    # queued behind the one that is being sent.
    piece_bytes = DEVICE_BUFFER_BYTES
    stream_bytes = 64 << 20
    window = MAX_BUFFERS_PER_LINK

    def __init__(self, config: LinkConfig) -> None:
        self._config = config
        self._communicator = Communicator()
        self._has_stream = False

    def interrupt(self) -> None:
        self._communicator.abort()

    def close(self) -> None:
        """Once this returns, no kernel of NCCL's uses a staging buffer."""
        self.interrupt()
        if self._has_stream:
            self._config.streams.release(self._stream, StreamPool.NCCL_PRIORITY)

    def _acquire_stream(self) -> None:
        """This raises if the engine has too many NCCL links. The link then fails to open."""
        self._stream = self._config.streams.acquire(StreamPool.NCCL_PRIORITY)
        self._has_stream = True


class NcclSendEndpoint(_NcclEndpoint, SendEndpoint):
    def invite(self, pools: list[PagedPool]) -> dict[str, Any]:
        self._acquire_stream()
        settings = _configure_for_link(self._config)
        return {"nccl_version": version(), "nccl_settings": settings}

    def connect(self, invitation: Open, answer: Opened) -> None:
        if answer.nccl_id is None or len(answer.nccl_id) != ID_BYTES:
            raise LinkError("the receiver gave no NCCL id")
        self._communicator.join(answer.nccl_id, SENDER_RANK)

    def send(self, staging: Tensor, nbytes: int) -> None:
        self._communicator.send(staging.data_ptr(), nbytes, RECEIVER_RANK, self._stream.cuda_stream)


class NcclReceiveEndpoint(_NcclEndpoint, ReceiveEndpoint):
    def __init__(self, config: LinkConfig) -> None:
        super().__init__(config)
        self._pending_id: bytes | None = None  # until both ranks have joined with it
        self._start_events: deque[torch.cuda.Event] = deque()  # one for each receive that is not yet ready
        self._num_full_windows = 0  # how many receives in a row have filled the window

    def answer(self, invitation: Open) -> dict[str, Any]:
        """An id holds a thread and a socket, so none is made for a link that is refused."""
        _check_invitation(self._config, invitation)
        self._acquire_stream()
        self._pending_id = create_id()
        return {"nccl_id": self._pending_id}

    def connect(self, invitation: Open) -> None:
        assert self._pending_id
        self._communicator.join(self._pending_id, RECEIVER_RANK)
        self._pending_id = None

    def receive(self, piece: Piece, is_last: bool, staging: Tensor | None) -> Arrival:
        assert staging is not None
        now = self._config.now
        started = torch.cuda.Event()
        received = torch.cuda.Event()
        scatter_at = now()
        if len(self._start_events) + 1 >= self.window:
            self._num_full_windows += 1
        else:
            self._num_full_windows = 0

        if not is_last and self._should_delay(piece):
            # The sender is still computing, and each of our time slices stops it. A receive kernel spins
            # until its data has come. But NCCL's threads fill its buffers from the moment of the call, so
            # the kernel can start late instead.
            pause(self._stream.cuda_stream, piece.nbytes / SOCKET_BYTES_PER_S)
            scatter_at += MAX_SCATTER_DELAY_S  # the scatter can then share the next receive's time slice
        started.record(self._stream)
        self._start_events.append(started)
        self._communicator.receive(staging.data_ptr(), piece.nbytes, SENDER_RANK, self._stream.cuda_stream)
        received.record(self._stream)

        def is_ready() -> bool:
            ready = received.query() and (now() >= scatter_at or self._next_receive_has_started())
            self._communicator.check()
            if ready:
                self._start_events.popleft()
            return bool(ready)

        return Arrival(Location(staging), is_ready)

    def close(self) -> None:
        super().close()
        if self._pending_id:
            release_id(self._pending_id)

    def _should_delay(self, piece: Piece) -> bool:
        # A window that stays full means that the link lags, and delays would add up. Once is only jitter.
        is_lagging = self._num_full_windows >= 2
        is_gpu_shared = share_a_gpu(self._config.info, self._config.peer_info)
        return is_gpu_shared and piece.nbytes <= BUFFERED_BYTES and not is_lagging

    def _next_receive_has_started(self) -> bool:
        return len(self._start_events) > 1 and bool(self._start_events[1].query())
