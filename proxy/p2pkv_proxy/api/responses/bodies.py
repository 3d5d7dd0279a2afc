"""The request body."""

from typing import Annotated, ClassVar, Final, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator
from pydantic_core import PydanticCustomError

from p2pkv_proxy.api.sampling import PositiveLength, SamplingBody
from p2pkv_proxy.api.tools import MAX_TOOLS, ReasoningEffort, ToolName
from p2pkv_proxy.api.validation import MAX_MESSAGES, OpenModel, text_or_parts, unsupported_part
from p2pkv_proxy.generation.request import Json

NO_STORED_STATE: Final = "this server stores nothing, so send the whole history in input"


class TextPart(OpenModel):
    type: str
    text: str = ""
    refusal: str = ""

    @field_validator("type")
    @classmethod
    def _is_text(cls, part_type: str) -> str:
        if part_type not in (
            "input_text",
            "output_text",
            "reasoning_text",
            "summary_text",
            "text",
            "refusal",
        ):
            raise unsupported_part(part_type)
        return part_type


Texts = Annotated[list[TextPart], Field(fail_fast=True), text_or_parts("input_text")]


class MessageItem(OpenModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Texts


class ReasoningItem(OpenModel):
    content: Texts | None = None
    summary: Texts | None = None


class FunctionCallItem(OpenModel):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCallItem(OpenModel):
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class CallOutputItem(OpenModel):
    call_id: str
    output: Texts


class OtherItem(OpenModel):
    type: str


_ITEM_KINDS = {
    "message": "message",
    "reasoning": "reasoning",
    "function_call": "function_call",
    "custom_tool_call": "custom_tool_call",
    "function_call_output": "call_output",
    "custom_tool_call_output": "call_output",
}


def _item_kind(item: object) -> str:
    item_type = item.get("type") if isinstance(item, dict) else None
    return _ITEM_KINDS.get(str(item_type or "message"), "other")


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[CustomCallItem, Tag("custom_tool_call")]
    | Annotated[CallOutputItem, Tag("call_output")]
    | Annotated[OtherItem, Tag("other")],
    Discriminator(_item_kind),
]


def _text_as_message(items: object) -> object:
    return [{"role": "user", "content": items}] if isinstance(items, str) else items


class ResponsesTool(OpenModel):
    """A function, a custom tool, a namespace of those, or a tool that only OpenAI's servers can run."""

    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None  # of a custom tool's input
    tools: list["ResponsesTool"] | None = Field(default=None, max_length=MAX_TOOLS, fail_fast=True)


class ToolReference(OpenModel):
    type: str
    name: str | None = None
    namespace: str | None = None


class ResponsesToolChoice(ToolReference):
    # These two are for the type `allowed_tools`.
    mode: Literal["auto", "required"] | None = None
    tools: list[ToolReference] | None = Field(default=None, max_length=MAX_TOOLS, fail_fast=True)


class TextFormat(OpenModel):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema_: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextConfig(OpenModel):
    format: TextFormat | None = None


class ReasoningConfig(OpenModel):
    effort: ReasoningEffort | None = None


class ResponsesBody(SamplingBody):
    ignores_unknown_fields: ClassVar[bool] = True
    unsupported_fields: ClassVar[dict[str, tuple[object, ...]]] = {
        "background": (False,),
        "top_logprobs": (0,),
        "prompt": (),
    }

    # These come first, so that their error is the one that is reported.
    previous_response_id: object = None
    conversation: object = None
    input: Annotated[
        list[Item],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_text_as_message),
    ]
    instructions: str | None = None
    max_output_tokens: PositiveLength | None = None
    tools: list[ResponsesTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Annotated[
        Annotated[Literal["none", "auto", "required"], Tag("mode")]
        | Annotated[ResponsesToolChoice, Tag("object")],
        Discriminator(lambda choice: "object" if isinstance(choice, dict) else "mode"),
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    chat_template_kwargs: Json = Field(default_factory=dict)
    include: list[str] = Field(default=[], max_length=64)
    metadata: Json = Field(default={})
    # The caller's own records and hints. They have no effect on the reply, which says that it is not stored.
    store: bool = False
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    service_tier: str | None = None
    stream_options: Json | None = None

    @field_validator("previous_response_id", "conversation")
    @classmethod
    def _needs_stored_state(cls, value: object) -> None:
        raise PydanticCustomError("no_stored_state", NO_STORED_STATE)
