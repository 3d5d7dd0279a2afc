"""Presents namespaces and custom tools to the model as plain functions, and maps their calls back."""

from collections import Counter
from typing import NamedTuple

from p2pkv_proxy.api.responses.bodies import ResponsesTool
from p2pkv_proxy.api.tools import check_num_tools, make_tool
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.generation.request import Tool

INPUT_KEY = "input"  # the one argument of a custom tool
MAX_REPEATED_CHARACTERS = 1 << 22

_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {INPUT_KEY: {"type": "string"}},
    "required": [INPUT_KEY],
}


class ClientTool(NamedTuple):
    """A tool as the client knows it."""

    namespace: str | None
    name: str
    is_custom: bool = False


class Toolbox:
    """The tools of one request. Hosted tools are left out, since nothing here could run them.

    The model sees a tool by its own name. Only if two share one does a namespace become part of it.
    """

    def __init__(self, tools: list[ResponsesTool]) -> None:
        members: list[tuple[ResponsesTool | None, ResponsesTool]] = []
        for tool in tools:
            if tool.type in ("function", "custom", "namespace") and tool.name is None:
                raise ApiError(400, f"tools: a tool of the type {tool.type} needs a name", "tools")
            if tool.type == "namespace":
                members += [(tool, member) for member in tool.tools or []]
            else:
                members.append((None, tool))
        members = [(namespace, tool) for namespace, tool in members if tool.type in ("function", "custom")]
        _check_size(members)
        num_uses = Counter(tool.name for _, tool in members)

        self.functions: list[Tool] = []
        self._client_tools: dict[str, ClientTool] = {}
        self._function_names: dict[tuple[str | None, str], str] = {}
        for namespace, tool in members:
            if tool.name is None:
                raise ApiError(400, "tools: a tool in a namespace needs a name", "tools")
            client_tool = ClientTool(namespace.name if namespace else None, tool.name, tool.type == "custom")
            full_name = f"{namespace.name}__{tool.name}" if namespace else tool.name
            function_name = full_name if num_uses[tool.name] > 1 else tool.name
            self.functions.append(_as_function(function_name, tool, namespace))
            self._function_names[client_tool.namespace, tool.name] = function_name
            self._client_tools[function_name] = client_tool
            self._client_tools.setdefault(full_name, client_tool)

    def function_name(self, namespace: str | None, name: str) -> str:
        return self._function_names.get((namespace, name), name)

    def client_tool(self, function_name: str) -> ClientTool:
        """The model may also have made up the name."""
        return self._client_tools.get(function_name, ClientTool(None, function_name))


def _check_size(members: list[tuple[ResponsesTool | None, ResponsesTool]]) -> None:
    """A namespace's description is repeated in each of its tools, so a small body could multiply."""
    check_num_tools(len(members))
    size = sum(len(namespace.description or "") for namespace, _ in members if namespace)
    if size > MAX_REPEATED_CHARACTERS:
        message = (
            f"tools: the namespaces' descriptions come to {size} characters over all their tools, "
            f"and the limit is {MAX_REPEATED_CHARACTERS}"
        )
        raise ApiError(400, message, "tools")


def _as_function(name: str, tool: ResponsesTool, namespace: ResponsesTool | None) -> Tool:
    paragraphs = [tool.description]
    if namespace:
        paragraphs.append(f"It belongs to {namespace.name}. {namespace.description or ''}".strip())
    if tool.format and (definition := tool.format.get("definition")):
        paragraphs.append(f"The input must follow this grammar:\n{definition}")
    description = "\n\n".join(filter(None, paragraphs)) or tool.description
    parameters = _CUSTOM_PARAMETERS if tool.type == "custom" else tool.parameters
    return make_tool(name, description, parameters, tool.strict)
