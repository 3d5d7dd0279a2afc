"""A non-blocking NCCL communicator of two ranks.

CuPy finds and loads NCCL, but its communicators can only block: `NcclConfig` has no `blocking`, and its
constructor raises on `ncclInProgress`, which loses the handle. So we call the loaded library ourselves.
"""

import ctypes
import socket
import struct
import threading
from contextlib import suppress
from functools import cache
from typing import Any

from p2pkv.transfer.cuda import import_cupy
from p2pkv.transfer.transports.endpoint import LinkError

ID_BYTES = 128
FIRST_POLL_S = 0.00002  # a send is usually launched within a few of these
LAST_POLL_S = 0.01
RELEASE_TIMEOUT_S = 1
# Over NVLink, NCCL would take 32 channels. Each has buffers of up to 10 MiB on a GPU, and occupies one of its
# SMs during a send. A network link has fewer channels than this anyway. NCCL_MAX_CTAS overrides it.
MAX_CHANNELS = 8

# These values are from nccl.h.
SUCCESS = 0
IN_PROGRESS = 7
UINT8 = 1
CONFIG_MAGIC = 0xCAFEBEEF
UNDEFINED = -(1 << 31)
NVLS_DISABLED = (1 << 31) - 1
BOOTSTRAP_SOCKET = 1  # from its socket.h


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * ID_BYTES),)


class Config(ctypes.Structure):
    """`ncclConfig_t` as of NCCL 2.32. Fields are only ever appended, and an older NCCL reads its own."""

    _fields_ = (
        ("size", ctypes.c_size_t),
        ("magic", ctypes.c_uint),
        ("version", ctypes.c_uint),
        ("blocking", ctypes.c_int),
        ("cgaClusterSize", ctypes.c_int),
        ("minCTAs", ctypes.c_int),
        ("maxCTAs", ctypes.c_int),
        ("netName", ctypes.c_char_p),
        ("splitShare", ctypes.c_int),
        ("trafficClass", ctypes.c_int),
        ("commName", ctypes.c_char_p),
        ("collnetEnable", ctypes.c_int),
        ("CTAPolicy", ctypes.c_int),
        ("shrinkShare", ctypes.c_int),
        ("nvlsCTAs", ctypes.c_int),
        ("nChannelsPerNetPeer", ctypes.c_int),
        ("nvlinkCentricSched", ctypes.c_int),
        ("graphUsageMode", ctypes.c_int),
        ("numRmaCtx", ctypes.c_int),
        ("maxP2pPeers", ctypes.c_int),
        ("graphStreamOrdering", ctypes.c_int),
        ("launchOrderImplicit", ctypes.c_int),
        ("numRmaSig", ctypes.c_int),
        ("rmaEagerInit", ctypes.c_int),
        ("hostCftMode", ctypes.c_int),
        ("nvlsHostMode", ctypes.c_int),
    )


@cache
def _library() -> ctypes.CDLL:
    import_cupy("cupy.cuda.nccl")
    library = ctypes.CDLL("libnccl.so.2")  # the copy that is already loaded
    pointer = ctypes.c_void_p
    integer = ctypes.c_int
    library.ncclCommInitRankConfig.argtypes = pointer, integer, UniqueId, integer, pointer
    library.ncclSend.argtypes = pointer, ctypes.c_size_t, integer, integer, pointer, pointer
    library.ncclRecv.argtypes = library.ncclSend.argtypes
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library


def _check(status: int) -> None:
    if status not in (SUCCESS, IN_PROGRESS):
        raise LinkError(f"NCCL: {_library().ncclGetErrorString(status).decode()}")


def _version_code() -> int:
    code = ctypes.c_int()
    _check(_library().ncclGetVersion(ctypes.byref(code)))
    return code.value


def version() -> str:
    """Of the library that is loaded, which may not be the one that torch was built with."""
    code = _version_code()
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"


def _config() -> Config:
    config = Config(**{name: UNDEFINED for name, kind, *_ in Config._fields_ if kind is ctypes.c_int})
    config.size = ctypes.sizeof(Config)
    config.magic = CONFIG_MAGIC
    config.version = _version_code()
    config.blocking = 0
    config.maxCTAs = MAX_CHANNELS
    config.nvlsHostMode = NVLS_DISABLED
    return config


def create_id() -> bytes:
    """Starts a thread and a listener in this process, which last until both ranks have joined."""
    unique_id = UniqueId()
    _check(_library().ncclGetUniqueId(ctypes.byref(unique_id)))
    return bytes(unique_id)


def release_id(nccl_id: bytes) -> None:
    """End the thread and the listener of our own id, which a rank has failed to join.

    NCCL has no call for this, but that thread gives up on a rank that hangs up after its greeting.
    An id starts with the 8 bytes of that greeting, followed by the listener's `sockaddr`. Both hold
    from NCCL 2.27 to 2.32.
    """
    greeting = nccl_id[:8]
    address = nccl_id[8:]
    (family,) = struct.unpack_from("=H", address)
    (port,) = struct.unpack_from("!H", address, 2)
    if family == socket.AF_INET:
        host = socket.inet_ntop(family, address[4:8])
    else:
        (scope,) = struct.unpack_from("=I", address, 24)
        host = f"{socket.inet_ntop(family, address[8:24])}%{scope}"
    # The connection is refused if both ranks did get that far.
    with suppress(OSError), socket.create_connection((host, port), RELEASE_TIMEOUT_S) as connection:
        connection.sendall(greeting + struct.pack("=i", BOOTSTRAP_SOCKET))


class Communicator:
    """Owns an NCCL handle. One thread joins, sends and receives. Any thread may abort.

    NCCL forbids an abort during another call, so every call holds the lock. None of them waits for the
    peer: NCCL goes on in a thread of its own, and we poll with the lock released.

    The abort cannot be left to the thread that sends. It may be inside a CUDA call that waits behind a
    stuck NCCL kernel, and only the abort ends that kernel.
    """

    def __init__(self) -> None:
        self._handle = ctypes.c_void_p()
        self._lock = threading.Lock()
        self._aborted = threading.Event()

    def join(self, nccl_id: bytes, rank: int) -> None:
        """Returns once the other rank has joined too. The communicator takes the thread's current device."""
        unique_id = UniqueId.from_buffer_copy(nccl_id)
        handle = ctypes.byref(self._handle)
        self._call(_library().ncclCommInitRankConfig, handle, 2, unique_id, rank, ctypes.byref(_config()))
        self._wait()

    def send(self, pointer: int, nbytes: int, peer: int, stream: int) -> None:
        """Returns once the kernel is on the stream, so that later work and events come after it."""
        self._call(_library().ncclSend, pointer, nbytes, UINT8, peer, self._handle, stream)
        self._wait()

    def receive(self, pointer: int, nbytes: int, peer: int, stream: int) -> None:
        """Returns once the kernel is on the stream, as `send` does."""
        self._call(_library().ncclRecv, pointer, nbytes, UINT8, peer, self._handle, stream)
        self._wait()

    def check(self) -> None:
        """Raise if the communicator has failed, as it does when the peer exits."""
        self._status()

    def abort(self) -> None:
        """Ends a join or kernels that wait for the peer, and frees the communicator."""
        self._aborted.set()
        with self._lock:
            if self._handle:
                _library().ncclCommAbort(self._handle)
                self._handle.value = None

    def _call(self, function: Any, *arguments: object) -> None:
        with self._lock:
            if self._aborted.is_set():
                raise LinkError("the communicator was aborted")
            _check(function(*arguments))

    def _status(self) -> int:
        status = ctypes.c_int()
        self._call(_library().ncclCommGetAsyncError, self._handle, ctypes.byref(status))
        _check(status.value)
        return status.value

    def _wait(self) -> None:
        interval = FIRST_POLL_S
        while self._status() == IN_PROGRESS:
            self._aborted.wait(interval)
            interval = min(1.5 * interval, LAST_POLL_S)
