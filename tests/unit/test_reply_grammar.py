"""The grammars that make calls valid, and that begin after the reasoning."""

import json
import random

import jsonschema
import numpy as np
import pytest

from tests.support.chat_formats import CLOCK, EOS, SAMPLES, TWO_CALLS, WEATHER, Exchange, preparer

NAMED = {"type": "function", "function": {"name": "get_weather"}}
STRICT_TOOLS = [{"type": "function", "function": WEATHER["function"] | {"strict": True}}, CLOCK]
FINAL = "<|channel|>final<|message|>"


def answer(name, text):
    return FINAL + text if name == "openai" else text


@pytest.mark.parametrize(
    "has_marker_tokens", [True, False], ids=["markers are tokens", "markers are spelled"]
)
@pytest.mark.parametrize("name", SAMPLES)
def test_each_tool_choice_allows_a_models_own_calls_and_no_wrong_one(name, has_marker_tokens):
    sample = SAMPLES[name]
    own = preparer(name, has_marker_tokens=has_marker_tokens)
    wrong_calls = [
        sample.calls.replace("2", "two"),
        sample.calls.replace("get_weather", "other"),
        sample.calls.replace("city", "town"),
    ]
    required = Exchange(own, tool_choice="required")
    assert required.allows(sample.calls)
    assert required.allows(sample.reasoning + sample.calls)
    for reply in *wrong_calls, answer(name, "No."), sample.reasoning:
        assert not required.allows(reply), reply

    strict = Exchange(own, tools=STRICT_TOOLS)
    assert strict.allows(sample.reasoning + sample.text + sample.calls)
    assert strict.allows(sample.reasoning + answer(name, "No, a < b."))
    for reply in wrong_calls:
        assert not strict.allows(sample.text + reply), reply

    for fields in {"tool_choice": NAMED}, {"tool_choice": "required", "parallel_tool_calls": False}:
        assert Exchange(own, **fields).allows(sample.calls) == (sample.num_calls == 1)


def test_allowed_tools_restrict_the_calls_but_not_the_prompt():
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}}
    exchange = Exchange(preparer("hermes"), tool_choice=choice)
    first, second = SAMPLES["hermes"].calls.split("\n<tool_call>")
    assert [exchange.allows(each) for each in (first, "No.", f"<tool_call>{second}")] == [True, True, False]
    assert exchange.prompt == Exchange(preparer("hermes")).prompt


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": "[0-9]+"},
        {"choice": ["12", "34"]},
        {"json": {"type": "integer"}},
        {"grammar": 'start: "12"'},
    ],
    ids=lambda constraint: next(iter(constraint)),
)
def test_a_constraint_begins_after_reasoning_that_is_split_off(constraint):
    def exchange(name="hermes", **fields):
        return Exchange(preparer(name), **{"tools": [], "structured_outputs": constraint} | fields)

    plain = exchange()
    assert plain.allows("12")
    assert not plain.allows("<think>a</think>12")

    split = exchange(reasoning_effort="low")
    assert split.allows("12")
    assert split.allows("<think>a</think>\n\n12")
    assert not split.allows("<think>a</think>b")
    opened = exchange(reasoning_effort="low", chat_template_kwargs={"ending": "<think>\n"})
    assert opened.allows("</think>12")
    assert not opened.allows("12")
    assert not exchange(enable_thinking=False).allows("<think>a</think>12")
    assert exchange("openai").allows(f"{SAMPLES['openai'].reasoning}{FINAL}12")

    with_tools = exchange(tools=[WEATHER, CLOCK])
    assert [with_tools.allows(each) for each in ("12", SAMPLES["hermes"].calls, "b")] == [True, True, False]


SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "minLength": 1, "maxLength": 4},
        "code": {"type": "string", "pattern": "^a/[0-9]{2}$"},
        "day": {"type": "string", "format": "date"},
        "unit": {"enum": ["C", "1"]},
        "count": {"anyOf": [{"type": "integer", "minimum": 3, "maximum": 9}, {"type": "null"}]},
        "flag": {"type": "boolean"},
        "point": {"$ref": "#/$defs/Point"},
    },
    "required": ["text", "unit", "count", "point"],
    "$defs": {
        "Point": {
            "type": "object",
            "properties": {"x": {"type": "number", "enum": [1, 2.5]}},
            "required": ["x"],
            "additionalProperties": False,
        }
    },
}


@pytest.mark.parametrize("name", SAMPLES)
def test_whatever_a_required_call_samples_is_valid(name):
    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    own = preparer(name)
    exchange = Exchange(own, tools=tools, tool_choice="required", parallel_tool_calls=False)
    openers = {token for marker in ("<think>", "[THINK]") for token in exchange.tokens(marker)}
    rng = random.Random(0)
    num_checked = 0
    for _ in range(40):
        matcher = exchange.matcher()
        tokens = []
        while EOS not in tokens and len(tokens) < 600:
            allowed = set(np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist())
            tokens.append(rng.choice(sorted(allowed - openers)))
            assert matcher.consume_token(tokens[-1])
        if EOS in tokens:
            ((_, arguments),) = exchange.parse(own.tokenizer.decode(tokens[:-1])).calls
            jsonschema.validate(arguments, SCHEMA, format_checker=jsonschema.FormatChecker())
            num_checked += 1
        if num_checked == 8:
            break
    assert num_checked == 8


def test_a_string_without_quotes_is_free_text():
    city = 'a\n  "b" <c>\n'
    for name in "qwen3_xml", "glm45", "deepseek_v32":
        exchange = Exchange(preparer(name), tool_choice="required")
        reply = SAMPLES[name].calls.replace("Zürich", city)
        assert exchange.allows(reply)
        assert exchange.parse(reply).calls == [("get_weather", {"city": city, "days": 2}), TWO_CALLS[1]]


def test_tools_alone_need_no_grammar():
    assert Exchange(preparer("hermes")).prepared.request.constraint is None
    constraint = Exchange(preparer("hermes"), tool_choice="required").prepared.request.constraint
    assert json.loads(constraint.text)["parts"]
