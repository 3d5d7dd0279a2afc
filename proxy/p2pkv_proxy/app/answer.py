"""Writes one request's output to its client, whole or as server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor
from contextlib import suppress

from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from p2pkv_proxy.api.errors import error_response
from p2pkv_proxy.api.json_pieces import json_pieces
from p2pkv_proxy.app.intake import wait_for_hang_up
from p2pkv_proxy.app.preparation import PreparedBody
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.dispatch.collector import Collector, Delta
from p2pkv_proxy.generation.events import ChoiceUpdate, Usage
from p2pkv_proxy.generation.request import Json

# A delta with more tokens and alternatives than this is written on a thread, or it would stall every stream.
MAX_INLINE_ENTRIES = 1024
# That thread writes this much of one reply, and then turns to the next reply.
BATCH_BYTES = 256 << 10

_KEEP_ALIVE_COMMENT = b": waiting\n\n"
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def _event_start(content: Json) -> bytes:
    return b"event: %b\ndata: " % content["type"].encode() if "type" in content else b"data: "


def _event(content: Json) -> bytes:
    return _event_start(content) + to_json(content) + b"\n\n"


def _next_batch(pieces: Iterator[bytes]) -> bytes:
    """A batch shorter than `BATCH_BYTES` is the last."""
    batch = bytearray()
    for piece in pieces:
        batch += piece
        if len(batch) >= BATCH_BYTES:
            break
    return bytes(batch)


class Answer(Response):
    """The response to one HTTP request. It owns the choice writers, the reply and the usage.

    It runs on the event loop. For a large delta it lends those to a thread, and waits for that thread. It
    calls `release` however it ends, so a client that hangs up frees its workers.
    """

    def __init__(
        self,
        collector: Collector,
        prepared: PreparedBody,
        release: Callable[[], None],
        threads: Executor,
        keep_alive_s: float,
    ) -> None:
        super().__init__()
        self._collector = collector
        self._writers = prepared.writers
        self._reply = prepared.reply
        self._is_stream = prepared.is_stream
        # With `max_tokens: 0`, a worker still samples one token.
        self._prompt_only = prepared.request.template.prompt_only
        self._usage = Usage(prompt_tokens=sum(map(len, prepared.prompts)))
        self._id_header = b"x-request-id", prepared.id.encode()
        self._release = release
        self._threads = threads
        self._keep_alive_s = keep_alive_s
        self._num_writes = 0
        self._keep_alive_is_due = False
        self._hung_up = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tasks = [asyncio.create_task(self._watch_for_hang_up(receive))]
        if self._is_stream:
            tasks.append(asyncio.create_task(self._keep_alive()))
        try:
            with suppress(ClientDisconnect):
                if self._is_stream:
                    await self._send_stream(send)
                else:
                    await self._send_whole(scope, receive, send)
        finally:
            for task in tasks:
                task.cancel()
            self._release()

    async def _watch_for_hang_up(self, receive: Receive) -> None:
        await wait_for_hang_up(receive)
        self._hung_up = True
        self._collector.fail(ClientDisconnect())

    async def _keep_alive(self) -> None:
        """Load balancers close silent streams, and ours is silent in a queue, a failover or a long call."""
        while True:
            before = self._num_writes
            await asyncio.sleep(self._keep_alive_s / 2)
            if self._num_writes == before:
                self._keep_alive_is_due = True
                self._collector.request_keep_alive()

    # Without a stream.

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            deltas = await self._collector.get(until_finished=True)
        except ApiError as error:
            response = error_response(error, scope["path"])
            response.raw_headers.append(self._id_header)
            await response(scope, receive, send)
            return

        headers = [*_JSON_HEADERS, self._id_header]
        later_batches = None
        if not self._is_large(deltas):
            body = to_json(self._whole_reply(deltas))
        elif scope["http_version"] == "1.0":  # it has no chunked encoding, and nginx speaks it by default
            body = b"".join([batch async for batch in self._in_batches(self._whole_pieces(deltas))])
        else:
            later_batches = self._in_batches(self._whole_pieces(deltas))
            body = await anext(later_batches)
        body_is_complete = later_batches is None or len(body) < BATCH_BYTES
        if body_is_complete:
            headers.append((b"content-length", b"%d" % len(body)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if later_batches:
            async for batch in later_batches:
                await send({"type": "http.response.body", "body": body, "more_body": True})
                body = batch
        await send({"type": "http.response.body", "body": body})

    def _whole_reply(self, deltas: dict[int, Delta]) -> Json:
        self._usage.cached_tokens = sum(self._collector.cached_tokens)
        choices = [self._write(index, deltas[index]) for index in sorted(deltas)]
        return self._reply.whole(choices, self._usage)

    def _whole_pieces(self, deltas: dict[int, Delta]) -> Iterator[bytes]:
        """A generator, so that the reply is built on the thread that reads the pieces."""
        yield from json_pieces(self._whole_reply(deltas))

    # With a stream.

    async def _send_stream(self, send: Send) -> None:
        collector = self._collector
        headers = [*_STREAM_HEADERS, self._id_header]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            while True:
                deltas = await collector.get()
                is_finished = not collector.num_unfinished_prompts
                if self._is_large(deltas):
                    async for batch in self._in_batches(self._event_pieces(deltas)):
                        await send({"type": "http.response.body", "body": batch, "more_body": True})
                    body = b""
                else:
                    body = b"".join(map(_event, self._events(deltas)))
                if is_finished:
                    break
                if body or self._keep_alive_is_due:
                    self._num_writes += bool(body)
                    self._keep_alive_is_due = False
                    body = body or _KEEP_ALIVE_COMMENT
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            body += b"".join(map(_event, self._reply.final_events(self._usage)))
        except ApiError as error:
            body = b"".join(map(_event, self._reply.error_events(error)))
        if last_data := self._reply.last_stream_data:
            body += b"data: %b\n\n" % last_data
        await send({"type": "http.response.body", "body": body})

    def _events(self, deltas: dict[int, Delta]) -> Iterator[Json]:
        self._usage.cached_tokens = sum(self._collector.cached_tokens)
        for index, delta in deltas.items():
            yield from self._reply.events(self._write(index, delta), self._usage)

    def _event_pieces(self, deltas: dict[int, Delta]) -> Iterator[bytes]:
        for event in self._events(deltas):
            yield _event_start(event)
            yield from json_pieces(event)
            yield b"\n\n"

    # For both.

    def _write(self, index: int, delta: Delta) -> ChoiceUpdate:
        if self._prompt_only:
            delta = Delta([], "length")
        writer = self._writers[index]
        usage = self._usage
        num_counted = writer.num_reasoning_tokens
        update = writer.write(delta, self._prompt_logprobs(index))
        usage.output_tokens += len(delta.tokens)
        if num_counted is not None:
            num_new = (writer.num_reasoning_tokens or 0) - num_counted
            usage.reasoning_tokens = (usage.reasoning_tokens or 0) + num_new
        return update

    def _prompt_logprobs(self, index: int) -> list[bytes]:
        return self._collector.prompt_logprobs[index // self._collector.n]

    def _is_large(self, deltas: dict[int, Delta]) -> bool:
        num_entries = 0
        for index, delta in deltas.items():
            num_entries += self._writers[index].count_entries(delta, self._prompt_logprobs(index))
        return num_entries > MAX_INLINE_ENTRIES

    async def _in_batches(self, pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
        """Produce the pieces on a thread, no faster than the client reads them."""
        loop = asyncio.get_running_loop()
        while not self._hung_up:
            batch = await loop.run_in_executor(self._threads, _next_batch, pieces)
            yield batch
            if len(batch) < BATCH_BYTES:
                return
        raise ClientDisconnect
