"""Translates a body to the neutral request."""

from p2pkv_proxy.api.constraints import one_constraint
from p2pkv_proxy.api.errors import NO_THREADS
from p2pkv_proxy.api.messages.bodies import (
    Message,
    MessagesBody,
    MessagesToolChoice,
    OutputFormat,
    TextBlock,
    ThinkingBlock,
    ToolDefinition,
    ToolResultBlock,
    ToolUseBlock,
)
from p2pkv_proxy.api.sampling import read_sampling
from p2pkv_proxy.api.tools import check_tools, history_call, make_tool
from p2pkv_proxy.api.turns import Turn, current_turn
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.generation.request import Conversation, GenerationRequest, Json, Tool, ToolChoice

# A coding agent begins its system prompt with such a line. Its value changes with every request, so in the
# prompt it would defeat the prefix cache.
BILLING_HEADER = "x-anthropic-billing-header:"
# The start of the types of the tools that Anthropic's servers run. They are left out.
_HOSTED_TOOLS = "web_search", "web_fetch", "code_execution", "tool_search", "advisor"


def read_messages(body: MessagesBody) -> GenerationRequest:
    if body.thread is not None:
        reason = "thread: this server stores nothing, so send the whole history in messages"
        raise ApiError(400, reason, "thread", NO_THREADS)
    turns: list[Turn] = []
    _add_system(turns, body.system)
    for index, message in enumerate(body.messages):
        _add_message(turns, message, f"messages.{index}")
    if not turns:
        raise ApiError(400, "messages: no message has any content", "messages")
    # A final assistant message is the start of the reply.
    is_prefilled = turns[-1].role == "assistant" and any(turns[-1].texts) and not turns[-1].calls
    conversation = Conversation(
        messages=[turn.as_message() for turn in turns],
        tools=[_tool(each) for each in body.tools if not (each.type or "").startswith(_HOSTED_TOOLS)],
        tool_choice=_tool_choice(body.tool_choice),
        reasoning_effort=body.output_config.effort,
        enable_thinking=body.thinking.type != "disabled",
        template_variables=body.chat_template_kwargs,
        add_generation_prompt=not is_prefilled,
        continue_final_message=is_prefilled,
    )
    check_tools(conversation.tools, conversation.tool_choice)
    constraint = one_constraint(
        [
            ("output_config.format", "json", _schema_of(body.output_config.format)),
            ("output_format", "json", _schema_of(body.output_format)),
        ]
    )
    if is_prefilled and (constraint or conversation.tool_choice.mode == "required"):
        reason = "messages: a final assistant message cannot go with an output format or a forced call"
        raise ApiError(400, reason, "messages")
    return GenerationRequest(
        input=conversation,
        template=read_sampling(body, body.stop_sequences, "stop_sequences"),
        constraint=constraint,
        seed=body.seed,
        max_tokens=body.max_tokens,
        may_end_at_context=True,
    )


def _add_system(turns: list[Turn], blocks: list[TextBlock]) -> None:
    texts = [
        block.text.partition("\n")[2] if block.text.startswith(BILLING_HEADER) else block.text
        for block in blocks
    ]
    if any(texts):
        turns.append(Turn("system", texts))


def _add_message(turns: list[Turn], message: Message, path: str) -> None:
    """As on Anthropic's servers, consecutive messages of one role are one turn."""
    role = message.role
    system_blocks = []
    for block in message.content:
        if isinstance(block, TextBlock) and role == "system":
            system_blocks.append(block)
        elif isinstance(block, TextBlock):
            if block.text or role == "user":
                current_turn(turns, role).texts.append(block.text)
        elif isinstance(block, ThinkingBlock) and role == "assistant":
            current_turn(turns, role).reasonings.append(block.thinking)
        elif isinstance(block, ToolUseBlock) and role == "assistant":
            current_turn(turns, role).calls.append(history_call(block.id, block.name, block.input))
        elif isinstance(block, ToolResultBlock) and role == "user":
            turns.append(_tool_turn(block))
        else:
            raise ApiError(400, f"{path}: the role {role} cannot have a {block.type} block", "messages")
    _add_system(turns, system_blocks)


def _tool_turn(block: ToolResultBlock) -> Turn:
    texts = [part.text for part in block.content or []]
    if block.is_error:  # no template has a place for the flag
        texts.insert(0, "Error:")
    return Turn("tool", texts, tool_call_id=block.tool_use_id)


def _tool(definition: ToolDefinition) -> Tool:
    if definition.type not in (None, "custom"):
        reason = f"tools: the type {definition.type!r:.64} is not supported; give a name and an input_schema"
        raise ApiError(400, reason, "tools")
    if definition.name is None or definition.input_schema is None:
        raise ApiError(400, "tools: a tool needs a name and an input_schema", "tools")
    return make_tool(definition.name, definition.description, definition.input_schema, definition.strict)


def _tool_choice(choice: MessagesToolChoice) -> ToolChoice:
    if choice.type == "tool":
        if choice.name is None:
            raise ApiError(400, "tool_choice: the type tool needs a name", "tool_choice")
        return ToolChoice(mode="required", names=frozenset([choice.name]), allows_several_calls=False)
    return ToolChoice(
        mode="required" if choice.type == "any" else choice.type,
        allows_several_calls=not choice.disable_parallel_tool_use,
    )


def _schema_of(output_format: OutputFormat | None) -> Json | None:
    return output_format.schema_ if output_format else None
