"""Translates the neutral events to a response, or to the events that build one up."""

import itertools
import json
import secrets
import time
from typing import NamedTuple

from p2pkv_proxy.api.adapter import Adapter, Reply, ReplyContext
from p2pkv_proxy.api.responses.bodies import ResponsesBody
from p2pkv_proxy.api.responses.request import read_response
from p2pkv_proxy.api.responses.tools import INPUT_KEY, Toolbox
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.generation.events import ChoiceUpdate, Reasoning, Text, ToolCall, Usage
from p2pkv_proxy.generation.request import Json

_REPEATED_FIELDS = {
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "temperature",
    "text", "tool_choice", "tools", "top_p",
}  # fmt: skip


class _TextKind(NamedTuple):
    """How the items of one kind of text are written."""

    id_prefix: str
    item_fields: Json
    part_type: str  # it also names the events
    part_fields: Json
    event_fields: Json


_TEXT_KINDS = {
    Text: _TextKind(
        "msg",
        {"type": "message", "role": "assistant"},
        "output_text",
        {"annotations": [], "logprobs": []},
        {"logprobs": []},
    ),
    Reasoning: _TextKind("rs", {"type": "reasoning", "summary": []}, "reasoning_text", {}, {}),
}


class ResponsesReply(Reply):
    """Owns the response's items. Without a stream it makes the same events, and drops them."""

    def __init__(self, body: ResponsesBody, context: ReplyContext) -> None:
        self._toolbox = Toolbox(body.tools)
        self._common_fields = {
            "id": f"resp_{context.reply_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": context.model,
            "store": False,
            **body.model_dump(
                include=_REPEATED_FIELDS, by_alias=True, exclude_none=True, serialize_as_any=True
            ),
        }
        self._sequence_numbers = itertools.count()
        self._events: list[Json] = []
        self._has_started = False
        self._items: list[Json] = []  # those that are done
        self._status = "completed"
        # The item whose text is being written.
        self._open_kind: _TextKind | None = None
        self._open_id = ""
        self._texts: list[str] = []

    def whole(self, choices: list[ChoiceUpdate], usage: Usage) -> Json:
        (update,) = choices
        self.events(update, usage)
        response: Json = self.final_events(usage)[-1]["response"]
        return response

    def events(self, update: ChoiceUpdate, usage: Usage) -> list[Json]:
        self._start()
        for event in update.events:
            if isinstance(event, ToolCall):
                self._add_call(event)
            else:
                self._add_text(_TEXT_KINDS[type(event)], event.text)
        if update.finish and update.finish.reason == "length":
            self._status = "incomplete"
        return self._take_events()

    def final_events(self, usage: Usage) -> list[Json]:
        if not self._items and not self._open_kind:  # clients take a response without items for a fault
            self._open_text(_TEXT_KINDS[Text])
        self._close_text(self._status)
        response = self._response(self._status)
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        }
        if self._status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._emit(self._status, response=response)
        return self._take_events()

    def error_events(self, error: ApiError) -> list[Json]:
        self._start()
        self._close_text("incomplete")
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self._emit(
            "failed", response=self._response("failed") | {"error": {"code": code, "message": error.message}}
        )
        return self._take_events()

    def _response(self, status: str) -> Json:
        pending = {"error": None, "incomplete_details": None, "usage": None}
        return {**self._common_fields, "status": status, "output": self._items[:], **pending}

    def _emit(self, name: str, /, **fields: object) -> None:
        self._events.append(
            {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers), **fields}
        )

    def _take_events(self) -> list[Json]:
        events = self._events
        self._events = []
        return events

    def _start(self) -> None:
        if not self._has_started:
            self._has_started = True
            self._emit("created", response=self._response("in_progress"))
            self._emit("in_progress", response=self._response("in_progress"))

    def _announce_item(self, item: Json) -> None:
        self._emit("output_item.added", output_index=len(self._items), item=item | {"status": "in_progress"})

    def _finish_item(self, item: Json) -> None:
        self._emit("output_item.done", output_index=len(self._items), item=item)
        self._items.append(item)

    # Messages and reasoning.

    def _emit_for_part(self, name: str, **fields: object) -> None:
        self._emit(name, item_id=self._open_id, output_index=len(self._items), content_index=0, **fields)

    def _add_text(self, kind: _TextKind, text: str) -> None:
        if kind is not self._open_kind:
            self._close_text("completed")
            self._open_text(kind)
        self._texts.append(text)
        self._emit_for_part(f"{kind.part_type}.delta", delta=text, **kind.event_fields)

    def _open_text(self, kind: _TextKind) -> None:
        self._open_kind = kind
        self._open_id = _new_item_id(kind.id_prefix)
        self._announce_item({"id": self._open_id, **kind.item_fields, "content": []})
        self._emit_for_part(
            "content_part.added", part={"type": kind.part_type, "text": "", **kind.part_fields}
        )

    def _close_text(self, status: str) -> None:
        kind = self._open_kind
        if kind is None:
            return
        text = "".join(self._texts)
        part = {"type": kind.part_type, "text": text, **kind.part_fields}
        self._emit_for_part(f"{kind.part_type}.done", text=text, **kind.event_fields)
        self._emit_for_part("content_part.done", part=part)
        self._finish_item({"id": self._open_id, **kind.item_fields, "content": [part], "status": status})
        self._open_kind = None
        self._texts = []

    # Calls.

    def _add_call(self, call: ToolCall) -> None:
        self._close_text("completed")
        tool = self._toolbox.client_tool(call.name)
        item: Json = {
            "id": _new_item_id("fc"),
            "type": "function_call",
            "call_id": call.id,
            "name": tool.name,
        }
        field = "arguments"
        text = call.arguments
        if tool.is_custom:
            item |= {"id": _new_item_id("ctc"), "type": "custom_tool_call"}
            field = "input"
            given_input = json.loads(call.arguments).get(INPUT_KEY)
            text = given_input if isinstance(given_input, str) else call.arguments
        if tool.namespace:
            item["namespace"] = tool.namespace
        place = {"item_id": item["id"], "output_index": len(self._items)}
        self._announce_item(item | {field: ""})
        self._emit(f"{item['type']}_{field}.delta", **place, delta=text)
        self._emit(f"{item['type']}_{field}.done", **place, **{"name": tool.name, field: text})
        self._finish_item(item | {field: text, "status": "completed"})


def _new_item_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


RESPONSES = Adapter(ResponsesBody, read_response, ResponsesReply)
