"""Agent frameworks, with their default settings, complete a tool loop with a real model through 1P1D.

`make agents-test` installs them, so each is imported only by its own test.
"""

import json
import subprocess
import sys

import anthropic
import openai
import pytest
from pydantic import BaseModel

from tests.support.cluster import ROOT, Cluster

pytestmark = [pytest.mark.real_weights, pytest.mark.timeout(1200)]

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "What is the weather in Paris?"
USER = {"role": "user", "content": QUESTION}
DESCRIPTION = "Get the current weather in a city."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": DESCRIPTION, "parameters": SCHEMA}


class Person(BaseModel):
    name: str
    age: int


@pytest.fixture(scope="module")
def cluster():
    with Cluster(MODEL, max_model_len=2048) as cluster:
        cluster.start_proxy(override_generation_config='{"temperature": 0}')
        cluster.start_worker("prefill")
        cluster.start_worker("decode")
        yield cluster.ready()
        assert cluster.total("decode", "prompt_tokens_computed") == 0


@pytest.fixture(autouse=True)
def point_at_the_proxy_without_tracing(cluster, monkeypatch):
    variables = {
        "OPENAI_BASE_URL": f"{cluster.url}/v1",
        "OPENAI_API_KEY": "unused",
        "ANTHROPIC_BASE_URL": cluster.url,
        "ANTHROPIC_API_KEY": "unused",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def get_weather():
    """The test fails unless the model calls it for Paris."""
    cities = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return f"It is 21 degrees and sunny in {city}."

    yield get_weather
    assert set(cities) == {"Paris"}


def test_openais_chat(get_weather):
    create = openai.OpenAI().chat.completions.create
    tools = [{"type": "function", "function": FUNCTION}]
    message = create(model=MODEL, messages=[USER], tools=tools).choices[0].message
    (call,) = message.tool_calls
    result = {
        "role": "tool",
        "tool_call_id": call.id,
        "content": get_weather(**json.loads(call.function.arguments)),
    }
    assert (
        "21" in create(model=MODEL, messages=[USER, message, result], tools=tools).choices[0].message.content
    )


def test_openais_responses(get_weather):
    create = openai.OpenAI().responses.create
    tools = [{"type": "function", **FUNCTION}]
    (call,) = create(model=MODEL, input=[USER], tools=tools).output
    output = get_weather(**json.loads(call.arguments))
    result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
    assert "21" in create(model=MODEL, input=[USER, call, result], tools=tools).output_text


def test_anthropics_messages(get_weather):
    create = anthropic.Anthropic().messages.create
    tools = [{"name": "get_weather", "description": DESCRIPTION, "input_schema": SCHEMA}]
    (call,) = create(model=MODEL, messages=[USER], tools=tools, max_tokens=1024).content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)}
    messages = [USER, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    assert "21" in create(model=MODEL, messages=messages, tools=tools, max_tokens=1024).content[0].text


def test_openai_agents(get_weather):
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Assistant", model=f"openai/{MODEL}", tools=[function_tool(get_weather)])
    assert "21" in Runner.run_sync(agent, QUESTION).final_output


@pytest.mark.parametrize("provider", ["openai", "openai-chat"])
def test_pydantic_ai(get_weather, provider):
    from pydantic_ai import Agent

    assert "21" in Agent(f"{provider}:{MODEL}", tools=[get_weather]).run_sync(QUESTION).output
    extractor = Agent(f"{provider}:{MODEL}", output_type=Person)
    assert extractor.run_sync("Extract: Jason is 25 years old.").output == Person(name="Jason", age=25)


def test_instructor():
    import instructor

    messages = [{"role": "user", "content": "Extract: Jason is 25 years old."}]
    client = instructor.from_openai(openai.OpenAI())
    person = client.create(model=MODEL, messages=messages, response_model=Person)
    assert (person.name, person.age) == ("Jason", 25)


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_langchain(get_weather, provider):
    from langchain.agents import create_agent

    agent = create_agent(f"{provider}:{MODEL}", tools=[get_weather])
    assert "21" in agent.invoke({"messages": [USER]})["messages"][-1].text


def test_the_example(cluster):
    command = [sys.executable, ROOT / "examples/agent.py", cluster.url]
    *_, call_line, _, answer = subprocess.check_output(command, text=True).strip().split("\n", 3)
    assert call_line.startswith('get_weather({"city": "Paris"})')
    assert "21" in answer
