"""Copies between the host and the device that wait for nothing."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """torch keeps the pinned copy until the device has read it."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cpu":
        return tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    pinned.numpy()[...] = array  # torch's own copy would wake every OpenMP thread
    return pinned.to(device, non_blocking=True)


class Readback:
    """Brings all of a step's results, as int32 tensors, to the host. One event follows their copies."""

    def __init__(self, device: torch.device) -> None:
        self._pinned = device.type == "cuda"
        self._event = torch.cuda.Event() if self._pinned else None
        self._host = torch.empty(1024, dtype=torch.int32, pin_memory=self._pinned)
        self._shapes: dict[str, torch.Size] = {}

    def launch(self, tensors: dict[str, Tensor]) -> None:
        self._shapes = {name: tensor.shape for name, tensor in tensors.items()}
        total = sum(tensor.numel() for tensor in tensors.values())
        if total > len(self._host):
            self._host = torch.empty(2 * total, dtype=torch.int32, pin_memory=self._pinned)
        # Joining them on the device would take a kernel that torch picks by their sizes and alignment.
        start = 0
        for tensor in tensors.values():
            stop = start + tensor.numel()
            self._host[start:stop].copy_(tensor.flatten(), non_blocking=True)
            start = stop
        if self._event:
            self._event.record()

    def arrived(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> dict[str, NDArray[np.int32]]:
        if self._event:
            self._event.synchronize()
        arrays, rest = {}, self._host.numpy()
        for name, shape in self._shapes.items():
            arrays[name], rest = rest[: shape.numel()].reshape(shape), rest[shape.numel() :]
        return arrays
