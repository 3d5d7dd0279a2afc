"""Builds the grammar of a whole reply: free reasoning, and then valid calls or a constrained answer.

Workers see only this grammar. They rebuild a choice's position in it from its tokens, so the end of the
reasoning needs no state of its own in a handoff or a failover.
"""

import json
from collections.abc import Mapping
from typing import Any

from p2pkv_proxy.chat.arguments import alternatives, constants, properties_of, types_of
from p2pkv_proxy.chat.formats import Tags, ToolFormat
from p2pkv_proxy.chat.lark import ANY_TEXT, LarkWriter, either, regex
from p2pkv_proxy.chat.parser import ReasoningState, ReplySyntax
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.generation.request import MAX_GRAMMAR_CHARACTERS, Constraint, Conversation, Json, Tool
from p2pkv_proxy.text.schemas import DATE_PATTERN

_NEWLINES = r"/\n{1,4}/?"
_ANY_OBJECT = {"type": "object"}
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
# llguidance knows formats only for strings in quotes.
_UNQUOTED_FORMATS = {
    "date": DATE_PATTERN,
    "time": _TIME,
    "date-time": f"({DATE_PATTERN})T{_TIME}",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": r"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@[A-Za-z0-9]+([.-][A-Za-z0-9]+)*\.[A-Za-z]{2,}",
    "uri": r"[a-z][a-z0-9+.-]*:[A-Za-z0-9._~:/?#@!$&'()*+,;=%-]+",
}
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
    may_reason = syntax.reasoning is not None and syntax.reasoning_state is not ReasoningState.OVER
    if not constrains_calls(conversation) and not (answer and (may_reason or syntax.calls)):
        return answer
    field = answer.field if answer and not constrains_calls(conversation) else "tools"
    writer = LarkWriter(marker_tokens)
    body = writer.rule(either(_bodies(writer, conversation, answer, syntax)))
    start = body
    if syntax.reasoning and may_reason:
        reasoning_format = syntax.reasoning.format
        gap = "" if reasoning_format.frames_answer else _NEWLINES
        start = f"{writer.text_until(reasoning_format.end)} {gap} {body}"
        if syntax.reasoning_state is ReasoningState.MAY_BEGIN:
            start = f"{gap} ({writer.literal(reasoning_format.begin)} {start} | {body})"
    constraint = Constraint(field, "reply", writer.finish(start))
    if len(constraint.text) > 2 * MAX_GRAMMAR_CHARACTERS:
        message = (
            f"{field}: the grammar has {len(constraint.text)} characters, "
            f"and the limit is {2 * MAX_GRAMMAR_CHARACTERS}"
        )
        raise ApiError(400, message, constraint.top_level_field)
    return constraint


def _bodies(
    writer: LarkWriter, conversation: Conversation, answer: Constraint | None, syntax: ReplySyntax
) -> list[str]:
    """The alternatives for what follows the reasoning."""
    answer_begin = ""
    if syntax.reasoning and syntax.reasoning_state is not ReasoningState.OVER:
        answer_begin = writer.literal(syntax.reasoning.format.answer_begin)
    if syntax.calls is None:
        assert answer
        return [f"{answer_begin} {writer.subgrammar(answer.kind, answer.text)}"]

    tool_format = syntax.calls.format
    calls = writer.rule(_calls_after_marker(writer, tool_format, conversation))
    bodies = [f"{writer.literal(marker)} {calls}" for marker in tool_format.markers]
    if conversation.tool_choice.mode == "required":
        return bodies
    if answer:
        return [*bodies, f"{answer_begin} {writer.subgrammar(answer.kind, answer.text)}"]
    # Free text must hold nothing that the parser would take for a call.
    text = f"{ANY_TEXT} & ~{regex(f'(?s:.*)(?:{tool_format.opener})(?s:.*)')}"
    if not answer_begin:
        bodies = [
            f"{writer.text_until(marker, text) if marker else ''} {calls}" for marker in tool_format.markers
        ]
    return [*bodies, f"{answer_begin} {writer.terminal(text)}"]


def _calls_after_marker(writer: LarkWriter, tool_format: ToolFormat, conversation: Conversation) -> str:
    is_required = conversation.tool_choice.mode == "required"
    options = []
    for tool in conversation.callable_tools:
        parameters = _closed(tool.parameters) if is_required or tool.is_strict else _ANY_OBJECT
        options.append(_call(writer, tool_format, tool, parameters))
    call = writer.rule(either(options))
    further_calls = ""
    if tool_format.separator is not None and conversation.tool_choice.allows_several_calls:
        further_calls = f"({writer.literal(tool_format.separator)} {call})*"
    return f"{writer.literal(tool_format.begin)} {call} {further_calls} {writer.literal(tool_format.end)}"


def _closed(parameters: Json) -> Json:
    """A schema allows unlisted properties by default, but a function would not take them."""
    schema = _ANY_OBJECT | parameters
    required = schema.get("required", [])
    lists_all = isinstance(required, list) and all(str(name) in properties_of(schema) for name in required)
    if "properties" in schema and lists_all and not schema.keys() & _OPENING_KEYWORDS:
        return schema | {"additionalProperties": False}
    return schema


def _call(writer: LarkWriter, tool_format: ToolFormat, tool: Tool, parameters: Json) -> str:
    if tool_format.tags:
        arguments = _tagged_arguments(writer, tool_format.tags, parameters)
    else:
        arguments = writer.subgrammar("json", json.dumps(parameters))
    if tool_format.name_end is None:
        head = f'{{"name": "{tool.name}", "{tool_format.arguments_key}": '
        return f"{writer.literal(head)} {arguments} {writer.literal('}' + tool_format.call_end)}"
    head = tool.name + tool_format.name_end
    return f"{writer.literal(head)} {arguments} {writer.literal(tool_format.call_end)}"


# Arguments with tags of their own.


def _tagged_arguments(writer: LarkWriter, tags: Tags, parameters: Json) -> str:
    """Arguments come in the order of the schema's properties."""
    options = []
    for schema in alternatives(parameters, parameters):
        required = schema.get("required")
        required_keys = list(map(str, required)) if isinstance(required, list) else []
        properties = dict(properties_of(schema))
        for key in required_keys:
            properties.setdefault(key, {})
        arguments = []
        for key, value_schema in properties.items():
            value = _tagged_value(writer, tags, value_schema, parameters)
            argument = writer.rule(f"{writer.literal(tags.key_begin + key)} {value}")
            arguments.append(argument if key in required_keys else f"{argument}?")
        other_values = schema.get("additionalProperties", True)
        if not properties and other_values is not False:
            value = _tagged_value(writer, tags, other_values, parameters)
            arguments.append(f"({writer.literal(tags.key_begin)} /[A-Za-z0-9_.-]{{1,128}}/ {value})*")
        options.append(" ".join(arguments) or '""')
    return either(options)


def _tagged_value(writer: LarkWriter, tags: Tags, schema: Any, root: Json) -> str:
    """What follows an argument's key."""
    strings = []
    others = []
    for branch in alternatives(schema, root):
        types = types_of(branch)
        if "string" in types:
            strings.append(_unquoted_string(branch))
        if other_types := sorted(types - {"string"}):
            others.append(branch | {"type": [*other_types, "integer"] if "number" in types else other_types})
    options = []
    if strings:
        options.append(f"{writer.literal(tags.key_end)} {writer.text_until(tags.value_end, either(strings))}")
    if others and (tags.json_key_end or ANY_TEXT not in strings):
        value = writer.subgrammar("json", _with_definitions({"anyOf": others}, root))
        key_end = writer.literal(tags.json_key_end or tags.key_end)
        options.append(f"{key_end} {value} {writer.literal(tags.value_end)}")
    return either(options)


def _unquoted_string(schema: Json) -> str:
    """A terminal expression for the strings that a schema allows."""
    if (values := constants(schema)) is not None:
        return either([json.dumps(value, ensure_ascii=False) for value in values if isinstance(value, str)])
    patterns = []
    if "minLength" in schema or "maxLength" in schema:
        patterns.append(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")
    if isinstance(pattern := schema.get("pattern"), str):
        patterns.append(pattern.removeprefix("^").removesuffix("$"))  # to match whole is stricter
    if format_pattern := _UNQUOTED_FORMATS.get(str(schema.get("format"))):
        patterns.append(format_pattern)
    return " & ".join(map(regex, patterns)) or ANY_TEXT


def _with_definitions(schema: Json, root: Json) -> str:
    """A part of a schema as a schema of its own, with all that its references need."""
    text = json.dumps(schema)
    if '"$ref"' not in text:
        return text
    sections = {name: root[name] for name in ("$defs", "definitions") if isinstance(root.get(name), dict)}
    bare_root = {keyword: value for keyword, value in root.items() if keyword not in sections}
    sections["$defs"] = sections.get("$defs", {}) | {"p2pkv-root": bare_root}
    text = json.dumps(schema | sections).replace('"$ref": "#"', '"$ref": "#/$defs/p2pkv-root"')
    return text.replace('"$ref": "#/properties/', '"$ref": "#/$defs/p2pkv-root/properties/')
