"""What a client asks for, in terms that belong to no HTTP API."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from p2pkv.protocol.requests import Request

Json = dict[str, Any]
Prompt = str | list[int]

# A "reply" is a whole reply's grammar, which `chat.grammar` builds around constraints of the other kinds.
ConstraintKind = Literal["json", "regex", "choice", "grammar", "reply"]
MAX_GRAMMAR_CHARACTERS = 1 << 18
ANY_OBJECT: Json = {"type": "object"}
NO_PARAMETERS: Json = {"type": "object", "properties": {}}
TOOL_NAME_PATTERN = r"[A-Za-z0-9_.:/-]{1,128}"


class Constraint(NamedTuple):
    field: str  # where the body has it, such as `structured_outputs.regex`
    kind: ConstraintKind
    text: str

    @property
    def top_level_field(self) -> str:
        name, _, _ = self.field.partition(".")
        return name


class Tool(NamedTuple):
    name: str
    parameters: Json  # a JSON schema
    is_strict: bool
    definition: Json  # for the chat template, in the form of OpenAI's chat completions


@dataclass(frozen=True, kw_only=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    names: frozenset[str] | None = None  # the tools that may be called, if not all
    allows_several_calls: bool = True


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """Messages have the form that transformers takes. An assistant's reasoning is in `reasoning_content`."""

    messages: list[Json]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    documents: list[Json] = field(default_factory=list)
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    template_variables: Json = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    # A chat completion without tools or reasoning settings. Its client may expect reasoning in `content`.
    is_plain_chat: bool = False
    field_name: str = "messages"  # where the body has it

    @property
    def callable_tools(self) -> list[Tool]:
        choice = self.tool_choice
        if choice.mode == "none":
            return []
        return [tool for tool in self.tools if choice.names is None or tool.name in choice.names]


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """One HTTP request. It becomes a worker's `Request` for each of its prompts."""

    input: Conversation | list[Prompt]
    # Each prompt adds its id, its tokens, its length limit, the seed and the grammar to this.
    template: Request
    constraint: Constraint | None = None
    seed: int | None = None
    max_tokens: int | None = None  # None for as many as there is room for
    # Whether the output ends at the context if `max_tokens` does not fit. Otherwise that is an error.
    may_end_at_context: bool = False

    add_special_tokens: bool = False
    truncate_prompt_tokens: int | None = None  # -1 stands for as many as fit
    echo: bool = False
    skip_special_tokens: bool = True
    include_stop_text: bool = False
    # How many alternatives to give for each token, or None for no log-probs.
    num_logprobs: int | None = None
    num_prompt_logprobs: int | None = None
