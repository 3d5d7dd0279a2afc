"""OpenAI's API as its clients meet it, on a real 1P1D deployment."""

import pickle
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import zmq
from msgspec import msgpack
from prometheus_client.parser import text_string_to_metric_families

from p2pkv.protocol.codec import PROTOCOL_VERSION
from tests.support.checkpoints import CONTEXT, greedy, random_prompt
from tests.support.cluster import Cluster, wait_for

openai = pytest.importorskip("openai")

BEAMS = {"use_beam_search": True, "n": 4}
KEY = "s3cret"
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def cluster(tiny):
    with Cluster(tiny) as cluster:
        cluster.http.headers["Authorization"] = f"Bearer {KEY}"
        cluster.start_proxy(served_model_name="tiny", api_key=KEY)
        cluster.start_worker("prefill")
        cluster.start_worker("decode")
        yield cluster.ready()


@pytest.fixture(scope="module")
def sdk(cluster):
    return openai.OpenAI(base_url=f"{cluster.url}/v1", api_key=KEY, max_retries=0)


def metric(text, name, **labels):
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return next(sample.value for sample in samples if (sample.name, sample.labels) == (name, labels))


def test_a_completion_through_the_sdk(cluster, sdk, tokenizer):
    prompt = tokenizer.encode("the prefill worker")
    reply = sdk.completions.create(model="tiny", prompt="the prefill worker", temperature=0)
    expected = greedy(cluster.model, prompt, 16)
    assert reply.choices[0].text == tokenizer.decode(expected, skip_special_tokens=True)
    assert reply.usage.prompt_tokens == len(prompt)
    assert reply.usage.completion_tokens == len(expected)
    assert [model.id for model in sdk.models.list()] == ["tiny"]


@pytest.mark.parametrize("seed", range(4))
def test_streamed_text_equals_unstreamed_on_both_routes(sdk, seed):
    options = {"model": "tiny", "seed": seed, "max_tokens": 60, "extra_body": {"ignore_eos": True}}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    whole = sdk.completions.create(prompt="世界", **options)
    *events, last = sdk.completions.create(prompt="世界", **options, **streamed)
    assert "".join(event.choices[0].text for event in events) == whole.choices[0].text
    assert [event.choices[0].finish_reason for event in events] == [None] * (len(events) - 1) + ["length"]
    assert last.choices == []
    assert last.usage.completion_tokens == 60

    whole = sdk.chat.completions.create(messages=HELLO, **options)
    *events, last = sdk.chat.completions.create(messages=HELLO, **options, **streamed)
    assert "".join(event.choices[0].delta.content for event in events) == whole.choices[0].message.content
    assert [event.choices[0].delta.role for event in events] == ["assistant"] + [None] * (len(events) - 1)
    assert last.usage.total_tokens == whole.usage.total_tokens


def messages(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def test_chat_prompts_are_those_of_apply_chat_template(cluster, tokenizer):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    sent = messages(("developer", "be brief"), ("user", parts), ("assistant", None), ("user", "é"))
    meant = messages(("system", "be brief"), ("user", "one\ntwo"), ("assistant", ""), ("user", "é"))
    prompt = tokenizer.apply_chat_template(meant, add_generation_prompt=True, return_dict=False, mood="calm")
    body = {"messages": sent, "chat_template_kwargs": {"mood": "calm"}, "user": "u", "metadata": {"a": "b"}}
    assert cluster.http.post("/tokenize", json=body).json()["tokens"] == prompt
    body |= {"max_completion_tokens": 9, "temperature": 0, "return_token_ids": True}
    choice = cluster.http.post("/v1/chat/completions", json=body).json()["choices"][0]
    assert choice["token_ids"] == greedy(cluster.model, prompt, 9)


def test_a_chat_with_no_limit_runs_to_the_end_of_the_context(sdk):
    chat = messages(("user", "x" * (CONTEXT - 100)))
    reply = sdk.chat.completions.create(model="tiny", messages=chat, extra_body={"ignore_eos": True})
    assert reply.usage.total_tokens == CONTEXT
    assert reply.choices[0].finish_reason == "length"


@pytest.mark.parametrize(("length", "count"), [(5, 1), (5, 2), (CONTEXT - 1, 1), (CONTEXT - 2, 2)])
def test_counts_are_exact_at_the_limits(cluster, length, count):
    prompt = random_prompt(length, seed=count)
    *events, done = cluster.events(cluster.body(prompt, max_tokens=count, ignore_eos=True))
    tokens = [token for event in events for token in event["choices"][0]["token_ids"]]
    assert tokens == greedy(cluster.model, prompt, count, ignore_eos=True)
    assert events[-1]["choices"][0]["finish_reason"] == "length"
    assert done == "[DONE]"


def test_fields_that_are_empty_or_at_their_default_are_accepted(cluster):
    neutral = {
        "repetition_penalty": 1.0,
        "logprobs": None,
        "n": 1,
        "stop": [],
        "echo": False,
        "top_k": -1,
        "best_of": 1,
        "early_stopping": 0,
        "beam_width_array": [],
        "structured_outputs": {},
        "tools": [],
    }
    assert cluster.tokens([[5, 6]], max_tokens=3, **neutral) == greedy(cluster.model, [5, 6], 3)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"model": "other"}, 404, "'other' does not exist"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": None}, 400, "prompt: Field required"),
        ({"prompt": [5, 384]}, 400, "384 is outside the vocabulary"),
        ({"prompt": [-1]}, 400, "-1 is outside the vocabulary"),
        ({"prompt": [1 << 70]}, 400, "outside the vocabulary"),
        ({"prompt": [5, "x"]}, 400, "valid integer"),
        ({"prompt": ["a", ""]}, 400, "empty"),
        ({"prompt": [[5], [5] * CONTEXT]}, 400, "maximum context length is 2048"),
        ({"prompt": ["a"] * 1025, "n": 2}, 400, "2048 choices"),
        ({"prompt": [5] * CONTEXT}, 400, "maximum context length is 2048"),
        ({"prompt": "x" * 3_000_000}, 400, "3000000 characters"),
        ({"max_tokens": CONTEXT}, 400, "maximum context length is 2048"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"max_tokens": True}, 400, "max_tokens"),
        ({"temperature": -1}, 400, "temperature"),
        ({"top_p": 1.5}, 400, "top_p"),
        ({"seed": 1 << 64}, 400, "seed"),
        ({"suffix": "x"}, 400, "suffix is not supported"),
        ({"top_logprobs": 2}, 400, "top_logprobs is not supported"),
        ({"n": 0}, 400, "n: "),
        ({"n": 33}, 400, "--max-num-seqs, 32"),
        ({"logprobs": 21}, 400, "logprobs"),
        ({"min_tokens": 17}, 400, "min_tokens (17) exceeds max_tokens (16)"),
        ({"min_p": 2}, 400, "min_p"),
        ({"repetition_penalty": 0}, 400, "repetition_penalty"),
        ({"logit_bias": {"x": 1}}, 400, "'x' is not a token id"),
        ({"logit_bias": {"384": 1}}, 400, "logit_bias: the token id 384"),
        ({"logit_bias": {"3": 101}}, 400, "logit_bias"),
        ({"stop": ["a", ""]}, 400, "empty string"),
        ({"stop": ["a"] * 65}, 400, "at most 64"),
        ({"stop_token_ids": [384]}, 400, "stop_token_ids: the token id 384"),
        ({"best_of": 2}, 400, "best_of needs use_beam_search"),
        ({"length_penalty": 2}, 400, "length_penalty needs use_beam_search"),
        (BEAMS | {"best_of": 2}, 400, "at least n"),
        (BEAMS | {"temperature": 0.5}, 400, "0 or 1"),
        (BEAMS | {"top_k": 5}, 400, "cannot honour top_k"),
        (BEAMS | {"length_penalty": -1}, 400, "length_penalty"),
        *((BEAMS | {"early_stopping": value}, 400, "false, true or") for value in (2, 1.0, "true", [])),
        (BEAMS | {"beam_width_array": [4, 2, 4]}, 400, "must not narrow"),
        (BEAMS | {"beam_width_array": [2, 3]}, 400, "must end at the beam width, 4"),
        (BEAMS | {"beam_width_array": [0, 4]}, 400, "beam_width_array"),
        ({"prompt": ["a"] * 200, "stop": ["x" * 1000] * 64}, 400, "send fewer prompts"),
        ({"prompt": [[5] * 1000] * 8, "n": 32, "echo": True, "logprobs": 20}, 400, "echo may give"),
        ({"structured_outputs": {"regex": "("}}, 400, "unclosed group"),
        ({"structured_outputs": {"regex": "x" * 300_000}}, 400, "the limit is 262144"),
        ({"structured_outputs": {"grammar": "start: start"}}, 400, "grammar does not compile"),
        ({"structured_outputs": {"grammar": "start: <|nope|>"}}, 400, "unknown special token"),
        ({"structured_outputs": {"json": '{}}], "x": [{"y": 1'}}, 400, "Extra data"),
        ({"structured_outputs": {"json": "{"}}, 400, "json does not compile"),
        ({"structured_outputs": {"json": {"uniqueItems": True}}}, 400, "uniqueItems"),
        ({"structured_outputs": {"choice": []}}, 400, "choice"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, 400, "cannot be combined"),
        ({"response_format": {"type": "json_schema"}}, 400, "json_schema"),
        ({"messages": HELLO, "top_logprobs": 2}, 400, "needs logprobs"),
        ({"messages": HELLO, "echo": True}, 400, "echo is not supported"),
        ({"kv_transfer_params": {"remote_host": "127.0.0.1"}}, 400, "unknown field 'kv_transfer_params'"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "contnet": "hi"}]}, 400, "no content"),
        ({"messages": [{"role": "king", "content": ""}]}, 400, "messages.0.role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
            400,
            "messages.0.content.0.type: only text parts are supported, and this one is 'image_url'",
        ),
        ({"priority": 1}, 400, "needs workers with --scheduling-policy priority"),
        ({"messages": [{"role": "user", "content": 5}]}, 400, "messages.0.content: it must be a string or"),
        (
            {"messages": HELLO, "chat_template_kwargs": {"chat_template": "x"}},
            400,
            "may not set chat_template",
        ),
    ],
)
def test_a_bad_request_is_refused_by_name_before_any_stream(cluster, fields, status, cause, stream):
    body = fields | {"stream": stream}
    if "messages" in fields:
        response = cluster.http.post("/v1/chat/completions", json=body)
    else:
        response = cluster.http.post("/v1/completions", json={"prompt": "hi"} | body)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"\xff\xfe", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 100_000],
    ids=range(6),
)
def test_a_body_that_is_not_a_json_object_is_refused(cluster, body):
    response = cluster.http.post("/v1/completions", content=body)
    assert response.status_code == 400
    assert response.json()["error"]["type"] == "invalid_request_error"


def test_an_oversized_body_is_refused_unread(cluster):
    with socket.create_connection(("127.0.0.1", cluster.port)) as connection:
        headers = f"Authorization: Bearer {KEY}\r\nContent-Length: 99999999"
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_the_key_guards_all_but_the_probes(cluster):
    for route in "/v1/models", "/status":
        assert httpx.get(cluster.url + route).status_code == 401
    for route in "/health", "/ready", "/metrics":
        assert httpx.get(cluster.url + route).status_code == 200
    with_wrong_key = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="wrong")
    with pytest.raises(openai.AuthenticationError):
        with_wrong_key.completions.create(model="tiny", prompt="a")


def test_metrics_count_what_happened(cluster):
    def read():
        proxy = cluster.http.get("/metrics").text
        worker = httpx.get(f"http://{cluster.status('decode')[0]['metrics_address']}/metrics").text
        return [
            metric(proxy, "p2pkv_time_to_first_token_seconds_count"),
            metric(proxy, "p2pkv_generated_tokens_total"),
            metric(worker, "p2pkv_worker_tokens_generated_total"),
        ]

    cluster.idle()
    before = read()
    cluster.complete("count", max_tokens=7, ignore_eos=True)
    assert [now - then for now, then in zip(read(), before, strict=True)] == [1, 7, 6]


def test_more_requests_than_sequence_slots_all_get_their_own_answer(cluster):
    prompts = [random_prompt(30, seed) for seed in range(10)]
    expected = [greedy(cluster.model, prompt, 12) for prompt in prompts]
    with ThreadPoolExecutor(150) as pool:
        outputs = pool.map(
            lambda n: cluster.tokens(prompts[n % 10], max_tokens=12, cache_salt=str(n)), range(300)
        )
        assert list(outputs) == expected * 30


def test_daemons_listen_on_loopback_and_drop_malformed_frames(cluster):
    for daemon in cluster.daemons:
        listeners = [each for each in psutil.Process(daemon.pid).net_connections() if each.status == "LISTEN"]
        assert {listener.laddr.ip for listener in listeners} == {"127.0.0.1"}
    junk = [b"\x93garbage", pickle.dumps(7), msgpack.encode([PROTOCOL_VERSION, {"kind": "report"}])]
    targets = {
        zmq.DEALER: f"127.0.0.1:{cluster.control_port}",
        zmq.PUSH: cluster.status("decode")[0]["kv_address"],
    }
    for kind, address in targets.items():
        with zmq.Context() as context, context.socket(kind) as stranger:
            stranger.connect(f"tcp://{address}")
            for frame in junk:
                stranger.send(frame)
    wait_for(
        lambda: metric(cluster.http.get("/metrics").text, "p2pkv_bad_frames_total") == 3, "the proxy's count"
    )
    wait_for(lambda: cluster.status("decode")[0]["bad_frames"] == 3, "the worker's count")
    assert cluster.tokens([7, 8], max_tokens=4) == greedy(cluster.model, [7, 8], 4)
