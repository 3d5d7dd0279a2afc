"""The server under test, reached through OpenAI's API."""

import asyncio
import itertools
import os
import time
from dataclasses import dataclass, field
from typing import Any, Self

import aiohttp
import msgspec

from p2pkv.bench.serve.config import ServerConfig
from p2pkv.bench.serve.prompts import Prompt
from p2pkv.net.addresses import join_address
from p2pkv.protocol.errors import SetupError

Json = dict[str, Any]

CONNECT_TIMEOUT_S = 60
MAX_EVENT_BYTES = 64 << 20


class Failed(Exception):
    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Delta(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode
_TROUBLE = aiohttp.ClientError, OSError, ValueError, msgspec.DecodeError


@dataclass(slots=True)
class Reply:
    """One streamed request, on the clock of `time.perf_counter`."""

    prompt: Prompt
    sent_at: float
    queued_s: float = 0  # here, after it was due
    arrivals: list[float] = field(default_factory=list)  # of the events that had a choice
    texts: list[str] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    finish_reason: str | None = None
    error: str = ""

    def read(self, line: bytes, now: float) -> None:
        if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
            event = _decode_event(data)
            if event.error:
                raise Failed(f"an error event: {_message({'error': event.error})}")
            self.usage = event.usage or self.usage
            if event.choices:
                choice = event.choices[0]
                self.arrivals.append(now)
                self.texts.append((choice.delta.content if choice.delta else choice.text) or "")
                self.finish_reason = choice.finish_reason or self.finish_reason

    def check(self, wanted: int, ignore_eos: bool) -> None:
        """A stream that just stops looks like a fast one, so only a whole one counts."""
        count = self.usage.completion_tokens
        if not self.finish_reason:
            raise Failed("the stream was cut: it ended without a finish reason")
        if ignore_eos or self.finish_reason == "length":
            if count is not None and count < wanted:
                raise Failed(f"the stream was short: {count} of {wanted} tokens")
            if count is None and self.finish_reason != "length":
                raise Failed(f"the stream was short: it ended with {self.finish_reason!r}")
        elif self.finish_reason in ("abort", "error"):
            raise Failed(f"the stream was cut: it ended with {self.finish_reason!r}")


class Server:
    """Use it with `async with`, and then call `meet`."""

    def __init__(self, config: ServerConfig) -> None:
        self._config, self.chat = config, config.backend == "openai-chat"
        self.model = config.model or ""  # whose tokenizer it is
        self._name = config.served_model_name or self.model
        root = (config.base_url or f"http://{join_address(config.host, config.port)}").rstrip("/")
        self._root = root if config.endpoint else root.removesuffix("/v1")  # the SDKs' base URLs end with it
        route = config.endpoint or ("/v1/chat/completions" if self.chat else "/v1/completions")
        self._url, self._numbers = f"{self._root}/{route.lstrip('/')}", itertools.count()
        if route.rstrip("/").endswith("chat/completions") and not self.chat:
            raise SetupError(f"--endpoint {route} needs --backend openai-chat")

    async def __aenter__(self) -> Self:
        config = self._config
        key = config.api_key or os.environ.get("P2PKV_API_KEY") or os.environ.get("OPENAI_API_KEY")
        self._session = aiohttp.ClientSession(
            headers=({"Authorization": f"Bearer {key}"} if key else {}) | config.headers,
            connector=aiohttp.TCPConnector(limit=0, ssl=not config.insecure),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S, sock_read=config.stall_timeout),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def meet(self, options: Json) -> None:
        """Learn the model's name, and try one small request, so that a wrong flag fails at once."""
        deadline = time.monotonic() + self._config.ready_check_timeout_sec
        while True:
            try:
                if not self.model:
                    await self._choose_model()
                await self._stream(Reply(Prompt("Hello", 1, 16), 0), options)
                return
            except Failed as error:
                if time.monotonic() >= deadline or 400 <= (error.status or 500) < 500:
                    unreached = isinstance(error.__cause__, OSError)
                    hint = _UNREACHED if unreached else _HINTS.get(error.status, "")
                    raise SetupError(f"a first request to {self._url} failed: {error}{hint}") from error
            await asyncio.sleep(0.5)

    def logprobs(self, alternatives: int) -> Json:
        return {"logprobs": True, "top_logprobs": alternatives} if self.chat else {"logprobs": alternatives}

    async def whole(self, prompt: Prompt, options: Json) -> Any:
        return await self._json("POST", self._url, self._body(prompt) | options)

    async def stream(self, prompt: Prompt, options: Json) -> Reply:
        reply = Reply(prompt, time.perf_counter())
        try:
            await self._stream(reply, options)
        except Failed as error:
            reply.error = str(error)
        return reply

    async def _stream(self, reply: Reply, options: Json) -> None:
        streamed: Json = {"stream": True, "stream_options": {"include_usage": True}}
        body = self._body(reply.prompt) | streamed | options
        prefix, pending = self._config.request_id_prefix, b""
        headers = {} if prefix is None else {"X-Request-Id": f"{prefix}{next(self._numbers)}"}
        try:
            async with self._session.post(self._url, json=body, headers=headers) as response:
                await _require_success(response)
                async for data in response.content.iter_any():
                    now = time.perf_counter()
                    *lines, pending = (pending + data).split(b"\n")
                    for line in lines:
                        reply.read(line, now)
                    if len(pending) > MAX_EVENT_BYTES:
                        raise Failed(f"an event is larger than {MAX_EVENT_BYTES >> 20} MiB")
        except _TROUBLE as error:
            raise Failed(("the stream was cut: " if reply.arrivals else "") + _describe(error)) from error
        wanted = body[self._length_field]  # --extra-body may have put anything there
        reply.check(wanted if isinstance(wanted, int) else 0, bool(body.get("ignore_eos")))

    @property
    def _length_field(self) -> str:
        return "max_completion_tokens" if self.chat else "max_tokens"

    def _body(self, prompt: Prompt) -> Json:
        messages = [{"role": "user", "content": prompt.text}]
        text = {"messages": messages} if self.chat else {"prompt": prompt.text}
        return {"model": self._name, **text, self._length_field: prompt.output_tokens}

    async def _choose_model(self) -> None:
        match await self._json("GET", f"{self._root}/v1/models"):
            case {"data": [{"id": str(name)} as first, *_]}:
                self._name, self.model = self._name or name, str(first.get("root") or name)
            case _:
                raise SetupError(f"{self._root}/v1/models lists no model; name one with --model")

    async def _json(self, method: str, url: str, body: Json | None = None) -> Any:
        try:
            async with self._session.request(method, url, json=body) as response:
                await _require_success(response)
                return msgspec.json.decode(await response.read())
        except _TROUBLE as error:
            raise Failed(_describe(error)) from error


_UNREACHED = ". Is the server up at that address? --ready-check-timeout-sec waits for one."
_HINTS: dict[int | None, str] = {
    401: ". Give the server's key with --api-key.",
    404: ". --model must be the name that it serves; `p2pkv serve` takes --served-model-name.",
    503: ". --ready-check-timeout-sec waits for a server that is starting.",
}


async def _require_success(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        body = await response.content.read(1 << 16)
        try:
            said = _message(msgspec.json.decode(body))
        except msgspec.DecodeError:
            said = repr(body[:300])
        raise Failed(f"HTTP {response.status}: {said}", response.status)


def _message(body: object) -> str:
    match body:
        case {"error": {"message": text}} | {"error": text} | {"message": text}:
            body = text
    return repr(str(body)[:300])


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
