"""Fits a conversation's messages to what a chat template can render, and changes nothing else."""

import hashlib
import json
import re
from dataclasses import dataclass
from itertools import groupby, takewhile

from p2pkv_proxy.chat.formats import ReasoningFormat, ToolFormat
from p2pkv_proxy.chat.parser import SHORT_ID_LENGTH
from p2pkv_proxy.generation.request import Conversation, Json, Tool

SYSTEM_ROLES = "system", "developer"
_SHORT_ID = re.compile(f"[A-Za-z0-9]{{{SHORT_ID_LENGTH}}}")


@dataclass(frozen=True, kw_only=True)
class TemplateTraits:
    """What a template does, as found by rendering small conversations with it."""

    knows_developer_role: bool
    keeps_late_system: bool  # it renders a system message that is not the first message, and in its place
    needs_encoded_arguments: bool  # it fails unless a call's arguments are a string
    allows_user_after_tool: bool
    lists_tools: bool
    needs_whole_definitions: bool  # it fails on a tool without a description or parameters


def fit_messages(
    conversation: Conversation,
    traits: TemplateTraits,
    tool_format: ToolFormat | None,
    reasoning_format: ReasoningFormat | None,
) -> list[Json]:
    messages = with_known_roles(conversation.messages, traits)
    if not traits.keeps_late_system:
        messages = _with_one_system_message(messages)
    if not traits.allows_user_after_tool:
        messages = _with_no_user_after_tool(messages)
    if traits.needs_encoded_arguments:
        messages = list(map(_with_encoded_arguments, messages))
    if reasoning_format and reasoning_format.history_key != "reasoning_content":
        messages = [_with_reasoning_as(reasoning_format.history_key, each) for each in messages]
    if tool_format and tool_format.has_short_ids:
        messages = list(map(_with_short_ids, messages))
    if tool_format and tool_format.separator is None:
        messages = _with_one_call_per_turn(messages)
    if tool_format and conversation.tools and not traits.lists_tools:
        messages = _with_tools_listed(messages, conversation.tools, tool_format)
    return messages


def with_known_roles(messages: list[Json], traits: TemplateTraits) -> list[Json]:
    """`developer` is OpenAI's newer name for the system role."""
    if traits.knows_developer_role:
        return messages
    return [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]


def _calls_of(message: Json) -> list[Json]:
    calls = message.get("tool_calls")
    return calls if isinstance(calls, list) and all(isinstance(call, dict) for call in calls) else []


def is_system(message: Json) -> bool:
    return message["role"] in SYSTEM_ROLES


def _joined(messages: list[Json], role: str) -> Json:
    return messages[0] | {"role": role, "content": "\n\n".join(each["content"] for each in messages)}


def _with_one_system_message(messages: list[Json]) -> list[Json]:
    """A late system message becomes user text where it stands. At the top, it would change the prefix.

    It joins the user messages beside it, because some templates require that users and assistants alternate.
    """
    leading = list(takewhile(is_system, messages))
    fitted = [_joined(leading, leading[0]["role"])] if leading else []
    for _, group in groupby(messages[len(leading) :], lambda each: is_system(each) or each["role"] == "user"):
        run = list(group)
        fitted += [_joined(run, "user")] if any(map(is_system, run)) else run
    return fitted


def _with_no_user_after_tool(messages: list[Json]) -> list[Json]:
    """User text that follows a tool's result joins that result."""
    groups: list[list[Json]] = []
    for message in messages:
        if message["role"] == "user" and groups and groups[-1][0]["role"] == "tool":
            groups[-1].append(message)
        else:
            groups.append([message])
    return [_joined(group, group[0]["role"]) for group in groups]


def _with_encoded_arguments(message: Json) -> Json:
    def encoded(call: Json) -> Json:
        function = call.get("function")
        if not isinstance(function, dict) or not isinstance(function.get("arguments"), dict):
            return call
        return call | {
            "function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        }

    calls = _calls_of(message)
    return message | {"tool_calls": list(map(encoded, calls))} if calls else message


def _with_reasoning_as(key: str, message: Json) -> Json:
    reasoning = message.get("reasoning_content")
    if not isinstance(reasoning, str):
        return message
    if _calls_of(message) and message["content"]:  # such a template takes only one text beside a call
        return message | {key: f"{reasoning}\n\n{message['content']}", "content": ""}
    return message | {key: reasoning}


def _with_short_ids(message: Json) -> Json:
    def shortened(fields: Json, key: str) -> Json:
        call_id = fields.get(key)
        if not isinstance(call_id, str) or _SHORT_ID.fullmatch(call_id):
            return fields
        return fields | {key: hashlib.sha256(call_id.encode()).hexdigest()[:SHORT_ID_LENGTH]}

    if calls := _calls_of(message):
        return message | {"tool_calls": [shortened(call, "id") for call in calls]}
    return shortened(message, "tool_call_id")


def _with_one_call_per_turn(messages: list[Json]) -> list[Json]:
    """Each of several calls gets a turn of its own, just before its result."""
    fitted: list[Json] = []
    unanswered: dict[str, Json] = {}  # the turns that have yet to be placed, by the id of their call

    def place_unanswered() -> None:
        fitted.extend(unanswered.values())
        unanswered.clear()

    for message in messages:
        calls = _calls_of(message)
        if message["role"] != "tool":
            place_unanswered()
        elif turn := unanswered.pop(str(message.get("tool_call_id")), None):
            fitted.append(turn)
        has_distinct_ids = len({str(call.get("id")) for call in calls}) == len(calls)
        if len(calls) > 1 and has_distinct_ids:
            for index, call in enumerate(calls):
                texts = message if index == 0 else {"role": "assistant", "content": ""}
                unanswered[str(call.get("id"))] = texts | {"tool_calls": [call]}
        else:
            fitted.append(message)
    place_unanswered()
    return fitted


def _with_tools_listed(messages: list[Json], tools: list[Tool], tool_format: ToolFormat) -> list[Json]:
    """DeepSeek's templates render calls and results, but leave the list of tools to the system message."""
    definitions = "\n".join(json.dumps(tool.definition, ensure_ascii=False) for tool in tools)
    listing = f"You may call these tools:\n\n{definitions}\n\nWrite a call exactly like this:\n\n"
    system = {"role": "system", "content": listing + _example_call(tool_format)}
    first, *others = messages
    if is_system(first):
        return [_joined([first, system], first["role"]), *others]
    return [system, *messages]


def _example_call(tool_format: ToolFormat) -> str:
    arguments = '{"argument_name": "value"}'
    if tags := tool_format.tags:
        arguments = f"{tags.key_begin}argument_name{tags.key_end}value{tags.value_end}"
    if tool_format.name_end is None:
        call = f'{{"name": "tool_name", "{tool_format.arguments_key}": {arguments}}}'
    else:
        call = f"tool_name{tool_format.name_end}{arguments}"
    return tool_format.markers[0] + tool_format.begin + call + tool_format.call_end + tool_format.end
