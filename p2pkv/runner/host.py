"""Copies between the host and the device that never block the step loop."""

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


class InputBuffer:
    """A step's inputs, as named int32 arrays at fixed addresses, so that CUDA graphs can read them.

    One copy uploads them all. Where workers share a GPU, each further copy can cost a time slice of 2 ms.
    The host has two buffers, because a step's inputs are written while the last upload may still be queued.
    """

    def __init__(self, sizes: dict[str, int], max_table_entries: int, device: torch.device) -> None:
        """The block tables of all cache groups come last, so that only their used part need be sent."""
        slices = {}
        end = 0
        for name, size in (*sizes.items(), ("block_tables", max_table_entries)):
            slices[name] = slice(end, end + size)
            end += -(-size // 4) * 4  # Triton compiles again for a pointer that is not 16-byte aligned
        self._tables_start = slices["block_tables"].start
        self._device_buffer = torch.zeros(end, dtype=torch.int32, device=device)
        self.on_device = {name: self._device_buffer[each] for name, each in slices.items()}
        is_cuda = device.type == "cuda"
        self._host_buffers = [torch.zeros(end, dtype=torch.int32, pin_memory=is_cuda) for _ in range(2)]
        self._host_arrays = [
            {name: buffer.numpy()[each] for name, each in slices.items()} for buffer in self._host_buffers
        ]
        self._current = 0
        self._table_entries = new_block_table([])

    @property
    def on_host(self) -> HostArrays:
        """The arrays that the next upload will send."""
        return self._host_arrays[self._current]

    def add_block_table(self, block_table: BlockTable) -> int:
        """Returns where it will start in the array `block_tables`."""
        start = len(self._table_entries)
        self._table_entries += block_table
        return start

    def upload(self) -> None:
        """Launch the copy, and turn to the other host buffer."""
        num_entries = len(self._table_entries)
        self.on_host["block_tables"][:num_entries] = np.frombuffer(self._table_entries, np.int32)
        end = self._tables_start + num_entries
        self._device_buffer[:end].copy_(self._host_buffers[self._current][:end], non_blocking=True)
        self._table_entries = new_block_table([])
        self._current = 1 - self._current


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
