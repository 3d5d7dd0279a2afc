"""The request bodies."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    Tag,
    field_validator,
    model_validator,
)

from p2pkv.protocol.logprobs import MAX_TOP_LOGPROBS
from p2pkv.protocol.requests import MAX_SEQS_PER_REQUEST
from p2pkv_proxy.api.sampling import Length, SamplingBody, StopString, StopStrings
from p2pkv_proxy.api.tools import MAX_TOOLS, ReasoningEffort, ToolName
from p2pkv_proxy.api.validation import (
    MAX_MESSAGES,
    Body,
    OpenModel,
    StrictModel,
    text_or_parts,
    unsupported_part,
)
from p2pkv_proxy.generation.request import Json

Stop = Annotated[
    Annotated[StopString, Tag("text")] | Annotated[StopStrings, Tag("list")],
    Discriminator(lambda stop: "list" if isinstance(stop, list) else "text"),
]
NumSeqs = Annotated[int, Field(ge=1, le=MAX_SEQS_PER_REQUEST)]
NumTopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]


class StreamOptions(StrictModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None


class JsonSchema(StrictModel):
    schema_: Json | None = Field(default=None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # the schema is enforced either way


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(StrictModel):
    json_: Json | str | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None


def _is_not_zero(count: int) -> int:
    if count == 0:
        raise ValueError("it must be at least 1, or -1 for as many as fit")
    return count


class BaseBody(SamplingBody):
    """The fields that completions and chat completions share."""

    unsupported_fields: ClassVar[dict[str, tuple[object, ...]]] = {
        "top_logprobs": (0,),
        "echo": (False,),
        "store": (False,),
        "return_tokens_as_token_ids": (False,),
        "spaces_between_special_tokens": (True,),
        "include_reasoning": (True,),
        "tools": ([],),
        "functions": ([],),
        "bad_words": ([],),
        "logits_processors": ([],),
        "documents": ([],),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "reasoning_effort": (),
        "guided_whitespace_pattern": (),
        "verbosity": (),
        "audio": (),
        "prediction": (),
        "web_search_options": (),
        "suffix": ("",),
        "modalities": (["text"],),
        "service_tier": ("auto", "default"),
        "parallel_tool_calls": (True, False),
    }

    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    n: NumSeqs = 1
    stop: Stop = Field(default=[])
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, lt=1 << 64), AfterValidator(_is_not_zero)] | None = (
        None
    )
    prompt_logprobs: NumTopLogprobs | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    # vLLM's older names for the fields of `structured_outputs`.
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    use_beam_search: bool = False
    best_of: NumSeqs | None = None
    length_penalty: float = Field(default=1.0, ge=0, le=32)
    early_stopping: bool | Literal["never"] = False
    beam_search_diversity_rate: float = Field(default=0.0, ge=-1e30, le=1e30)
    beam_width_array: list[NumSeqs] = Field(default=[], max_length=1024)
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    # The caller's own records and hints. They have no effect on the reply.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    cache_control: Json | None = None
    guided_decoding_backend: str | None = None
    metadata: Json | None = None

    @field_validator("early_stopping", mode="before")
    @classmethod
    def _early_stopping(cls, value: object) -> object:
        if isinstance(value, int) and value in (0, 1):
            return bool(value)
        if value != "never":
            raise ValueError('it must be false, true or "never"')
        return value


def _prompt_kind(prompt: object) -> str:
    if not isinstance(prompt, list):
        return "text"
    return "list" if prompt and isinstance(prompt[0], str | list) else "token ids"


TokenIds = Annotated[list[int], Field(fail_fast=True)]
Prompt = Annotated[
    Annotated[str, Tag("text")]
    | Annotated[TokenIds, Tag("token ids")]
    | Annotated[list[str | TokenIds], Field(fail_fast=True), Tag("list")],
    Discriminator(_prompt_kind),
]


def _false_as_none(value: object) -> object:
    return None if value is False else value


class CompletionBody(BaseBody):
    prompt: Prompt
    echo: bool = False
    logprobs: Annotated[NumTopLogprobs | None, BeforeValidator(_false_as_none)] = None
    add_special_tokens: bool = True


class TextPart(StrictModel):
    type: str
    text: str
    cache_control: Json | None = None  # a hint; every prefix is cached

    @field_validator("type")
    @classmethod
    def _is_text(cls, part_type: str) -> str:
        if part_type != "text":
            raise unsupported_part(part_type)
        return part_type


class ChatMessage(StrictModel):
    """Fields beyond these, such as `name` and `tool_calls`, go to the chat template."""

    model_config = ConfigDict(extra="allow")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[TextPart], Field(fail_fast=True), text_or_parts("text")] | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("the message has no content")
        return self


class Function(OpenModel):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class FunctionTool(OpenModel):
    type: Literal["function"]
    function: Function
    _definition: Json = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keeps_definition(cls, fields: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        tool = validate(fields)
        function = {key: value for key, value in fields["function"].items() if value is not None}
        kept = {"type": "function", "function": function}
        tool._definition = {key: kept[key] for key in fields if key in kept}
        return tool

    @property
    def definition(self) -> Json:
        """A template writes it out, so its keys are in the client's order."""
        return self._definition


class NamedChoice(StrictModel):
    type: Literal["function"]
    function: Function


class AllowedTools(StrictModel):
    mode: Literal["auto", "required"]
    tools: list[NamedChoice] = Field(max_length=MAX_TOOLS, fail_fast=True)


class AllowedChoice(StrictModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def _choice_kind(choice: object) -> str:
    if not isinstance(choice, dict):
        return "mode"
    return "allowed" if choice.get("type") == "allowed_tools" else "named"


ChatToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("mode")]
    | Annotated[NamedChoice, Tag("named")]
    | Annotated[AllowedChoice, Tag("allowed")],
    Discriminator(_choice_kind),
]


class ChatBody(BaseBody):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[FunctionTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ChatToolChoice = "auto"
    parallel_tool_calls: bool = True
    documents: list[Json] = Field(default=[], fail_fast=True)
    reasoning_effort: ReasoningEffort | None = None
    enable_thinking: bool | None = None
    logprobs: bool = False
    top_logprobs: NumTopLogprobs = 0
    add_special_tokens: bool = False  # the template adds its own
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = Field(default_factory=dict)


class DetokenizeBody(Body):
    tokens: TokenIds
