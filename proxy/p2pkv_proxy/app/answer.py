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
from p2pkv_proxy.api.replies import Json, Reply, error_body, error_response
from p2pkv_proxy.app.choices import ChoiceWriter
from p2pkv_proxy.app.intake import wait_for_hang_up
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.dispatch.collector import Collector, Delta

INLINE_WORK = 1024  # tokens and alternatives; more would stall every stream, and are written on a thread
BLOCK_BYTES = 256 << 10  # what that thread writes for one reply before it turns to the next

_COMMENT = b": waiting\n\n"
_DONE = b"data: [DONE]\n\n"
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def _event(content: Json) -> bytes:
    return b"data: " + to_json(content) + b"\n\n"


def _next_block(pieces: Iterator[bytes]) -> bytes:
    """A block shorter than `BLOCK_BYTES` is the last."""
    block = bytearray()
    for piece in pieces:
        block += piece
        if len(block) >= BLOCK_BYTES:
            break
    return bytes(block)


class Answer(Response):
    """Watches for a hang-up in both modes, and releases the request however it ends."""

    def __init__(
        self,
        collector: Collector,
        writers: list[ChoiceWriter],
        reply: Reply,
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
        self._prompt_only = prompt_only  # `max_tokens: 0`, for which a worker still samples a token
        self._generated = 0
        self._hung_up = False
        self._id_header = b"x-request-id", reply.request.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        helpers = [asyncio.create_task(self._watch(receive))]
        if self._reply.stream:
            helpers.append(asyncio.create_task(self._keep_alive()))
        try:
            with suppress(ClientDisconnect):
                if self._reply.stream:
                    await self._stream(send)
                else:
                    await self._whole(scope, receive, send)
        finally:
            for helper in helpers:
                helper.cancel()
            self._release()

    async def _watch(self, receive: Receive) -> None:
        await wait_for_hang_up(receive)
        self._hung_up = True
        self._collector.fail(ClientDisconnect())

    async def _keep_alive(self) -> None:
        """Load balancers close a stream that is silent for long, as one is while it queues or fails over."""
        while True:
            before = self._generated
            await asyncio.sleep(self._keep_alive_s / 2)
            if self._generated == before:
                self._collector.nudge()

    # Without a stream.

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            deltas = await self._collector.get(whole=True)
        except ApiError as error:
            response = error_response(error)
            response.raw_headers.append(self._id_header)
            return await response(scope, receive, send)

        headers = [*_JSON_HEADERS, self._id_header]
        blocks = None
        if self._is_large(deltas):
            blocks = self._in_blocks(self._whole_pieces(deltas))
            if scope["http_version"] == "1.0":  # it has no chunked encoding, and nginx speaks it by default
                body = b"".join([block async for block in blocks])
                blocks = None
            else:
                body = await anext(blocks)
        else:
            body = to_json(self._whole_reply(deltas))
        if blocks is None or len(body) < BLOCK_BYTES:
            headers.append((b"content-length", b"%d" % len(body)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if blocks:
            async for following in blocks:
                await send({"type": "http.response.body", "body": body, "more_body": True})
                body = following
        await send({"type": "http.response.body", "body": body})

    def _whole_reply(self, deltas: dict[int, Delta]) -> Json:
        choices = [self._choice(index, deltas[index]) for index in sorted(deltas)]
        return self._reply.whole(choices, self._generated, sum(self._collector.cached_tokens))

    def _whole_pieces(self, deltas: dict[int, Delta]) -> Iterator[bytes]:
        """A generator, so that the reply is built on the thread that reads the pieces."""
        yield from json_pieces(self._whole_reply(deltas))

    # With a stream.

    async def _stream(self, send: Send) -> None:
        collector = self._collector
        headers = [*_STREAM_HEADERS, self._id_header]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            while True:
                deltas = await collector.get()
                ended = not collector.unfinished
                if self._is_large(deltas):
                    async for block in self._in_blocks(self._event_pieces(deltas)):
                        await send({"type": "http.response.body", "body": block, "more_body": True})
                    body = b""
                else:
                    body = b"".join(map(_event, self._events(deltas))) or _COMMENT
                if ended:
                    break
                await send({"type": "http.response.body", "body": body, "more_body": True})
            last_events = self._reply.last_events(self._generated, sum(collector.cached_tokens))
            body += b"".join(map(_event, last_events))
        except ApiError as error:
            body = _event(error_body(error))
        await send({"type": "http.response.body", "body": body + _DONE})

    def _events(self, deltas: dict[int, Delta]) -> Iterator[Json]:
        cached = sum(self._collector.cached_tokens)
        for index, delta in deltas.items():
            choice = self._choice(index, delta)
            yield self._reply.event(choice, self._generated, cached)

    def _event_pieces(self, deltas: dict[int, Delta]) -> Iterator[bytes]:
        for event in self._events(deltas):
            yield b"data: "
            yield from json_pieces(event)
            yield b"\n\n"

    # For both.

    def _choice(self, index: int, delta: Delta) -> Json:
        if self._prompt_only:
            delta = Delta([], "length")
        self._generated += len(delta.tokens)
        collector = self._collector
        text, scored = self._writers[index].write(delta, collector.prompt_logprobs[index // collector.n])
        choice = self._reply.choice(index, text, delta.tokens, scored, delta.finish_reason)
        if delta.stop is not None:
            choice["stop_reason"] = delta.stop
        return choice | structs.asdict(delta.scores) if delta.scores else choice

    def _is_large(self, deltas: dict[int, Delta]) -> bool:
        work = 0
        for index, delta in deltas.items():
            work += self._writers[index].work(delta)
        return work > INLINE_WORK

    async def _in_blocks(self, pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
        """Produce the pieces on a thread, no faster than the client reads them."""
        loop = asyncio.get_running_loop()
        while not self._hung_up:
            block = await loop.run_in_executor(self._threads, _next_block, pieces)
            yield block
            if len(block) < BLOCK_BYTES:
                return
        raise ClientDisconnect
