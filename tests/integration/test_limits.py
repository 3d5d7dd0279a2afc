"""Requests that are too large, too slow or malformed: each is refused by name, and the others go on."""

import json
import socket
from contextlib import ExitStack
from http.client import HTTPResponse
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from p2pkv_proxy.api.completions.bodies import ChatBody, CompletionBody
from tests.support.checkpoints import CONTEXT, greedy, random_prompt
from tests.support.cluster import Cluster, wait_for

MAX_CONNECTIONS = 40
SLOW_TOKENS = 80  # with slow steps, this many take longer than the read timeout
HELLO = [{"role": "user", "content": "hello"}]
BODY = json.dumps({"prompt": [7, 8], "max_tokens": 4, "temperature": 0, "return_token_ids": True}).encode()


def post_head(length, *headers):
    lines = ["POST /v1/completions HTTP/1.1", "Host: a", f"Content-Length: {length}", *headers, "", ""]
    return "\r\n".join(lines).encode()


def connect(cluster):
    return socket.create_connection(("127.0.0.1", cluster.port), timeout=60)


class Reply(NamedTuple):
    status: int
    body: dict


def read_reply(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return Reply(response.status, json.loads(response.read()))


def is_closed(connection):
    try:
        return connection.recv(1, socket.MSG_PEEK) == b""
    except ConnectionResetError:
        return True


@pytest.fixture(scope="module")
def cluster(tiny):
    with Cluster(tiny) as cluster:
        cluster.start_proxy(max_connections=MAX_CONNECTIONS)
        cluster.start_worker("colocated", max_num_seqs=64)
        yield cluster.ready()
        assert "Traceback" not in cluster.proxy.log


@pytest.fixture(scope="module")
def answer(tiny):
    """The tokens that `BODY` must give."""
    return greedy(tiny, [7, 8], 4)


# Bodies.

MANY_KEYS = dict.fromkeys(map(str, range(100_000)), 0)
OVERSIZED = {
    "strings in a prompt": ({"prompt": [["a"] * 1_750_000]}, "250000 JSON strings, arrays and objects"),
    "fewer strings": ({"prompt": [["a"] * 200_000]}, "prompt"),
    "objects in any field": ({"metadata": {"a": [{}] * 250_000}}, "250000 JSON strings"),
    "after escapes": ({"user": '\\"\\\\', "stop": [[]] * 250_000}, "250000 JSON strings"),
    "numbers": ({"prompt": [[0] * 2000] * 1101}, "2200000 JSON values"),
    "one long array": ({"stop_token_ids": [0] * 250_001}, "an array of more than 250000 values"),
    "unknown nested fields": ({"stream_options": MANY_KEYS}, "at most 256 entries"),
    "biases": ({"logit_bias": MANY_KEYS}, "at most 16384 entries"),
    "empty messages": ({"messages": [{"role": "assistant"}] * 720_000}, "250000 JSON strings"),
    "fewer messages": ({"messages": [{"role": "assistant"}] * 40_000}, "at most 32768 items"),
}


@pytest.mark.parametrize("case", OVERSIZED)
def test_a_body_with_too_many_values_is_refused_by_name(cluster, case):
    fields, cause = OVERSIZED[case]
    if "messages" in fields:
        route = "/v1/chat/completions"
    else:
        route = "/v1/completions"
        fields = {"prompt": "hi"} | fields
    response = cluster.http.post(route, content=json.dumps(fields, separators=",:"))
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_brackets_and_commas_inside_strings_do_not_count_as_values(cluster, answer):
    assert cluster.tokens([7, 8], max_tokens=4, user='\\"[{,,,' * 900_000 + "\\") == answer


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "x" * 3_000_000},
        {"prompt": "x" * (CONTEXT + 1)},
        {"prompt": [5] * CONTEXT},
        {"prompt": [5] * 3_000_000},
        {"prompt": "x", "max_tokens": CONTEXT},
        {"prompt": [5] * (CONTEXT + 1), "max_tokens": 0, "echo": True},
    ],
    ids=range(6),
)
def test_an_overflow_has_the_words_that_gateways_look_for(cluster, fields):
    error = cluster.http.post("/v1/completions", json=fields).json()["error"]
    assert error["message"].startswith(f"This model's maximum context length is {CONTEXT} tokens.")
    assert error["code"] == "context_length_exceeded"


def test_tokenize_counts_a_text_beyond_the_context(cluster):
    assert cluster.http.post("/tokenize", json={"prompt": "x" * 2 * CONTEXT}).json()["count"] == 2 * CONTEXT


def test_tokenize_refuses_a_text_that_no_tokens_could_fit_in_the_context(cluster):
    response = cluster.http.post("/tokenize", json={"prompt": "x" * 100 * CONTEXT})
    assert response.status_code == 400
    assert response.json()["error"]["code"] == "context_length_exceeded"


def test_a_large_reply_to_an_http_1_0_client_has_a_length(cluster):
    fields = {"prompt": random_prompt(300, seed=1), "echo": True, "logprobs": 20, "max_tokens": 0, "n": 8}
    body = json.dumps(fields).encode()
    with connect(cluster) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        head, _, reply = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert len(reply) > 256 << 10
    assert b"content-length: %d" % len(reply) in head
    assert len(json.loads(reply)["choices"]) == 8


def test_a_reply_written_in_batches_is_complete(cluster):
    def top_logprobs_sizes(choice):
        return [len(top) for top in choice["logprobs"]["top_logprobs"][1:]]

    prompt = random_prompt(300, seed=1)
    fields = {"echo": True, "logprobs": 20, "max_tokens": 3}
    (alone,) = cluster.complete(prompt, **fields)["choices"]
    for choices in (
        cluster.complete(prompt, n=8, **fields)["choices"],
        cluster.streamed(prompt, n=8, **fields),
    ):
        assert [choice["index"] for choice in choices] == list(range(8))
        for choice in choices:
            assert choice["text"] == alone["text"]
            assert choice["logprobs"]["tokens"] == alone["logprobs"]["tokens"]
            assert top_logprobs_sizes(choice) == top_logprobs_sizes(alone)


FIELDS = sorted({*ChatBody.model_fields, *CompletionBody.model_fields, "tools", "tool_choice"})
INNER_FIELDS = ["role", "content", "type", "text", "json_schema", "schema", "json", "choice", "7", "mood"]
SCALARS = (
    st.none()
    | st.booleans()
    | st.sampled_from([-1, 0, 1, 2, 383, 384, 1 << 31, 1 << 63, 1 << 64, 10**4299, 0.5, 1e300, 1e-300])
    | st.floats()
    | st.sampled_from(["", "user", "text", "json_schema", "never", "<|end|>", "\0", "\ud800"])
    | st.text(max_size=3)
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(INNER_FIELDS), inner, max_size=3)
    ),
    max_leaves=6,
)
ROUTES = {
    "/v1/completions": {"prompt": "hi", "max_tokens": 2},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 2},
    "/tokenize": {"prompt": "hi"},
}


def assert_served_or_refused(response):
    assert response.status_code in (200, 400, 404), response.text
    if response.status_code != 200:
        assert 0 < len(response.json()["error"]["message"]) < 1000


@settings(max_examples=400)
@given(
    st.sampled_from(list(ROUTES)), st.dictionaries(st.sampled_from(FIELDS), VALUES, min_size=1, max_size=2)
)
def test_any_value_in_any_field_is_served_or_refused(cluster, route, fields):
    body = {"max_completion_tokens": 2} | ROUTES[route] | fields
    assert_served_or_refused(cluster.http.post(route, content=json.dumps(body)))


@settings(max_examples=150)
@given(st.sampled_from(list(ROUTES)), st.integers(0, 60), st.integers(0, 8), st.binary(max_size=4))
def test_any_damage_to_a_body_is_served_or_refused(cluster, route, start, length, damage):
    body = json.dumps({"max_completion_tokens": 2} | ROUTES[route]).encode()
    assert_served_or_refused(cluster.http.post(route, content=body[:start] + damage + body[start + length :]))


def test_unfinished_large_bodies_share_a_budget_and_small_ones_pass(cluster, answer):
    size = 16 << 20
    refused = cluster.metric("p2pkv_refusals_total", status="429")
    with ExitStack() as stack:
        for _ in range(18):
            stack.enter_context(connect(cluster)).sendall(post_head(size) + b" " * (size - 1))
        wait_for(lambda: cluster.metric("p2pkv_refusals_total", status="429") == refused + 2, "two refusals")
        assert cluster.tokens([7, 8], max_tokens=4) == answer


# Connections.


@pytest.mark.parametrize(
    "head",
    [
        post_head(0, "X-Long: " + "a" * 70_000),
        post_head(0, *["a: b"] * 20_000),
        b"GET /" + b"a" * (4 << 20),
        b"GET /health HTTP/1.1\r\nX-Endless: " + b"a" * (4 << 20),
        b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nTrailer: " + b"a" * (4 << 20),
    ],
    ids=["long", "many", "endless path", "endless header", "endless trailer"],
)
def test_an_oversized_head_gets_a_431(cluster, head):
    with connect(cluster) as connection:
        connection.sendall(head)
        status, reply = read_reply(connection)
        assert status == 431
        assert is_closed(connection)
        assert "64 KiB" in reply["error"]["message"]


def test_large_heads_do_not_add_up_on_one_connection(cluster):
    with connect(cluster) as connection:
        for _ in range(3):
            connection.sendall(post_head(len(BODY), "Cookie: " + "a" * 60_000) + BODY)
            assert read_reply(connection).status == 200


@pytest.mark.parametrize("chunked", [False, True])
def test_an_offer_of_http2_is_declined_and_the_body_is_kept(cluster, answer, chunked):
    offer = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABkAAQAoAAAAAIAAAAA"
    request = post_head(len(BODY), *offer) + BODY
    if chunked:
        head = post_head(0, *offer).replace(b"Content-Length: 0", b"Transfer-Encoding: chunked")
        request = head + b"%x\r\n%s\r\n0\r\n\r\n" % (len(BODY), BODY)
    with connect(cluster) as connection:
        for _ in range(2):
            connection.sendall(request)
            assert read_reply(connection).body["choices"][0]["token_ids"] == answer


@pytest.mark.parametrize(
    ("sent", "status", "cause"),
    [
        (b"\x16\x03\x01 a TLS hello", 400, "not valid HTTP"),
        (b"CONNECT a:1 HTTP/1.1\r\n\r\n", 405, "CONNECT"),
        (
            b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n" + b"1\r\n \r\n" * 140_000,
            400,
            "chunks",
        ),
    ],
    ids=["not http", "connect", "tiny chunks"],
)
def test_a_malformed_or_unusual_request_is_refused_by_name(cluster, sent, status, cause):
    with connect(cluster) as connection:
        connection.sendall(sent)
        actual, reply = read_reply(connection)
    assert actual == status
    assert cause in reply["error"]["message"]


@pytest.mark.parametrize(("sent", "answered"), [(10, 10), (100, 0)])
def test_pipelined_requests_are_answered_up_to_a_limit(cluster, sent, answered):
    request = b"GET /health HTTP/1.1\r\n\r\n"
    last_request = b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n"
    with connect(cluster) as connection:
        connection.sendall(request * (sent - 1) + last_request)
        replies = b"" if is_closed(connection) else connection.makefile("rb").read()
    assert replies.count(b"200 OK") == answered


def test_a_half_sent_request_gets_a_408_and_a_long_answer_does_not(tiny):
    with Cluster(tiny) as cluster, ExitStack() as stack:
        cluster.start_proxy(read_timeout=1)
        cluster.start_worker("colocated", fault="slow_steps")
        cluster.ready()
        patient, silent, half_head, half_body = (stack.enter_context(connect(cluster)) for _ in range(4))
        body = json.dumps(cluster.body([7, 8], max_tokens=SLOW_TOKENS, ignore_eos=True)).encode()
        patient.sendall(post_head(len(body)) + body + b"\r\n")
        half_head.sendall(b"POST /v1/comp")
        half_body.sendall(post_head(len(BODY)) + BODY[:9])
        for connection in half_head, half_body:
            status, reply = read_reply(connection)
            assert status == 408
            assert is_closed(connection)
            assert "--read-timeout" in reply["error"]["message"]
        assert is_closed(silent)
        assert len(read_reply(patient).body["choices"][0]["token_ids"]) == SLOW_TOKENS


def test_held_connections_make_room_for_others_and_a_stream_keeps_its_own(cluster, answer):
    events = cluster.events(cluster.body([7, 8], max_tokens=1000, ignore_eos=True))
    next(events)
    with ExitStack() as stack:
        held = []
        for _ in range(3 * MAX_CONNECTIONS):
            held.append(stack.enter_context(connect(cluster)))
            held[-1].sendall(b"POST /v1/comp")
        with connect(cluster) as connection:
            connection.sendall(post_head(len(BODY)) + BODY)
            assert read_reply(connection).body["choices"][0]["token_ids"] == answer
        assert all(map(is_closed, held[: 2 * MAX_CONNECTIONS]))
    *_, last, done = events
    assert last["choices"][0]["finish_reason"] == "length"
    assert done == "[DONE]"


def test_with_every_connection_at_work_a_new_one_gets_a_503(cluster):
    body = json.dumps(cluster.body([7, 8], max_tokens=2000, ignore_eos=True)).encode()
    with ExitStack() as stack:
        for _ in range(MAX_CONNECTIONS):
            stack.enter_context(connect(cluster)).sendall(post_head(len(body)) + body)

        def refusal():
            with connect(cluster) as connection:
                connection.sendall(b"GET /health HTTP/1.1\r\n\r\n")
                return read_reply(connection).body.get("error")

        assert "--max-connections" in wait_for(refusal, "a refusal")["message"]
