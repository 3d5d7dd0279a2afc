"""The few calls into CUDA's driver that torch and Triton lack, or make slower than a short transfer."""

import ctypes
import struct
import threading
from functools import cache
from typing import Any

from torch import Tensor

_pointer = ctypes.c_void_p


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libcuda.so.1")
    library.cuMemcpyAsync.argtypes = _pointer, _pointer, ctypes.c_size_t, _pointer
    library.cuStreamSynchronize.argtypes = (_pointer,)
    library.cuLaunchHostFunc.argtypes = _pointer, _pointer, _pointer
    library.cuLaunchKernel.argtypes = _pointer, *[ctypes.c_uint] * 7, _pointer, _pointer, _pointer
    return library


@cache
def _usleep() -> ctypes.c_void_p:
    return ctypes.cast(ctypes.CDLL(None).usleep, _pointer)


def _check(status: int, failure: str) -> None:
    if status:
        raise RuntimeError(f"{failure} (CUDA driver error {status})")


def allocation(pointer: int) -> tuple[int, int]:
    """The start and size of the allocation around a pointer."""
    base, size = _pointer(), ctypes.c_size_t()
    status = _library().cuMemGetAddressRange_v2(ctypes.byref(base), ctypes.byref(size), _pointer(pointer))
    _check(status, "this is not device memory that can be shared")
    return base.value or 0, size.value


class Mirror:
    """A standing copy between two tensors of one size, on the device or in pinned host memory."""

    def __init__(self, target: Tensor, source: Tensor) -> None:
        assert target.nbytes == source.nbytes
        self._tensors = target, source  # keeps the addresses valid
        self._arguments = target.data_ptr(), source.data_ptr(), source.nbytes

    def launch(self, stream: int) -> None:
        _check(_library().cuMemcpyAsync(*self._arguments, stream), "a copy could not be launched")


class Launcher(threading.local):
    """Launches a kernel that Triton has compiled and run, with each thread's arguments kept apart.

    `kinds` has a letter for each argument: P for an address, i for a 32-bit integer. Triton must not have
    specialized on any integer, since it would then have left that argument out.
    """

    SCRATCH = 4  # Triton appends addresses of scratch memory, which stay null; the driver ignores spare ones

    def __init__(self, kernel: Any, kinds: str) -> None:
        self._kernel = kernel  # keeps its module loaded
        self._function, self._shared = kernel.function, kernel.metadata.shared
        self._threads = 32 * kernel.metadata.num_warps
        count = len(kinds) + self.SCRATCH
        self._values = (ctypes.c_int64 * count)()
        self._places = (_pointer * count)(*(ctypes.addressof(self._values) + 8 * at for at in range(count)))
        self._pack = struct.Struct(kinds.replace("i", "i4x")).pack_into

    def launch(self, grid: tuple[int, int, int], stream: int, *arguments: int) -> None:
        self._pack(self._values, 0, *arguments)
        shape = *grid, self._threads, 1, 1, self._shared
        status = _library().cuLaunchKernel(self._function, *shape, stream, self._places, None)
        _check(status, "a kernel could not be launched")


def pause(stream: int, seconds: float) -> None:
    """Hold a stream back without using the GPU. The driver's thread runs libc's sleep, so it needs no GIL."""
    status = _library().cuLaunchHostFunc(stream, _usleep(), round(1e6 * seconds))
    _check(status, "a pause could not be launched")


def synchronize(stream: int) -> None:
    _check(_library().cuStreamSynchronize(stream), "a copy failed")
