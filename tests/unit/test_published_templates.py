"""Renders calls with the models' own templates, and reads them back.

The templates belong to their publishers. CHAT_TEMPLATES names a copy of llama.cpp's `models/templates`.
"""

import os
from pathlib import Path

import pytest

from tests.support.chat_formats import QUESTION, TOOLS, TWO_CALLS, Exchange, preparer

FOLDER = os.environ.get("CHAT_TEMPLATES")
pytestmark = pytest.mark.skipif(not FOLDER, reason="needs CHAT_TEMPLATES")

FORMATS = {
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "Qwen-QwQ-32B": "hermes",
    "ibm-granite-granite-4.0": "hermes",
    "Qwen3-Coder": "qwen3_xml",
    "Qwen3.5-4B": "qwen3_xml",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "qwen3_xml",
    "GLM-4.6": "glm45",
    "GLM-4.7-Flash": "glm47",
    "meta-llama-Llama-3.1-8B-Instruct": "llama3_json",
    "meta-llama-Llama-3.2-3B-Instruct": "llama3_json",
    "meta-llama-Llama-3.3-70B-Instruct": "llama3_json",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
    "unsloth-mistral-Devstral-Small-2507": "mistral",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "deepseek_v3",
    "deepseek-ai-DeepSeek-V3.1": "deepseek_v31",
    "deepseek-ai-DeepSeek-V3.2": "deepseek_v32",
    "openai-gpt-oss-120b": "openai",
    "ibm-granite-granite-3.3-2B-Instruct": "granite",
}


def published(name):
    return preparer(source=Path(FOLDER, f"{name}.jinja").read_text())


def turn_with_results(calls, first_number=0):
    ids = [f"call_{first_number + number}" for number in range(len(calls))]
    tool_calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, (name, arguments) in zip(ids, calls, strict=True)
    ]
    results = [{"role": "tool", "tool_call_id": call_id, "content": f"RESULT {call_id}"} for call_id in ids]
    return [{"role": "assistant", "content": None, "tool_calls": tool_calls}, *results]


@pytest.mark.parametrize("name", FORMATS)
def test_the_format_is_detected_and_a_rendered_call_is_read_back(name):
    own = published(name)
    assert f"tool calls is {FORMATS[name]}," in own._chat.describe()
    exchange = Exchange(own)
    assert "get_weather" in exchange.prompt
    if FORMATS[name] == "granite":  # its template asks for calls, but renders none
        return
    history = Exchange(own, messages=[QUESTION, *turn_with_results(TWO_CALLS)]).prompt
    assert exchange.parse(history.rpartition(QUESTION["content"])[2]).calls == TWO_CALLS


@pytest.mark.parametrize("name", FORMATS)
def test_a_late_system_message_stays_where_it_is(name):
    messages = [{"role": "system", "content": "FIRST"}, {"role": "developer", "content": "SECOND"}, QUESTION]
    for number in range(2):
        messages += [
            *turn_with_results(TWO_CALLS[:1], number),
            {"role": "system", "content": f"LATE {number}"},
        ]
    prompt = Exchange(published(name), messages=messages, tools=TOOLS).prompt
    places = [prompt.index(text) for text in ("RESULT call_0", "LATE 0", "RESULT call_1", "LATE 1")]
    assert places == sorted(places)
    assert ("FIRST" in prompt) == ("SECOND" in prompt)  # Mistral Nemo's template drops both after a call
