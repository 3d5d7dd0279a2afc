"""Named tensors between processes. Each is sent as a transfer between two pools of plain pages."""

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
from p2pkv.transfer.engine import TransferEngine
from p2pkv.transfer.handles import Incoming, Outgoing
from p2pkv.transfer.pool import Span
from p2pkv.transfer.records import TransferError

PAGE_BYTES = 16 << 10
KEY_PREFIX = "tensor:"
PEER_CHECK_S = 0.25  # how often a waiting `get` checks that its peer has not been removed
DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def _num_pages(nbytes: int) -> int:
    return (nbytes + PAGE_BYTES - 1) // PAGE_BYTES


class _Label(Message):
    """Describes a tensor to its receiver, as the label of the offer."""

    name: str
    dtype: str
    shape: list[Count]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def num_pages(self) -> int:
        return _num_pages(self.nbytes)


_decode_label = Decoder[_Label](_Label)


class _PageBuffer:
    """Owns a fixed number of pages and their free list. Allocating and freeing need the exchange's lock.

    To the engine it is a pool of one layer, in which a page is a block of one row.
    """

    def __init__(self, engine: TransferEngine, nbytes: int, on_host: bool = False) -> None:
        self.num_pages = _num_pages(nbytes)
        self.pages = torch.empty(
            max(1, self.num_pages),
            PAGE_BYTES,
            dtype=torch.uint8,
            device="cpu" if on_host else engine.device,
            pin_memory=on_host and engine.device.type == "cuda",
        )
        self._free_pages = list(range(self.num_pages))
        self._pool = engine.register(self.pages[None, :, None])

    @property
    def num_free(self) -> int:
        return len(self._free_pages)

    @property
    def used_bytes(self) -> int:
        return (self.num_pages - self.num_free) * PAGE_BYTES

    def allocate(self, num_pages: int) -> Span:
        return Span(self._pool, [self._free_pages.pop() for _ in range(num_pages)], 0, num_pages)

    def free(self, span: Span) -> None:
        self._free_pages += span.blocks

    def page_indices(self, span: Span) -> Tensor:
        return torch.tensor(span.blocks, dtype=torch.int64, device=self.pages.device)


@dataclass(eq=False)
class _IncomingTensor:
    peer: str
    label: _Label
    transfer: Incoming
    buffer: _PageBuffer | None = None  # with `span`, once there is room for it
    span: Span | None = None
    has_arrived: bool = False


class TensorExchange:
    """Sends and receives named tensors over an engine, in bounded memory. Any thread may call it.

    It owns three buffers. A tensor is copied into `send_bytes` to be sent. Arrivals fill `receive_bytes` on
    the engine's device, and then `spill_bytes` of host memory, which is pinned if the device is a GPU. After
    that, senders wait in the order of their puts until a `get` makes room.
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
        self._send_buffer = _PageBuffer(engine, send_bytes)
        self._receive_buffer = _PageBuffer(engine, receive_bytes)
        self._spill_buffer = _PageBuffer(engine, spill_bytes, on_host=True)
        # Its lock guards all of the state. It must be reentrant, since an ended transfer calls back at once.
        self._changed = threading.Condition()
        # By peer and name, oldest first.
        self._incoming: defaultdict[tuple[str, str], deque[_IncomingTensor]] = defaultdict(deque)
        self._waiting_for_room: deque[_IncomingTensor] = deque()
        engine.on_offer(self._on_offer)

    def put(self, peer: str, name: str, tensor: Tensor, timeout: float | None = None) -> None:
        """Send a tensor, and wait until the peer holds it. After a `TimeoutError` it is cancelled."""
        started_at = time.monotonic()
        transfer = self.put_async(peer, name, tensor, timeout)
        remaining_s = None if timeout is None else max(0, started_at + timeout - time.monotonic())
        try:
            transfer.wait(remaining_s)
        except TimeoutError:
            transfer.cancel("the sender stopped waiting")
            raise TimeoutError(f"{peer} did not take {name!r} within {timeout} s") from None

    def put_async(self, peer: str, name: str, tensor: Tensor, timeout: float | None = None) -> Outgoing:
        """Send a copy of the tensor as it is now. This waits only if earlier puts fill `send_bytes`."""
        label = _Label(name=name, dtype=str(tensor.dtype), shape=list(tensor.shape))
        buffer = self._send_buffer
        if label.num_pages > buffer.num_pages:
            raise ValueError(f"{name!r} has {label.nbytes} bytes, more than send_bytes")
        with self._changed:
            if not self._changed.wait_for(lambda: buffer.num_free >= label.num_pages, timeout):
                raise TimeoutError(f"earlier puts left no room for {name!r} within {timeout} s")
            span = buffer.allocate(label.num_pages)
        try:
            pages = buffer.pages.new_zeros(label.num_pages, PAGE_BYTES)
            _as_tensor(pages, label).copy_(tensor.detach())
            buffer.pages[buffer.page_indices(span)] = pages
            transfer = self._engine.offer(peer, KEY_PREFIX + uuid.uuid4().hex, [span], encode(label))
        except BaseException:
            self._free(buffer, span)
            raise
        transfer.done.add_done_callback(lambda _: self._free(buffer, span))
        transfer.seal()
        return transfer

    def get(self, peer: str, name: str, timeout: float | None = None) -> Tensor:
        """The oldest tensor of this name from this peer, on the engine's device."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        with self._changed:
            while (incoming := self._oldest_if_arrived(peer, name)) is None:
                if peer not in self._engine.peers():
                    raise TransferError(f"{peer!r} is not a peer of {self._engine.name!r}")
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"no tensor {name!r} came from {peer} within {timeout} s")
                self._changed.wait(min(PEER_CHECK_S, deadline - time.monotonic()))
            self._forget(incoming)
        buffer = incoming.buffer
        assert buffer
        assert incoming.span
        pages = buffer.pages[buffer.page_indices(incoming.span)].to(self._engine.device)
        if pages.is_cuda:
            torch.cuda.current_stream(pages.device).synchronize()  # the buffer is about to be refilled
        self._free(buffer, incoming.span)
        return _as_tensor(pages, incoming.label)

    def held_bytes(self) -> tuple[int, int]:
        """The bytes that wait for a `get`, in whole pages: on the device, and spilled to the host."""
        return self._receive_buffer.used_bytes, self._spill_buffer.used_bytes

    def _oldest_if_arrived(self, peer: str, name: str) -> _IncomingTensor | None:
        queue = self._incoming.get((peer, name))
        return queue[0] if queue and queue[0].has_arrived else None

    def _forget(self, incoming: _IncomingTensor) -> None:
        key = (incoming.peer, incoming.label.name)
        self._incoming[key].remove(incoming)
        if not self._incoming[key]:
            del self._incoming[key]

    def _free(self, buffer: _PageBuffer, span: Span) -> None:
        with self._changed:
            buffer.free(span)
            self._accept_what_fits()
            self._changed.notify_all()

    def _accept_what_fits(self) -> None:
        while self._waiting_for_room:
            incoming = self._waiting_for_room[0]
            num_pages = incoming.label.num_pages
            if self._receive_buffer.num_free >= num_pages:
                incoming.buffer = self._receive_buffer
            elif self._spill_buffer.num_free >= num_pages:
                incoming.buffer = self._spill_buffer
            else:
                return
            self._waiting_for_room.popleft()
            incoming.span = incoming.buffer.allocate(num_pages)
            incoming.transfer.accept([incoming.span])

    # The engine's callbacks.

    def _on_offer(self, peer: str, key: str) -> None:
        if not key.startswith(KEY_PREFIX):
            return
        try:
            transfer = self._engine.expect(peer, key)
        except (TransferError, ValueError):  # the peer was removed, or the offer was reported twice
            return
        transfer.offered.add_done_callback(partial(self._on_label, peer, transfer))

    def _on_label(self, peer: str, transfer: Incoming, offered: Future[bytes]) -> None:
        try:
            label = _decode_label(offered.result())
            num_pages = label.num_pages  # this raises KeyError for an unknown dtype
        except (BadFrame, KeyError, TransferError):
            transfer.cancel("the receiver cannot read the tensor's label")
            return
        incoming = _IncomingTensor(peer, label, transfer)
        with self._changed:
            self._incoming[peer, label.name].append(incoming)
            self._waiting_for_room.append(incoming)
            transfer.done.add_done_callback(lambda _: self._on_done(incoming))
            if num_pages > max(self._receive_buffer.num_pages, self._spill_buffer.num_pages):
                transfer.cancel(f"{label.nbytes} bytes exceed both receive_bytes and spill_bytes")
            self._accept_what_fits()

    def _on_done(self, incoming: _IncomingTensor) -> None:
        with self._changed:
            incoming.has_arrived = not incoming.transfer.done.exception()
            if not incoming.has_arrived:  # the sender gets the error, and may put the tensor again
                self._forget(incoming)
                if incoming in self._waiting_for_room:
                    self._waiting_for_room.remove(incoming)
                if incoming.buffer and incoming.span:
                    incoming.buffer.free(incoming.span)
                self._accept_what_fits()
            self._changed.notify_all()


def _as_tensor(pages: Tensor, label: _Label) -> Tensor:
    """A view of the tensor that lies at the start of these pages."""
    return pages.view(-1)[: label.nbytes].view(DTYPES[label.dtype]).view(label.shape)
