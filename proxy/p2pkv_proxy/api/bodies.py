"""Request bodies. A field is honoured, asks for nothing, or is refused by name; none is ignored."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, ValidationError, model_validator
from pydantic_core import from_json

from p2pkv_proxy.core.errors import ApiError

# Fields of OpenAI's and vLLM's APIs that we do not implement, and the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("n", "best_of", "repetition_penalty", "length_penalty"), (1, 1.0)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "min_tokens", "priority"), (0, 0.0)),
    **dict.fromkeys(("echo", "logprobs", "use_beam_search", "early_stopping", "store"), (False,)),
    **dict.fromkeys(("stop", "stop_token_ids", "tools", "functions", "bad_words"), ([], "")),
    **dict.fromkeys(("logit_bias", "structured_outputs", "suffix"), ({}, "")),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(
        ("prompt_logprobs", "truncate_prompt_tokens", "reasoning_effort", "audio", "prediction"), ()
    ),
    "top_logprobs": (0,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "parallel_tool_calls": (True, False),
    "include_stop_str_in_output": (False,),
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), (True,)),
}


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class StreamOptions(_Object):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Generation(_Object):
    model: str | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=1 << 31)
    seed: int | None = Field(default=None, ge=-(1 << 63), lt=1 << 64)
    ignore_eos: bool = False
    cache_salt: str = Field(default="", max_length=1024)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    # The caller's own records and hints, which ask for nothing.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, Any] | None = None


def _prompt_kind(prompt: object) -> str:
    if not isinstance(prompt, list):
        return "text"
    return "list" if prompt and isinstance(prompt[0], str | list) else "token ids"


Prompt = Annotated[
    Annotated[str, Tag("text")]
    | Annotated[list[int], Field(fail_fast=True), Tag("token ids")]
    | Annotated[list[str | list[int]], Field(fail_fast=True), Tag("list")],
    Discriminator(_prompt_kind),
]


class CompletionBody(Generation):
    prompt: Prompt
    add_special_tokens: bool = True


class TextPart(_Object):
    type: Literal["text"]
    text: str


Content = Annotated[
    Annotated[str, Tag("text")] | Annotated[list[TextPart], Field(fail_fast=True), Tag("parts")],
    Discriminator(lambda content: "parts" if isinstance(content, list) else "text"),
]


class ChatMessage(_Object):
    """Other fields, such as `name` and `tool_calls`, go to the chat template as they are."""

    model_config = ConfigDict(extra="allow")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("the message has no content")
        return self

    def for_template(self) -> dict[str, Any]:
        content = self.content or ""
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        others = {name: value for name, value in (self.model_extra or {}).items() if value not in (None, [])}
        return {"role": self.role, "content": text, **others}


class ChatBody(Generation):
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    add_special_tokens: bool = False  # the template adds its own
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)


B = TypeVar("B", bound=Generation)


def read_fields(raw: bytes) -> dict[str, Any]:
    """A body's fields. A null is the same as leaving the field out."""
    try:
        fields = from_json(raw)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    return {name: value for name, value in fields.items() if value is not None}


def parse(kind: type[B], fields: dict[str, Any]) -> B:
    for name in sorted(fields.keys() & UNSUPPORTED.keys()):
        value = fields.pop(name)
        if not any(type(value) is type(neutral) and value == neutral for neutral in UNSUPPORTED[name]):
            raise ApiError(400, f"{name} is not supported", name, "unsupported_parameter")
    if unknown := next((name for name in fields if name not in kind.model_fields), None):
        raise ApiError(400, f"unknown field {unknown[:64]!r}", unknown[:64], "unknown_parameter")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        path = [str(step)[:64] for step in first["loc"]]
        raise ApiError(400, f"{'.'.join(path)}: {first['msg']}", path[0]) from error
