"""The grammars that make calls valid, and that begin after the reasoning."""

import json
import random

import jsonschema
import numpy as np
import pytest

from p2pkv_proxy.core.errors import ApiError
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
    assert not split.allows("\n12")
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


@pytest.mark.parametrize("name", SAMPLES)
def test_with_tools_and_a_response_format_the_model_may_call_or_answer(name):
    for key in "answer", "name":
        schema = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
        exchange = Exchange(preparer(name), structured_outputs={"json": schema})
        assert exchange.allows(SAMPLES[name].calls)
        for text in f'{{"{key}": "get it"}}', f'{{"{key}":"x"}}', f'{{\n  "{key}": "x"\n}}':
            assert exchange.allows(answer(name, text)), text
            assert exchange.parse(answer(name, text)) == ("", text, [])


def required_call(name, parameters):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    return Exchange(preparer(name), tools=tools, tool_choice="required")


def xml_call(**texts):
    tags = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"


def only_a(schema):
    return {"properties": {"a": schema}, "required": ["a"], "$defs": {"Count": INTEGER}}


STRING = {"type": "string"}
INTEGER = {"type": "integer"}
TEXTS = [
    "", "banana", "null", "0", "3", "9", "299", "[1, 2]", '["x"]', '{"y": 1}', '{"x": 1}', "https://", "https://a.b",
    "1.2.3.4", "x</parameter><parameter=b>\nbanana",
]  # fmt: skip


@pytest.mark.parametrize(
    ("parameters", "usual_text"),
    [
        (only_a(STRING), "x</parameter><parameter=b>\nbanana"),
        (only_a(STRING | {"pattern": "^https?://"}), "https://a.b"),
        (only_a(STRING | {"pattern": r"\S"}), "banana"),
        (only_a(STRING | {"format": "ipvanyaddress"}), "1.2.3.4"),
        (only_a(STRING | {"minLength": 1, "maxLength": 5000}), "banana"),
        (only_a(STRING | {"pattern": "(^0$)|(^3$)"}), "3"),
        (only_a(STRING | {"pattern": r"(?i)^BANAN\w$"}), "banana"),
        (only_a({"type": ["string", "null"], "minLength": 5}), "null"),
        (only_a({"anyOf": [{"type": "number"}, STRING | {"pattern": "^(?!^[-+.]*$)[0-9]*$"}]}), "3"),
        ({"properties": {"b": {"anyOf": [INTEGER]}, "a": {"$ref": "#/properties/b/anyOf/0"}}}, "3"),
        (only_a({"allOf": [INTEGER, {"minimum": 1}]}), "3"),
        (only_a(INTEGER | {"anyOf": [{"minimum": 5}, {"maximum": 1}]}), "9"),
        (only_a({"$ref": "#/$defs/Count", "maximum": 3}), "3"),
        (only_a({"anyOf": [STRING, {"type": "array", "items": STRING}]}), '["x"]'),
        (only_a({"anyOf": [STRING, {"type": "object", "required": ["x"]}]}), '{"x": 1}'),
        (only_a({"anyOf": [STRING, INTEGER | {"maximum": 3}]}), "9"),
        (only_a({"anyOf": [STRING | {"minLength": 5}, {"type": "null"}]}), "null"),
        (only_a({"oneOf": [{"const": str(number), "title": "A"} for number in range(300)]}), "299"),
        ({"allOf": [only_a(INTEGER), {"properties": {"a": {"minimum": 1}, "b": STRING}}]}, "3"),
        ({"properties": {"a": INTEGER}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, "3"),
        (only_a(INTEGER) | {"allOf": [{"$ref": "#/$defs/Any"}], "$defs": {"Any": {}}}, "3"),
    ],
)
def test_arguments_in_tags_satisfy_the_schema_once_they_are_parsed(parameters, usual_text):
    exchange = required_call("qwen3_xml", parameters)
    assert exchange.allows(xml_call(a=usual_text))
    for reply in xml_call(), *(xml_call(a=text) for text in TEXTS):
        if exchange.allows(reply):
            ((_, arguments),) = exchange.parse(reply).calls
            jsonschema.validate(arguments, parameters, format_checker=jsonschema.FormatChecker())


def test_a_string_that_breaks_its_rule_cannot_run_on_into_the_next_argument():
    exchange = required_call("qwen3_xml", {"properties": {"a": STRING | {"pattern": "py$"}, "b": STRING}})
    assert [exchange.allows(xml_call(a=text, b="x.py")) for text in ("a.py", "a.txt")] == [True, False]
    exchange = required_call(
        "qwen3_xml", {"properties": {"a": STRING | {"minLength": 1, "maxLength": 999}, "b": STRING}}
    )
    assert [exchange.allows(xml_call(a=text, b="x")) for text in ("<p>a</p>", "a", "")] == [True, True, False]


def test_the_object_of_a_union_that_the_arguments_fit_decides_their_types():
    objects = [{"properties": {"kind": {"const": each["type"]}, "a": each}} for each in (INTEGER, STRING)]
    exchange = required_call("qwen3_xml", {"anyOf": objects})
    for kind, value in ("integer", 12), ("string", "12"):
        assert exchange.parse(xml_call(kind=kind, a=12)).calls == [("f", {"kind": kind, "a": value})]


def test_openapis_nullable_strings():
    exchange = required_call("qwen3_xml", only_a(STRING | {"nullable": True, "maxLength": 6}))
    assert exchange.allows(xml_call(a="banana"))
    assert exchange.parse(xml_call(a="null")).calls == [("f", {"a": None})]


def test_a_large_schema_fits_in_tags_as_it_does_in_json():
    model = {"type": "object", "properties": {f"p{n}": STRING | {"description": "x" * 99} for n in range(50)}}
    field = {"type": "array", "items": {"$ref": "#/$defs/Model"}}
    properties = {f"a{n}": field | {"description": f"Field {n}."} for n in range(500)}
    exchange = required_call("qwen3_xml", {"properties": properties, "$defs": {"Model": model}})
    assert exchange.allows(xml_call(a7='[{"p1": "x"}]'))


def large_array(length):
    return {"type": "array", "maxItems": length, "items": {"$ref": "#"}}


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"minProperties": 1}, "cannot enforce the schema of 'f', as it has minProperties"),
        (only_a(STRING | {"format": "color"}), "unknown format 'color'"),
        (only_a({"oneOf": [STRING, STRING | {"minLength": 2}]}), "oneOf of strings"),
        (only_a({"$ref": "#/$defs/None"}), "lacks the reference"),
        (only_a(False), "allows no arguments"),
        ({"allOf": [{"anyOf": [{}, {}]}] * 40}, "too many alternatives"),
        ({"properties": {f"a{n}": large_array(n) for n in range(1000)}}, "exceeds the limit"),
    ],
)
def test_what_cannot_be_enforced_in_tags_is_refused(parameters, words):
    with pytest.raises(ApiError, match=words):
        required_call("glm45", parameters)


def test_tools_alone_need_no_grammar():
    assert Exchange(preparer("hermes")).prepared.request.constraint is None
    constraint = Exchange(preparer("hermes"), tool_choice="required").prepared.request.constraint
    assert json.loads(constraint.text)["parts"]
