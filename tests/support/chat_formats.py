"""Replies in each model's format, and a way to run them through the proxy's code without a worker.

The replies are written as the models' published templates render them. The template here is our own. It has
only the habits that the tests need, and each format's clues in a comment.
"""

import json
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import llguidance
from tokenizers import AddedToken

from p2pkv_proxy.api.completions.reply import CHAT_COMPLETIONS
from p2pkv_proxy.app.preparation import Preparer
from p2pkv_proxy.app.prompts import ModelLimits
from p2pkv_proxy.app.sampling_defaults import SamplingDefaults
from p2pkv_proxy.chat.template import ChatTemplate
from p2pkv_proxy.dispatch.collector import Delta
from p2pkv_proxy.generation.events import Reasoning, Text, ToolCall
from p2pkv_proxy.text.grammar_trial import translate
from p2pkv_proxy.text.tokenizer import Tokenizer
from tests.support import checkpoints

LIMITS = ModelLimits(context_len=1 << 16, vocab_size=checkpoints.VOCAB)
EOS = 2  # `<|stop|>`; the checkpoints' other EOS is a marker of Harmony
SPECIAL_MARKERS = [
    "<|tool_call|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]",
    "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>",
]  # fmt: skip
ORDINARY_MARKERS = [
    "<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>",
    "</arg_value>", "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>", "<｜tool▁sep｜>", "｜DSML｜",
]  # fmt: skip

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "get", "parameters": {"type": "object", "properties": {}}}}
TOOLS = [WEATHER, CLOCK]
QUESTION = {"role": "user", "content": "Weather?"}
TWO_CALLS = [("get_weather", {"city": "Zürich", "days": 2}), ("get", {})]
ARGUMENTS = '{"city": "Zürich", "days": 2}'


class Sample(NamedTuple):
    clues: str
    calls: str  # `TWO_CALLS`, or only the first if the format has no more
    num_calls: int = 2
    reasoning: str = "<think>\nHmm.\n</think>\n\n"
    text: str = "Let me see.\n"


SAMPLES = {
    "hermes": Sample(
        "<tool_call> <think>",
        f'<tool_call>\n{{"name": "get_weather", "arguments": {ARGUMENTS}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>',
    ),
    "qwen3_xml": Sample(
        "<tool_call> <function= <parameter= <think>",
        "<tool_call>\n<function=get_weather>\n<parameter=city>\nZürich\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=get>\n</function>\n</tool_call>",
    ),
    "glm45": Sample(
        "<tool_call> <arg_key> <think>",
        "<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>Zürich</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n<tool_call>get\n</tool_call>",
        reasoning="\n<think>Hmm.</think>\n",
    ),
    "glm47": Sample(
        "<tool_call> <arg_key> </arg_key><arg_value> <think>",
        "<tool_call>get_weather<arg_key>city</arg_key><arg_value>Zürich</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call><tool_call>get</tool_call>",
        reasoning="<think>Hmm.</think>",
    ),
    "granite": Sample(
        "<|tool_call|> <|start_of_role|> <think>",
        f'<|tool_call|>[{{"name": "get_weather", "arguments": {ARGUMENTS}}}, '
        '{"name": "get", "arguments": {}}]',
    ),
    "llama3_json": Sample(
        "<|start_header_id|> ipython",
        f'{{"name": "get_weather", "parameters": {ARGUMENTS}}}',
        num_calls=1,
        reasoning="",
        text="",
    ),
    "mistral": Sample(
        "[TOOL_CALLS] [ARGS] [THINK]",
        f"[TOOL_CALLS]get_weather[ARGS]{ARGUMENTS}[TOOL_CALLS]get[ARGS]{{}}",
        reasoning="[THINK]Hmm.[/THINK]",
    ),
    "mistral_list": Sample(
        "[TOOL_CALLS]",
        f'[TOOL_CALLS][{{"name": "get_weather", "arguments": {ARGUMENTS}}}, '
        '{"name": "get", "arguments": {}}]',
        reasoning="",
    ),
    "deepseek_v3": Sample(
        "<｜tool▁calls▁begin｜> ```json <think>",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather\n"
        f"```json\n{ARGUMENTS}\n```<｜tool▁call▁end｜>\n"
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>get\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "deepseek_v31": Sample(
        "<｜tool▁calls▁begin｜> <think>",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get_weather<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>get<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "deepseek_v32": Sample(
        "｜DSML｜ function_calls> <think>",
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="get_weather">\n'
        '<｜DSML｜parameter name="city" string="true">Zürich</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        '<｜DSML｜invoke name="get">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
    ),
    "openai": Sample(
        "<|channel|> <|message|>",
        f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{ARGUMENTS}",
        num_calls=1,
        reasoning="<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant",
        text="",
    ),
}

# As Qwen3.5's does, it allows only one leading system message, and fails on arguments that are no object.
_TEMPLATE = """\
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for document in documents or [] %}[{{ document.text }}]{% endfor %}
{%- for m in messages %}
{%- if m.role == 'system' and not loop.first %}{{ raise_exception('a late system message') }}{% endif %}
{{- '<|start|>' + m.role + '\\n' }}
{%- if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}
{{- m.content }}
{%- for call in m.tool_calls or [] %}
{{- ' ' + call.function.name }}{% for key, value in call.function.arguments | items %} {{ key }}={{ value }}
{%- endfor %}{% endfor %}
{{- '<|stop|>' }}
{%- endfor %}
{%- if add_generation_prompt %}
{{- '<|start|>assistant\\n' + (ending or '') }}
{%- if enable_thinking is false %}{{ '<' + 'think' + '></' + 'think' + '>' }}{% endif %}
{%- endif %}"""

# As Qwen3.5's does, it opens the reply's reasoning, and keeps reasoning only since the user's last message.
DROPS_OLD_REASONING = """\
{#- <tool_call> <think> -#}
{%- set state = namespace(last_user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set state.last_user = loop.index %}{% endif %}{% endfor %}
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}
{{- '<|start|>' + m.role + '\\n' }}
{%- if m.role == 'assistant' and loop.index > state.last_user %}<think>{{ m.reasoning_content }}</think>
{%- endif %}
{{- m.content }}{% for call in m.tool_calls or [] %}{{ call.function.name }}{% endfor %}<|stop|>
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start|>assistant\\n<think>\\nStep by step, then:' }}{% endif %}"""


def template(name):
    """The variable `ending` is appended to the prompt."""
    return f"{{#- {SAMPLES[name].clues} -#}}{_TEMPLATE}"


def pretrained_tokenizer(has_marker_tokens=True):
    tokenizer = checkpoints.tokenizer()
    tokenizer.eos_token = "<|stop|>"
    if has_marker_tokens:
        tokenizer.add_tokens(SPECIAL_MARKERS, special_tokens=True)
        tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in ORDINARY_MARKERS])
    return tokenizer


@cache
def _tokenizer_folder(has_marker_tokens):
    folder = tempfile.TemporaryDirectory()
    pretrained_tokenizer(has_marker_tokens).save_pretrained(folder.name)
    return folder


@cache
def preparer(name=None, source=None, has_marker_tokens=True, **flags):
    """For a format's template here, or for the template in `source`."""
    tokenizer = Tokenizer(Path(_tokenizer_folder(has_marker_tokens).name))
    tokenizer.pretrained.chat_template = source or template(name)
    tokenizer.pretrained.bos_token = "<|start|>"
    return Preparer(["model"], tokenizer, ChatTemplate(tokenizer.pretrained, **flags), SamplingDefaults())


class Parsed(NamedTuple):
    reasoning: str
    text: str
    calls: list


class Exchange:
    """One body, whose reply a test writes in the model's place."""

    def __init__(self, preparer, adapter=CHAT_COMPLETIONS, **fields):
        self._tokenizer = preparer.tokenizer
        if adapter is CHAT_COMPLETIONS:
            fields = {"messages": [QUESTION], "tools": TOOLS} | fields
        self._prepare = lambda: preparer.prepare(adapter, json.loads(json.dumps(fields)), LIMITS)
        self.prepared = self._prepare()
        self.prompt = self._tokenizer.decode(self.prepared.prompts[0])

    def tokens(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False)

    def updates(self, text, group_size=None, finish_reason="stop"):
        """Deliver the reply this many tokens at a time, to a new writer."""
        self.prepared = self._prepare()
        (writer,) = self.prepared.writers
        tokens = self.tokens(text) + [EOS] * (finish_reason == "stop")
        size = group_size or len(tokens)
        deltas = [Delta(tokens[start : start + size], None) for start in range(0, len(tokens), size)]
        deltas[-1].finish_reason = finish_reason
        return [writer.write(delta, []) for delta in deltas]

    def parse(self, text, group_size=None, finish_reason="stop"):
        events = [
            event for update in self.updates(text, group_size, finish_reason) for event in update.events
        ]
        return Parsed(
            "".join(event.text for event in events if isinstance(event, Reasoning)),
            "".join(event.text for event in events if isinstance(event, Text)),
            [(event.name, json.loads(event.arguments)) for event in events if isinstance(event, ToolCall)],
        )

    @property
    def num_reasoning_tokens(self):
        return self.prepared.writers[0].num_reasoning_tokens

    def matcher(self):
        """A worker's matcher for the reply's grammar."""
        constraint = self.prepared.request.constraint
        grammar = translate(constraint.kind, constraint.text)
        matcher = llguidance.LLMatcher(_vocabulary(self._tokenizer), grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        assert not matcher.get_grammar_warnings()
        return matcher

    def allows(self, text):
        """Whether each token of this reply, and then EOS, is in its mask."""
        matcher = self.matcher()
        for token in [*self.tokens(text), EOS]:
            if not matcher.compute_logit_bias()[token]:
                return False
            matcher.consume_token(token)
        return True


@cache
def _vocabulary(tokenizer):
    backend = tokenizer.pretrained.backend_tokenizer
    return llguidance.LLTokenizer(backend.to_str(), n_vocab=checkpoints.VOCAB, eos_token=EOS)
