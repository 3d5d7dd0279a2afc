"""Tools and reasoning through real daemons, whose workers sample the tokens that each test scripts."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from threading import Barrier
from typing import NamedTuple

import anthropic
import httpx
import openai
import pytest
import torch
from openai.lib.streaming.chat import ChatCompletionStreamState
from transformers import AutoTokenizer

from p2pkv.net.addresses import free_ports
from tests.support import chat_formats, checkpoints
from tests.support.chat_formats import EOS, QUESTION, SAMPLES, TOOLS, TWO_CALLS, WEATHER
from tests.support.cluster import Cluster, Daemon, as_flags, at_once, wait_for
from tests.support.faults import script_salt

KEY = "the-key"
HERMES = SAMPLES["hermes"]
REPLY = HERMES.reasoning + HERMES.text + HERMES.calls
RESPONSES_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
MESSAGES_TOOLS = [
    {"name": "get_weather", "description": "The weather.", "input_schema": WEATHER["function"]["parameters"]},
    {"name": "get", "input_schema": {"type": "object", "properties": {}}},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = checkpoints.make("llama", tmp_path_factory.mktemp("agent"), eos_token_id=EOS)
    tokenizer = chat_formats.pretrained_tokenizer()
    tokenizer.chat_template = chat_formats.template("hermes")
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS, "top_k": 20}))
    return folder


@pytest.fixture(scope="module")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="module")
def script(tokenizer):
    return lambda text: {"cache_salt": script_salt([*tokenizer.encode(text), EOS])}


@pytest.fixture(scope="module")
def cluster(model):
    with Cluster(model) as cluster:
        cluster.http.headers["x-api-key"] = KEY
        cluster.start_proxy(api_key=KEY, served_model_name="org/model")
        cluster.start_worker("prefill", fault="scripted")
        cluster.start_worker("decode", fault="scripted")
        yield cluster.ready()
        assert cluster.total("decode", "prompt_tokens_computed") == 0


@pytest.fixture(scope="module")
def client(cluster):
    return openai.OpenAI(base_url=f"{cluster.url}/v1", api_key=KEY, max_retries=0)


@pytest.fixture(scope="module")
def messages(cluster):
    return anthropic.Anthropic(base_url=cluster.url, api_key=KEY, max_retries=0, timeout=60).messages


def post(cluster, route, status=200, **body):
    response = cluster.http.post(route, json=body)
    assert response.status_code == status, response.text
    return response.json()


def test_a_chat_stream_adds_up_to_the_unstreamed_reply(client, script, tokenizer):
    fields = {"model": "org/model", "messages": [QUESTION], "tools": TOOLS, "extra_body": script(REPLY)}
    whole = client.chat.completions.create(**fields)
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(
        **fields, stream=True, stream_options={"include_usage": True}
    ):
        state.handle_chunk(chunk)
    for completion in whole, state.get_final_completion():
        (choice,) = completion.choices
        message = choice.message
        assert (message.reasoning, message.reasoning_content, message.content) == (
            "Hmm.",
            "Hmm.",
            "Let me see.",
        )
        assert [
            (call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls
        ] == TWO_CALLS
        assert len({call.id for call in message.tool_calls}) == 2
        assert choice.finish_reason == "tool_calls"
        num_reasoning_tokens = len(tokenizer.encode(HERMES.reasoning.rstrip()))
        assert completion.usage.completion_tokens_details.reasoning_tokens == num_reasoning_tokens


def test_a_random_model_makes_a_valid_named_call_on_every_route(client, messages):
    schema = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
    no_whitespace = {"logit_bias": dict.fromkeys(map(str, range(200, 224)), -50)}
    common = {"model": "org/model", "extra_body": no_whitespace | {"seed": 0}}
    chat = client.chat.completions.create(
        messages=[QUESTION],
        tools=[{"type": "function", "function": {"name": "f", "parameters": schema}}],
        tool_choice={"type": "function", "function": {"name": "f"}},
        reasoning_effort="none",
        **common,
    )
    response = client.responses.create(
        input="Weather?",
        tools=[{"type": "function", "name": "f", "parameters": schema}],
        tool_choice={"type": "function", "name": "f"},
        reasoning={"effort": "none"},
        **common,
    )
    message = messages.create(
        messages=[QUESTION],
        tools=[{"name": "f", "input_schema": schema}],
        tool_choice={"type": "tool", "name": "f"},
        max_tokens=500,
        **common,
    )
    arguments = json.loads(chat.choices[0].message.tool_calls[0].function.arguments)
    assert arguments in ({"unit": "C"}, {"unit": "F"})
    assert [json.loads(item.arguments) for item in response.output] == [arguments]
    assert [block.input for block in message.content] == [arguments]


def test_a_streamed_response_has_the_ids_and_the_items_of_its_events(client, script):
    fields = {
        "model": "org/model",
        "input": "Weather?",
        "tools": RESPONSES_TOOLS,
        "extra_body": script(REPLY),
    }
    with client.responses.stream(**fields) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done_items = [event.item for event in events if event.type == "response.output_item.done"]
    assert [item.id for item in done_items] == [item.id for item in streamed.output]
    assert [item.call_id for item in done_items[2:]] == [item.call_id for item in streamed.output[2:]]
    for event in events:
        if hasattr(event, "item_id"):
            assert event.item_id == streamed.output[event.output_index].id
    assert (
        "".join(event.delta for event in events if event.type == "response.output_text.delta")
        == "Let me see."
    )

    whole = client.responses.create(**fields)
    openai.types.responses.Response.model_validate(whole.to_dict())
    for response in whole, streamed:
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text, response.status) == (
            "Hmm.",
            "Let me see.",
            "completed",
        )
        assert [(call.name, json.loads(call.arguments)) for call in calls] == TWO_CALLS
    assert whole.usage.input_tokens_details.cached_tokens > 0


def test_a_coding_agents_tools_and_unknown_fields(cluster, script):
    tools = [
        {"type": "web_search"},
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "sky", "description": "Outdoors.", "tools": RESPONSES_TOOLS},
        {"type": "function", "name": "get"},
    ]
    calls = [("get_weather", {}), ("sky__get", {}), ("get", {}), ("patch", {"input": "a\nb"})]
    reply = "".join(
        f"<tool_call>{json.dumps({'name': name, 'arguments': value})}</tool_call>" for name, value in calls
    )
    developer = {"role": "developer", "content": "Be brief."}
    before = cluster.metric("p2pkv_ignored_fields_total")
    body = {
        "instructions": "Help.",
        "input": [developer, developer, QUESTION],
        "tools": tools,
        "store": False,
    }
    body |= {"max_output_tokens": 10**6, "client_metadata": {}, "include": ["reasoning.encrypted_content"]}
    output = post(cluster, "/v1/responses", **body, **script(reply))["output"]
    assert [(item["type"], item.get("namespace"), item["name"]) for item in output] == [
        ("function_call", "sky", "get_weather"),
        ("function_call", "sky", "get"),
        ("function_call", None, "get"),
        ("custom_tool_call", None, "patch"),
    ]
    assert output[-1]["input"] == "a\nb"
    assert cluster.metric("p2pkv_ignored_fields_total") == before + 1


def test_a_response_that_is_cut_short_or_needs_stored_state(cluster, script):
    response = post(cluster, "/v1/responses", input="hi", max_output_tokens=2, **script("###"))
    assert (response["status"], response["incomplete_details"]) == (
        "incomplete",
        {"reason": "max_output_tokens"},
    )
    error = post(cluster, "/v1/responses", 400, input="hi", previous_response_id="resp_1")["error"]
    assert error["param"] == "previous_response_id"
    assert "send the whole history" in error["message"]


def test_messages_and_their_usage(cluster, messages, script):
    def system(number):
        header = {"type": "text", "text": f"x-anthropic-billing-header: cch={number};"}
        return [header, {"type": "text", "text": "Be brief. " * 40, "cache_control": {"type": "ephemeral"}}]

    fields = {"model": "org/model", "messages": [QUESTION], "tools": MESSAGES_TOOLS}
    fields["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    num_tokens = messages.count_tokens(**fields, system=system(0)).input_tokens
    fields |= {"max_tokens": 64000, "extra_body": script(REPLY)}
    cluster.http.post("/reset_prefix_cache").raise_for_status()
    whole = messages.create(**fields, system=system(1))
    with messages.stream(**fields, system=system(2)) as stream:
        first_usage = next(iter(stream)).message.usage.model_copy()
        streamed = stream.get_final_message()
    for message in whole, streamed:
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == ("Hmm.", "Let me see.", "tool_use")
        assert [(call.name, call.input) for call in calls] == TWO_CALLS
    assert (whole.usage.input_tokens, whole.usage.cache_read_input_tokens) == (num_tokens, 0)
    for usage in first_usage, streamed.usage:
        assert usage.input_tokens <= 16
        assert usage.input_tokens + usage.cache_read_input_tokens == num_tokens
    assert streamed.usage.output_tokens == whole.usage.output_tokens > 0


def test_a_stop_sequence_and_anthropics_errors(cluster, messages, script):
    fields = {"model": "org/model", "messages": [QUESTION], "max_tokens": 20}
    message = messages.create(**fields, stop_sequences=["END"], extra_body=script("aENDb"))
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        "a",
        "stop_sequence",
        "END",
    )
    with pytest.raises(anthropic.AuthenticationError) as caught:
        anthropic.Anthropic(base_url=cluster.url, api_key="wrong").messages.create(**fields)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
        "error",
        "authentication_error",
    )
    image = {"role": "user", "content": [{"type": "image", "source": {}}]}
    assert "only text parts" in post(cluster, "/v1/messages", 400, messages=[image])["error"]["message"]


def test_anthropics_tool_runner_sends_its_whole_history_since_threads_are_refused(cluster, script):
    @anthropic.beta_tool
    def get_weather(city: str, days: int) -> str:
        """The weather."""
        return "Sun"

    call = SAMPLES["hermes"].calls.partition("\n<tool_call>")[0]
    runner = anthropic.Anthropic(base_url=cluster.url, api_key=KEY).beta.messages.tool_runner(
        model="org/model",
        messages=[QUESTION],
        tools=[get_weather],
        max_tokens=200,
        max_iterations=2,
        extra_body=script(call),
    )
    first, second = (each.usage.input_tokens + each.usage.cache_read_input_tokens for each in runner)
    assert second > first
    refusal = post(cluster, "/v1/messages", 400, messages=[QUESTION], thread={"type": "create"})
    assert "send the whole history" in refusal["error"]["message"]


def test_only_hosted_tools_are_left_out_and_a_document_of_text_is_text(cluster):
    def count(status=200, **fields):
        return post(cluster, "/v1/messages/count_tokens", status, **{"messages": [QUESTION]} | fields)

    assert count(tools=[{"type": "web_search_20250305", "name": "web_search"}]) == count()
    for tool in TOOLS[0], {"type": "bash_20250124", "name": "bash"}:
        assert f"the type {tool['type']!r}" in count(400, tools=[tool])["error"]["message"]
    document = {"type": "document", "source": {"type": "text", "data": QUESTION["content"]}}
    assert count(messages=[{"role": "user", "content": [document]}]) == count()


def test_the_small_routes(cluster, client, tokenizer):
    assert client.models.retrieve("org/model").max_model_len == checkpoints.CONTEXT
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    text = "<|start|>é <think>"
    assert post(cluster, "/detokenize", tokens=tokenizer.encode(text)) == {"prompt": text}
    post(cluster, "/detokenize", 400, tokens=[-1])
    assert "/v1/v1/messages is no route" in post(cluster, "/v1/v1/messages", 404)["error"]["message"]
    assert cluster.http.get("/version").json()["version"]
    document = cluster.http.get("/openapi.json").json()
    body = document["paths"]["/v1/messages"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    name = body["anyOf"][0]["$ref"].removeprefix("#/components/schemas/")
    assert "stop_sequences" in document["components"]["schemas"][name]["properties"]


def test_vllms_fields_for_the_text(cluster, script, tokenizer):
    def text(written, **fields):
        return cluster.complete("hi", **script(written), **fields)["choices"][0]["text"]

    assert text("a[ARGS]b") == "ab"
    assert text("a[ARGS]b", skip_special_tokens=False) == "a[ARGS]b"
    assert text("a", skip_special_tokens=False, include_stop_str_in_output=True) == "a<|stop|>"
    assert text("a the end", stop="th", include_stop_str_in_output=True) == "a th"
    assert text("", guided_choice=["left"]) == "left"

    prompt = checkpoints.random_prompt(40, seed=0)
    assert cluster.tokens(prompt, truncate_prompt_tokens=9) == cluster.tokens(prompt[-9:])
    usage = cluster.complete("#" * 5000, truncate_prompt_tokens=-1, max_tokens=8)["usage"]
    assert usage["prompt_tokens"] == checkpoints.CONTEXT - 8

    digits = tokenizer.encode("1a2")
    free, limited, both = at_once(
        lambda fields: cluster.tokens("hi", temperature=2, max_tokens=30, ignore_eos=True, seed=0, **fields),
        [{}, {"allowed_token_ids": digits}, {"allowed_token_ids": digits, "guided_regex": "[0-9]+"}],
    )
    assert (len(set(free)) > 3, set(limited), set(both)) == (True, set(digits), {digits[0], digits[2]})


def test_prompt_logprobs_equal_transformers(cluster, model):
    prompt = checkpoints.random_prompt(20, seed=1)
    (choice,) = cluster.complete(prompt, prompt_logprobs=2, logprobs=0, max_tokens=2)["choices"]
    expected = checkpoints.reference(model)(torch.tensor([prompt])).logits[0].log_softmax(1)
    first, *entries = choice["prompt_logprobs"]
    assert first is None
    for token, entry, row in zip(prompt[1:], entries, expected, strict=False):
        assert entry[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=1e-3)
        assert [entry[str(best)]["rank"] for best in row.topk(2).indices.tolist()] == [1, 2]
    assert (len(entries), [len(top) for top in choice["logprobs"]["top_logprobs"]]) == (19, [1, 1])
    chat = post(cluster, "/v1/chat/completions", messages=[QUESTION], prompt_logprobs=0, max_tokens=1)
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]
    assert chat["choices"][0]["logprobs"] is None


def test_clients_ids_are_echoed_and_logged_and_may_be_equal(cluster):
    replies = at_once(lambda prompt: cluster.complete(prompt, request_id="same"), ["one", "two"])
    assert [reply["id"] for reply in replies] == ["cmpl-same"] * 2
    assert replies[0]["choices"] != replies[1]["choices"]
    cluster.http.post("/v1/completions", json={"prompt": "hi", "n": 0}, headers={"X-Request-Id": "a b=c"})
    wait_for(lambda: "field=n client_request=a%20b%3Dc" in cluster.proxy.log, "the refusal's log line")
    assert cluster.proxy.log.count("client_request=same") == 2
    assert "recommends {'top_k': 20}" in cluster.proxy.log


def start_proxy_for_each_format(cluster):
    """All of them share the workers. Returns each one's URL, and the workers' --proxy."""
    ports = iter(free_ports(2 * len(SAMPLES)))
    cluster.start_proxy()
    urls = {"hermes": cluster.url}
    control_ports = [cluster.control_port]
    for name in SAMPLES.keys() - urls.keys():
        flags = {
            "port": next(ports),
            "control_port": next(ports),
            "chat_template": chat_formats.template(name),
        }
        cluster.daemons.append(Daemon("proxy", cluster.model, *as_flags(flags)))
        urls[name] = f"http://127.0.0.1:{flags['port']}"
        control_ports.append(flags["control_port"])
    return urls, [f"127.0.0.1:{port}" for port in control_ports]


def stream_with_pause(http, url, body, num_tokens_before, pause):
    """Returns the joined message and the usage. `pause` is called once that many tokens have come."""
    message = {"reasoning": "", "content": "", "tool_calls": []}
    num_tokens = 0
    body = body | {"stream": True, "return_token_ids": True, "stream_options": {"include_usage": True}}
    with http.stream("POST", f"{url}/v1/chat/completions", json=body) as response:
        for line in filter(lambda line: line.startswith("data: {"), response.iter_lines()):
            chunk = json.loads(line.removeprefix("data: "))
            for choice in chunk["choices"]:
                if num_tokens < num_tokens_before <= num_tokens + len(choice["token_ids"]):
                    pause()
                num_tokens += len(choice["token_ids"])
                for field in message.keys() & choice["delta"].keys():
                    message[field] += choice["delta"][field]
    return message, chunk["usage"]


def is_ready(http, url):
    with suppress(httpx.TransportError):
        return http.get(f"{url}/ready").status_code == 200
    return False


class Case(NamedTuple):
    name: str
    body: dict
    num_tokens_before: int  # the interruption
    reasoning: str


def test_every_format_survives_a_kill_within_its_arguments_and_then_a_drain(model, script, tokenizer):
    city = "#" * 130  # long enough that every stream is in it at once
    calls = [("get_weather", {"city": city, "days": 2}), TWO_CALLS[1]]
    cases = []
    for name, sample in SAMPLES.items():
        reply = sample.reasoning + sample.calls.replace("Zürich", city)
        num_before = len(tokenizer.encode(reply.partition(city)[0]))
        body = {"messages": [QUESTION], "tools": TOOLS} | script(reply)
        cases.append(Case(name, body, num_before, "Hmm." if sample.reasoning else ""))
    # Under a grammar, the closing tag is the first token, the second or the 20th, or it follows the kill.
    for reasoning in "", "#", "#" * 19, "#" * 150:
        body = {"messages": [QUESTION], "tools": TOOLS, "tool_choice": "required"}
        body["chat_template_kwargs"] = {"ending": "<think>"}
        reply = f"{reasoning}</think>{HERMES.calls.replace('Zürich', city)}"
        cases.append(Case("hermes", body | script(reply), 60, reasoning))

    def run_all(interrupt):
        all_have_begun = Barrier(len(cases) + 1, timeout=120)
        futures = [
            pool.submit(stream_with_pause, http, urls[name], body, num_before, all_have_begun.wait)
            for name, body, num_before, _ in cases
        ]
        all_have_begun.wait()
        interrupt()
        for case, future in zip(cases, futures, strict=True):
            message, usage = future.result()
            functions = [call["function"] for call in message["tool_calls"]]
            made_calls = [(each["name"], json.loads(each["arguments"])) for each in functions]
            assert made_calls == calls[: SAMPLES[case.name].num_calls]
            assert (message["reasoning"], message["content"]) == (case.reasoning, "")
            if "tool_choice" in case.body:
                assert usage["completion_tokens_details"]["reasoning_tokens"] == len(case.reasoning) + 1

    with Cluster(model, num_blocks=2048) as cluster, httpx.Client(timeout=120) as http:
        pool = ThreadPoolExecutor(len(cases))
        urls, proxies = start_proxy_for_each_format(cluster)
        start_decode = partial(cluster.start_worker, "decode", fault="scripted slow_steps", proxy=proxies)
        cluster.start_worker("prefill", fault="scripted", proxy=proxies)
        killed = start_decode()
        cluster.ready()
        wait_for(lambda: all(is_ready(http, url) for url in urls.values()), "the proxies")

        def kill():
            cluster.end(killed)
            start_decode()
            start_decode()

        run_all(kill)
        assert cluster.metric("p2pkv_failovers_total") >= 5  # the requests of this one proxy
        *_, leaving = cluster.ready().workers
        run_all(partial(leaving.send_signal, signal.SIGTERM))
        assert leaving.wait() == 0
        assert cluster.metric("p2pkv_moves_total") > 0
