"""The load tester's client for OpenAI's API."""

import asyncio
import itertools
import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import aiohttp
import msgspec

from p2pkv.bench.serve.config import ServerConfig
from p2pkv.bench.serve.prompts import AnyPrompt, Json, Prompt
from p2pkv.net.addresses import join_address
from p2pkv.protocol.errors import SetupError

CONNECT_TIMEOUT_S = 60
MAX_EVENT_BYTES = 64 << 20


class RequestFailed(Exception):
    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status


class _PromptTokensDetails(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptTokensDetails | None = None


class _Delta(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode
_REQUEST_ERRORS = aiohttp.ClientError, OSError, ValueError, msgspec.DecodeError


@dataclass(slots=True)
class Reply:
    """What has arrived of one streamed response. Its times are from `time.perf_counter`."""

    prompt: AnyPrompt
    sent_at: float
    queued_s: float = 0  # how long the request waited in this client after it was due
    arrivals: list[float] = field(default_factory=list)  # the time of each event that had a choice
    texts: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)  # only if the request has `return_token_ids`
    usage: Usage = field(default_factory=Usage)
    finish_reason: str | None = None
    error: str = ""
    conversation: int = 0  # the index of its conversation in the batch
    turn: int = 0  # and its own index in that conversation

    @property
    def text(self) -> str:
        return "".join(self.texts)

    @property
    def cached_tokens(self) -> int | None:
        details = self.usage.prompt_tokens_details
        return details.cached_tokens if details else None

    def add_line(self, line: bytes, now: float) -> None:
        if not line.startswith(b"data:"):
            return
        data = line.removeprefix(b"data:").strip()
        if data in (b"", b"[DONE]"):
            return
        event = _decode_event(data)
        if event.error:
            raise RequestFailed(f"an error event: {_error_message({'error': event.error})}")
        if event.usage:
            self.usage = event.usage
        if event.choices:
            choice = event.choices[0]
            text = choice.delta.content if choice.delta else choice.text
            self.arrivals.append(now)
            self.texts.append(text or "")
            self.token_ids += choice.token_ids or ()
            if choice.finish_reason:
                self.finish_reason = choice.finish_reason

    def check_complete(self, max_tokens: int, ignore_eos: bool) -> None:
        """Raise if the stream stopped early. It would otherwise count as a fast one."""
        num_tokens = self.usage.completion_tokens
        if not self.finish_reason:
            raise RequestFailed("the stream was cut: it ended without a finish reason")
        if ignore_eos or self.finish_reason == "length":
            if num_tokens is not None and num_tokens < max_tokens:
                raise RequestFailed(f"the stream was short: {num_tokens} of {max_tokens} tokens")
            if num_tokens is None and self.finish_reason != "length":
                raise RequestFailed(f"the stream was short: it ended with {self.finish_reason!r}")
        elif self.finish_reason in ("abort", "error"):
            raise RequestFailed(f"the stream was cut: it ended with {self.finish_reason!r}")


class Client:
    """Owns the HTTP session to the server under test. Only the event loop may call it.

    Enter it with `async with`, and call `wait_until_ready` before anything else.
    """

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self.is_chat = config.backend == "openai-chat"
        self.model = config.model or ""  # also the default name of the tokenizer
        self._served_name = config.served_model_name or self.model
        self._max_tokens_field = "max_completion_tokens" if self.is_chat else "max_tokens"
        self._request_numbers = itertools.count()
        self._base_url = (config.base_url or f"http://{join_address(config.host, config.port)}").rstrip("/")
        if config.endpoint:
            route = config.endpoint
        else:
            route = "/v1/chat/completions" if self.is_chat else "/v1/completions"
            self._base_url = self._base_url.removesuffix("/v1")  # a base URL for OpenAI's SDKs includes it
        self._url = f"{self._base_url}/{route.lstrip('/')}"
        if route.rstrip("/").endswith("chat/completions") and not self.is_chat:
            raise SetupError(f"--endpoint {route} needs --backend openai-chat")

    async def __aenter__(self) -> Self:
        config = self._config
        key = config.api_key or os.environ.get("P2PKV_API_KEY") or os.environ.get("OPENAI_API_KEY")
        authorization = {"Authorization": f"Bearer {key}"} if key else {}
        self._session = aiohttp.ClientSession(
            headers=authorization | config.headers,
            connector=aiohttp.TCPConnector(limit=0, ssl=not config.insecure),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S, sock_read=config.stall_timeout),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def wait_until_ready(self, fields: Json) -> Reply:
        """Learn the model's name, and send one small request, so that a wrong flag fails before the load."""
        deadline = time.monotonic() + self._config.ready_check_timeout_sec
        prompt = Prompt("Hello", num_tokens=1, num_output_tokens=16)
        while True:
            try:
                if not self.model:
                    await self._choose_model()
                reply = Reply(prompt, sent_at=0)
                await self.stream_into(reply, fields)
                return reply
            except RequestFailed as error:
                is_client_error = error.status is not None and 400 <= error.status < 500
                if is_client_error or time.monotonic() >= deadline:
                    is_unreachable = isinstance(error.__cause__, OSError)
                    hint = _UNREACHABLE_HINT if is_unreachable else _HINT_BY_STATUS.get(error.status, "")
                    raise SetupError(f"a first request to {self._url} failed: {error}{hint}") from error
            await asyncio.sleep(0.5)

    async def max_model_len(self) -> int | None:
        """The context length that the server lists for the model. OpenAI's API does not require one."""
        with suppress(RequestFailed, LookupError, TypeError):
            models = await self._request_json("GET", f"{self._base_url}/v1/models")
            for model in models["data"]:
                if model["id"] == self._served_name and isinstance(model["max_model_len"], int):
                    return model["max_model_len"]
        return None

    def logprobs_fields(self, num_top_logprobs: int) -> Json:
        if self.is_chat:
            return {"logprobs": True, "top_logprobs": num_top_logprobs}
        return {"logprobs": num_top_logprobs}

    async def complete(self, prompt: AnyPrompt, fields: Json) -> Any:
        """Send a request that is not streamed, and return its JSON. A failure raises `RequestFailed`."""
        return await self._request_json("POST", self._url, self._body(prompt) | fields)

    async def stream(self, prompt: AnyPrompt, fields: Json) -> Reply:
        """Send a streamed request. A failure is recorded in the reply's `error`, and not raised."""
        reply = Reply(prompt, sent_at=time.perf_counter())
        try:
            await self.stream_into(reply, fields)
        except RequestFailed as error:
            reply.error = str(error)
        return reply

    async def stream_into(self, reply: Reply, fields: Json) -> None:
        """Fill in the reply as its events arrive. A failure raises `RequestFailed`."""
        fields = {"stream": True, "stream_options": {"include_usage": True}} | fields
        # Only the bytes are kept while the request waits. A list of token ids takes several times as much.
        body = json.dumps(self._body(reply.prompt) | fields).encode()
        headers = {"Content-Type": "application/json"}
        if self._config.request_id_prefix is not None:
            headers["X-Request-Id"] = f"{self._config.request_id_prefix}{next(self._request_numbers)}"
        partial_line = b""
        try:
            async with self._session.post(
                self._url, data=aiohttp.BytesPayload(body), headers=headers
            ) as response:
                await _require_success(response)
                async for data in response.content.iter_any():
                    now = time.perf_counter()
                    *lines, partial_line = (partial_line + data).split(b"\n")
                    for line in lines:
                        reply.add_line(line, now)
                    if len(partial_line) > MAX_EVENT_BYTES:
                        raise RequestFailed(f"an event is larger than {MAX_EVENT_BYTES >> 20} MiB")
        except _REQUEST_ERRORS as error:
            context = "the stream was cut: " if reply.arrivals else ""
            raise RequestFailed(context + _describe(error)) from error
        max_tokens = fields.get(self._max_tokens_field, reply.prompt.num_output_tokens)
        if not isinstance(max_tokens, int):  # --extra-body may have replaced it with anything
            max_tokens = 0
        reply.check_complete(max_tokens, bool(fields.get("ignore_eos")))

    def _body(self, prompt: AnyPrompt) -> Json:
        body = {"model": self._served_name} | prompt.body(self.is_chat)
        body[self._max_tokens_field] = prompt.num_output_tokens
        return body

    async def _choose_model(self) -> None:
        """Take the first model that the server lists. vLLM gives the checkpoint's own name as `root`."""
        match await self._request_json("GET", f"{self._base_url}/v1/models"):
            case {"data": [{"id": str(name)} as first, *_]}:
                self._served_name = self._served_name or name
                self.model = str(first.get("root") or name)
            case _:
                raise SetupError(f"{self._base_url}/v1/models lists no model; name one with --model")

    async def _request_json(self, method: str, url: str, body: Json | None = None) -> Any:
        try:
            async with self._session.request(method, url, json=body) as response:
                await _require_success(response)
                return msgspec.json.decode(await response.read())
        except _REQUEST_ERRORS as error:
            raise RequestFailed(_describe(error)) from error


_UNREACHABLE_HINT = ". Is the server up at that address? --ready-check-timeout-sec waits for one."
_HINT_BY_STATUS: dict[int | None, str] = {
    401: ". Give the server's key with --api-key.",
    404: ". --model must be the name that it serves; `p2pkv serve` takes --served-model-name.",
    503: ". --ready-check-timeout-sec waits for a server that is starting.",
}


async def _require_success(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        body = await response.content.read(1 << 16)
        try:
            message = _error_message(msgspec.json.decode(body))
        except msgspec.DecodeError:
            message = repr(body[:300])
        raise RequestFailed(f"HTTP {response.status}: {message}", response.status)


def _error_message(body: object) -> str:
    """Servers put the message in different places. If it is in none of them, the whole body is shown."""
    match body:
        case {"error": {"message": text}} | {"error": text} | {"message": text}:
            body = text
    return repr(str(body)[:300])


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
