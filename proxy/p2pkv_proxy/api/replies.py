"""Response bodies and stream events."""

import time
from typing import Any

from starlette.responses import JSONResponse

from p2pkv.protocol.requests import FinishReason
from p2pkv_proxy.api.bodies import BaseBody, ChatBody
from p2pkv_proxy.api.logprobs import DescribeToken, ScoredTokens, chat_logprobs, completion_logprobs
from p2pkv_proxy.core.errors import ApiError

Json = dict[str, Any]


def error_body(error: ApiError) -> Json:
    if error.status >= 500:
        error_type = "server_error"
    elif error.status == 429:
        error_type = "rate_limit_error"
    elif error.status == 401:
        error_type = "authentication_error"
    else:
        error_type = "invalid_request_error"
    return {"error": {"message": error.message, "type": error_type, "param": error.param, "code": error.code}}


def error_response(error: ApiError) -> JSONResponse:
    headers = {"Retry-After": "1"} if error.status in (429, 503) else None
    return JSONResponse(error_body(error), error.status, headers)


class ReplyBuilder:
    """Builds the JSON objects that answer one HTTP request, on either route.

    It remembers only which chat choices have been given their role. One thread at a time may call it.
    """

    def __init__(
        self, body: BaseBody, request_id: str, model: str, num_prompt_tokens: int, describe: DescribeToken
    ) -> None:
        self.request_id = request_id
        self.is_stream = body.stream
        self._is_chat = isinstance(body, ChatBody)
        self._return_token_ids = body.return_token_ids
        self._stream_options = body.stream_options
        self._num_prompt_tokens = num_prompt_tokens
        self._describe = describe
        self._format_logprobs = chat_logprobs if self._is_chat else completion_logprobs
        self._choices_with_role: set[int] = set()
        if self._is_chat:
            reply_id = f"chatcmpl-{request_id}"
            object_type = "chat.completion.chunk" if body.stream else "chat.completion"
        else:
            reply_id = f"cmpl-{request_id}"
            object_type = "text_completion"
        self._common_fields = {
            "id": reply_id,
            "object": object_type,
            "created": int(time.time()),
            "model": model,
        }

    def choice(
        self,
        index: int,
        text: str,
        tokens: list[int],
        scored: ScoredTokens | None,
        finish_reason: FinishReason | None,
    ) -> Json:
        logprobs = self._format_logprobs(scored, self._describe) if scored else None
        choice: Json = {"index": index, "logprobs": logprobs, "finish_reason": finish_reason}
        if not self._is_chat:
            choice["text"] = text
        elif index in self._choices_with_role:
            choice["delta"] = {"content": text}
        else:
            # The role gets no event of its own, because clients time the first token by the first event.
            self._choices_with_role.add(index)
            field = "delta" if self.is_stream else "message"
            choice[field] = {"role": "assistant", "content": text}
        if self._return_token_ids:
            choice["token_ids"] = tokens
        return choice

    def with_usage(self, choices: list[Json], num_generated: int, num_cached: int) -> Json:
        """An unstreamed reply, or an event that carries the usage."""
        usage = {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": num_generated,
            "total_tokens": self._num_prompt_tokens + num_generated,
            "prompt_tokens_details": {"cached_tokens": num_cached},
        }
        return {**self._common_fields, "choices": choices, "usage": usage}

    def event(self, choice: Json, num_generated: int, num_cached: int) -> Json:
        if self._stream_options.continuous_usage_stats:
            return self.with_usage([choice], num_generated, num_cached)
        return {**self._common_fields, "choices": [choice]}

    def final_events(self, num_generated: int, num_cached: int) -> list[Json]:
        if self._stream_options.include_usage:
            return [self.with_usage([], num_generated, num_cached)]
        return []
