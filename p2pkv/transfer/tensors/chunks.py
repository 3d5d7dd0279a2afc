"""Streams a put's bytes in chunks, straight from the sender's tensors to the receiver's.

Each chunk is a transfer of its own. They use none of the exchange's buffers, so neither the tensors that
wait there nor another stream can hold one up. When anything fails, the side that notices cancels the put's
own transfer with the reason, and that stops the other side.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from p2pkv.transfer.cuda import on_device, record_fence
from p2pkv.transfer.engine import TransferEngine
from p2pkv.transfer.handles import Incoming, Outgoing
from p2pkv.transfer.pool import PagedPool, Span
from p2pkv.transfer.records import TransferError
from p2pkv.transfer.tensors.label import NamedTensors
from p2pkv.transfer.tensors.layout import Layout
from p2pkv.transfer.tensors.pages import PAGE_BYTES, pages_for

CHUNK_BYTES = 16 << 20
CHUNK_PAGES = CHUNK_BYTES // PAGE_BYTES
WINDOW = 3  # chunks: one is packed while one is on the link and one is unpacked


def _chunk_key(put: Incoming | Outgoing, index: int) -> str:
    return f"chunk-{index}-of-{put.key}"


def _start_key(put: Incoming | Outgoing) -> str:
    """The key of an empty transfer, which the receiver completes to ask for the chunks."""
    return f"start-of-{put.key}"


def _as_pool(memory: Tensor) -> PagedPool:
    """A pool in which a block is a chunk, and a row is a page."""
    return PagedPool(memory.view(1, -1, CHUNK_PAGES, PAGE_BYTES))


def _reason(error: BaseException) -> str:
    return str(error) or type(error).__name__


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


@dataclass
class _Staging:
    memory: Tensor  # [WINDOW, CHUNK_BYTES]
    pool: PagedPool


@dataclass
class _Chunk:
    offset: int
    span: Span
    staged_bytes: Tensor | None  # None if the span is the tensor's own memory


class _Window:
    """Owns one side's chunks in flight, for one put. One thread uses it."""

    def __init__(self, put: Incoming | Outgoing, layout: Layout, staging: _Staging) -> None:
        self.in_flight: deque[tuple[_Chunk, Incoming | Outgoing]] = deque()
        self.num_chunks = (layout.nbytes + CHUNK_BYTES - 1) // CHUNK_BYTES
        self._put = put
        self._layout = layout
        self._staging = staging

    def chunk(self, index: int) -> _Chunk:
        """The memory for a chunk. The one that is a window before it must have been finished."""
        offset = index * CHUNK_BYTES
        # A GPU always stages. Its copies are cheap, and CUDA IPC would keep each tensor mapped for good.
        if self._staging.memory.is_cpu:
            own_bytes = self._layout.host_bytes(offset, CHUNK_BYTES)
            if own_bytes is not None:
                return _Chunk(offset, Span(_as_pool(own_bytes), [0], 0, CHUNK_PAGES), None)
        slot = index % WINDOW
        num_pages = min(CHUNK_PAGES, pages_for(self._layout.nbytes - offset))
        span = Span(self._staging.pool, [slot], 0, num_pages)
        return _Chunk(offset, span, self._staging.memory[slot, : num_pages * PAGE_BYTES])

    def finish_oldest(self, deadline: float | None = None) -> _Chunk:
        chunk, transfer = self.in_flight[0]
        futures.wait([transfer.done, self._put.done], seconds_until(deadline), futures.FIRST_COMPLETED)
        if self._put.done.done():
            self._put.done.result()
        transfer.done.result(timeout=0)
        self.in_flight.popleft()
        return chunk


def seconds_until(deadline: float | None) -> float | None:
    return None if deadline is None else max(0, deadline - time.monotonic())


class Streamer:
    """Runs an exchange's streams, and owns their staging memory. Any thread may call it.

    A stream has staging memory to itself while it runs. That is then kept for the next stream, because a
    peer that has mapped it over CUDA IPC would keep it allocated anyway.
    """

    def __init__(self, engine: TransferEngine) -> None:
        self._engine = engine
        self._idle_staging: list[_Staging] = []

    def send_on_request(self, peer: str, put: Outgoing, layout: Layout, tensors: NamedTensors) -> None:
        """Stream the tensors and seal the put, on a thread that starts once the receiver asks."""
        devices = {tensor.device for tensor in tensors.values()} | {self._engine.device}
        fences = [record_fence(device) for device in devices]
        versions = _versions(tensors)

        def send() -> None:
            try:
                with on_device(self._engine.device):
                    for fence in filter(None, fences):
                        fence.synchronize()
                    _check_unchanged(tensors, versions)
                    self._send_chunks(peer, put, layout)
                    _check_unchanged(tensors, versions)
                    put.seal()
            except Exception as error:
                put.cancel(_reason(error))

        def on_request(request: futures.Future[bytes]) -> None:
            try:
                request.result()
                # A daemon thread that is inside torch when the interpreter exits would abort the process.
                threading.Thread(target=send, name="p2pkv-tensors", daemon=False).start()
            except (TransferError, RuntimeError) as error:
                put.cancel(_reason(error))

        self._send_with(put, peer, _start_key(put), []).done.add_done_callback(on_request)

    def offer_pages(self, peer: str, put: Outgoing, span: Span) -> None:
        """Offer a buffered put's pages as chunks too, for a receiver whose buffers cannot hold them all."""
        if span.stop <= CHUNK_PAGES:
            return  # the put's own transfer is the only chunk
        for index, first in enumerate(range(0, span.stop, CHUNK_PAGES)):
            pages = span.blocks[first : first + CHUNK_PAGES]
            self._send_with(put, peer, _chunk_key(put, index), [Span(span.pool, pages, 0, len(pages))])

    def receive(
        self, peer: str, put: Incoming, is_buffered: bool, layout: Layout, deadline: float | None
    ) -> None:
        """Fill the layout's tensors, and complete the put. Nothing writes them once this has ended."""
        with self._window(put, layout) as window:
            if not is_buffered:
                self._engine.receive(peer, _start_key(put), [])
            is_own_chunk = is_buffered and window.num_chunks == 1

            def unpack_oldest() -> None:
                chunk = window.finish_oldest(deadline)
                if chunk.staged_bytes is not None:
                    layout.unpack(chunk.offset, chunk.staged_bytes)

            for index in range(window.num_chunks):
                if len(window.in_flight) == WINDOW:
                    unpack_oldest()
                chunk = window.chunk(index)
                transfer = put if is_own_chunk else self._engine.expect(peer, _chunk_key(put, index))
                window.in_flight.append((chunk, transfer))
                transfer.accept([chunk.span])  # this waits for the copies that are queued on our stream
            while window.in_flight:
                unpack_oldest()
            layout.fill_tied_tensors()

            if not is_buffered:
                put.accept([])
            elif not is_own_chunk:  # the put offers the pages that have just come, so skip them all
                num_pages = pages_for(layout.nbytes)
                put.accept([Span(chunk.span.pool, [0] * window.num_chunks, num_pages, num_pages)])
            put.wait(seconds_until(deadline))

    def _send_chunks(self, peer: str, put: Outgoing, layout: Layout) -> None:
        with self._window(put, layout) as window:
            for index in range(window.num_chunks):
                if len(window.in_flight) == WINDOW:
                    window.finish_oldest()
                chunk = window.chunk(index)
                if chunk.staged_bytes is not None:
                    layout.pack(chunk.offset, chunk.staged_bytes)
                transfer = self._engine.send(peer, _chunk_key(put, index), [chunk.span])
                window.in_flight.append((chunk, transfer))
            while window.in_flight:
                window.finish_oldest()

    def _send_with(self, put: Outgoing, peer: str, key: str, spans: list[Span]) -> Outgoing:
        """Begin a transfer that does not outlast the put."""
        transfer = self._engine.send(peer, key, spans)
        put.done.add_done_callback(lambda _: transfer.cancel("its put has ended"))
        return transfer

    @contextmanager
    def _window(self, put: Incoming | Outgoing, layout: Layout) -> Iterator[_Window]:
        staging = self._acquire_staging()
        window = _Window(put, layout, staging)
        try:
            yield window
        except BaseException as error:
            reason = "the receiver stopped waiting" if isinstance(error, TimeoutError) else _reason(error)
            put.cancel(reason)
            for _, transfer in window.in_flight:
                transfer.cancel(reason)
            raise
        finally:
            futures.wait([transfer.done for _, transfer in window.in_flight])
            synchronize(self._engine.device)  # the next user may be on another CUDA stream
            self._idle_staging.append(staging)

    def _acquire_staging(self) -> _Staging:
        try:
            return self._idle_staging.pop()
        except IndexError:
            with torch.inference_mode(False):  # a link's thread writes it
                memory = torch.empty(WINDOW, CHUNK_BYTES, dtype=torch.uint8, device=self._engine.device)
                return _Staging(memory, _as_pool(memory))


def _versions(tensors: NamedTensors) -> dict[str | None, int]:
    """torch counts each tensor's in-place changes for autograd, except an inference tensor's."""
    return {name: tensor._version for name, tensor in tensors.items() if not tensor.is_inference()}


def _check_unchanged(tensors: NamedTensors, versions: dict[str | None, int]) -> None:
    for name, version in versions.items():
        if tensors[name]._version != version:
            what = "its tensor" if name is None else f"the entry {name!r}"
            raise TransferError(f"the sender changed {what} before the put was done")
