"""Writes one request's output to its client, whole or as server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor
from contextlib import suppress

from msgspec import structs
from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from p2pkv_proxy.api.json_pieces import json_pieces
from p2pkv_proxy.api.replies import Json, ReplyBuilder, error_body, error_response
from p2pkv_proxy.app.choices import ChoiceWriter
from p2pkv_proxy.app.intake import wait_for_hang_up
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.dispatch.collector import Collector, Delta

# A delta with more tokens and alternatives than this is written on a thread, or it would stall every stream.
MAX_INLINE_ENTRIES = 1024
# That thread writes this much of one reply, and then turns to the next reply.
BATCH_BYTES = 256 << 10

_KEEP_ALIVE_COMMENT = b": waiting\n\n"
_DONE = b"data: [DONE]\n\n"
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def _event(content: Json) -> bytes:
    return b"data: " + to_json(content) + b"\n\n"


def _next_batch(pieces: Iterator[bytes]) -> bytes:
    """A batch shorter than `BATCH_BYTES` is the last."""
    batch = bytearray()
    for piece in pieces:
        batch += piece
        if len(batch) >= BATCH_BYTES:
            break
    return bytes(batch)


class Answer(Response):
    """The response to one HTTP request. It owns the choice writers and the reply builder.

    It runs on the event loop. For a large delta it lends those to a thread, and waits for that thread. It
    calls `release` however it ends, so a client that hangs up frees its workers.
    """

    def __init__(
        self,
        collector: Collector,
        writers: list[ChoiceWriter],
        reply: ReplyBuilder,
        release: Callable[[], None],
        threads: Executor,
        keep_alive_s: float,
        prompt_only: bool = False,
    ) -> None:
        super().__init__()
        self._collector = collector
        self._writers = writers
        self._reply = reply
        self._release = release
        self._threads = threads
        self._keep_alive_s = keep_alive_s
        self._prompt_only = prompt_only  # with `max_tokens: 0`, a worker still samples one token
        self._num_generated = 0
        self._hung_up = False
        self._id_header = b"x-request-id", reply.request_id.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tasks = [asyncio.create_task(self._watch_for_hang_up(receive))]
        if self._reply.is_stream:
            tasks.append(asyncio.create_task(self._keep_alive()))
        try:
            with suppress(ClientDisconnect):
                if self._reply.is_stream:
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
        """Load balancers close silent streams, and a stream is silent while it queues or fails over."""
        while True:
            before = self._num_generated
            await asyncio.sleep(self._keep_alive_s / 2)
            if self._num_generated == before:
                self._collector.request_keep_alive()

    # Without a stream.

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            deltas = await self._collector.get(until_finished=True)
        except ApiError as error:
            response = error_response(error)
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
        choices = [self._choice(index, deltas[index]) for index in sorted(deltas)]
        return self._reply.with_usage(choices, self._num_generated, sum(self._collector.cached_tokens))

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
                    body = b"".join(map(_event, self._events(deltas))) or _KEEP_ALIVE_COMMENT
                if is_finished:
                    break
                await send({"type": "http.response.body", "body": body, "more_body": True})
            final_events = self._reply.final_events(self._num_generated, sum(collector.cached_tokens))
            body += b"".join(map(_event, final_events))
        except ApiError as error:
            body = _event(error_body(error))
        await send({"type": "http.response.body", "body": body + _DONE})

    def _events(self, deltas: dict[int, Delta]) -> Iterator[Json]:
        num_cached = sum(self._collector.cached_tokens)
        for index, delta in deltas.items():
            choice = self._choice(index, delta)
            yield self._reply.event(choice, self._num_generated, num_cached)

    def _event_pieces(self, deltas: dict[int, Delta]) -> Iterator[bytes]:
        for event in self._events(deltas):
            yield b"data: "
            yield from json_pieces(event)
            yield b"\n\n"

    # For both.

    def _choice(self, index: int, delta: Delta) -> Json:
        if self._prompt_only:
            delta = Delta([], "length")
        self._num_generated += len(delta.tokens)
        collector = self._collector
        prompt_logprobs = collector.prompt_logprobs[index // collector.n]
        text, scored = self._writers[index].write(delta, prompt_logprobs)
        choice = self._reply.choice(index, text, delta.tokens, scored, delta.finish_reason)
        if delta.stop is not None:
            choice["stop_reason"] = delta.stop
        if delta.scores:
            choice |= structs.asdict(delta.scores)
        return choice

    def _is_large(self, deltas: dict[int, Delta]) -> bool:
        num_entries = 0
        for index, delta in deltas.items():
            num_entries += self._writers[index].count_entries(delta)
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
