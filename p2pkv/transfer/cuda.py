"""What the engine needs from CUDA besides kernels: a matching CuPy, fences, threads and streams."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata

import torch

from p2pkv.protocol.errors import SetupError

Fence = torch.cuda.Event | None

_CUPY_BUILDS = {"cupy-cuda12x": "12", "cupy-cuda13x": "13"}


def installed_cupy() -> list[str]:
    found = []
    for name in ("cupy", *_CUPY_BUILDS):
        try:
            metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
        found.append(name)
    return found


def check_cupy(installed: list[str], torch_cuda: str) -> None:
    """CuPy drives the NCCL library that torch brings, so both must be built for one CUDA release."""
    major = torch_cuda.partition(".")[0]
    wrong = [name for name in installed if _CUPY_BUILDS.get(name, major) != major]
    if wrong:
        raise SetupError(
            f"torch is built for CUDA {torch_cuda}, but {wrong[0]} is installed. "
            f"Uninstall it, and install cupy-cuda{major}x."
        )


def fence(device: torch.device) -> Fence:
    """Passes once the work now queued on the caller's stream is done. None if there is none.

    Recording an event is GPU work, and on a shared GPU it would take the turn from the receiver.
    """
    if device.type != "cuda" or torch.accelerator.current_stream(device.index).query():
        return None
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(device.index))
    return event


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Within it, this thread may call CUDA's driver for the device."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device):
        torch.accelerator.current_stream(device.index).query()  # a thread's first real call gets its context
        yield


def spawn(target: Callable[[], None], device: torch.device, name: str) -> threading.Thread:
    thread = threading.Thread(target=on_device(device)(target), name=name, daemon=True)
    thread.start()
    return thread


class Streams:
    """Lends streams that outrank the model's.

    torch hands out 32 streams per priority and then repeats them, and it caches freed memory per
    stream. Taking streams back keeps live links apart, and keeps reopened ones from leaking.
    """

    COPY, WIRE = -1, -2

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.had_wire = False  # a stuck NCCL call can hold up any stream that shares its hardware queue
        self._idle: defaultdict[int, list[torch.cuda.Stream]] = defaultdict(list)

    def take(self, priority: int) -> torch.cuda.Stream:
        self.had_wire |= priority == self.WIRE
        try:
            return self._idle[priority].pop()
        except IndexError:
            return torch.cuda.Stream(self._device, priority=priority)

    def give_back(self, stream: torch.cuda.Stream, priority: int) -> None:
        stream.synchronize()
        self._idle[priority].append(stream)
