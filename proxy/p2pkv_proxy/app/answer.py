"""Writes one request's output to its client, whole or as server-sent events."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from pydantic_core import to_json
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from p2pkv.protocol.requests import FinishReason
from p2pkv_proxy.api.replies import Json, Reply, error_body, error_response
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.dispatch.collector import Collector
from p2pkv_proxy.text.detokenizer import Detokenizer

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
        self, collector: Collector, detokenizer: Detokenizer, reply: Reply, release: Callable[[], None]
    ) -> None:
        super().__init__()
        self._collector, self._detokenizer, self._reply, self._release = (
            collector,
            detokenizer,
            reply,
            release,
        )
        self._generated = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            with suppress(_HungUp):
                if self._reply.stream:
                    await self._stream(send)
                else:
                    await (await self._whole())(scope, receive, send)
        finally:
            watcher.cancel()
            self._release()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._collector.fail(_HungUp())

    async def _next(self) -> tuple[str, list[int], FinishReason | None]:
        delta = (await self._collector.get())[0]
        self._generated += len(delta.tokens)
        printed = (
            delta.tokens[:-1] if delta.finish_reason == "stop" else delta.tokens
        )  # EOS counts, unprinted
        return (
            self._detokenizer.add(printed, final=bool(delta.finish_reason)),
            delta.tokens,
            delta.finish_reason,
        )

    async def _whole(self) -> Response:
        texts: list[str] = []
        all_tokens: list[int] = []
        finish_reason = None
        try:
            while not finish_reason:
                text, tokens, finish_reason = await self._next()
                texts.append(text)
                all_tokens += tokens
        except ApiError as error:
            return error_response(error)
        choice = self._reply.choice(0, "".join(texts), all_tokens, finish_reason)
        return JSONResponse(self._reply.whole([choice], self._generated, self._collector.cached_tokens))

    async def _stream(self, send: Send) -> None:
        reply, collector = self._reply, self._collector
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while True:
                text, tokens, finish_reason = await self._next()
                choice = reply.choice(0, text, tokens, finish_reason)
                event = reply.event(choice, self._generated, collector.cached_tokens)
                if finish_reason:
                    last = [event, *reply.last_events(self._generated, collector.cached_tokens)]
                    break
                await send({"type": "http.response.body", "body": _event(event), "more_body": True})
        except ApiError as error:
            last = [error_body(error)]
        await send({"type": "http.response.body", "body": b"".join(map(_event, last)) + b"data: [DONE]\n\n"})
