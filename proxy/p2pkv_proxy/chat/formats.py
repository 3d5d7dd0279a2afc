"""How models write tool calls and reasoning, as data. The parser and the grammars both read it.

A format is detected from the chat template, by clues that must all occur in it. The first match is taken.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from p2pkv.protocol.errors import SetupError
from p2pkv_proxy.generation.request import TOOL_NAME_PATTERN


class Tags(NamedTuple):
    """Arguments that are not one JSON object. Each has its own tags, and a string has no quotes."""

    key_begin: str
    key_end: str
    value_end: str
    json_key_end: str | None = None  # in place of `key_end`, before a value that is not a string


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls are written as: marker, begin, call, (separator, call)..., end.

    A call is its name, `name_end`, its arguments and `call_end`. Without a `name_end`, the name and the
    arguments are one JSON object. The parser accepts any whitespace around these strings.
    """

    names: tuple[str, ...]  # for `--tool-call-parser`; they are vLLM's
    clues: tuple[str, ...]
    # A regex for the start of a call, which ordinary text hardly ever has. Output is held back from there on.
    opener: str
    markers: tuple[str, ...]  # alternatives
    begin: str = ""
    name_end: str | None = None
    arguments_key: str = "arguments"  # in the JSON object
    tags: Tags | None = None
    call_end: str = ""
    separator: str | None = None  # None if a turn has only one call
    end: str = ""
    # Regexes that the parser takes in place of marker and begin, and of `name_end`, where models vary.
    begin_pattern: str | None = None
    name_end_pattern: str | None = None
    other_tokens: tuple[str, ...] = ()  # special tokens that only those regexes name
    stop_token: str | None = None  # it ends a call, and some checkpoints leave it out of their EOS tokens
    has_short_ids: bool = False  # the template takes only ids of nine letters and digits

    @property
    def may_lack_marker(self) -> bool:
        return "" in self.markers

    @property
    def strings(self) -> list[str]:
        parts = self.begin, self.name_end, self.call_end, self.separator, self.end, *(self.tags or ())
        return [*self.markers, *filter(None, parts), *self.other_tokens]


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """A reply is written as: optionally begin, reasoning and end; then `answer_begin` and the answer."""

    names: tuple[str, ...]  # for `--reasoning-parser`; they are vLLM's
    clues: tuple[str, ...]
    begin: str
    end: str
    answer_begin: str = ""
    # The fields of a response template, for a format in which `begin` and `end` alone do not suffice.
    fields: dict[str, dict[str, object]] | None = None
    other_tokens: tuple[str, ...] = ()  # special tokens that only those fields name
    history_key: str = "reasoning_content"  # of an earlier message's reasoning, for the template
    efforts: dict[str, str] | None = None  # replacements for the efforts that the model does not know

    @property
    def strings(self) -> list[str]:
        return [self.begin, self.end, self.answer_begin, *self.other_tokens]

    @property
    def frames_answer(self) -> bool:
        """Whether the answer has markers too, so that no reply is readable before it is parsed."""
        return bool(self.answer_begin)


_HERMES = ToolFormat(
    names=("hermes", "granite4"),
    clues=("<tool_call>",),
    opener=r"<tool_call>\s*\{",
    markers=("<tool_call>",),
    begin="\n",
    call_end="\n</tool_call>",
    separator="\n<tool_call>\n",
)
_QWEN_XML = ToolFormat(
    names=("qwen3_xml", "qwen3_coder"),
    clues=("<tool_call>", "<function=", "<parameter="),
    opener=r"<tool_call>\s*<function=",
    markers=("<tool_call>",),
    begin="\n<function=",
    name_end=">\n",
    tags=Tags("<parameter=", ">\n", "\n</parameter>\n"),
    call_end="</function>\n</tool_call>",
    separator="\n<tool_call>\n<function=",
)
_GLM_47 = ToolFormat(
    names=("glm47",),
    clues=("<arg_key>", "</arg_key><arg_value>"),
    opener=rf"<tool_call>\s*{TOOL_NAME_PATTERN}\s*<",
    markers=("<tool_call>",),
    name_end="",
    tags=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    call_end="</tool_call>",
    separator="<tool_call>",
)
_GLM_45 = replace(
    _GLM_47,
    names=("glm45",),
    clues=("<arg_key>",),
    name_end="\n",
    tags=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    separator="\n<tool_call>",
)
_GRANITE = ToolFormat(
    names=("granite",),
    clues=("<|tool_call|>", "<|start_of_role|>"),
    opener=r"(?:<\|tool_call\|>|<tool_call>)\s*\[?\s*\{",
    markers=("<|tool_call|>", "<tool_call>"),  # Granite 3.1 spells the second in ordinary tokens
    begin="[",
    separator=", ",
    end="]",
    begin_pattern=r"(?:<\|tool_call\|>|<tool_call>)\s*\[?",
)
_LLAMA_3 = ToolFormat(
    names=("llama3_json", "llama4_json"),
    clues=("<|start_header_id|>", "ipython"),
    opener=(
        r'(?:<\|python_tag\|>\s*)?\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?'
        rf'"name"\s*:\s*"{TOOL_NAME_PATTERN}"\s*,\s*"(?:parameters|arguments)"'
    ),
    markers=("<|python_tag|>", ""),
    arguments_key="parameters",
)
_MISTRAL = ToolFormat(
    names=("mistral",),
    clues=("[TOOL_CALLS]", "[ARGS]"),
    opener=rf"\[TOOL_CALLS\]\s*{TOOL_NAME_PATTERN}\s*\[",
    markers=("[TOOL_CALLS]",),
    name_end="[ARGS]",
    separator="[TOOL_CALLS]",
    name_end_pattern=r"\s*(?:\[CALL_ID\]\s*\w*\s*)?\[ARGS\]",
    other_tokens=("[CALL_ID]",),
    has_short_ids=True,
)
_MISTRAL_LIST = ToolFormat(
    names=("mistral",),
    clues=("[TOOL_CALLS]",),
    opener=r"\[TOOL_CALLS\]\s*\[\s*\{",
    markers=("[TOOL_CALLS]",),
    begin="[",
    separator=", ",
    end="]",
    has_short_ids=True,
)
_DEEPSEEK_V31 = ToolFormat(
    names=("deepseek_v31",),
    clues=("<｜tool▁calls▁begin｜>",),
    opener="<｜tool▁calls▁begin｜>",
    markers=("<｜tool▁calls▁begin｜>",),
    begin="<｜tool▁call▁begin｜>",
    name_end="<｜tool▁sep｜>",
    call_end="<｜tool▁call▁end｜>",
    separator="<｜tool▁call▁begin｜>",
    end="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_V3 = replace(
    _DEEPSEEK_V31,
    names=("deepseek_v3",),
    clues=("<｜tool▁calls▁begin｜>", "```json"),
    begin="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    name_end="\n```json\n",
    call_end="\n```<｜tool▁call▁end｜>",
    separator="\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
)
_DEEPSEEK_V32 = ToolFormat(
    names=("deepseek_v32",),
    clues=("｜DSML｜", "function_calls>"),
    opener="<｜DSML｜function_calls>",
    markers=("<｜DSML｜function_calls>",),
    begin='\n<｜DSML｜invoke name="',
    name_end='">\n',
    tags=Tags('<｜DSML｜parameter name="', '" string="true">', "</｜DSML｜parameter>\n", '" string="false">'),
    call_end="</｜DSML｜invoke>\n",
    separator='<｜DSML｜invoke name="',
    end="</｜DSML｜function_calls>",
)

# A Harmony message names its recipient either after its role or after its channel.
_ROLE = r"(?:<\|start\|>assistant)?"
_CALL_HEADER = rf"{_ROLE}(?:<\|channel\|>[a-z]+)? to=functions\."
_HEADER_END = r"(?: ?(?:<\|constrain\|>)? ?[A-Za-z]{1,16})?\s*<\|message\|>"
_MESSAGE_ENDS = ["<|end|>", "<|return|>", "<|call|>"]
_HARMONY_CALLS = ToolFormat(
    names=("openai",),
    clues=("<|channel|>", "<|message|>"),
    opener=_CALL_HEADER,
    markers=("<|channel|>",),
    begin="commentary to=functions.",
    name_end=" <|constrain|>json<|message|>",
    begin_pattern=_CALL_HEADER,
    name_end_pattern=rf"\s*(?:<\|channel\|>[a-z]+)?{_HEADER_END}",
    stop_token="<|call|>",
)
_HARMONY_REASONING = ReasoningFormat(
    names=("openai_gptoss",),
    clues=_HARMONY_CALLS.clues,
    begin="<|channel|>analysis<|message|>",
    end="<|end|><|start|>assistant",
    answer_begin="<|channel|>final<|message|>",
    fields={
        "reasoning": {"open_pattern": rf"{_ROLE}<\|channel\|>analysis{_HEADER_END}", "close": _MESSAGE_ENDS},
        "answer": {
            "open_pattern": rf"{_ROLE}<\|channel\|>(?:final|commentary){_HEADER_END}",
            "close": _MESSAGE_ENDS,
        },
        # This region keeps its header, whose channel must not be taken for the start of an answer.
        "call": {"open_pattern": r"(?=(?:<\|start\|>assistant|\A) to=)", "close": _MESSAGE_ENDS},
        "text": {"close": _MESSAGE_ENDS},  # other calls, and whatever has no header
    },
    other_tokens=("<|constrain|>", *_MESSAGE_ENDS),
    history_key="thinking",
    efforts={"none": "low", "minimal": "low", "xhigh": "high", "max": "high"},
)

TOOL_FORMATS = (
    _HARMONY_CALLS,
    _DEEPSEEK_V32,
    _DEEPSEEK_V3,
    _DEEPSEEK_V31,
    _MISTRAL,
    _MISTRAL_LIST,
    _QWEN_XML,
    _GLM_47,
    _GLM_45,
    _GRANITE,
    _HERMES,
    _LLAMA_3,
)
REASONING_FORMATS = (
    _HARMONY_REASONING,
    ReasoningFormat(
        names=("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "nemotron_v3"),
        clues=("think>",),
        begin="<think>",
        end="</think>",
    ),
    ReasoningFormat(names=("mistral",), clues=("[THINK]",), begin="[THINK]", end="[/THINK]"),
    ReasoningFormat(
        names=("granite",),
        clues=("Here is my thought process:",),
        begin="Here is my thought process:",
        end="Here is my response:",
    ),
)

F = TypeVar("F", ToolFormat, ReasoningFormat)


def detect(formats: tuple[F, ...], template: str) -> F | None:
    return next((each for each in formats if all(clue in template for clue in each.clues)), None)


def choose(formats: tuple[F, ...], template: str, flag: str, name: str | None) -> F | None:
    """The format that the flag names, or else the template's. The clues decide among those of one name."""
    if name in (None, "auto"):
        return detect(formats, template)
    named = tuple(each for each in formats if name in each.names)
    if not named:
        known = sorted({known_name for each in formats for known_name in each.names})
        raise SetupError(f"{flag} must be auto or one of {', '.join(known)}, not {name!r}")
    return detect(named, template) or named[0]
