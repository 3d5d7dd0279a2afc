"""What the APIs share of tools: their checks, and the form in which calls enter a conversation."""

from collections import Counter
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic_core import from_json

from p2pkv_proxy.api.json_limits import check_value_counts
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.generation.request import NO_PARAMETERS, TOOL_NAME_PATTERN, Json, Tool, ToolChoice

MAX_TOOLS = 1024

ToolName = Annotated[str, Field(pattern=f"^{TOOL_NAME_PATTERN}$")]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def tool_of(definition: Json) -> Tool:
    """Takes a valid definition in the form of chat completions."""
    function = definition["function"]
    parameters = function.get("parameters") or NO_PARAMETERS
    return Tool(function["name"], parameters, bool(function.get("strict")), definition)


def make_tool(name: str, description: str | None, parameters: Json | None, is_strict: bool | None) -> Tool:
    function = {
        "name": name,
        "description": description,
        "parameters": parameters,
        "strict": is_strict or None,
    }
    given = {key: value for key, value in function.items() if value is not None}
    return tool_of({"type": "function", "function": given})


def check_num_tools(count: int) -> None:
    if count > MAX_TOOLS:
        raise ApiError(400, f"there are {count} tools, and the limit is {MAX_TOOLS}", "tools")


def check_tools(tools: list[Tool], choice: ToolChoice) -> None:
    check_num_tools(len(tools))
    names = Counter(tool.name for tool in tools)
    for tool in tools:
        if names[tool.name] > 1:
            raise ApiError(400, f"two tools are named {tool.name!r}", "tools")
        if tool.parameters.get("type", "object") != "object":
            raise ApiError(400, f"the parameters of the tool {tool.name!r} must be of type object", "tools")
    if unknown := sorted((choice.names or set()) - names.keys()):
        raise ApiError(400, f"tool_choice names {unknown[0][:128]!r}, which is not in tools", "tool_choice")
    if choice.mode == "required" and not (names if choice.names is None else choice.names):
        raise ApiError(400, "tool_choice requires a call, but there is no function to call", "tool_choice")


def history_call(call_id: str, name: str, arguments: object) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def decode_arguments(messages: list[Json]) -> None:
    """Turn each call's arguments into an object, as templates expect them. Anything else is left as it is."""
    functions: list[Any] = [
        call.get("function")
        for message in messages
        if isinstance(message.get("tool_calls"), list)
        for call in message["tool_calls"]
        if isinstance(call, dict)
    ]
    encoded = [
        each for each in functions if isinstance(each, dict) and isinstance(each.get("arguments"), str)
    ]
    # JSON within a string has escaped the limits on the body's values.
    check_value_counts("".join(function["arguments"] for function in encoded).encode(), context_len=None)
    for function in encoded:
        with suppress(ValueError):
            arguments = from_json(function["arguments"].strip() or "{}")
            if isinstance(arguments, dict):
                function["arguments"] = arguments
