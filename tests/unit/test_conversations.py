"""How each API's history reaches the chat template, and the flags that concern it."""

import codecs
import json

import pytest

from p2pkv.protocol.errors import SetupError
from p2pkv_proxy.api.messages.reply import MESSAGES
from p2pkv_proxy.api.responses.reply import RESPONSES
from p2pkv_proxy.app.sampling_defaults import SamplingDefaults, read_sampling_defaults
from p2pkv_proxy.chat.template_file import replace_chat_template
from p2pkv_proxy.core.errors import ApiError
from tests.support import checkpoints
from tests.support.chat_formats import (
    ARGUMENTS,
    QUESTION,
    SAMPLES,
    TOOLS,
    TWO_CALLS,
    WEATHER,
    Exchange,
    preparer,
    pretrained_tokenizer,
    template,
)


def history(first_arguments, second_arguments, **assistant_fields):
    calls = [
        {"id": "a", "type": "function", "function": {"name": "get_weather", "arguments": first_arguments}},
        {"id": "b", "type": "function", "function": {"name": "get", "arguments": second_arguments}},
    ]
    return [
        {"role": "system", "content": "Help."},
        QUESTION,
        {"role": "assistant", "content": "Well.", "tool_calls": calls, **assistant_fields},
        {"role": "tool", "tool_call_id": "a", "content": "Sun"},
        {"role": "tool", "tool_call_id": "b", "content": "Noon"},
    ]


def as_transformers_renders(messages, **options):
    return pretrained_tokenizer().apply_chat_template(
        messages, chat_template=template("hermes"), tokenize=False, add_generation_prompt=True, **options
    )


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("content", ["Well.", None])
def test_a_chat_history_renders_as_in_transformers(key, content):
    given = history(ARGUMENTS, "", content=content, **{key: "Hmm."})
    meant = history(json.loads(ARGUMENTS), {}, content=content or "", reasoning_content="Hmm.")
    assert Exchange(preparer("hermes"), messages=given).prompt == as_transformers_renders(meant, tools=TOOLS)


def test_responses_and_messages_give_the_prompt_of_the_matching_chat():
    own = preparer("hermes")
    expected = Exchange(own, messages=history(ARGUMENTS, "", reasoning="Hmm."), tools=[WEATHER]).prompt
    items = [
        QUESTION,
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hmm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Well.", "annotations": []}]},
        {"type": "function_call", "call_id": "a", "name": "get_weather", "arguments": ARGUMENTS},
        {"type": "function_call", "call_id": "b", "name": "get", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "Sun"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "Noon"}]},
    ]
    tools = [{"type": "function", "strict": False, **WEATHER["function"]}]
    assert Exchange(own, RESPONSES, instructions="Help.", input=items, tools=tools).prompt == expected

    blocks = [
        {"type": "thinking", "thinking": "Hmm.", "signature": "any"},
        {"type": "text", "text": "Well."},
        {"type": "tool_use", "id": "a", "name": "get_weather", "input": json.loads(ARGUMENTS)},
        {"type": "tool_use", "id": "b", "name": "get", "input": {}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": "Sun"},
        {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "text", "text": "Noon"}]},
    ]
    messages = [QUESTION, {"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    function = WEATHER["function"]
    tools = [
        {
            "name": "get_weather",
            "description": function["description"],
            "input_schema": function["parameters"],
        }
    ]
    fields = {"system": "Help.", "messages": messages, "tools": tools, "thinking": {"type": "adaptive"}}
    assert Exchange(own, MESSAGES, **fields).prompt == expected


def test_late_system_messages_stay_in_place_so_that_each_prompt_continues_the_last():
    messages = history(ARGUMENTS, "")
    last_prompt = ""
    for turn in range(5):
        messages += [{"role": "system", "content": f"Reminder {turn}"}]
        prompt = Exchange(preparer("hermes"), messages=messages).prompt
        assert prompt.startswith(last_prompt)
        assert prompt.endswith(f"user\nReminder {turn}<|stop|><|start|>assistant\n")
        last_prompt = prompt
        messages += history(ARGUMENTS, "")[2:]


ALTERNATING = """{# [TOOL_CALLS] #}{{ tools }}
{%- for m in messages %}
{%- if m.role == 'user' and not loop.first and loop.previtem.role != 'assistant' and loop.index > 2 %}
{{- raise_exception('roles must alternate') }}
{%- endif %}
{{- ' ' + m.role + ':' + m.content }}
{%- for call in m.tool_calls or [] %}{{ ' ' + call.function.arguments }}{% endfor %}
{%- endfor %}"""


def test_a_strict_template_gets_encoded_arguments_and_no_user_after_a_result():
    messages = [*history(ARGUMENTS, ""), {"role": "user", "content": "Thanks."}]
    prompt = Exchange(preparer(source=ALTERNATING), messages=messages).prompt
    assert prompt.endswith(f" assistant:Well. {ARGUMENTS} {{}} tool:Sun tool:Noon\n\nThanks.")


def test_a_developer_message_reaches_a_template_that_names_the_role_but_skips_it():
    source = "{% for m in messages if m.role != 'developer' %}{{ m.role }}:{{ m.content }} {% endfor %}"
    messages = [{"role": "developer", "content": "Help."}, QUESTION]
    assert (
        Exchange(preparer(source=source), messages=messages, tools=[]).prompt == "system:Help. user:Weather? "
    )


def test_a_plain_chat_that_the_template_takes_is_not_changed():
    messages = [QUESTION, {"role": "system", "content": "Late."}]
    prompt = Exchange(preparer(source=ALTERNATING), messages=messages, tools=[]).prompt
    assert prompt.endswith(" user:Weather? system:Late.")


def test_a_template_for_one_call_a_turn_gets_each_call_before_its_result():
    prompt = Exchange(preparer("llama3_json"), messages=history(ARGUMENTS, "")).prompt
    turns = prompt.split("<|start|>")[3:-1]
    assert [turn.removesuffix("<|stop|>") for turn in turns] == [
        "assistant\nWell. get_weather city=Zürich days=2",
        "tool\nSun",
        "assistant\n get",
        "tool\nNoon",
    ]


def test_a_template_that_renders_calls_but_lists_no_tools_gets_them_in_the_system_message():
    source = f"{{# {SAMPLES['deepseek_v31'].clues} #}}{checkpoints.TEMPLATE}"
    exchange = Exchange(preparer(source=source))
    assert json.dumps(WEATHER) in exchange.prompt
    assert exchange.parse(exchange.prompt).calls == [("tool_name", {"argument_name": "value"})]


def test_documents_and_the_settings_of_reasoning_are_template_variables():
    documents = [{"title": "t", "text": "A fact."}]
    expected = as_transformers_renders([QUESTION], documents=documents)
    for fields in {"documents": documents}, {"chat_template_kwargs": {"documents": documents}}:
        assert Exchange(preparer("hermes"), tools=[], **fields).prompt == expected
    own = preparer(source="{# <|channel|> <|message|> #}{{ reasoning_effort }} {{ enable_thinking }}")
    prompts = [Exchange(own, tools=[], reasoning_effort=effort).prompt for effort in ("none", "medium")]
    assert prompts == ["low False", "medium True"]


def test_a_final_assistant_message_begins_anthropics_reply():
    messages = [QUESTION, {"role": "assistant", "content": "It is"}]
    assert Exchange(preparer("hermes"), MESSAGES, messages=messages).prompt.endswith("assistant\nIt is")
    with pytest.raises(ApiError, match="cannot go with an output format"):
        Exchange(
            preparer("hermes"),
            MESSAGES,
            messages=messages,
            output_format={"type": "json_schema", "schema": {}},
        )


def test_a_namespace_cannot_multiply_its_description():
    members = [{"type": "function", "name": f"f{number}"} for number in range(1000)]
    namespace = {"type": "namespace", "name": "n", "description": "x" * 5000, "tools": members}
    with pytest.raises(ApiError, match="come to 5000000 characters"):
        Exchange(preparer("hermes"), RESPONSES, input="Hello", tools=[namespace])


@pytest.mark.parametrize(
    ("flags", "fields", "param", "words"),
    [
        ({"source": checkpoints.TEMPLATE}, {}, "tools", "no place for tools"),
        ({"source": checkpoints.TEMPLATE, "tool_call_parser": "hermes"}, {}, "tools", "no place for tools"),
        ({"source": checkpoints.TEMPLATE}, {"tools": [], "documents": [{}]}, "documents", "no place"),
        ({"source": "{{ tools }}"}, {}, "tools", "--tool-call-parser"),
        ({"allows_auto_tool_choice": False}, {}, "tool_choice", "--no-enable-auto-tool-choice"),
        ({}, {"tools": [WEATHER, WEATHER]}, "tools", "two tools are named 'get_weather'"),
        (
            {},
            {"tools": [{"type": "function", "function": {"name": "a b"}}]},
            "tools",
            "tools.0.function.name",
        ),
        ({}, {"tools": [], "tool_choice": "required"}, "tool_choice", "no function to call"),
        ({}, {"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice", "'f'"),
        ({}, {"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "cannot be combined"),
        ({}, {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs", "cannot be streamed"),
        ({}, {"messages": history("[" + "{}," * 300_000 + "0]", "")}, None, "more than 250000"),
    ],
)
def test_a_refusal_names_its_cause(flags, fields, param, words):
    with pytest.raises(ApiError, match=words) as caught:
        Exchange(preparer("hermes", **flags), **fields)
    assert (caught.value.status, caught.value.param) == (400, param)


def test_vllms_parser_flags_override_the_template():
    own = preparer("hermes", tool_call_parser="qwen3_coder", reasoning_parser="mistral")
    assert Exchange(own).parse("[THINK]a[/THINK]" + SAMPLES["qwen3_xml"].calls) == ("a", "", TWO_CALLS)
    with pytest.raises(
        SetupError, match=r"--tool-call-parser must be auto or one of .*hermes.*, not 'pythonic'"
    ):
        preparer("hermes", tool_call_parser="pythonic")


def test_a_template_file_as_people_save_it(tmp_path):
    path = tmp_path / "template.jinja"
    text = "{{ messages[0].content }}\né"

    def render(content):
        path.write_bytes(content)
        tokenizer = pretrained_tokenizer()
        replace_chat_template(tokenizer, str(path))
        return tokenizer.apply_chat_template([QUESTION], tokenize=False)

    assert render(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()) == "Weather?\né"
    assert render(b"{% if true %}a{% endif %} \n\n\n") == "a"
    for content, words in [
        (text.encode("utf-16"), "as UTF-8"),
        (json.dumps({"chat_template": text}).encode(), "not JSON"),
        (b"\n{% if %}", "not valid Jinja, at line 2"),
    ]:
        with pytest.raises(SetupError, match=words):
            render(content)


def test_the_generation_config(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20, "eos_token_id": 2}')
    assert read_sampling_defaults(tmp_path, "vllm", None) == SamplingDefaults()
    defaults = read_sampling_defaults(tmp_path, "auto", '{"top_k": 5, "max_new_tokens": 9}')
    assert defaults == SamplingDefaults({"temperature": 0.6, "top_k": 5}, max_output_tokens=9)
    assert defaults.apply({"top_k": 1}) == {"temperature": 0.6, "top_k": 1}
    assert defaults.apply({"use_beam_search": True}) == {"use_beam_search": True}
    for source, overrides, words in [
        (str(tmp_path / "none"), None, "cannot read"),
        ("auto", '{"temperature": 3}', "bad temperature"),
        ("auto", '{"do_sample": true}', "with only temperature"),
    ]:
        with pytest.raises(SetupError, match=words):
            read_sampling_defaults(tmp_path, source, overrides)
