"""Reads request bodies, and bounds the memory and the threads that they can take from other clients."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from p2pkv_proxy.api.json_limits import MAX_BODY_BYTES, num_string_bytes
from p2pkv_proxy.core.errors import ApiError

# The budget of all bodies together. Once it is used up, each body may have only an equal share of it.
MAX_BUFFERED_BYTES = 256 << 20
# A longer body is parsed and tokenized on a thread, or it would stall every stream. Numbers need no
# tokenizing, so a prompt of token ids has the higher limit.
MAX_INLINE_BYTES = 16 << 10
MAX_INLINE_STRING_BYTES = 2048
# Bodies up to each size have this many threads of their own, so that none waits behind a far larger one.
THREADS_BY_SIZE = {128 << 10: 4, 1 << 20: 4, MAX_BODY_BYTES: 1}

T = TypeVar("T")


async def wait_for_hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class Intake:
    """Owns the bodies that are being read or prepared. Only the event loop calls it."""

    def __init__(self) -> None:
        self._num_bodies = 0
        self._buffered_bytes = 0
        self._threads_by_size = {
            size: ThreadPoolExecutor(count, thread_name_prefix="tokenizer")
            for size, count in THREADS_BY_SIZE.items()
        }

    async def handle(self, request: Request, prepare: Callable[[bytes], Awaitable[T]]) -> T:
        """Read the body and call `prepare` with it. A hang-up cancels that call and its queued work."""
        _check_length(int(request.headers.get("content-length", 0)))
        received = bytearray()
        size = 0
        self._num_bodies += 1
        try:
            async for part in request.stream():
                received += part
                size += len(part)
                self._buffered_bytes += len(part)
                _check_length(size)
                self._check_share(size)
            body = bytes(received)
            received.clear()
            return await _unless_hung_up(request.receive, prepare(body))
        finally:
            self._num_bodies -= 1
            self._buffered_bytes -= size

    async def run(self, work: Callable[[], T], body: bytes) -> T:
        """Do work whose cost grows with the size of a body: at once for a small one, or else on a thread."""
        if len(body) <= MAX_INLINE_BYTES and num_string_bytes(body) <= MAX_INLINE_STRING_BYTES:
            return work()
        threads = next(each for size, each in self._threads_by_size.items() if len(body) <= size)
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    def _check_share(self, size: int) -> None:
        if self._buffered_bytes > MAX_BUFFERED_BYTES and size > MAX_BUFFERED_BYTES // self._num_bodies:
            message = f"more than {MAX_BUFFERED_BYTES >> 20} MiB of request bodies are already waiting"
            raise ApiError(429, message, code="overloaded")


def _check_length(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")


async def _unless_hung_up(receive: Receive, work: Awaitable[T]) -> T:
    """Await the work. If the client hangs up first, cancel it and raise `ClientDisconnect`."""
    task = asyncio.current_task()
    assert task
    hung_up = False

    async def watch() -> None:
        nonlocal hung_up
        await wait_for_hang_up(receive)
        hung_up = True
        task.cancel()

    watcher = asyncio.create_task(watch())
    try:
        return await work
    except asyncio.CancelledError:
        if not hung_up:
            raise
        task.uncancel()
        raise ClientDisconnect from None
    finally:
        watcher.cancel()
