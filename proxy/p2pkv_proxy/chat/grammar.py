"""Builds the grammar of a whole reply: free reasoning, and then valid calls or a constrained answer.

In Qwen3's format, with a strict tool and a `tool_choice` of `auto`, it comes to this:

    start: ("<think>" ANY_TEXT "</think>")? body
    body:  TEXT_WITHOUT_A_CALL | TEXT_WITHOUT_A_CALL "<tool_call>" call ("<tool_call>" call)*
    call:  '{"name": "get_weather", "arguments": ' @the_tools_schema "}</tool_call>"

Workers see only this grammar. They rebuild a choice's position in it from its tokens, so the end of the
reasoning needs no state of its own in a handoff or a failover.
"""

import json
from collections.abc import Mapping

from p2pkv_proxy.chat.arguments import Unenforceable, properties_of
from p2pkv_proxy.chat.formats import ReasoningFormat, ToolFormat
from p2pkv_proxy.chat.lark import ANY_TEXT, GrammarTooLarge, LarkWriter, either, regex
from p2pkv_proxy.chat.parser import ReasoningState, ReplySyntax
from p2pkv_proxy.chat.tagged_grammar import TaggedArguments
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.generation.request import (
    ANY_OBJECT,
    MAX_GRAMMAR_CHARACTERS,
    Constraint,
    Conversation,
    Json,
    Tool,
)

MAX_REPLY_GRAMMAR_CHARACTERS = 2 * MAX_GRAMMAR_CHARACTERS

_NEWLINES = r"/\n{1,4}/?"
# A schema with one of these may allow properties that it does not list.
_OPENING_KEYWORDS = {"additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf"}


def constrains_calls(conversation: Conversation) -> bool:
    choice = conversation.tool_choice
    tools = conversation.callable_tools
    is_restricted = choice.mode == "required" or choice.names is not None
    return bool(tools) and (is_restricted or any(tool.is_strict for tool in tools))


def reply_constraint(
    conversation: Conversation,
    answer: Constraint | None,
    syntax: ReplySyntax,
    marker_tokens: Mapping[str, int],
) -> Constraint | None:
    """`answer` is the client's constraint, which applies only to a reply that calls no tool."""
    reasoning = None  # its format, if the reply may still reason
    if syntax.reasoning and syntax.reasoning_state is not ReasoningState.OVER:
        reasoning = syntax.reasoning.format
    if constrains_calls(conversation):
        field = "tools"
    elif answer and (reasoning or syntax.calls):
        field = answer.field
    else:
        return answer

    writer = LarkWriter(marker_tokens, MAX_REPLY_GRAMMAR_CHARACTERS)
    answer_begin = writer.literal(reasoning.answer_begin) if reasoning else ""
    try:
        body = writer.rule(either(_bodies(writer, conversation, answer, answer_begin, syntax)))
        start = _after_reasoning(writer, body, reasoning, syntax.reasoning_state) if reasoning else body
        return Constraint(field, "reply", writer.finish(start))
    except GrammarTooLarge:
        message = (
            f"{field}: the reply's grammar exceeds the limit of {MAX_REPLY_GRAMMAR_CHARACTERS} characters"
        )
        raise ApiError(400, message, field.partition(".")[0]) from None


def _after_reasoning(writer: LarkWriter, body: str, reasoning: ReasoningFormat, state: ReasoningState) -> str:
    gap = "" if reasoning.frames_answer else _NEWLINES
    from_within = f"{writer.text_until(reasoning.end)} {gap} {body}"
    if state is ReasoningState.OPEN:
        return from_within
    return f"{gap} {writer.literal(reasoning.begin)} {from_within} | {body}"


def _bodies(
    writer: LarkWriter,
    conversation: Conversation,
    answer: Constraint | None,
    answer_begin: str,
    syntax: ReplySyntax,
) -> list[str]:
    """The alternatives for what follows the reasoning."""
    answers = []
    if answer and conversation.tool_choice.mode != "required":
        answers.append(f"{answer_begin} {writer.subgrammar(answer.kind, answer.text)}")
    if syntax.calls is None:
        return answers

    tool_format = syntax.calls.format
    rivals_json = tool_format.may_lack_marker and answer is not None and answer.kind == "json"
    calls = writer.rule(_calls_after_marker(writer, tool_format, conversation, rivals_json))
    only_calls = [f"{writer.literal(marker)} {calls}" for marker in tool_format.markers]
    if answer or conversation.tool_choice.mode == "required":
        return only_calls + answers
    # Free text must hold nothing that the parser would take for a call.
    text = f"{ANY_TEXT} & ~{regex(f'(?s:.*)(?:{tool_format.opener})(?s:.*)')}"
    only_text = f"{answer_begin} {writer.terminal(text)}"
    if answer_begin:  # the text would be a message of its own, which ends the reply
        return [*only_calls, only_text]
    texts_before = [writer.text_until(marker, text) if marker else "" for marker in tool_format.markers]
    return [*(f"{each} {calls}" for each in texts_before), only_text]


def _calls_after_marker(
    writer: LarkWriter, tool_format: ToolFormat, conversation: Conversation, rivals_json: bool
) -> str:
    is_required = conversation.tool_choice.mode == "required"
    options = []
    for tool in conversation.callable_tools:
        parameters = _closed(tool.parameters) if is_required or tool.is_strict else ANY_OBJECT
        options.append(_call(writer, tool_format, tool, parameters, rivals_json))
    call = writer.rule(either(options))
    further_calls = ""
    if tool_format.separator is not None and conversation.tool_choice.allows_several_calls:
        further_calls = f"({writer.literal(tool_format.separator)} {call})*"
    return f"{writer.literal(tool_format.begin)} {call} {further_calls} {writer.literal(tool_format.end)}"


def _closed(parameters: Json) -> Json:
    """A schema allows unlisted properties by default, but a function would not take them."""
    schema = ANY_OBJECT | parameters
    required = schema.get("required", [])
    lists_all = isinstance(required, list) and all(str(name) in properties_of(schema) for name in required)
    if "properties" in schema and lists_all and not schema.keys() & _OPENING_KEYWORDS:
        return schema | {"additionalProperties": False}
    return schema


def _call(
    writer: LarkWriter, tool_format: ToolFormat, tool: Tool, parameters: Json, rivals_json: bool
) -> str:
    """With `rivals_json`, a JSON answer may stand where the call does, and no marker tells them apart."""
    arguments = _arguments(writer, tool_format, tool, parameters)
    if tool_format.name_end is not None:
        head = writer.literal(tool.name + tool_format.name_end)
        return f"{head} {arguments} {writer.literal(tool_format.call_end)}"
    # llguidance's lexer takes the longest lexeme, and never backtracks. So the head must be one lexeme to
    # outlast free text, but must end its lexemes where JSON does to leave room for a JSON answer.
    lexemes = [
        "{",
        '"name"',
        ":",
        " ",
        f'"{tool.name}"',
        ",",
        " ",
        f'"{tool_format.arguments_key}"',
        ":",
        " ",
    ]
    head = " ".join(map(writer.literal, lexemes)) if rivals_json else writer.literal("".join(lexemes))
    return f"{head} {arguments} {writer.literal('}' + tool_format.call_end)}"


def _arguments(writer: LarkWriter, tool_format: ToolFormat, tool: Tool, parameters: Json) -> str:
    if tool_format.tags is None:
        return writer.subgrammar("json", json.dumps(parameters))
    try:
        return TaggedArguments(writer, tool_format.tags, parameters).expression()
    except Unenforceable as error:
        message = (
            f"tools: this model's format of calls cannot enforce the schema of {tool.name!r}, as {error}"
        )
        raise ApiError(400, message, "tools", "invalid_grammar") from None
