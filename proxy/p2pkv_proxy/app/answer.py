"""Writes one request's output to its client, whole or as server-sent events."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from msgspec import structs
from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from p2pkv_proxy.api.replies import Json, Reply, error_body, error_response
from p2pkv_proxy.app.choices import ChoiceWriter
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.dispatch.collector import Collector, Delta

INLINE_TOKENS = 512  # more are written out off the event loop, where they would stall every stream

_COMMENT = b": waiting\n\n"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class _HungUp(Exception):
    pass


def _event(content: Json) -> bytes:
    return b"data: " + to_json(content) + b"\n\n"


class Answer(Response):
    """Watches for a hang-up in both modes, and releases the request however it ends."""

    def __init__(
        self,
        collector: Collector,
        writers: list[ChoiceWriter],
        reply: Reply,
        release: Callable[[], None],
        keep_alive_s: float,
        prompt_only: bool = False,
    ) -> None:
        super().__init__()
        self._collector, self._writers, self._reply, self._release = collector, writers, reply, release
        self._prompt_only = prompt_only  # `max_tokens: 0`, for which a worker still samples a token
        self._keep_alive_s, self._generated = keep_alive_s, 0
        self._id_header = b"x-request-id", reply.request.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        helpers = [asyncio.create_task(self._watch(receive))]
        if self._reply.stream:
            helpers.append(asyncio.create_task(self._keep_alive()))
        try:
            with suppress(_HungUp):
                if self._reply.stream:
                    await self._stream(send)
                else:
                    response = await self._whole()
                    response.raw_headers.append(self._id_header)
                    await response(scope, receive, send)
        finally:
            for helper in helpers:
                helper.cancel()
            self._release()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._collector.fail(_HungUp())

    async def _keep_alive(self) -> None:
        """Load balancers close a stream that is silent for long, as one is while it queues or fails over."""
        while True:
            before = self._generated
            await asyncio.sleep(self._keep_alive_s / 2)
            if self._generated == before:
                self._collector.nudge()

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

    async def _whole(self) -> Response:
        try:
            deltas = await self._collector.get(whole=True)
        except ApiError as error:
            return error_response(error)

        def body() -> bytes:
            choices = [self._choice(index, deltas[index]) for index in sorted(deltas)]
            return to_json(self._reply.whole(choices, self._generated, sum(self._collector.cached_tokens)))

        content = await asyncio.to_thread(body) if self._is_large(deltas) else body()
        return Response(content, media_type="application/json")

    async def _stream(self, send: Send) -> None:
        reply, collector = self._reply, self._collector

        def events(deltas: dict[int, Delta]) -> bytes:
            cached = sum(collector.cached_tokens)
            choices = (self._choice(index, delta) for index, delta in deltas.items())
            return b"".join([_event(reply.event(choice, self._generated, cached)) for choice in choices])

        headers = [*_STREAM_HEADERS, self._id_header]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            while True:
                deltas, ended = await collector.get(), not collector.unfinished
                body = await asyncio.to_thread(events, deltas) if self._is_large(deltas) else events(deltas)
                if ended:
                    break
                await send({"type": "http.response.body", "body": body or _COMMENT, "more_body": True})
            body += b"".join(map(_event, reply.last_events(self._generated, sum(collector.cached_tokens))))
        except ApiError as error:
            body = _event(error_body(error))
        await send({"type": "http.response.body", "body": body + b"data: [DONE]\n\n"})

    def _is_large(self, deltas: dict[int, Delta]) -> bool:
        tokens = 0
        for index, delta in deltas.items():
            tokens += len(delta.tokens) + self._writers[index].unwritten_echo
        return tokens > INLINE_TOKENS
