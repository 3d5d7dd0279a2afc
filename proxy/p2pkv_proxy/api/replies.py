"""Response bodies and stream events."""

import time
from typing import Any

from starlette.responses import JSONResponse

from p2pkv.protocol.requests import FinishReason
from p2pkv_proxy.api.bodies import ChatBody, Generation
from p2pkv_proxy.api.logprobs import Describe, Scored, for_chat, for_completion
from p2pkv_proxy.core.errors import ApiError

Json = dict[str, Any]


def error_body(error: ApiError) -> Json:
    kind = {401: "authentication_error", 429: "rate_limit_error"}.get(error.status, "invalid_request_error")
    kind = "server_error" if error.status >= 500 else kind
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def error_response(error: ApiError) -> JSONResponse:
    headers = {"Retry-After": "1"} if error.status in (429, 503) else None
    return JSONResponse(error_body(error), error.status, headers)


class Reply:
    """The objects that answer one request, on either route."""

    def __init__(
        self, body: Generation, request: str, model: str, prompt_tokens: int, describe: Describe
    ) -> None:
        self.request, self.stream = request, body.stream
        self._chat, self._token_ids = isinstance(body, ChatBody), body.return_token_ids
        self._options, self._prompt_tokens, self._describe = body.stream_options, prompt_tokens, describe
        self._started: set[int] = set()
        kind = "chat.completion" + ".chunk" * body.stream if self._chat else "text_completion"
        identifier = f"{'chatcmpl' if self._chat else 'cmpl'}-{request}"
        self._head = {"id": identifier, "object": kind, "created": int(time.time()), "model": model}

    def choice(
        self,
        index: int,
        text: str,
        tokens: list[int],
        scored: Scored | None,
        finish_reason: FinishReason | None,
    ) -> Json:
        logprobs = scored and (for_chat if self._chat else for_completion)(scored, self._describe)
        choice: Json = {"index": index, "logprobs": logprobs, "finish_reason": finish_reason}
        if not self._chat:
            choice["text"] = text
        elif index in self._started:
            choice["delta"] = {"content": text}
        else:
            # The role comes with the first token. Clients time that token by the first event with choices.
            self._started.add(index)
            choice["delta" if self.stream else "message"] = {"role": "assistant", "content": text}
        if self._token_ids:
            choice["token_ids"] = tokens
        return choice

    def whole(self, choices: list[Json], generated: int, cached: int) -> Json:
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self._prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        return {**self._head, "choices": choices, "usage": usage}

    def event(self, choice: Json, generated: int, cached: int) -> Json:
        if self._options.continuous_usage_stats:
            return self.whole([choice], generated, cached)
        return {**self._head, "choices": [choice]}

    def last_events(self, generated: int, cached: int) -> list[Json]:
        return [self.whole([], generated, cached)] if self._options.include_usage else []
