"""The request body. `count_tokens` takes the same one."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from p2pkv_proxy.api.sampling import PositiveLength, SamplingBody, StopStrings
from p2pkv_proxy.api.tools import MAX_TOOLS, ReasoningEffort, ToolName
from p2pkv_proxy.api.validation import MAX_MESSAGES, OpenModel, text_or_parts, unsupported_part
from p2pkv_proxy.generation.request import Json


def _only(*block_types: str) -> BeforeValidator:
    """A document of plain text and a reference to a tool count as text."""

    def check(block: object) -> object:
        match block:
            case {"type": "document", "source": {"type": "text", "data": text}}:
                return {"type": "text", "text": text}
            case {"type": "tool_reference", "tool_name": name}:
                return {"type": "text", "text": name}
            case dict() if block.get("type") not in block_types:
                raise unsupported_part(block.get("type"))
        return block

    return BeforeValidator(check)


class TextBlock(OpenModel):
    type: Literal["text"]
    text: str


Texts = Annotated[list[Annotated[TextBlock, _only("text")]], Field(fail_fast=True), text_or_parts("text")]


class ThinkingBlock(OpenModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""  # a redacted block comes from another server, and has nothing that we can read


class ToolUseBlock(OpenModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResultBlock(OpenModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts | None = None
    is_error: bool | None = None


Block = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
    _only("text", "thinking", "redacted_thinking", "tool_use", "tool_result"),
]


class Message(OpenModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], Field(fail_fast=True), text_or_parts("text")]


class ToolDefinition(OpenModel):
    type: str | None = None  # any but "custom" is a tool that only Anthropic's servers or models know
    name: ToolName | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class MessagesToolChoice(OpenModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(OpenModel):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(OpenModel):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(OpenModel):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class MessagesBody(SamplingBody):
    ignores_unknown_fields: ClassVar[bool] = True
    unsupported_fields: ClassVar[dict[str, tuple[object, ...]]] = {"mcp_servers": ([],), "container": ()}

    thread: object = None  # it is refused
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Texts = Field(default=[])
    max_tokens: PositiveLength | None = None
    stop_sequences: StopStrings = Field(default=[])
    tools: list[ToolDefinition] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: MessagesToolChoice = MessagesToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    chat_template_kwargs: Json = Field(default_factory=dict)
    # The caller's own records and hints. They have no effect on the reply.
    metadata: Json | None = None
    cache_control: Json | None = None
    service_tier: str | None = None
