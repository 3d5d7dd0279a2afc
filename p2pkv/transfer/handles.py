"""The handles that callers hold on their transfers. They check the arguments, and call the `Peer`."""

import operator
import time
from collections.abc import Sequence
from concurrent.futures import Future

import torch

from p2pkv.transfer.channel.peer_channel import MAX_NOTE_BYTES
from p2pkv.transfer.cuda import Fence, record_fence
from p2pkv.transfer.peer import Peer
from p2pkv.transfer.pool import Span
from p2pkv.transfer.records import IncomingRecord, OutgoingRecord, TransferRecord

POLL_S = 0.003  # about as long as CUDA IPC takes to copy a few GiB
MAX_REASON_LENGTH = 1000


def check_size(what: str, data: bytes) -> None:
    if not isinstance(data, bytes) or len(data) > MAX_NOTE_BYTES:
        raise ValueError(f"a {what} must be bytes, at most {MAX_NOTE_BYTES >> 20} MiB of them")


def check_spans(spans: Sequence[Span], device: torch.device) -> list[Span]:
    """Returns a copy of the list, if an engine on this device can reach every span's pool."""
    for span in spans:
        words = span.pool.words
        if words.device != device and not (device.type == "cuda" and words.is_pinned()):
            raise ValueError(f"a pool on {words.device} is out of reach for an engine on {device}")
    return list(spans)


class _Handle:
    """A handle has no state of its own. Any thread may call it, and only `wait` waits for the peer."""

    def __init__(self, peer: Peer, record: TransferRecord, device: torch.device) -> None:
        self.key = record.key
        #: Gives a receiver the note, or raises `TransferError`. Either way the memory is the caller's again.
        self.done = record.done
        self._peer = peer
        self._record = record
        self._device = device

    def wait(self, timeout: float | None = None) -> bytes:
        """Wait for `done`. After a `TimeoutError` the transfer goes on."""
        if self._record.is_worth_polling:
            started_at = time.monotonic()
            poll_s = POLL_S if timeout is None else min(POLL_S, timeout)
            self._peer.poll(self._record, poll_s)
            if timeout:
                timeout = max(0, started_at + timeout - time.monotonic())
        return self.done.result(timeout)

    def cancel(self, reason: str = "cancelled") -> None:
        """End the transfer on both sides. Its memory is in use until `done`."""
        if not isinstance(reason, str) or not reason:
            raise ValueError("the reason must be a string, and not empty")
        valid_utf8 = reason[:MAX_REASON_LENGTH].encode(errors="replace").decode()
        self._peer.cancel(self._record, valid_utf8)


class Outgoing(_Handle):
    """The sender's handle on a transfer."""

    _record: OutgoingRecord

    def advance(self, stop: int, layers: int | None = None, span: int = 0) -> None:
        """Let the tokens before `stop` leave, in the first `layers` layers or in all of them.

        Their writes may still be queued on the current CUDA stream.
        """
        offered = self._record.spans[span]
        stop = operator.index(stop)
        layers = offered.pool.layers if layers is None else operator.index(layers)
        if stop > offered.stop or not 0 <= layers <= offered.pool.layers:
            raise ValueError(f"token {stop} in layer {layers} is beyond the span")
        self._peer.advance(self._record, span, stop, layers, record_fence(self._device))

    def layers_per_piece(self, tokens: int, span: int = 0) -> int:
        """How many layers of this many tokens are worth a piece. That is the useful step for `advance`."""
        layer_bytes = max(1, tokens) * self._record.spans[span].pool.row_bytes
        return max(1, self._record.stream_bytes // layer_bytes)

    def seal(self, note: bytes = b"") -> None:
        """Let all the rest leave. The receiver gets the note once it has all the data."""
        check_size("note", note)
        self._peer.seal(self._record, note, record_fence(self._device))


class Incoming(_Handle):
    """The receiver's handle on a transfer."""

    _record: IncomingRecord

    def __init__(self, peer: Peer, record: IncomingRecord, device: torch.device) -> None:
        super().__init__(peer, record, device)
        #: Gives the sender's label once the sender has begun, or the error if it never does.
        self.offered = record.offered

    def accept(self, spans: Sequence[Span]) -> None:
        """Name the memory to fill, a span for each of the sender's. One may start later, to skip tokens."""
        spans = check_spans(spans, self._device)
        self._peer.accept(self._record, spans, self._fence_before_writing())

    def withdraw(self) -> Future[bool]:
        """Take the memory back, to `accept` again later. It is free once this future or `done` has ended."""
        return self._peer.withdraw(self._record)

    def _fence_before_writing(self) -> Fence:
        """Work that the caller has queued may still use the memory."""
        return record_fence(self._device)


class IncomingToIdleMemory(Incoming):
    """For a caller whose queued work never touches what it accepts. The data does not wait for that work."""

    def _fence_before_writing(self) -> Fence:
        return None
