"""Parses and validates request bodies.

A field that we do not implement is accepted when it is empty or at its default. Otherwise it is refused by
name, so that no client believes that it took effect.
"""

from functools import partial
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError, from_json

from p2pkv.protocol.logprobs import MAX_TOP_LOGPROBS
from p2pkv.protocol.requests import MAX_SEQS_PER_REQUEST
from p2pkv_proxy.api.formats import ResponseFormat, StrictModel, StructuredOutputs, limit_entries
from p2pkv_proxy.api.json_limits import check_value_counts
from p2pkv_proxy.core.errors import ApiError

# Fields of OpenAI's and vLLM's APIs that one route or both lack, each with the values that are accepted.
UNSUPPORTED_FIELDS: dict[str, tuple[object, ...]] = {
    "priority": (0,),
    "top_logprobs": (0,),
    "echo": (False,),
    "store": (False,),
    "include_stop_str_in_output": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "tools": ([],),
    "functions": ([],),
    "bad_words": ([],),
    "logits_processors": ([],),
    "documents": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "prompt_logprobs": (),
    "truncate_prompt_tokens": (),
    "allowed_token_ids": (),
    "reasoning_effort": (),
    "verbosity": (),
    "audio": (),
    "prediction": (),
    "web_search_options": (),
    "suffix": ("",),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "parallel_tool_calls": (True, False),
}

MAX_MESSAGES = 1 << 15
MAX_BIASES = 1 << 14

# Every list has `max_length` or `fail_fast`. Otherwise pydantic builds an error for each bad item.
StopString = Annotated[str, Field(max_length=1024)]
Stop = Annotated[
    Annotated[StopString, Tag("text")] | Annotated[list[StopString], Field(max_length=64), Tag("list")],
    Discriminator(lambda stop: "list" if isinstance(stop, list) else "text"),
]
TokenId = Annotated[int, Field(ge=0, lt=1 << 31)]
NumSeqs = Annotated[int, Field(ge=1, le=MAX_SEQS_PER_REQUEST)]
NumTopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Length = Annotated[int, Field(ge=0, lt=1 << 64)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Biases = Annotated[dict[str, Bias], BeforeValidator(partial(limit_entries, MAX_BIASES))]


class StreamOptions(StrictModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None


class BaseBody(StrictModel):
    """The fields that completions and chat completions share."""

    model: str | None = None
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    min_tokens: int = Field(default=0, ge=0, lt=1 << 31)
    n: NumSeqs = 1
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=1 << 31)
    min_p: float = Field(default=0.0, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(1 << 63), lt=1 << 64)
    logit_bias: Biases = Field(default={})
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    ignore_eos: bool = False
    stop: Stop = Field(default=[])
    stop_token_ids: list[TokenId] = Field(default=[], max_length=256)
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    use_beam_search: bool = False
    best_of: NumSeqs | None = None
    length_penalty: float = Field(default=1.0, ge=0, le=32)
    early_stopping: bool | Literal["never"] = False
    beam_search_diversity_rate: float = Field(default=0.0, ge=-1e30, le=1e30)
    beam_width_array: list[NumSeqs] = Field(default=[], max_length=1024)
    cache_salt: str = Field(default="", max_length=1024)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    # The caller's own records and hints. They have no effect on the reply.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, Any] | None = None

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

    @field_validator("type")
    @classmethod
    def _is_text(cls, part_type: str) -> str:
        if part_type != "text":
            message = "only text parts are supported, and this one is {part_type}"
            raise PydanticCustomError("unsupported_part", message, {"part_type": repr(part_type[:64])})
        return part_type


def _as_parts(content: object) -> object:
    """A string is one text part. With a union of the two, an error's path would name the union's member."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise PydanticCustomError("content_type", "it must be a string or a list of text parts")
    return content


Content = Annotated[list[TextPart], Field(fail_fast=True), BeforeValidator(_as_parts)]


class ChatMessage(StrictModel):
    """Fields beyond these, such as `name` and `tool_calls`, go to the chat template as they are."""

    model_config = ConfigDict(extra="allow")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("the message has no content")
        return self

    def for_template(self) -> dict[str, Any]:
        text = "\n".join(part.text for part in self.content or [])
        extra_fields = self.model_extra or {}
        others = {name: value for name, value in extra_fields.items() if value not in (None, [])}
        return {"role": self.role, "content": text, **others}


class ChatBody(BaseBody):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: NumTopLogprobs = 0
    add_special_tokens: bool = False  # the template adds its own
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)


Body = ChatBody | CompletionBody
B = TypeVar("B", bound=BaseBody)


def read_fields(raw_body: bytes, context_len: int | None) -> dict[str, Any]:
    """Parse a body's JSON. A field that is null is left out."""
    check_value_counts(raw_body, context_len)
    try:
        fields = from_json(raw_body)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    return {name: value for name, value in fields.items() if value is not None}


def validate_body(body_type: type[B], fields: dict[str, Any]) -> B:
    """Raises a 400 that names the first bad field. Removes the unsupported fields from `fields`."""
    known_fields = body_type.model_fields
    for name in sorted((fields.keys() & UNSUPPORTED_FIELDS.keys()) - known_fields.keys()):
        value = fields.pop(name)
        # The types are compared too, because False equals 0.
        if not any(type(value) is type(each) and value == each for each in UNSUPPORTED_FIELDS[name]):
            raise ApiError(400, f"{name} is not supported", name, "unsupported_parameter")
    unknown = next((name for name in fields if name not in known_fields), None)
    if unknown is not None:
        raise ApiError(400, f"unknown field {unknown[:64]!r}", unknown[:64], "unknown_parameter")
    try:
        return body_type.model_validate(fields)
    except ValidationError as error:
        first_error = error.errors(include_input=False, include_url=False)[0]
        path = [str(part)[:64] for part in first_error["loc"]]
        raise ApiError(400, f"{'.'.join(path)}: {first_error['msg']}", path[0]) from error
