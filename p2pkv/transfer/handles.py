"""The handles that callers hold on their transfers. No method waits for the peer, except `wait`."""

import operator
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch

from p2pkv.protocol.receiver import Receiver
from p2pkv.protocol.sender import Sender
from p2pkv.protocol.transfers import Ended, Transfers
from p2pkv.transfer.cuda import Fence, fence
from p2pkv.transfer.pool import Span

Turn = Callable[[], AbstractContextManager[None]]  # takes the engine's lock, and acts on the result
T = TypeVar("T")

MAX_NOTE_BYTES = 16 << 20
POLL_S = 0.003  # as long as it takes CUDA IPC to move a few GiB


class TransferError(Exception):
    """A transfer failed or was cancelled. Its memory is free again, and holds nothing to rely on."""


def promise(_: type[T]) -> Future[T]:
    """A future that only we can end."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    return future


def check_size(what: str, data: bytes) -> None:
    if not isinstance(data, bytes) or len(data) > MAX_NOTE_BYTES:
        raise ValueError(f"a {what} must be bytes, at most {MAX_NOTE_BYTES >> 20} MiB of them")


def check_spans(spans: Sequence[Span], device: torch.device) -> list[Span]:
    for span in spans:
        words = span.pool.words
        if words.device != device and not (device.type == "cuda" and words.is_pinned()):
            raise ValueError(f"a pool on {words.device} is out of reach for an engine on {device}")
    return list(spans)


class _Handle:
    def __init__(self, key: str, machine: Transfers[Any, Any], turn: Turn, device: torch.device) -> None:
        self.key = key
        #: Gives a receiver the note, or raises `TransferError`. Either way the memory is the caller's again.
        self.done = promise(bytes)
        self._machine, self._turn, self._device = machine, turn, device
        self._spans: list[Span] = []
        # Cleared within the turn that ends the transfer. A restarted peer may then use its key for another.
        self._current = True
        self._poll: Callable[[Callable[[], bool], float], None] | None = None

    def wait(self, timeout: float | None = None) -> bytes:
        """Wait for `done`. After a `TimeoutError` the transfer goes on."""
        if self._poll:
            started = time.monotonic()
            self._poll(lambda: self._current, POLL_S if timeout is None else min(POLL_S, timeout))
            timeout = timeout and max(0, started + timeout - time.monotonic())
        return self.done.result(timeout)

    def cancel(self, reason: str = "cancelled") -> None:
        """End the transfer on both sides. Its memory is in use until `done`."""
        if not isinstance(reason, str) or not reason:
            raise ValueError("the reason must be a string, and not empty")
        with self._turn():
            if self._current:
                self._machine.cancel(self.key, reason[:1000].encode(errors="replace").decode())


def conclude(handle: _Handle, ended: Ended) -> None:
    if ended.error is None:
        handle.done.set_result(ended.note)
    else:
        handle.done.set_exception(TransferError(ended.error))


class Outgoing(_Handle):
    _machine: Sender[Fence]
    _stream_bytes = 0

    def advance(self, stop: int, layers: int | None = None, span: int = 0) -> None:
        """Let the tokens before `stop` leave, in the first `layers` layers or in all.

        Their writes may still be queued on the current CUDA stream.
        """
        whole = self._spans[span]
        stop, layers = operator.index(stop), whole.pool.layers if layers is None else operator.index(layers)
        if stop > whole.stop or not 0 <= layers <= whole.pool.layers:
            raise ValueError(f"token {stop} in layer {layers} is beyond the span")
        written = fence(self._device)
        with self._turn():
            if self._current:
                self._machine.advance(self.key, span, stop, layers, written)

    def layers_per_piece(self, tokens: int, span: int = 0) -> int:
        """How many layers of this many tokens make a worthwhile message: the useful step for `advance`."""
        return max(1, self._stream_bytes // (max(1, tokens) * self._spans[span].pool.row_bytes))

    def seal(self, note: bytes = b"") -> None:
        """Let all the rest leave. The receiver gets the note once it has all the data."""
        check_size("note", note)
        written = fence(self._device)
        with self._turn():
            if self._current:
                self._machine.seal(self.key, note, written)


class Incoming(_Handle):
    _machine: Receiver

    def __init__(self, key: str, machine: Receiver, turn: Turn, device: torch.device) -> None:
        super().__init__(key, machine, turn, device)
        #: Gives the sender's label once it holds the data's memory, or the error if it never does.
        self.offered = promise(bytes)
        self._offer_seen = False
        self._withdrawn = promise(bool)
        self._free: Fence = None

    def accept(self, spans: Sequence[Span]) -> None:
        """Name the memory to fill, a span for each of the sender's. One may start later, to skip tokens."""
        spans, free = check_spans(spans, self._device), fence(self._device)
        with self._turn():
            if self._current:
                self._machine.accept(self.key, [span.segment() for span in spans])
                self._spans, self._free = spans, free

    def withdraw(self) -> Future[bool]:
        """Take the memory back, to `accept` again later. It is free at this future's end or at `done`."""
        with self._turn():
            self._withdrawn = withdrawn = promise(bool)
            if self._current:
                self._machine.withdraw(self.key)
        return withdrawn
