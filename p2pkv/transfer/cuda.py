"""What the engine needs from CUDA besides kernels: a matching CuPy, fences, threads and streams."""

import importlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Any

import torch

from p2pkv.protocol.errors import SetupError

# A fence passes once some work on a stream is done. None stands for one that has passed already.
Fence = torch.cuda.Event | None

_CUDA_MAJOR_BY_CUPY_BUILD = {"cupy-cuda12x": "12", "cupy-cuda13x": "13"}
_cupy_import_lock = threading.Lock()


def import_cupy(module: str = "cupy") -> Any:
    """Links open on threads of their own, and CuPy's import fails if two threads enter it at once."""
    with _cupy_import_lock:
        return importlib.import_module(module)


def installed_cupy() -> list[str]:
    """The names of the CuPy distributions that are installed."""
    found = []
    for name in ("cupy", *_CUDA_MAJOR_BY_CUPY_BUILD):
        try:
            metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
        found.append(name)
    return found


def check_cupy(installed: list[str], torch_cuda: str) -> None:
    """CuPy loads the NCCL library that comes with torch, so both must be built for one CUDA release."""
    major, _, _ = torch_cuda.partition(".")
    for name in installed:
        if _CUDA_MAJOR_BY_CUPY_BUILD.get(name, major) != major:
            raise SetupError(
                f"torch is built for CUDA {torch_cuda}, but {name} is installed. "
                f"Uninstall it, and install cupy-cuda{major}x."
            )


def record_fence(device: torch.device) -> Fence:
    """A fence behind the work that is now queued on the caller's stream.

    An idle stream gets no event. Recording one is GPU work, and on a shared GPU it would take a time slice
    from the receiver.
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
        # A thread has no CUDA context until its first real call.
        torch.accelerator.current_stream(device.index).query()
        yield


def spawn(target: Callable[[], None], device: torch.device, name: str) -> threading.Thread:
    """Start a daemon thread that may call CUDA's driver for the device."""
    thread = threading.Thread(target=on_device(device)(target), name=name, daemon=True)
    thread.start()
    return thread


class StreamPool:
    """Owns the idle streams of an engine's links, which have priority over the model's. It is thread-safe.

    torch makes 32 streams for each priority and then hands out the same ones again, and it caches freed
    memory for each stream. So a closed link's streams are reused. Otherwise two live links could come to
    share a stream, and each reopened link would leave cached memory behind.

    Beyond 32, links share their copy streams, which only makes one copy wait for another. NCCL's kernels wait
    for the peer, so links that shared a stream for them could deadlock.
    """

    COPY_PRIORITY = -1
    NCCL_PRIORITY = -2
    MAX_NCCL_STREAMS = 32

    def __init__(self, device: torch.device) -> None:
        self.has_served_nccl = False  # a stuck NCCL call can hold up any stream in its hardware queue
        self._device = device
        self._idle_by_priority: defaultdict[int, list[torch.cuda.Stream]] = defaultdict(list)
        self._nccl_slots = threading.Semaphore(self.MAX_NCCL_STREAMS)

    def acquire(self, priority: int) -> torch.cuda.Stream:
        if priority == self.NCCL_PRIORITY:
            if not self._nccl_slots.acquire(blocking=False):
                raise RuntimeError(f"an engine can have only {self.MAX_NCCL_STREAMS} NCCL links at a time")
            self.has_served_nccl = True
        try:
            return self._idle_by_priority[priority].pop()
        except IndexError:
            return torch.cuda.Stream(self._device, priority=priority)

    def release(self, stream: torch.cuda.Stream, priority: int) -> None:
        stream.synchronize()
        self._idle_by_priority[priority].append(stream)
        if priority == self.NCCL_PRIORITY:
            self._nccl_slots.release()
