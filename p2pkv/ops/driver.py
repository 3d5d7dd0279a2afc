"""Direct calls into CUDA's driver, for what torch and Triton lack or do too slowly for a short transfer."""

import ctypes
import struct
import threading
from functools import cache
from typing import Any

from torch import Tensor

_pointer = ctypes.c_void_p
_PORTABLE_AND_MAPPED = 1 | 2  # the flags of cuMemHostAlloc that let any GPU's kernels reach the memory


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libcuda.so.1")
    library.cuMemcpyAsync.argtypes = _pointer, _pointer, ctypes.c_size_t, _pointer
    library.cuMemHostAlloc.argtypes = _pointer, ctypes.c_size_t, ctypes.c_uint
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
    """The start and the size of the device allocation that contains an address."""
    base = _pointer()
    size = ctypes.c_size_t()
    status = _library().cuMemGetAddressRange_v2(ctypes.byref(base), ctypes.byref(size), _pointer(pointer))
    _check(status, "this is not device memory that can be shared")
    return base.value or 0, size.value


def allocate_pinned(nbytes: int) -> "ctypes.Array[ctypes.c_byte]":
    """Exactly this much pinned host memory, which stays allocated until the process ends."""
    pointer = _pointer()
    status = _library().cuMemHostAlloc(ctypes.byref(pointer), nbytes, _PORTABLE_AND_MAPPED)
    _check(status, f"{nbytes} bytes could not be pinned")
    return (ctypes.c_byte * nbytes).from_address(pointer.value or 0)


class RepeatableCopy:
    """A copy that can be launched again and again. Its tensors are on the device or in pinned host memory."""

    def __init__(self, target: Tensor, source: Tensor) -> None:
        assert target.nbytes == source.nbytes
        self._tensors = target, source  # keeps them alive, so that their addresses stay valid
        self._arguments = target.data_ptr(), source.data_ptr(), source.nbytes

    def launch(self, stream: int) -> None:
        _check(_library().cuMemcpyAsync(*self._arguments, stream), "a copy could not be launched")


class KernelLauncher(threading.local):
    """Launches a kernel that Triton has already compiled and run, without Triton's overhead.

    Any thread may call it, because each thread gets its own argument buffer. `argument_types` has a letter
    for each argument: P for an address and i for a 32-bit integer. Triton must not have specialized the
    kernel on any integer, since it would then have left that argument out.
    """

    # Triton appends addresses of scratch memory to the arguments. They stay null here, and the driver ignores
    # those that the kernel does not take.
    NUM_SCRATCH_ARGUMENTS = 4

    def __init__(self, kernel: Any, argument_types: str) -> None:
        self._kernel = kernel  # keeps its module loaded
        self._function = kernel.function
        self._shared_bytes = kernel.metadata.shared
        self._num_threads = 32 * kernel.metadata.num_warps
        # Each argument gets 8 bytes, and the driver takes an array of pointers to them.
        count = len(argument_types) + self.NUM_SCRATCH_ARGUMENTS
        self._values = (ctypes.c_int64 * count)()
        addresses = [ctypes.addressof(self._values) + 8 * index for index in range(count)]
        self._value_pointers = (_pointer * count)(*addresses)
        self._pack_into = struct.Struct(argument_types.replace("i", "i4x")).pack_into

    def launch(self, grid: tuple[int, int, int], stream: int, *arguments: int) -> None:
        self._pack_into(self._values, 0, *arguments)
        status = _library().cuLaunchKernel(
            self._function,
            *grid,
            self._num_threads,
            1,
            1,
            self._shared_bytes,
            stream,
            self._value_pointers,
            None,
        )
        _check(status, "a kernel could not be launched")


def pause(stream: int, seconds: float) -> None:
    """Delay a stream without using the GPU. The driver's thread calls libc's sleep, which needs no GIL."""
    status = _library().cuLaunchHostFunc(stream, _usleep(), round(1e6 * seconds))
    _check(status, "a pause could not be launched")


def synchronize(stream: int) -> None:
    _check(_library().cuStreamSynchronize(stream), "a copy failed")
