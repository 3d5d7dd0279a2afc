"""Copies between the host and the device that never block the step loop."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from p2pkv.scheduling.runner_io import BlockTable, new_block_table

HostArrays = dict[str, NDArray[np.int32]]


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy an array through pinned memory, which torch keeps until the device has read it."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cpu":
        return tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    pinned.numpy()[...] = array  # torch's own copy would wake every OpenMP thread
    return pinned.to(device, non_blocking=True)


class InputArray:
    """One int32 array of an `InputBuffer`. It may be used once that is allocated."""

    def __init__(self, start: int, shape: tuple[int, ...]) -> None:
        self._place = slice(start, start + math.prod(shape))
        self._shape = shape

    def bind(self, device_buffer: Tensor, host_buffers: list[Tensor]) -> None:
        self.on_device = device_buffer[self._place].view(self._shape)
        # `on_host` is what the next upload will send.
        self.on_host, self._spare = (each[self._place].view(self._shape).numpy() for each in host_buffers)

    def swap(self) -> None:
        self.on_host, self._spare = self._spare, self.on_host

    def write(self, rows: Sequence[Any] | NDArray[np.int32]) -> None:
        """Fill its first rows."""
        if len(rows):
            self.on_host[: len(rows)] = rows


class InputBuffer:
    """A step's inputs, as arrays at fixed addresses, so that CUDA graphs can read them.

    One copy uploads them all. Where workers share a GPU, each further copy can cost a time slice of 2 ms.
    The host has two buffers, because a step's inputs are written while the last upload may still be queued.
    """

    def __init__(self) -> None:
        self._arrays: list[InputArray] = []
        self._size = 0
        self._table_entries = new_block_table([])

    def add_array(self, *shape: int) -> InputArray:
        array = InputArray(self._size, shape)
        self._arrays.append(array)
        # Triton compiles again for a pointer that is not 16-byte aligned.
        self._size += -(-math.prod(shape) // 4) * 4
        return array

    def allocate(self, max_table_entries: int, device: torch.device) -> None:
        """The block tables of all cache groups come last, so that only their used part need be sent."""
        self._tables_start = self._size
        self.block_tables = self.add_array(max_table_entries)
        self._device_buffer = torch.zeros(self._size, dtype=torch.int32, device=device)
        is_cuda = device.type == "cuda"
        self._host_buffers = [
            torch.zeros(self._size, dtype=torch.int32, pin_memory=is_cuda) for _ in range(2)
        ]
        for array in self._arrays:
            array.bind(self._device_buffer, self._host_buffers)

    def add_block_table(self, block_table: BlockTable) -> int:
        """Returns where it will start in `block_tables`."""
        start = len(self._table_entries)
        self._table_entries += block_table
        return start

    def upload(self) -> None:
        """Launch the copy, and turn to the other host buffer."""
        self.block_tables.write(np.frombuffer(self._table_entries, np.int32))
        end = self._tables_start + len(self._table_entries)
        self._device_buffer[:end].copy_(self._host_buffers[0][:end], non_blocking=True)
        self._table_entries = new_block_table([])
        self._host_buffers.reverse()
        for array in self._arrays:
            array.swap()


class Readback:
    """Brings all of a step's results to the host, as int32 arrays, behind one CUDA event."""

    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self._event = torch.cuda.Event() if self._is_cuda else None
        self._buffer = torch.empty(1024, dtype=torch.int32, pin_memory=self._is_cuda)
        self._shapes: dict[str, torch.Size] = {}

    def launch(self, tensors: dict[str, Tensor]) -> None:
        self._shapes = {name: tensor.shape for name, tensor in tensors.items()}
        total = sum(tensor.numel() for tensor in tensors.values())
        if total > len(self._buffer):
            self._buffer = torch.empty(2 * total, dtype=torch.int32, pin_memory=self._is_cuda)
        # Each is copied by itself. To join them first, torch would pick a kernel by their sizes and
        # alignment, and that kernel might not be loaded yet.
        start = 0
        for tensor in tensors.values():
            stop = start + tensor.numel()
            self._buffer[start:stop].copy_(tensor.flatten(), non_blocking=True)
            start = stop
        if self._event:
            self._event.record()

    def is_ready(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> HostArrays:
        if self._event:
            self._event.synchronize()
        buffer = self._buffer.numpy()
        arrays = {}
        start = 0
        for name, shape in self._shapes.items():
            stop = start + shape.numel()
            arrays[name] = buffer[start:stop].reshape(shape)
            start = stop
        return arrays
