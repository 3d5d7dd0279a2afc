"""Named tensors between processes, as transfers between pools of plain pages."""

import math
import threading
import time
import uuid
from collections import defaultdict, deque
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from p2pkv.protocol.codec import BadFrame, Count, Decoder, Message, encode
from p2pkv.transfer.engine import TICK_S, TransferEngine
from p2pkv.transfer.handles import Incoming, Outgoing, TransferError
from p2pkv.transfer.pool import Span

PAGE_BYTES = 16 << 10
KEY_PREFIX = "tensor:"
DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class _Label(Message):
    name: str
    dtype: str
    shape: list[Count]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def pages(self) -> int:
        return -(-self.nbytes // PAGE_BYTES)


_decode_label = Decoder[_Label](_Label)


class _Arena:
    """A fixed number of pages, lent to one tensor each."""

    def __init__(self, engine: TransferEngine, nbytes: int, on_host: bool = False) -> None:
        self.size = -(-nbytes // PAGE_BYTES)
        self.free = list(range(self.size))
        device, pinned = ("cpu", engine.device.type == "cuda") if on_host else (engine.device, False)
        self.pages = torch.empty(
            max(1, self.size), PAGE_BYTES, dtype=torch.uint8, device=device, pin_memory=pinned
        )
        self._pool = engine.register(self.pages[None, :, None])

    def take(self, pages: int) -> Span:
        return Span(self._pool, [self.free.pop() for _ in range(pages)], 0, pages)

    def index(self, span: Span) -> Tensor:
        return torch.tensor(span.blocks, dtype=torch.int64, device=self.pages.device)


@dataclass(eq=False)
class _Parcel:
    peer: str
    label: _Label
    transfer: Incoming
    arena: _Arena | None = None
    span: Span | None = None
    arrived: bool = False


class TensorExchange:
    """`put` and `get` over an engine, in bounded memory.

    Arrivals fill `receive_bytes` on the engine's device, then `spill_bytes` of host memory (pinned
    beside a GPU). After that senders wait, in the order of their puts, until a `get` makes room.
    """

    def __init__(
        self,
        engine: TransferEngine,
        *,
        send_bytes: int = 256 << 20,
        receive_bytes: int = 256 << 20,
        spill_bytes: int = 256 << 20,
    ) -> None:
        self._engine = engine
        self._outbox = _Arena(engine, send_bytes)
        self._inboxes = _Arena(engine, receive_bytes), _Arena(engine, spill_bytes, on_host=True)
        self._changed = threading.Condition()  # reentrant, as a finished transfer calls back at once
        self._parcels: defaultdict[tuple[str, str], deque[_Parcel]] = defaultdict(deque)
        self._homeless: deque[_Parcel] = deque()
        engine.on_offer(self._on_offer)

    def put(self, peer: str, name: str, tensor: Tensor, timeout: float | None = None) -> None:
        """Send a tensor, and wait until the peer holds it. After a `TimeoutError` it is withdrawn."""
        started = time.monotonic()
        transfer = self.put_async(peer, name, tensor, timeout)
        try:
            transfer.wait(timeout and max(0, started + timeout - time.monotonic()))
        except TimeoutError:
            transfer.cancel("the sender stopped waiting")
            raise TimeoutError(f"{peer} did not take {name!r} within {timeout} s") from None

    def put_async(self, peer: str, name: str, tensor: Tensor, timeout: float | None = None) -> Outgoing:
        """Send a copy of the tensor as it is now. This waits only if `send_bytes` are already under way."""
        label, outbox = _Label(name=name, dtype=str(tensor.dtype), shape=list(tensor.shape)), self._outbox
        if label.pages > outbox.size:
            raise ValueError(f"{name!r} has {label.nbytes} bytes, more than send_bytes")
        with self._changed:
            if not self._changed.wait_for(lambda: len(outbox.free) >= label.pages, timeout):
                raise TimeoutError(f"earlier puts left no room for {name!r} within {timeout} s")
            span = outbox.take(label.pages)
        try:
            padded = outbox.pages.new_zeros(label.pages, PAGE_BYTES)
            padded.view(-1)[: label.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
            outbox.pages[outbox.index(span)] = padded
            transfer = self._engine.offer(peer, KEY_PREFIX + uuid.uuid4().hex, [span], encode(label))
        except BaseException:
            self._release(outbox, span)
            raise
        transfer.done.add_done_callback(lambda _: self._release(outbox, span))
        transfer.seal()
        return transfer

    def get(self, peer: str, name: str, timeout: float | None = None) -> Tensor:
        """The oldest tensor of this name from this peer, on the engine's device."""
        key, deadline = (peer, name), time.monotonic() + (math.inf if timeout is None else timeout)
        with self._changed:
            while not self._arrived(key):
                if peer not in self._engine.peers():
                    raise TransferError(f"{peer!r} is not a peer of {self._engine.name!r}")
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"no tensor {name!r} came from {peer} within {timeout} s")
                self._changed.wait(min(TICK_S, deadline - time.monotonic()))
            parcel = self._parcels[key][0]
            self._unlist(parcel)
        arena, span, label = parcel.arena, parcel.span, parcel.label
        assert arena and span
        data = arena.pages[arena.index(span)].to(self._engine.device)
        if data.is_cuda:
            torch.cuda.current_stream(data.device).synchronize()  # the pages are about to be refilled
        self._release(arena, span)
        return data.view(-1)[: label.nbytes].view(DTYPES[label.dtype]).view(label.shape)

    def held_bytes(self) -> tuple[int, int]:
        """What waits for a `get`, in whole pages: on the device, and spilled to the host."""
        device, host = ((arena.size - len(arena.free)) * PAGE_BYTES for arena in self._inboxes)
        return device, host

    def _arrived(self, key: tuple[str, str]) -> bool:
        return key in self._parcels and self._parcels[key][0].arrived

    def _unlist(self, parcel: _Parcel) -> None:
        key = (parcel.peer, parcel.label.name)
        self._parcels[key].remove(parcel)
        if not self._parcels[key]:
            del self._parcels[key]

    def _on_offer(self, peer: str, key: str) -> None:
        if key.startswith(KEY_PREFIX):
            try:
                transfer = self._engine.expect(peer, key)
            except (TransferError, ValueError):  # the peer was removed, or the offer was reported twice
                return
            transfer.offered.add_done_callback(partial(self._queue, peer, transfer))

    def _queue(self, peer: str, transfer: Incoming, offered: Future[bytes]) -> None:
        try:
            parcel = _Parcel(peer, _decode_label(offered.result()), transfer)
            pages = parcel.label.pages
        except (BadFrame, KeyError, TransferError):
            transfer.cancel("the receiver cannot read the tensor's label")
            return
        with self._changed:
            self._parcels[peer, parcel.label.name].append(parcel)
            self._homeless.append(parcel)
            transfer.done.add_done_callback(lambda _: self._on_done(parcel))
            if pages > max(arena.size for arena in self._inboxes):
                transfer.cancel(f"{parcel.label.nbytes} bytes exceed both receive_bytes and spill_bytes")
            self._house()

    def _on_done(self, parcel: _Parcel) -> None:
        with self._changed:
            parcel.arrived = not parcel.transfer.done.exception()
            if not parcel.arrived:  # the sender has the error, and may put it again
                self._unlist(parcel)
                if parcel in self._homeless:
                    self._homeless.remove(parcel)
                if parcel.arena and parcel.span:
                    parcel.arena.free += parcel.span.blocks
                self._house()
            self._changed.notify_all()

    def _release(self, arena: _Arena, span: Span) -> None:
        with self._changed:
            arena.free += span.blocks
            self._house()
            self._changed.notify_all()

    def _house(self) -> None:
        while self._homeless:
            parcel = self._homeless[0]
            roomy = (each for each in self._inboxes if len(each.free) >= parcel.label.pages)
            parcel.arena = next(roomy, None)
            if parcel.arena is None:
                return
            self._homeless.popleft()
            parcel.span = parcel.arena.take(parcel.label.pages)
            parcel.transfer.accept([parcel.span])
