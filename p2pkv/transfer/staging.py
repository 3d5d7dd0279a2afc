"""The buffers that pieces are gathered into and scattered from. All the links of an engine share them.

Waiting for a buffer cannot deadlock, because sends and receives have separate pools. A receive takes a buffer
only for a piece that its sender has already gathered, so it ends without any other buffer. A send's buffer is
free at the latest when its receive has ended.
"""

import threading
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

# NCCL uses buffers on the device, and so does CUDA IPC for a pool in host memory. TCP uses host buffers.
DEVICE_BUFFER_BYTES = 128 << 20
NUM_DEVICE_BUFFERS = 6  # for each direction
HOST_BUFFER_BYTES = 16 << 20
NUM_HOST_BUFFERS = 8

MAX_STAGING_BYTES = 2 * NUM_DEVICE_BUFFERS * DEVICE_BUFFER_BYTES  # of device memory, for one engine

# These two keep a frozen peer, or a few, from holding every buffer.
MAX_BUFFERS_PER_LINK = 3
NUM_RESERVED_BUFFERS = 2  # for links that hold none

# A frozen peer's buffers are back after one transfer timeout. Those of an abort that hangs never are.
MAX_WAIT_IN_TIMEOUTS = 6


class StagingError(Exception):
    """A link's wait for a buffer has ended without one."""


def _allocate_on_device(device: torch.device) -> Tensor:
    buffer = torch.empty(DEVICE_BUFFER_BYTES // 4, dtype=torch.int32, device=device)
    if device.type == "cuda":
        # torch reuses a freed tensor's memory at once, and trusts that the next user runs on the same stream.
        # This buffer will serve other streams, so any work that is still queued for the memory must end.
        torch.cuda.current_stream(device).synchronize()
    return buffer


def _allocate_on_host(device: torch.device) -> Tensor:
    is_pinned = device.type == "cuda"  # the copy kernels can then reach it directly
    return torch.empty(HOST_BUFFER_BYTES // 4, dtype=torch.int32, pin_memory=is_pinned)


class StagingPool:
    """Owns a bounded number of equal buffers, which it allocates when first needed. It is thread-safe.

    Links that hold no buffer are served first, in the order of their asking. No work is queued for an idle
    buffer on any stream, so the next link may use it on a stream of its own.
    """

    def __init__(self, num_buffers: int, allocate: Callable[[], Tensor]) -> None:
        self._allocate = allocate
        self._changed = threading.Condition()
        self._num_free = num_buffers  # idle, or not yet allocated
        self._idle: list[Tensor] = []
        self._held: dict[object, list[Tensor]] = {}  # by link, oldest first
        self._waiting: list[object] = []
        self._interrupted: set[object] = set()

    @classmethod
    def on_device(cls, device: torch.device) -> "StagingPool":
        return cls(NUM_DEVICE_BUFFERS, partial(_allocate_on_device, device))

    @classmethod
    def on_host(cls, device: torch.device) -> "StagingPool":
        return cls(NUM_HOST_BUFFERS, partial(_allocate_on_host, device))

    def acquire(self, link: object, wait_s: float) -> Tensor | None:
        """A buffer, or None if there is none for this link in time. Only the link's thread may call this."""
        with self._changed:
            self._waiting.append(link)
            has_turn = self._changed.wait_for(
                lambda: link in self._interrupted or self._may_take(link), wait_s
            )
            self._waiting.remove(link)
            self._changed.notify_all()
            if link in self._interrupted:
                raise StagingError("closed")
            if not has_turn:
                return None
            self._num_free -= 1
            buffer = self._idle.pop() if self._idle else None

        if buffer is None:
            buffer = self._allocate_or_give_back()
        with self._changed:
            self._held.setdefault(link, []).append(buffer)
        return buffer

    def release_oldest(self, link: object) -> None:
        """Nothing may read or write the link's oldest buffer any more."""
        with self._changed:
            self._give_back([self._held[link].pop(0)])

    def is_starved(self, link: object) -> bool:
        """Whether the link is waiting for a buffer that only another link can free."""
        with self._changed:
            return link in self._waiting and not self._held.get(link)

    def interrupt(self, link: object) -> None:
        """End the link's wait, and refuse it from now on. It keeps what it holds."""
        with self._changed:
            self._interrupted.add(link)
            self._changed.notify_all()

    def forget(self, link: object) -> None:
        """The link has ended. Neither its streams, nor its transport, nor its peer uses its buffers."""
        with self._changed:
            self._interrupted.discard(link)
            self._give_back(self._held.pop(link, []))

    def free_idle_buffers(self) -> None:
        with self._changed:
            self._idle.clear()

    def _may_take(self, link: object) -> bool:
        starved = [each for each in self._waiting if not self._held.get(each)]
        if link in starved:
            return self._num_free > starved.index(link)
        is_below_limit = len(self._held[link]) < MAX_BUFFERS_PER_LINK
        return is_below_limit and self._num_free > len(starved) + NUM_RESERVED_BUFFERS

    def _allocate_or_give_back(self) -> Tensor:
        """This runs without the lock, because the engine's thread must not wait for CUDA."""
        try:
            return self._allocate()
        except Exception:
            with self._changed:
                self._num_free += 1
                self._changed.notify_all()
            raise

    def _give_back(self, buffers: list[Tensor]) -> None:
        self._idle += buffers
        self._num_free += len(buffers)
        self._changed.notify_all()
