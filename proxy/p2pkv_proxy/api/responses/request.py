"""Translates a body to the neutral request."""

from p2pkv_proxy.api.constraints import one_constraint
from p2pkv_proxy.api.responses.bodies import (
    NO_STORED_STATE,
    CallOutputItem,
    CustomCallItem,
    FunctionCallItem,
    Item,
    MessageItem,
    ReasoningItem,
    ResponsesBody,
    TextFormat,
    TextPart,
)
from p2pkv_proxy.api.responses.tools import INPUT_KEY, Toolbox
from p2pkv_proxy.api.sampling import read_sampling
from p2pkv_proxy.api.tools import check_tools, decode_arguments, history_call
from p2pkv_proxy.api.turns import Turn, current_turn
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.generation.request import ANY_OBJECT, Conversation, GenerationRequest, Json, ToolChoice

# A history from another server may have records of hosted tools. They are left out, as those tools are.
_HOSTED_ITEMS = ("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call")


def read_response(body: ResponsesBody) -> GenerationRequest:
    if "message.output_text.logprobs" in body.include:
        raise ApiError(400, "include: this route gives no log-probs", "include", "unsupported_parameter")
    toolbox = Toolbox(body.tools)
    turns = [Turn("system", [body.instructions])] if body.instructions else []
    for index, item in enumerate(body.input):
        _add_item(turns, item, toolbox, f"input.{index}")
    if not turns:
        raise ApiError(400, "input: no item has any content", "input")
    messages = [turn.as_message() for turn in turns]
    decode_arguments(messages)
    conversation = Conversation(
        messages=messages,
        tools=toolbox.functions,
        tool_choice=_tool_choice(body, toolbox),
        reasoning_effort=body.reasoning.effort,
        template_variables=body.chat_template_kwargs,
        field_name="input",
    )
    check_tools(conversation.tools, conversation.tool_choice)
    return GenerationRequest(
        input=conversation,
        template=read_sampling(body, [], "stop"),
        constraint=one_constraint([("text.format", "json", _schema_of(body.text.format))]),
        seed=body.seed,
        max_tokens=body.max_output_tokens,
        may_end_at_context=True,
    )


def _add_item(turns: list[Turn], item: Item, toolbox: Toolbox, path: str) -> None:
    """An assistant's consecutive items are one turn."""
    if isinstance(item, MessageItem) and item.role == "assistant":
        current_turn(turns, "assistant").texts += _texts(item.content)
    elif isinstance(item, MessageItem):
        turns.append(Turn(item.role, _texts(item.content)))
    elif isinstance(item, ReasoningItem):
        if reasonings := _texts(item.content or item.summary or []):
            current_turn(turns, "assistant").reasonings += reasonings
    elif isinstance(item, FunctionCallItem | CustomCallItem):
        arguments = item.arguments if isinstance(item, FunctionCallItem) else {INPUT_KEY: item.input}
        name = toolbox.function_name(item.namespace, item.name)
        current_turn(turns, "assistant").calls.append(history_call(item.call_id, name, arguments))
    elif isinstance(item, CallOutputItem):
        turns.append(Turn("tool", _texts(item.output), tool_call_id=item.call_id))
    elif item.type == "item_reference":
        raise ApiError(400, f"{path} refers to a stored item, but {NO_STORED_STATE}", "input")
    elif item.type not in _HOSTED_ITEMS:
        raise ApiError(400, f"{path}: items of the type {item.type[:64]!r} are not supported", "input")


def _texts(parts: list[TextPart]) -> list[str]:
    return [part.text or part.refusal for part in parts]


def _tool_choice(body: ResponsesBody, toolbox: Toolbox) -> ToolChoice:
    choice = body.tool_choice
    if isinstance(choice, str):
        return ToolChoice(mode=choice, allows_several_calls=body.parallel_tool_calls)
    is_list = choice.type == "allowed_tools"
    references = (choice.tools or []) if is_list else [choice]
    names = frozenset(
        toolbox.function_name(each.namespace, each.name or "")
        for each in references
        if each.type in ("function", "custom")
    )
    if is_list:
        return ToolChoice(
            mode=choice.mode or "auto", names=names, allows_several_calls=body.parallel_tool_calls
        )
    return ToolChoice(mode="required", names=names, allows_several_calls=False)


def _schema_of(text_format: TextFormat | None) -> Json | None:
    if text_format is None or text_format.type == "text":
        return None
    if text_format.type == "json_object":
        return ANY_OBJECT
    if text_format.schema_ is None:
        raise ApiError(400, "text.format: the type json_schema needs a schema", "text")
    return text_format.schema_
