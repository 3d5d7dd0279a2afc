"""Translates the neutral events to response bodies and chunks."""

import time
from abc import abstractmethod

from msgspec import structs

from p2pkv_proxy.api.adapter import Adapter, Reply, ReplyContext
from p2pkv_proxy.api.completions import logprobs
from p2pkv_proxy.api.completions.bodies import BaseBody, ChatBody, CompletionBody
from p2pkv_proxy.api.completions.request import read_chat, read_completion
from p2pkv_proxy.api.errors import openai_error
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.generation.events import ChoiceUpdate, Event, Reasoning, Text, ToolCall, Usage
from p2pkv_proxy.generation.request import Json

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default. A chat runs to the end of the context.


class _ChoicesReply(Reply):
    """What the two routes share."""

    last_stream_data = b"[DONE]"

    def __init__(self, body: BaseBody, context: ReplyContext, id_prefix: str, object_type: str) -> None:
        self._return_token_ids = body.return_token_ids
        self._stream_options = body.stream_options
        self._describe = context.describe
        self._common_fields = {
            "id": f"{id_prefix}-{context.reply_id}",
            "object": object_type,
            "created": int(time.time()),
            "model": context.model,
        }

    @abstractmethod
    def _streamed_choices(self, update: ChoiceUpdate) -> list[Json]:
        """Each becomes a chunk."""

    def events(self, update: ChoiceUpdate, usage: Usage) -> list[Json]:
        if self._stream_options.continuous_usage_stats:
            return [self._with_usage([choice], usage) for choice in self._streamed_choices(update)]
        return [{**self._common_fields, "choices": [choice]} for choice in self._streamed_choices(update)]

    def final_events(self, usage: Usage) -> list[Json]:
        return [self._with_usage([], usage)] if self._stream_options.include_usage else []

    def error_events(self, error: ApiError) -> list[Json]:
        return [openai_error(error)]

    def _choice(self, update: ChoiceUpdate, scored: Json | None, field: str, value: object) -> Json:
        choice: Json = {"index": update.index, "logprobs": scored, "finish_reason": None, field: value}
        if self._return_token_ids:
            choice["token_ids"] = update.tokens
        if finish := update.finish:
            choice["finish_reason"] = finish.reason
            if finish.stop is not None:
                choice["stop_reason"] = finish.stop
            if finish.scores:
                choice |= structs.asdict(finish.scores)
        return choice

    def _prompt_logprobs(self, update: ChoiceUpdate) -> Json:
        if update.prompt_logprobs is None:
            return {}
        return {"prompt_logprobs": logprobs.prompt_logprobs(update.prompt_logprobs, self._describe)}

    def _with_usage(self, choices: list[Json], usage: Usage) -> Json:
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        if usage.reasoning_tokens is not None:
            counts["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
        return {**self._common_fields, "choices": choices, "usage": counts}


class CompletionReply(_ChoicesReply):
    def __init__(self, body: CompletionBody, context: ReplyContext) -> None:
        super().__init__(body, context, "cmpl", "text_completion")

    def whole(self, choices: list[ChoiceUpdate], usage: Usage) -> Json:
        return self._with_usage(
            [self._text_choice(each) | self._prompt_logprobs(each) for each in choices], usage
        )

    def _streamed_choices(self, update: ChoiceUpdate) -> list[Json]:
        return [self._text_choice(update)]

    def _text_choice(self, update: ChoiceUpdate) -> Json:
        scored = logprobs.completion_logprobs(update.logprobs, self._describe) if update.logprobs else None
        return self._choice(update, scored, "text", _joined(update.events, Text))


class ChatReply(_ChoicesReply):
    """It remembers how many calls each choice has made, from the chunk that gave the choice its role."""

    def __init__(self, body: ChatBody, context: ReplyContext) -> None:
        super().__init__(
            body, context, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        )
        self._num_calls: dict[int, int] = {}

    def whole(self, choices: list[ChoiceUpdate], usage: Usage) -> Json:
        messages = [self._chat_choice(each, "message", _message(each.events)) for each in choices]
        return self._with_usage(messages, usage) | self._prompt_logprobs(choices[0])

    def _streamed_choices(self, update: ChoiceUpdate) -> list[Json]:
        """Each event gets a chunk of its own, because some clients read only one field of a delta."""
        index = update.index
        is_first = index not in self._num_calls
        if is_first:
            self._num_calls[index] = 0
        deltas = [self._delta(index, event) for event in update.events]
        if not deltas:
            if not (is_first or update.finish or update.logprobs or self._return_token_ids):
                return []
            deltas = [{"content": ""}]
        if is_first:
            # The role gets no chunk of its own, because clients time the first token by the first chunk.
            deltas[0] = {"role": "assistant", **deltas[0]}
        last = self._chat_choice(update, "delta", deltas.pop())
        if not deltas:
            return [last]
        without_tokens = ChoiceUpdate(index, [], [])
        return [*(self._chat_choice(without_tokens, "delta", delta) for delta in deltas), last]

    def _delta(self, index: int, event: Event) -> Json:
        if isinstance(event, Text):
            return {"content": event.text}
        if isinstance(event, Reasoning):
            return _reasoning_fields(event.text)
        call_index = self._num_calls[index]
        self._num_calls[index] += 1
        return {"tool_calls": [{"index": call_index, **_tool_call(event)}]}

    def _chat_choice(self, update: ChoiceUpdate, field: str, message: Json) -> Json:
        scored = logprobs.chat_logprobs(update.logprobs, self._describe) if update.logprobs else None
        return self._choice(update, scored, field, message)


def _joined(events: list[Event], kind: type[Text] | type[Reasoning]) -> str:
    return "".join([event.text for event in events if isinstance(event, kind)])


def _message(events: list[Event]) -> Json:
    message: Json = {"role": "assistant", "content": _joined(events, Text)}
    if reasoning := _joined(events, Reasoning):
        message |= _reasoning_fields(reasoning)
    if calls := [_tool_call(event) for event in events if isinstance(event, ToolCall)]:
        message |= {"content": message["content"] or None, "tool_calls": calls}
    return message


def _reasoning_fields(text: str) -> Json:
    """Clients know it by one of two names."""
    return {"reasoning": text, "reasoning_content": text}


def _tool_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


COMPLETIONS = Adapter(CompletionBody, read_completion, CompletionReply, DEFAULT_COMPLETION_TOKENS)
CHAT_COMPLETIONS = Adapter(ChatBody, read_chat, ChatReply)
