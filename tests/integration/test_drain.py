"""Daemons that leave, or change their role, while their clients stream."""

import json
import signal
import time

import httpx
import pytest

from p2pkv_proxy.core.worker import QUIET_S
from tests.support.checkpoints import greedy
from tests.support.cluster import PATHS, Cluster, wait_for
from tests.support.traffic import InFlight

SLOW = "slower_steps late_results"


def tokens_of(events):
    return [token for event in events for token in event["choices"][0]["token_ids"]]


def operate(cluster, *command):
    """Run an operator's command that must succeed, and return its output."""
    exit_status, output = cluster.operate(*command)
    assert exit_status == 0, output
    return output


def probe(cluster, worker, route):
    return httpx.get(f"http://{cluster.status_of(worker)['metrics_address']}{route}").status_code


@pytest.mark.parametrize("path", PATHS[:3])
def test_a_drain_migrates_every_kind_of_request_and_recomputes_nothing(tiny, cases, path):
    with Cluster(tiny, device=path[0], transport=path[1]) as cluster:
        cluster.start_proxy(heartbeat_timeout=30)
        cluster.start_worker("prefill")
        first = cluster.start_worker("decode", fault=SLOW)
        second = cluster.start_worker("decode", fault=SLOW, block_size=8)
        cluster.ready()
        long_cases = [case for case in cases if "stop" not in case.fields]
        second.send_signal(signal.SIGSTOP)  # a quiet worker is the last choice, so all go to the first
        time.sleep(QUIET_S + 0.1)
        with InFlight(cluster, long_cases):
            wait_for(lambda: cluster.status_of(first)["running"] == len(long_cases), "all to arrive")
            second.send_signal(signal.SIGCONT)
            first.send_signal(signal.SIGTERM)
            assert first.wait() == 0
        assert cluster.metric("p2pkv_moves_total") == len(long_cases)
        assert cluster.metric("p2pkv_failovers_total") == 0
        assert cluster.metric("p2pkv_workers_lost_total") == 0
        assert cluster.total("decode", "tokens_recomputed") == 0
        assert cluster.total("decode", "prompt_tokens_computed") == 0


@pytest.mark.parametrize("drain_timeout_s", [60, 0.5], ids=["in time", "too slow"])
def test_with_no_room_elsewhere_a_drain_finishes_its_requests(tiny, cases, drain_timeout_s):
    with Cluster(tiny) as cluster:
        cluster.start_proxy()
        cluster.start_worker("colocated", num_blocks=2)
        leaving = cluster.start_worker("colocated", fault=SLOW, drain_timeout=drain_timeout_s)
        with InFlight(cluster.ready(), cases[:2]):
            wait_for(lambda: cluster.status_of(leaving)["running"] == 2, "both to run")
            assert probe(cluster, leaving, "/ready") == 200
            leaving.send_signal(signal.SIGTERM)
            if drain_timeout_s > 1:
                wait_for(lambda: cluster.status_of(leaving)["state"] == "draining", "the drain")
                assert [probe(cluster, leaving, route) for route in ("/health", "/ready")] == [200, 503]
            assert leaving.wait() == 0
            cluster.start_worker("colocated")
        assert cluster.metric("p2pkv_moves_total") == 0
        assert cluster.metric("p2pkv_failovers_total") == (0 if drain_timeout_s > 1 else 2)


def test_prefill_finishes_its_handoffs(tiny, cases):
    with Cluster(tiny, max_num_batched_tokens=32) as cluster:
        cluster.start_proxy()
        prefill = cluster.start_worker("prefill", fault=SLOW)
        decode = cluster.start_worker("decode")
        with InFlight(cluster.ready(), cases):
            wait_for(lambda: cluster.metric("p2pkv_requests_in_flight") == len(cases), "all to be routed")
            prefill.send_signal(signal.SIGTERM)
            assert prefill.wait() == 0
        assert cluster.metric("p2pkv_failovers_total") == 0
        assert cluster.status_of(decode)["prompt_tokens_computed"] == 0


def test_the_operators_commands_swap_roles_under_load_and_drain(tiny, cases):
    with Cluster(tiny) as cluster:
        cluster.start_proxy()
        old_prefill = cluster.start_worker("prefill", fault=SLOW)
        old_decode = cluster.start_worker("decode", fault=SLOW)
        spare = cluster.start_worker("decode", fault=SLOW)
        names = {worker: cluster.ready().status_of(worker)["id"] for worker in cluster.workers}
        with InFlight(cluster, cases):
            wait_for(lambda: cluster.status_of(old_decode)["tokens_generated"], "decoding")
            operate(cluster, "role", names[old_decode], "prefill")
            operate(cluster, "role", names[old_prefill], "decode")
        assert cluster.metric("p2pkv_moves_total") > 0
        assert cluster.metric("p2pkv_failovers_total") == 0
        operate(cluster, "drain", names[spare])
        assert spare.wait() == 0
        cluster.workers.remove(spare)

        workers = json.loads(operate(cluster.ready(), "status", "--json"))["workers"]
        assert {each["pid"]: each["role"] for each in workers} == {
            old_prefill.pid: "decode",
            old_decode.pid: "prefill",
        }
        assert names[old_decode] in operate(cluster, "status")
        exit_status, output = cluster.operate("drain", "nobody")
        assert exit_status == 1
        assert "no worker 'nobody'" in output
        assert names[old_prefill] in output
        assert cluster.tokens([5] * 40, max_tokens=4) == greedy(tiny, [5] * 40, 4)
        assert cluster.total("decode", "kv_bytes_received") > 0


@pytest.mark.parametrize("drain_timeout_s", [60, 0.5], ids=["in time", "too slow"])
def test_a_proxy_fails_ready_and_finishes_its_streams(tiny, drain_timeout_s):
    with Cluster(tiny) as cluster:
        cluster.start_proxy(shutdown_delay=0, drain_timeout=drain_timeout_s)
        cluster.start_worker("colocated", fault=SLOW)
        stream = cluster.ready().events(cluster.body([5], max_tokens=30, ignore_eos=True))
        first = next(stream)
        cluster.proxy.send_signal(signal.SIGTERM)
        if drain_timeout_s > 1:
            wait_for(lambda: cluster.http.get("/ready").status_code == 503, "/ready to fail")
            assert cluster.http.post("/v1/completions", json={"prompt": "late"}).status_code == 503
        *events, _done = first, *stream
        if drain_timeout_s > 1:
            assert tokens_of(events) == greedy(tiny, [5], 30, ignore_eos=True)
        else:
            assert events[-1]["error"]["code"] == "shutting_down"
        assert cluster.proxy.wait() == 0


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL], ids=["drained", "killed"])
def test_a_chat_with_no_limit_goes_on_in_a_smaller_pool(tiny, signal_number):
    with Cluster(tiny) as cluster:
        cluster.start_proxy()
        leaving = cluster.start_worker("colocated", fault=SLOW, num_blocks=12)
        body = {"messages": [{"role": "user", "content": "hi"}], "ignore_eos": True}
        prompt = cluster.ready().http.post("/tokenize", json=body).json()["tokens"]
        stream = cluster.events(body | {"temperature": 0, "return_token_ids": True}, "/v1/chat/completions")
        first = next(stream)
        cluster.start_worker("colocated", num_blocks=11)
        cluster.ready()
        leaving.send_signal(signal_number)
        *events, _done = first, *stream
        assert tokens_of(events) == greedy(tiny, prompt, 11 * 16 - len(prompt), ignore_eos=True)
        assert cluster.metric("p2pkv_moves_total") == (1 if signal_number == signal.SIGTERM else 0)
