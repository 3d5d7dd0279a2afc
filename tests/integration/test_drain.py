"""Daemons that leave, or change their role, while their clients stream."""

import json
import signal
import time

import httpx
import pytest

from p2pkv_proxy.core.routing import QUIET_S
from tests.support.checkpoints import greedy
from tests.support.cluster import PATHS, Cluster, wait_for
from tests.support.traffic import InFlight

SLOW = "slower_steps late_results"


def probe(cluster, worker, route):
    return httpx.get(f"http://{cluster.of(worker)['metrics_address']}{route}").status_code


@pytest.mark.parametrize("path", PATHS[:3])
def test_a_drain_moves_every_kind_of_request_and_recomputes_nothing(tiny, cases, path):
    with Cluster(tiny, device=path[0], transport=path[1]) as cluster:
        cluster.start_proxy(heartbeat_timeout=30)
        cluster.start_worker("prefill")
        first = cluster.start_worker("decode", fault=SLOW)
        second = cluster.start_worker("decode", fault=SLOW, block_size=8)
        cluster.ready()
        long = [case for case in cases if "stop" not in case.fields]
        second.send_signal(signal.SIGSTOP)  # a quiet worker is the last choice, so all go to the first
        time.sleep(QUIET_S + 0.1)
        with InFlight(cluster, long):
            wait_for(lambda: cluster.of(first)["running"] == len(long), "all to arrive")
            second.send_signal(signal.SIGCONT)
            first.send_signal(signal.SIGTERM)
            assert first.wait() == 0
        assert cluster.metric("p2pkv_moves_total") == len(long)
        assert cluster.metric("p2pkv_failovers_total") == cluster.metric("p2pkv_workers_lost_total") == 0
        assert (
            cluster.total("decode", "tokens_recomputed")
            == cluster.total("decode", "prompt_tokens_computed")
            == 0
        )


@pytest.mark.parametrize("grace", [60, 0.5], ids=["in time", "too slow"])
def test_with_no_room_elsewhere_a_drain_finishes_its_requests(tiny, cases, grace):
    with Cluster(tiny) as cluster:
        cluster.start_proxy()
        cluster.start_worker("colocated", num_blocks=2)
        leaving = cluster.start_worker("colocated", fault=SLOW, drain_timeout=grace)
        with InFlight(cluster.ready(), cases[:2]):
            wait_for(lambda: cluster.of(leaving)["running"] == 2, "both to run")
            assert probe(cluster, leaving, "/ready") == 200
            leaving.send_signal(signal.SIGTERM)
            if grace > 1:
                wait_for(lambda: cluster.of(leaving)["state"] == "draining", "the drain")
                assert [probe(cluster, leaving, route) for route in ("/health", "/ready")] == [200, 503]
            assert leaving.wait() == 0
            cluster.start_worker("colocated")
        assert (cluster.metric("p2pkv_moves_total"), cluster.metric("p2pkv_failovers_total")) == (
            0,
            2 * (grace < 1),
        )


def test_prefill_finishes_its_handoffs(tiny, cases):
    with Cluster(tiny, max_num_batched_tokens=32) as cluster:
        cluster.start_proxy()
        prefill, decode = cluster.start_worker("prefill", fault=SLOW), cluster.start_worker("decode")
        with InFlight(cluster.ready(), cases):
            wait_for(lambda: cluster.metric("p2pkv_requests_in_flight") == len(cases), "all to be routed")
            prefill.send_signal(signal.SIGTERM)
            assert prefill.wait() == 0
        assert cluster.metric("p2pkv_failovers_total") == cluster.of(decode)["prompt_tokens_computed"] == 0


def test_the_operators_commands_swap_roles_under_load_and_drain(tiny, cases):
    with Cluster(tiny) as cluster:
        cluster.start_proxy()
        old_prefill, old_decode, spare = (
            cluster.start_worker(role, fault=SLOW) for role in ("prefill", "decode", "decode")
        )
        names = {worker: cluster.ready().of(worker)["id"] for worker in cluster.workers}
        with InFlight(cluster, cases):
            wait_for(lambda: cluster.of(old_decode)["tokens_generated"], "decoding")
            assert cluster.operate("role", names[old_decode], "prefill")[0] == 0
            assert cluster.operate("role", names[old_prefill], "decode")[0] == 0
        assert cluster.metric("p2pkv_moves_total") > 0 == cluster.metric("p2pkv_failovers_total")
        assert (cluster.operate("drain", names[spare])[0], spare.wait()) == (0, 0)
        cluster.workers.remove(spare)

        workers = json.loads(cluster.ready().operate("status", "--json")[1])["workers"]
        assert {each["pid"]: each["role"] for each in workers} == {
            old_prefill.pid: "decode",
            old_decode.pid: "prefill",
        }
        assert names[old_decode] in cluster.operate("status")[1]
        status, log = cluster.operate("drain", "nobody")
        assert status == 1 and "no worker 'nobody'" in log and names[old_prefill] in log
        assert cluster.tokens([5] * 40, max_tokens=4) == greedy(tiny, [5] * 40, 4)
        assert cluster.total("decode", "kv_bytes_received") > 0


@pytest.mark.parametrize("grace", [60, 0.5], ids=["in time", "too slow"])
def test_a_proxy_fails_ready_and_finishes_its_streams(tiny, grace):
    with Cluster(tiny) as cluster:
        cluster.start_proxy(shutdown_delay=0, drain_timeout=grace)
        cluster.start_worker("colocated", fault=SLOW)
        stream = cluster.ready().events(cluster.body([5], max_tokens=30, ignore_eos=True))
        events = [next(stream)]
        cluster.proxy.send_signal(signal.SIGTERM)
        if grace > 1:
            wait_for(lambda: cluster.http.get("/ready").status_code == 503, "/ready to fail")
            assert cluster.http.post("/v1/completions", json={"prompt": "late"}).status_code == 503
        *events, last, _ = *events, *stream
        if grace > 1:
            assert [
                token for event in (*events, last) for token in event["choices"][0]["token_ids"]
            ] == greedy(tiny, [5], 30, True)
        else:
            assert last["error"]["code"] == "shutting_down"
        assert cluster.proxy.wait() == 0


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["drained", "killed"])
def test_a_chat_with_no_limit_goes_on_in_a_smaller_pool(tiny, how):
    with Cluster(tiny) as cluster:
        cluster.start_proxy()
        leaving = cluster.start_worker("colocated", fault=SLOW, num_blocks=12)
        body = {"messages": [{"role": "user", "content": "hi"}], "ignore_eos": True}
        prompt = cluster.ready().http.post("/tokenize", json=body).json()["tokens"]
        stream = cluster.events(body | {"temperature": 0, "return_token_ids": True}, "/v1/chat/completions")
        first = next(stream)
        cluster.start_worker("colocated", num_blocks=11)
        cluster.ready()
        leaving.send_signal(how)
        tokens = [token for event in [first, *stream][:-1] for token in event["choices"][0]["token_ids"]]
        assert tokens == greedy(tiny, prompt, 11 * 16 - len(prompt), ignore_eos=True)
        assert cluster.metric("p2pkv_moves_total") == (how == signal.SIGTERM)
