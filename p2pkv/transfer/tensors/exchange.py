"""The calls of a tensor exchange, and the choice between buffering a put and streaming it."""

import threading
import time
import uuid
from collections.abc import Mapping
from concurrent import futures
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from p2pkv.protocol.codec import encode
from p2pkv.transfer.engine import TransferEngine
from p2pkv.transfer.handles import Incoming, Outgoing
from p2pkv.transfer.pool import Span
from p2pkv.transfer.records import TransferError
from p2pkv.transfer.tensors.chunks import Streamer, seconds_until, synchronize
from p2pkv.transfer.tensors.inbox import Address, Inbox, IncomingPut, put_key
from p2pkv.transfer.tensors.label import (
    Label,
    NamedTensors,
    Tensors,
    allocate,
    describe,
    mismatch,
    named_targets,
    named_tensors,
)
from p2pkv.transfer.tensors.layout import Layout, load_kernels
from p2pkv.transfer.tensors.pages import PageBuffer, pages_for

PEER_CHECK_S = 0.25  # how often a waiting `get` checks on its peer
NOTICE_S = 1  # how long a put that cannot begin waits for the receiver to hear of that

Out = TypeVar("Out", bound=Tensor | Mapping[str, Tensor])


class TensorExchange:
    """Sends and receives tensors and state dicts over an engine, in bounded memory. Any thread may call it.

    A tensor that fits is buffered. It is copied into `send_bytes` to be sent. Arrivals fill `receive_bytes`
    on the engine's device, and then `spill_bytes` of host memory, which is pinned if the device is a GPU.
    After that, senders wait in the order of their puts until a `get` makes room.

    A larger tensor, or a mapping of names to tensors, is streamed. It waits for its `get`, and then crosses
    in chunks from the sender's tensors to the receiver's.
    """

    def __init__(
        self,
        engine: TransferEngine,
        *,
        send_bytes: int = 256 << 20,
        receive_bytes: int = 256 << 20,
        spill_bytes: int = 256 << 20,
    ) -> None:
        load_kernels(engine.device)
        self._engine = engine
        self._send_buffer = PageBuffer(engine, send_bytes)
        self._send_buffer_changed = threading.Condition()
        self._streamer = Streamer(engine)
        self._inbox = Inbox(engine, receive_bytes, spill_bytes)

    def put(self, peer: str, name: str, tensor: Tensors, timeout: float | None = None) -> None:
        """Send a tensor or a mapping, and wait until the peer holds it. A `TimeoutError` cancels it."""
        deadline = _deadline(timeout)
        transfer = self.put_async(peer, name, tensor, timeout)
        try:
            transfer.wait(seconds_until(deadline))
        except TimeoutError:
            raise TimeoutError(f"{peer} did not take {name!r} within {timeout} s") from None
        finally:
            transfer.cancel("the sender stopped waiting")  # this does nothing if it has ended

    def put_async(self, peer: str, name: str, tensor: Tensors, timeout: float | None = None) -> Outgoing:
        """Begin a put. This waits only if earlier puts fill `send_bytes`.

        A tensor that fits in `send_bytes` is copied as it is now. A larger one, or a mapping's tensors, must
        not change until the put is done.
        """
        deadline = _deadline(timeout)
        is_buffered = isinstance(tensor, Tensor) and self._fits_send_buffer(tensor)
        key = put_key(name, is_buffered)
        try:
            tensors = named_tensors(tensor, repr(name))
            if is_buffered:
                return self._put_buffered(peer, key, name, tensors, timeout)
            return self._put_streamed(peer, key, tensors)
        except TransferError:  # there is no such peer to tell
            raise
        except Exception as error:
            notice = Label(entries=[], error=str(error) or type(error).__name__)
            transfer = self._engine.offer(peer, put_key(name, is_buffered), [], encode(notice))
            # The error may end this process, so give the notice time to leave.
            remaining_s = seconds_until(deadline)
            futures.wait([transfer.done], NOTICE_S if remaining_s is None else min(NOTICE_S, remaining_s))
            raise

    @overload
    def get(self, peer: str, name: str, timeout: float | None = None, *, out: None = None) -> Any: ...

    @overload
    def get(self, peer: str, name: str, timeout: float | None = None, *, out: Out) -> Out: ...

    def get(self, peer: str, name: str, timeout: float | None = None, *, out: Tensors | None = None) -> Any:
        """Receive the oldest put of this name from this peer.

        Without `out`, it returns a new tensor or a dictionary of them, on the engine's device. With `out`,
        which must have the sender's names, shapes and dtypes, it fills and returns that.
        """
        deadline = _deadline(timeout)
        targets = None if out is None else named_targets(out)
        put = self._take(peer, name, targets, timeout)
        try:
            if targets is None:
                targets = allocate(put.label, self._engine.device)
            else:  # autograd would not see a link's writes
                torch.autograd.graph.increment_version(targets.values())
            self._fill(put, Layout(put.label, targets), deadline)
        except TimeoutError:
            raise TimeoutError(f"{name!r} did not come whole from {peer} within {timeout} s") from None
        except BaseException as error:
            put.transfer.cancel(f"the receiver failed: {error!r}")
            raise
        finally:
            if put.buffer:
                synchronize(self._engine.device)  # the buffer is about to be refilled
                with self._inbox.changed:
                    self._inbox.free(put)
        if out is not None:
            return out
        return targets if put.label.is_mapping else targets[None]

    def held_bytes(self) -> tuple[int, int]:
        """The bytes that wait for a `get`, in whole pages: on the device, and spilled to the host."""
        return self._inbox.receive_buffer.used_bytes, self._inbox.spill_buffer.used_bytes

    # Sending.

    def _fits_send_buffer(self, tensor: Tensor) -> bool:
        return pages_for(tensor.numel() * tensor.itemsize) <= self._send_buffer.num_pages

    def _put_buffered(
        self, peer: str, key: str, name: str, tensors: NamedTensors, timeout: float | None
    ) -> Outgoing:
        label = describe(tensors)
        layout = Layout(label, tensors)
        buffer = self._send_buffer
        num_pages = pages_for(layout.nbytes)
        with self._send_buffer_changed:
            if not self._send_buffer_changed.wait_for(lambda: buffer.num_free >= num_pages, timeout):
                raise TimeoutError(f"earlier puts left no room for {name!r} within {timeout} s")
            span = buffer.allocate(num_pages)
        try:
            for offset, run in buffer.runs(span):
                layout.pack(offset, run)
            transfer = self._engine.offer(peer, key, [span], encode(label))
        except BaseException:
            self._free_send_pages(span)
            raise
        transfer.done.add_done_callback(lambda _: self._free_send_pages(span))
        transfer.seal()
        self._streamer.offer_pages(peer, transfer, span)
        return transfer

    def _put_streamed(self, peer: str, key: str, tensors: NamedTensors) -> Outgoing:
        label = describe(tensors)
        layout = Layout(label, tensors)
        transfer = self._engine.offer(peer, key, [], encode(label))
        self._streamer.send_on_request(peer, transfer, layout, tensors)
        return transfer

    def _free_send_pages(self, span: Span) -> None:
        with self._send_buffer_changed:
            self._send_buffer.free(span)
            self._send_buffer_changed.notify_all()

    # Receiving.

    def _take(self, peer: str, name: str, targets: NamedTensors | None, timeout: float | None) -> IncomingPut:
        """Wait for the oldest put to be ready, check it against the targets, and take it from the inbox."""
        with self._inbox.changed:
            put = self._wait_until_ready(peer, name, targets is not None, timeout)
            difference = None if targets is None else mismatch(put.label, targets)
            # A buffered tensor's sender has been told that it arrived, so it stays for another `get`.
            if not (difference and put.buffer):
                self._inbox.take(put)
        if difference:
            reason = f"{name!r} does not match the receiver's out: {difference}"
            put.transfer.cancel(reason)
            raise TransferError(reason)
        return put

    def _wait_until_ready(self, peer: str, name: str, has_out: bool, timeout: float | None) -> IncomingPut:
        """Without `out`, a wait outlasts a buffered put's failure and a peer's restart: callers may retry."""
        address = Address.of(peer, name)
        deadline = _deadline(timeout)
        last_failure = ""
        watch = _PeerWatch(self._engine, peer)
        try:
            while (put := self._inbox.oldest(address)) is None or not put.is_ready:
                if put is None and (failure := self._inbox.take_failure(address)):
                    if has_out or not failure.is_buffered:
                        raise TransferError(f"the put of {name!r} from {peer} failed: {failure.reason}")
                    last_failure = f"; its last put failed: {failure.reason}"
                if peer not in self._engine.peers():
                    raise TransferError(f"{peer!r} is not a peer of {self._engine.name!r}")
                if has_out:
                    watch.check()
                remaining_s = seconds_until(deadline)
                if remaining_s == 0:
                    raise TimeoutError(
                        f"no tensor {name!r} came from {peer} within {timeout} s{last_failure}"
                    )
                self._inbox.changed.wait(min(PEER_CHECK_S, remaining_s or PEER_CHECK_S))
        finally:
            watch.close()
        return put

    def _fill(self, put: IncomingPut, layout: Layout, deadline: float | None) -> None:
        if put.buffer and put.span:
            for offset, run in put.buffer.runs(put.span):
                layout.unpack(offset, run)
        else:
            self._streamer.receive(put.address.peer, put.transfer, put.is_buffered, layout, deadline)


class _PeerWatch:
    """Notices the loss of a peer that has begun no put. It expects a transfer that is never sent."""

    def __init__(self, engine: TransferEngine, peer: str) -> None:
        self._engine = engine
        self._peer = peer
        self._transfer: Incoming | None = None
        self._expires_at = time.monotonic() + PEER_CHECK_S  # a short wait then costs no message

    def check(self) -> None:
        """Raise `TransferError` if the peer has been lost."""
        if time.monotonic() >= self._expires_at:  # the transfer's own deadline says nothing of the peer
            self.close()
            self._expires_at = time.monotonic() + self._engine._context.queue_timeout_s
            self._transfer = self._engine.expect(self._peer, f"watch-{uuid.uuid4().hex}")
        elif self._transfer and self._transfer.done.done():
            self._transfer.done.result()

    def close(self) -> None:
        if self._transfer:
            self._transfer.cancel()


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout
