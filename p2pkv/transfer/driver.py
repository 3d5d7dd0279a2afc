"""The few calls into CUDA's driver that torch lacks, or wraps in more time than a short transfer takes."""

import ctypes
from functools import cache

from torch import Tensor

_pointer = ctypes.c_void_p


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libcuda.so.1")
    library.cuMemcpyAsync.argtypes = _pointer, _pointer, ctypes.c_size_t, _pointer
    library.cuStreamSynchronize.argtypes = (_pointer,)
    return library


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


def synchronize(stream: int) -> None:
    _check(_library().cuStreamSynchronize(stream), "a copy failed")
