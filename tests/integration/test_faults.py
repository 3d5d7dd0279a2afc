"""Clients that leave, damaged data, and daemons that do not belong."""

import asyncio
import json
import random
import signal
import socket
import time

import pytest

from p2pkv.bench import client
from p2pkv.net.addresses import raise_descriptor_limit
from p2pkv.protocol.codec import PROTOCOL_VERSION
from tests.support import checkpoints
from tests.support.checkpoints import greedy, random_prompt
from tests.support.cluster import PATHS, Cluster, at_once, wait_for

LONG_ANSWER = {"max_tokens": 1500, "ignore_eos": True}


def post_and_hold(cluster, body):
    """Send a request, and return its open connection. Closing that hangs up."""
    content = json.dumps(body)
    connection = socket.create_connection(("127.0.0.1", cluster.port))
    connection.sendall(
        f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()
    )
    return connection


def test_with_no_path_a_request_gets_a_503_that_says_what_is_missing(tiny):
    def refusal():
        response = cluster.http.post("/v1/completions", json={"prompt": "hi", "stream": True})
        assert response.status_code == cluster.http.get("/ready").status_code == 503
        return response.json()["error"]["message"]

    with Cluster(tiny) as cluster:
        cluster.start(0, 0)
        assert refusal() == "no prefill or decode worker is available"
        cluster.start_worker("prefill")
        cluster.ready()
        assert refusal() == "no decode worker is available"


def test_a_client_that_hangs_up_frees_both_workers(tiny):
    with Cluster(tiny, max_num_batched_tokens=8) as cluster:
        cluster.start_proxy(max_requests=2)
        prefill = cluster.start_worker("prefill", fault="slow_steps")
        decode = cluster.start_worker("decode", fault="slow_steps")
        cluster.ready()

        def hang_up_once_busy(worker, counter, prompt_length, stream):
            """Returns how far the worker's counter went for the request."""
            before = cluster.status_of(worker)[counter]
            max_tokens = 2040 - prompt_length
            body = cluster.body([5] * prompt_length, max_tokens=max_tokens, ignore_eos=True, stream=stream)
            with post_and_hold(cluster, body | {"cache_salt": str(stream)}):
                wait_for(lambda: cluster.status_of(worker)[counter] > before, "work to begin")
            cluster.idle()
            return cluster.status_of(worker)[counter] - before

        for stream in True, False:
            assert hang_up_once_busy(prefill, "prompt_tokens_computed", 2000, stream) < 1900
            assert hang_up_once_busy(decode, "tokens_generated", 5, stream) < 1900

        with (
            post_and_hold(cluster, cluster.body([5], **LONG_ANSWER)),
            post_and_hold(cluster, cluster.body([6], **LONG_ANSWER)),
        ):
            wait_for(lambda: cluster.status_of(decode)["running"] == 2, "both requests")
            response = cluster.http.post("/v1/completions", json={"prompt": "one too many"})
            assert (response.status_code, response.headers["Retry-After"]) == (429, "1")


@pytest.mark.parametrize("path", PATHS[:3])
def test_cancels_in_mid_transfer_leak_nothing_and_corrupt_nobody(tiny, path):
    device, transport = path
    with Cluster(tiny, device=device, transport=transport, max_num_batched_tokens=256) as cluster:
        cluster.start_proxy()
        cluster.start_worker("prefill")
        cluster.start_worker("decode", num_blocks=64, fault="slow_landing")  # room for one long request
        cluster.ready()
        canary = random_prompt(70, seed=1)
        rng = random.Random(0)
        for batch in range(6):
            for seed in range(10 * batch, 10 * batch + 10):
                with post_and_hold(cluster, cluster.body(random_prompt(900, seed), max_tokens=9)):
                    time.sleep(rng.random() * 0.03)
            assert cluster.tokens(canary, max_tokens=12, cache_salt=str(batch)) == greedy(tiny, canary, 12)


def test_workers_drop_a_dead_proxys_requests_and_join_its_successor(tiny):
    with Cluster(tiny) as cluster:
        cluster.start_proxy()
        cluster.start_worker("prefill")
        decode = cluster.start_worker("decode", fault="slow_steps")
        with post_and_hold(cluster.ready(), cluster.body([5], **LONG_ANSWER)):
            wait_for(lambda: cluster.status_of(decode)["tokens_generated"], "decoding")
            cluster.proxy.kill()
            cluster.proxy.wait()
            cluster.start_proxy()
            cluster.ready().assert_parity([[5, 6, 7]], 8)
        assert cluster.status_of(decode)["tokens_generated"] < 1400


def test_a_flipped_bit_is_caught_and_the_answer_is_right(tiny):
    with Cluster(tiny) as cluster:
        cluster.start_proxy()
        cluster.start_worker("prefill", verify_kv=True)
        cluster.start_worker("decode", fault="flip_bit")
        cluster.ready().assert_parity([random_prompt(50, seed=3)], 16)
        assert cluster.total("decode", "checksum_mismatches") == 1


def test_a_worker_that_would_answer_differently_is_refused(tiny, tmp_path):
    other = checkpoints.make("llama", tmp_path / "other", seed=1)
    smaller = checkpoints.make("llama", tmp_path / "smaller", num_hidden_layers=2)
    with Cluster(tiny) as cluster:
        cluster.start(1, 0)
        for message, flags in (
            ("model differs: llama with 2 layers", {"model": smaller}),
            ("weights differs", {"model": other}),
            ("dtype differs: bfloat16 on the worker, float32 in the fleet", {"dtype": "bfloat16"}),
            ("tokenizer differs", {"tokenizer": checkpoints.SMOLLM}),
            (
                f"protocol differs: {PROTOCOL_VERSION + 1} here, {PROTOCOL_VERSION} at the peer",
                {"fault": "other_protocol"},
            ),
        ):
            worker = cluster.start_worker("decode", **flags)
            assert worker.wait() == 1
            assert message in worker.log


def test_chats_with_no_limit_spread_over_pools_of_unequal_size(tiny):
    with Cluster(tiny) as cluster:
        cluster.start_proxy(routing="round-robin")
        for role, blocks in ("prefill", 16), ("decode", 4), ("decode", 5):
            cluster.start_worker(role, num_blocks=blocks)
        body = {"messages": [{"role": "user", "content": "hi"}], "ignore_eos": True}
        replies = [cluster.ready().http.post("/v1/chat/completions", json=body).json() for _ in range(2)]
        assert {reply["usage"]["total_tokens"] for reply in replies} == {64, 80}


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("missing", ["tokenizer*", "tokenizer.json"])
def test_a_proxy_without_a_vocabulary_does_not_start(tmp_path, family, missing):
    for path in checkpoints.make(family, tmp_path).glob(missing):
        path.unlink()
    with Cluster(tmp_path) as cluster:
        assert cluster.start_proxy().wait(60) == 1
        assert "--tokenizer" in cluster.proxy.log


@pytest.mark.parametrize("small", ["prefill", "decode"])
def test_a_prompt_that_fits_only_one_role_is_refused_before_any_work(tiny, small):
    with Cluster(tiny) as cluster:
        cluster.start_proxy()
        for role in "prefill", "decode":
            cluster.start_worker(role, max_model_len=64 if role == small else None)
        cluster.ready()
        for seed in range(100):
            response = cluster.http.post("/v1/completions", json=cluster.body(random_prompt(100, seed)))
            assert response.json()["error"]["code"] == "context_length_exceeded"
        assert cluster.total("prefill", "prompt_tokens_computed") == 0


def test_a_backlog_that_outlasts_the_queue_timeout_gives_right_answers_or_errors(tiny):
    with Cluster(tiny, queue_timeout=1) as cluster:
        cluster.start_proxy(max_attempts=2)
        cluster.start_worker("prefill")
        cluster.start_worker("decode", max_num_seqs=1, fault="slow_steps")
        cluster.ready()
        bodies = [
            cluster.body(random_prompt(300, seed), max_tokens=12, ignore_eos=True) for seed in range(30)
        ]
        replies = at_once(lambda body: cluster.http.post("/v1/completions", json=body).json(), bodies)
        for body, reply in zip(bodies, replies, strict=True):
            if "error" in reply:
                assert "not complete after 1 s" in reply["error"]["message"]
            else:
                assert reply["choices"][0]["token_ids"] == greedy(tiny, body["prompt"], 12, ignore_eos=True)
        assert {"error" in reply for reply in replies} == {True, False}


@pytest.mark.parametrize("path", PATHS[:2])
def test_decode_exits_on_sigterm_though_its_sender_froze_in_mid_transfer(tiny, path):
    device, transport = path
    with Cluster(tiny, device=device, transport=transport, max_num_batched_tokens=16) as cluster:
        cluster.start_proxy(heartbeat_timeout=1)
        prefill = cluster.start_worker("prefill", fault="slow_steps")
        decode = cluster.start_worker("decode")
        with post_and_hold(cluster.ready(), cluster.body([7] * 2000, max_tokens=9)):
            wait_for(lambda: cluster.status_of(decode)["kv_bytes_received"], "KV in flight")
            prefill.send_signal(signal.SIGSTOP)
            decode.send_signal(signal.SIGTERM)
            assert decode.wait(30) == 0


def test_a_thousand_open_streams_are_all_served(tiny):
    raise_descriptor_limit()
    with Cluster(tiny, max_num_seqs=256) as cluster:
        streams = asyncio.run(client.streams(cluster.start().port, [[5, 6]] * 1000, 3))
        assert [len(stream.token_times()) for stream in streams] == [3] * 1000
