"""The receiver's side of an exchange: the puts that wait for a `get`, and the failures of others."""

import hashlib
import threading
import uuid
from collections import defaultdict, deque
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from p2pkv.protocol.codec import BadFrame
from p2pkv.transfer.engine import TransferEngine
from p2pkv.transfer.handles import Incoming
from p2pkv.transfer.pool import Span
from p2pkv.transfer.records import TransferError
from p2pkv.transfer.state.table import MAX_TRANSFERS
from p2pkv.transfer.tensors.label import Label, decode_label
from p2pkv.transfer.tensors.pages import PageBuffer, pages_for

BUFFERED_PREFIX = "tensor:"  # the put's transfer offers the tensor's pages
STREAMED_PREFIX = "tensor-stream:"  # it offers nothing


def put_key(name: str, is_buffered: bool) -> str:
    """A key has a digest of the name, because a put that fails at once never delivers its label."""
    prefix = BUFFERED_PREFIX if is_buffered else STREAMED_PREFIX
    return f"{prefix}{_digest(name)}:{uuid.uuid4().hex}"


def _digest(name: str) -> str:
    if not isinstance(name, str):
        raise ValueError(f"a name must be a string, not {name!r}")
    return hashlib.sha256(name.encode()).hexdigest()


class Address(NamedTuple):
    peer: str
    digest: str

    @classmethod
    def of(cls, peer: str, name: str) -> "Address":
        return cls(peer, _digest(name))


class Failure(NamedTuple):
    reason: str
    is_buffered: bool


@dataclass(eq=False)
class IncomingPut:
    address: Address
    label: Label
    transfer: Incoming
    is_buffered: bool  # at the sender
    num_pages: int
    is_ready: bool = False  # it has arrived in a buffer, or it must be streamed
    is_taken: bool = False
    buffer: PageBuffer | None = None  # with `span`, once there is room for it
    span: Span | None = None


class Inbox:
    """Owns the receive and spill buffers, and the puts that no `get` has taken.

    The public methods need the lock of `changed`, which is notified when a `get` may be able to go on.
    """

    def __init__(self, engine: TransferEngine, receive_bytes: int, spill_bytes: int) -> None:
        self.changed = threading.Condition()  # it must be reentrant: an ended transfer calls back at once
        self.receive_buffer = PageBuffer(engine, receive_bytes)
        self.spill_buffer = PageBuffer(engine, spill_bytes, on_host=True)
        self._engine = engine
        self._puts: defaultdict[Address, deque[IncomingPut]] = defaultdict(deque)  # oldest first
        self._waiting_for_room: deque[IncomingPut] = deque()
        self._failures: dict[Address, Failure] = {}  # of each address's latest put, until a `get` reports it
        engine.on_offer(self._on_offer)

    def oldest(self, address: Address) -> IncomingPut | None:
        queue = self._puts.get(address)
        return queue[0] if queue else None

    def take(self, put: IncomingPut) -> None:
        """Remove a put. If it has pages, the caller must `free` them."""
        put.is_taken = True
        self._puts[put.address].remove(put)
        if not self._puts[put.address]:
            del self._puts[put.address]
        self.changed.notify_all()

    def take_failure(self, address: Address) -> Failure | None:
        return self._failures.pop(address, None)

    def free(self, put: IncomingPut) -> None:
        if put.buffer and put.span:
            put.buffer.free(put.span)
        self._accept_what_fits()

    def _accept_what_fits(self) -> None:
        while self._waiting_for_room:
            put = self._waiting_for_room[0]
            if self.receive_buffer.num_free >= put.num_pages:
                put.buffer = self.receive_buffer
            elif self.spill_buffer.num_free >= put.num_pages:
                put.buffer = self.spill_buffer
            else:
                return
            self._waiting_for_room.popleft()
            put.span = put.buffer.allocate(put.num_pages)
            put.transfer.accept([put.span])

    def _record_failure(self, address: Address, failure: Failure) -> None:
        with self.changed:
            self._failures[address] = failure
            if len(self._failures) > MAX_TRANSFERS:
                del self._failures[next(iter(self._failures))]
            self.changed.notify_all()

    # The engine's callbacks.

    def _on_offer(self, peer: str, key: str) -> None:
        if not key.startswith((BUFFERED_PREFIX, STREAMED_PREFIX)):
            return
        try:
            transfer = self._engine.expect(peer, key)
        except (TransferError, ValueError):  # the peer was removed, or the offer was reported twice
            return
        address = Address(peer, digest=key.split(":")[1])
        transfer.offered.add_done_callback(partial(self._on_label, address, transfer))

    def _on_label(self, address: Address, transfer: Incoming, offered: Future[bytes]) -> None:
        is_buffered = transfer.key.startswith(BUFFERED_PREFIX)
        try:
            label = decode_label(offered.result())
            nbytes = sum(entry.nbytes for entry in label.entries)  # an unknown dtype raises KeyError
            error = label.error
        except TransferError as transfer_error:
            error = str(transfer_error)
        except (BadFrame, KeyError):
            error = "the receiver cannot read the tensor's label"
        if error:
            self._record_failure(address, Failure(error, is_buffered))
            transfer.cancel(error)
            return

        put = IncomingPut(address, label, transfer, is_buffered, pages_for(nbytes))
        with self.changed:
            self._failures.pop(address, None)
            self._puts[address].append(put)
            max_pages = max(self.receive_buffer.num_pages, self.spill_buffer.num_pages)
            if is_buffered and put.num_pages <= max_pages:
                self._waiting_for_room.append(put)
            else:
                put.is_ready = True
                self.changed.notify_all()
            transfer.done.add_done_callback(lambda _: self._on_done(put))
            self._accept_what_fits()

    def _on_done(self, put: IncomingPut) -> None:
        with self.changed:
            if put.is_taken:  # the `get` that streams it sees the end for itself
                return
            error = put.transfer.done.exception()
            if error is None:
                put.is_ready = True
                self.changed.notify_all()
                return
            if put is self._puts[put.address][-1]:  # otherwise a later put takes its place
                self._record_failure(put.address, Failure(str(error), put.is_buffered))
            self.take(put)
            if put in self._waiting_for_room:
                self._waiting_for_room.remove(put)
            self.free(put)
