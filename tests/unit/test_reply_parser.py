"""From a model's tokens to reasoning, text and tool calls."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.chat_formats import (
    ARGUMENTS,
    ORDINARY_MARKERS,
    QUESTION,
    SAMPLES,
    SPECIAL_MARKERS,
    TWO_CALLS,
    Exchange,
    preparer,
)

HERMES_CALL = '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>'
GET = ("get", {})


def parse(name, reply, **fields):
    """The reply must come out the same in one piece and a token at a time."""
    finish_reason = fields.pop("finish_reason", "stop")
    exchange = Exchange(preparer(name), **fields)
    whole = exchange.parse(reply, finish_reason=finish_reason)
    assert exchange.parse(reply, 1, finish_reason) == whole
    return whole


@pytest.mark.parametrize(
    "has_marker_tokens", [True, False], ids=["markers are tokens", "markers are spelled"]
)
@pytest.mark.parametrize("name", SAMPLES)
def test_every_format_however_its_tokens_are_grouped(name, has_marker_tokens):
    sample = SAMPLES[name]
    exchange = Exchange(preparer(name, has_marker_tokens=has_marker_tokens))
    expected = "Hmm." if sample.reasoning else "", sample.text.strip(), TWO_CALLS[: sample.num_calls]
    counts = set()
    for group_size in 1, 2, 9, None:
        assert exchange.parse(sample.reasoning + sample.text + sample.calls, group_size) == expected
        counts.add(exchange.num_reasoning_tokens)
    assert len(counts) == 1
    assert exchange.updates(sample.calls)[-1].finish.reason == "tool_calls"


@pytest.mark.parametrize("name", SAMPLES)
def test_a_call_that_is_cut_short_is_text_and_none_of_it_is_lost(name):
    cut_call = SAMPLES[name].calls.partition("rich")[0]
    assert parse(name, cut_call, finish_reason="length") == ("", cut_call, [])


@pytest.mark.parametrize("name", SAMPLES)
def test_a_string_may_hold_the_formats_own_markers(name):
    sample = SAMPLES[name]
    city = "a </tool_call> ] </think> </parameter> </arg_value> b"
    first, *others = parse(name, sample.calls.replace("Zürich", city)).calls
    assert first == ("get_weather", {"city": city, "days": 2})
    assert len(others) == sample.num_calls - 1


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("granite", f'<tool_call>[{{"arguments": {ARGUMENTS}, "name": "get_weather"}}]'),
        ("granite", f'<tool_call>{{"name": "get_weather", "arguments": {ARGUMENTS}}}'),
        ("hermes", f'<tool_call>{{"name":"get_weather","arguments":{json.dumps(ARGUMENTS)}}}'),
        (
            "llama3_json",
            f'<|python_tag|>{{"type": "function", "name": "get_weather", "parameters": {ARGUMENTS}}}',
        ),
        ("mistral", f"[TOOL_CALLS]get_weather[CALL_ID]abcdefgh1[ARGS]{ARGUMENTS}"),
        ("openai", f" to=functions.get_weather<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>"),
    ],
)
def test_the_ways_in_which_models_vary(name, reply):
    assert parse(name, reply) == ("", "", TWO_CALLS[:1])


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("hermes", "  Write <tool_call> before a call, and a < b. Then <think> again. \n"),
        ("hermes", "<tool_call>\n{no json}\n</tool_call> and more"),
        ("hermes", '<tool_call>{"name": "get", "arguments": {"a": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "get", "arguments": {"a": ' + "[" * 5000 + "</tool_call>"),
        ("hermes", "<tool_call>{" * 100),
        ("llama3_json", '{"name": "Bob", "parameters": {}}'),
    ],
    ids=range(6),
)
def test_what_is_no_call_stays_text(name, reply):
    assert parse(name, reply) == ("", reply, [])


def test_text_and_calls_keep_their_order_and_a_call_leaves_as_soon_as_it_is_whole():
    exchange = Exchange(preparer("hermes"))
    assert exchange.parse(f"<tool_call>{{ no\n{HERMES_CALL}\nDone.") == ("", "<tool_call>{ no\nDone.", [GET])
    updates = exchange.updates(f"{HERMES_CALL}\nDone.", group_size=1)
    assert updates[len(exchange.tokens(HERMES_CALL)) - 1].events[0].name == "get"


def test_a_lone_surrogate_is_replaced():
    (update,) = Exchange(preparer("hermes")).updates(HERMES_CALL.replace("{}", r'{"a": "\ud800é"}'))
    assert update.events[0].arguments == '{"a": "\ufffdé"}'


def test_tool_choice_and_parallel_tool_calls_without_a_grammar():
    calls = SAMPLES["hermes"].calls
    assert parse("hermes", calls, tool_choice="none") == ("", calls, [])
    assert parse("hermes", calls, parallel_tool_calls=False) == ("", "", TWO_CALLS[:1])


def test_the_schema_decides_the_type_of_an_argument_without_quotes():
    properties = {
        "code": {"type": "string"},
        "zip": {"type": "string"},
        "digits": {"type": "string"},
        "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "note": {"type": ["string", "null"]},
        "point": {"$ref": "#/$defs/Point"},
        "mode": {"enum": ["1", "2"]},
        "flag": {"type": "boolean"},
    }
    schema = {"type": "object", "properties": properties, "$defs": {"Point": {"type": "object"}}}
    written_and_meant = {
        "code": ("    x = 1\n", "    x = 1\n"),
        "zip": ("00420", "00420"),
        "digits": ("420", "420"),
        "count": ("3", 3),
        "limit": ("null", None),
        "note": ("7", "7"),
        "point": ('{"x": 1}', {"x": 1}),
        "mode": ("2", "2"),
        "flag": ("True", True),
        "unlisted": ("[1]", [1]),
    }
    tags = "".join(
        f"<parameter={key}>\n{text}\n</parameter>\n" for key, (text, _) in written_and_meant.items()
    )
    reply = f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    expected = {key: value for key, (_, value) in written_and_meant.items()}
    assert parse("qwen3_xml", reply, tools=tools).calls == [("f", expected)]


@pytest.mark.parametrize(
    ("ending", "reply", "reasoning", "text"),
    [
        ("", "<think>a</think>b", "a", "b"),
        ("", "b</think>c", "", "b</think>c"),
        ("<think>\n", "a\n</think>\n\n    b", "a", "    b"),
        ("<think>\n", "a", "a", ""),
        ("<think>\n\n</think>\n\n", "<think>b", "", "<think>b"),
    ],
)
def test_the_end_of_the_prompt_says_where_the_reasoning_stands(ending, reply, reasoning, text):
    assert parse("hermes", reply, chat_template_kwargs={"ending": ending}) == (reasoning, text, [])


def test_deepseeks_tags_say_which_arguments_are_strings():
    parameters = {
        "properties": {"city": {"type": ["string", "integer"]}, "days": {"type": ["string", "integer"]}}
    }
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": parameters}}]
    first, _ = parse("deepseek_v32", SAMPLES["deepseek_v32"].calls.replace("Zürich", "1"), tools=tools).calls
    assert first == ("get_weather", {"city": "1", "days": 2})


@pytest.mark.parametrize("name", ["llama3_json", "hermes"])
def test_what_looks_like_a_call_within_a_constrained_answer_is_none(name):
    calls = SAMPLES[name].calls
    fields = {"structured_outputs": {"regex": "(?s:.*)"}}
    assert parse(name, f'{{"step": {calls}}}', **fields) == ("", f'{{"step": {calls}}}', [])
    assert parse(name, calls, **fields).calls == TWO_CALLS[: SAMPLES[name].num_calls]


def test_a_continued_message_may_leave_the_reasoning_open():
    messages = [QUESTION, {"role": "assistant", "content": "<think>So"}]
    fields = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    assert parse("hermes", " what</think>b", **fields) == (" what", "b", [])


@pytest.mark.parametrize("num_before", [0, 1, 19])
def test_reasoning_tokens_end_with_the_closing_tag(num_before):
    exchange = Exchange(preparer("hermes"), chat_template_kwargs={"ending": "<think>"})
    exchange.parse("#" * num_before + "</think>answer")
    assert exchange.num_reasoning_tokens == num_before + 1


def test_a_call_within_the_reasoning_counts_unless_a_grammar_applies():
    reply = f"<think>a\n{HERMES_CALL}\n</think>b"
    assert parse("hermes", reply) == ("a", "b", [GET])
    assert parse("hermes", reply, response_format={"type": "json_object"}) == (f"a\n{HERMES_CALL}", "b", [])


def test_a_plain_chat_keeps_its_reasoning_in_the_text_unless_the_flag_is_given():
    reply = "<think>a</think>b"
    assert Exchange(preparer("hermes"), tools=[]).parse(reply) == ("", reply, [])
    for fields in {"reasoning_effort": "low"}, {"enable_thinking": True}:
        assert Exchange(preparer("hermes"), tools=[], **fields).parse(reply) == ("a", "b", [])
    assert Exchange(preparer("hermes", reasoning_parser="auto"), tools=[]).parse(reply) == ("a", "b", [])


def test_harmony_loses_no_text_past_its_end_token():
    reply = (
        "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b<|return|>"
        "c<|start|>assistant<|channel|>analysis<|message|>d<|end|>e"
    )
    assert parse("openai", reply, tools=[], finish_reason="length") == ("ad", "bce", [])


FRAGMENTS = [*SPECIAL_MARKERS, *ORDINARY_MARKERS, "<|end|>", "\n", " ", "{", "}", "[", "]", "<", "é", "get"]


@settings(max_examples=150)
@given(name=st.sampled_from(list(SAMPLES)), data=st.data())
def test_a_damaged_reply_gives_the_same_events_in_any_grouping(name, data):
    sample = SAMPLES[name]
    reply = sample.reasoning + sample.text + sample.calls
    for _ in range(data.draw(st.integers(1, 4))):
        start = data.draw(st.integers(0, len(reply)))
        stop = start + data.draw(st.integers(0, 9))
        reply = reply[:start] + data.draw(st.sampled_from(FRAGMENTS)) + reply[stop:]
    exchange = Exchange(preparer(name))
    assert exchange.parse(reply, data.draw(st.integers(1, 9))) == exchange.parse(reply)
