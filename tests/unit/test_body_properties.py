"""Request bodies with random values in random places."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from p2pkv.protocol import control
from p2pkv.protocol.codec import encode
from p2pkv_proxy.api.completions.reply import CHAT_COMPLETIONS, COMPLETIONS
from p2pkv_proxy.api.messages.reply import MESSAGES
from p2pkv_proxy.api.responses.reply import RESPONSES
from p2pkv_proxy.core.errors import ApiError
from tests.support import chat_formats
from tests.support.chat_formats import LIMITS, WEATHER
from tests.support.json_values import values

HI = {"role": "user", "content": "hi"}
REQUIRED_FIELDS = {
    "completions": (COMPLETIONS, {"prompt": "hi"}),
    "chat": (CHAT_COMPLETIONS, {"messages": [HI]}),
}
SCHEMA = {
    "properties": {"a": {"anyOf": [{"type": "string", "pattern": "b"}, {"$ref": "#/$defs/c"}]}},
    "required": ["a"],
    "$defs": {"c": {"enum": [1]}},
}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
AGENTS_BODIES = {
    "chat": (
        CHAT_COMPLETIONS,
        {
            "messages": [
                HI,
                {"role": "assistant", "reasoning": "r", "tool_calls": [CALL, CALL | {"id": "d"}]},
                {"role": "tool", "tool_call_id": "c", "content": "ok"},
                {"role": "system", "content": "late"},
            ],
            "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}, WEATHER],
            "tool_choice": {"type": "function", "function": {"name": "f"}},
        },
    ),
    "responses": (
        RESPONSES,
        {
            "input": [
                HI,
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "r"}]},
                {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "c", "output": "ok"},
            ],
            "tools": [
                {
                    "type": "namespace",
                    "name": "n",
                    "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}],
                },
                {"type": "custom", "name": "g", "format": {"definition": "a"}},
            ],
            "tool_choice": {
                "type": "allowed_tools",
                "mode": "required",
                "tools": [{"type": "function", "name": "f"}],
            },
        },
    ),
    "messages": (
        MESSAGES,
        {
            "system": [{"type": "text", "text": "s"}],
            "messages": [
                HI,
                {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "ok"}]},
            ],
            "tools": [{"name": "f", "input_schema": SCHEMA}],
            "tool_choice": {"type": "any"},
        },
    ),
}


def assert_refused_or_decodable(preparer, adapter, fields):
    try:
        given_fields = {name: value for name, value in fields.items() if value is not None}
        request = preparer.prepare(adapter, given_fields, LIMITS).request.template
    except ApiError as error:
        assert error.status == 400 or error.param == "model"
        assert error.message
    else:
        submit = control.Submit(structs.replace(request, id="p/r.1"))
        assert control.decode_to_worker(encode(submit)) == submit


@pytest.mark.parametrize("route", REQUIRED_FIELDS)
@settings(max_examples=600)
@given(data=st.data())
def test_a_body_gets_a_400_or_becomes_a_request_that_workers_can_decode(route, data):
    adapter, fields = REQUIRED_FIELDS[route]
    fields = fields | data.draw(st.sampled_from([{}, {"use_beam_search": True, "n": 2}]))
    names = st.sampled_from([*adapter.body_type.model_fields, "tools", "x"])
    fields |= data.draw(st.dictionaries(names, values, max_size=2))
    assert_refused_or_decodable(chat_formats.preparer("hermes"), adapter, fields)


def places(value):
    """Each container within a JSON value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize("route", AGENTS_BODIES)
@settings(max_examples=300)
@given(data=st.data())
def test_any_value_at_any_depth_of_an_agents_body_gets_a_400_at_worst(route, data):
    adapter, fields = AGENTS_BODIES[route]
    fields = json.loads(json.dumps(fields))
    all_places = list(places(fields))
    container, key = all_places[data.draw(st.integers(0, len(all_places) - 1))]
    container[key] = data.draw(values)
    name = data.draw(st.sampled_from(["qwen3_xml", "mistral", "openai"]))
    assert_refused_or_decodable(chat_formats.preparer(name), adapter, fields)
