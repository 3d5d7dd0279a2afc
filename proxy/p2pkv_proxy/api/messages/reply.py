"""Translates the neutral events to a message, or to the events that build one up."""

import json

from p2pkv_proxy.api.adapter import Adapter, Reply, ReplyContext
from p2pkv_proxy.api.errors import anthropic_error
from p2pkv_proxy.api.messages.bodies import MessagesBody
from p2pkv_proxy.api.messages.request import read_messages
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.generation.events import ChoiceUpdate, Event, Finish, Reasoning, Text, ToolCall, Usage
from p2pkv_proxy.generation.request import Json

# Clients send a thinking block back only if it has a signature. We check none, so any value will do.
SIGNATURE = "unsigned"

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessagesReply(Reply):
    """It remembers which block of the stream is open."""

    def __init__(self, body: MessagesBody, context: ReplyContext) -> None:
        self._context = context
        self._has_started = False
        self._block_index = -1
        self._open_kind: type[Event] | None = None
        self._finish: Finish | None = None

    def whole(self, choices: list[ChoiceUpdate], usage: Usage) -> Json:
        (update,) = choices
        return self._message(list(map(_block, update.events)), update.finish, _usage(usage))

    def events(self, update: ChoiceUpdate, usage: Usage) -> list[Json]:
        events = []
        if not self._has_started:
            # This waits for the first token, because only then is the cache hit known.
            self._has_started = True
            message = self._message([], None, _usage(usage) | {"output_tokens": 0})
            events.append({"type": "message_start", "message": message})
        for event in update.events:
            if type(event) is not self._open_kind:
                events += self._stop_block()
                events.append(self._start_block(event))
            events.append(self._block_delta(_delta(event)))
            if isinstance(event, ToolCall):
                events += self._stop_block()
        self._finish = update.finish
        return events

    def final_events(self, usage: Usage) -> list[Json]:
        return [
            *self._stop_block(),
            {"type": "message_delta", "delta": _stop_fields(self._finish), "usage": _usage(usage)},
            {"type": "message_stop"},
        ]

    def error_events(self, error: ApiError) -> list[Json]:
        return [anthropic_error(error)]

    def _message(self, content: list[Json], finish: Finish | None, usage: Json) -> Json:
        return {
            "id": f"msg_{self._context.reply_id}",
            "type": "message",
            "role": "assistant",
            "model": self._context.model,
            "content": content,
            **_stop_fields(finish),
            "usage": usage,
        }

    def _start_block(self, event: Event) -> Json:
        self._block_index += 1
        self._open_kind = type(event)
        if isinstance(event, Text):
            empty_block: Json = {"type": "text", "text": ""}
        elif isinstance(event, Reasoning):
            empty_block = {"type": "thinking", "thinking": "", "signature": ""}
        else:
            empty_block = {"type": "tool_use", "id": event.id, "name": event.name, "input": {}}
        return {"type": "content_block_start", "index": self._block_index, "content_block": empty_block}

    def _block_delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._block_index, "delta": delta}

    def _stop_block(self) -> list[Json]:
        events = []
        if self._open_kind is Reasoning:
            events.append(self._block_delta({"type": "signature_delta", "signature": SIGNATURE}))
        if self._open_kind:
            events.append({"type": "content_block_stop", "index": self._block_index})
        self._open_kind = None
        return events


def _block(event: Event) -> Json:
    if isinstance(event, Text):
        return {"type": "text", "text": event.text}
    if isinstance(event, Reasoning):
        return {"type": "thinking", "thinking": event.text, "signature": SIGNATURE}
    return {"type": "tool_use", "id": event.id, "name": event.name, "input": json.loads(event.arguments)}


def _delta(event: Event) -> Json:
    if isinstance(event, Text):
        return {"type": "text_delta", "text": event.text}
    if isinstance(event, Reasoning):
        return {"type": "thinking_delta", "thinking": event.text}
    return {"type": "input_json_delta", "partial_json": event.arguments}


def _stop_fields(finish: Finish | None) -> Json:
    if finish and finish.reason == "stop" and isinstance(finish.stop, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": finish.stop}
    return {"stop_reason": _STOP_REASONS[finish.reason] if finish else None, "stop_sequence": None}


def _usage(usage: Usage) -> Json:
    """Unlike OpenAI's, these counts of the input do not overlap."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.output_tokens,
    }


MESSAGES = Adapter(MessagesBody, read_messages, MessagesReply)
