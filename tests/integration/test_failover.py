"""Workers that die, freeze or get stuck. Their clients cannot tell."""

import os
import signal
import time

import psutil
import pytest

from tests.support.checkpoints import greedy, random_prompt
from tests.support.cluster import PATHS, Cluster, at_once, wait_for
from tests.support.generation import logits_of
from tests.support.traffic import InFlight

SLOW = "slow_steps late_results"


def tokens_of(events):
    return [token for event in events if event != "[DONE]" for token in event["choices"][0]["token_ids"]]


def replace(cluster, worker, how):
    """A frozen worker comes back without its requests, and gets fresh links."""
    if how == signal.SIGSTOP:
        worker.send_signal(signal.SIGCONT)
        return worker
    cluster.end(worker)
    return cluster.start_worker(worker.args[0], fault=SLOW)


@pytest.mark.parametrize("path", PATHS[:3])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_every_kind_of_request_survives_its_worker_at_each_stage(tiny, cases, path, how):
    with Cluster(tiny, device=path[0], transport=path[1], max_num_batched_tokens=24) as cluster:
        cluster.start_proxy(heartbeat_timeout=2, routing="round-robin")
        roles = ["prefill", "decode"] * 2
        doomed = {role: cluster.start_worker(role, fault=SLOW) for role in roles}
        for role, counter, progress in (
            ("prefill", "kv_bytes_sent", 1),
            ("decode", "kv_bytes_received", 1),
            ("decode", "tokens_generated", 40),
        ):
            worker, failovers = doomed[role], cluster.ready().metric("p2pkv_failovers_total")
            goal = cluster.of(worker)[counter] + progress
            # A backlog of prompts, so that some requests are at every stage.
            with InFlight(cluster, cases * 2 + cases[:1] * 6 * (counter != "tokens_generated")):
                wait_for(lambda w=worker, c=counter, g=goal: cluster.of(w)[c] >= g, counter)
                worker.send_signal(how)
            assert cluster.metric("p2pkv_failovers_total") > failovers
            doomed[role] = replace(cluster, worker, how)
        assert cluster.ready().total("decode", "tokens_recomputed") > 0
        assert cluster.total("decode", "prompt_tokens_computed") == 0


def test_a_stream_waits_for_a_new_worker_and_keeps_its_usage_and_prompt_logprobs(tiny):
    prompt = random_prompt(40, seed=5)
    with Cluster(tiny) as cluster:
        cluster.start_proxy(keep_alive=0.2)
        doomed = cluster.start_worker("colocated", fault=SLOW)
        cluster.ready().complete(prompt, max_tokens=1)
        options = {"max_tokens": 60, "ignore_eos": True, "stream_options": {"include_usage": True}}
        plain, scored = (
            cluster.events(cluster.body(prompt, **options, **more))
            for more in ({}, {"echo": True, "logprobs": 0})
        )
        seen, seen_scored = [next(plain)], [next(scored)]
        with cluster.http.stream(
            "POST", "/v1/completions", json=cluster.body(prompt, stream=True, **options)
        ) as raw:
            cluster.end(doomed)
            assert any(line.startswith(":") for line in raw.iter_lines())
        cluster.start_worker("colocated")
        *seen, usage, _ = *seen, *plain
        assert tokens_of(seen) == greedy(tiny, prompt, 60, ignore_eos=True)
        assert (usage["usage"]["completion_tokens"], usage["usage"]["prompt_tokens_details"]) == (
            60,
            {"cached_tokens": 32},
        )
        whole = prompt + tokens_of(seen)
        expected = logits_of(tiny, whole[:-1]).log_softmax(1)[range(99), whole[1:]].tolist()
        scores = [
            each
            for event in [*seen_scored, *scored][:-2]
            for each in event["choices"][0]["logprobs"]["token_logprobs"]
        ]
        assert scores[1:] == pytest.approx(expected, abs=1e-3)


def test_with_no_survivor_the_sdk_raises_in_mid_stream(tiny):
    openai = pytest.importorskip("openai")
    with Cluster(tiny) as cluster:
        cluster.start_proxy(failover_timeout=0.5)
        doomed = cluster.start_worker("colocated", fault=SLOW)
        sdk = openai.OpenAI(base_url=f"{cluster.ready().url}/v1", api_key="none")
        cut = sdk.completions.create(
            model=str(tiny), prompt="a", max_tokens=1500, stream=True, extra_body={"ignore_eos": True}
        )
        cluster.end(doomed)
        with pytest.raises(openai.APIError, match="disconnected, and nothing could take over"):
            list(cut)


@pytest.mark.parametrize(("salt", "cause"), [("crash", "a planted fault"), ("hang", "--step-timeout")])
def test_a_poisonous_request_ends_only_as_many_workers_as_it_has_attempts(tiny, salt, cause):
    with Cluster(tiny, step_timeout=2) as cluster:
        cluster.start_proxy(max_attempts=2, heartbeat_timeout=1)  # a long step is not a freeze
        workers = [cluster.start_worker("colocated", fault="poison") for _ in range(3)]
        response = cluster.ready().http.post("/v1/completions", json=cluster.body([5], cache_salt=salt))
        assert (response.status_code, response.json()["error"]["code"]) == (500, "attempts_exhausted")
        (survivor,) = cluster.status()
        for worker in workers:
            assert worker.pid == survivor["pid"] or (worker.wait(), cause in worker.log) == (1, True)
        assert "stopped answering" not in cluster.proxy.log
        assert cluster.tokens([5], max_tokens=4) == greedy(tiny, [5], 4)


def test_pauses_of_the_proxy_cost_a_stream_no_attempt(tiny):
    def pause_the_proxy():
        cluster.proxy.send_signal(signal.SIGSTOP)
        time.sleep(1.6)
        cluster.proxy.send_signal(signal.SIGCONT)

    with Cluster(tiny) as cluster:
        cluster.start_proxy(heartbeat_timeout=1, max_attempts=1)
        for role in "prefill", "decode":
            cluster.start_worker(role, fault="slower_steps")
        events = cluster.ready().events(cluster.body([5, 6], max_tokens=50, ignore_eos=True))
        seen = [next(events)]
        for failovers in 1, 2:
            pause_the_proxy()
            wait_for(lambda n=failovers: cluster.metric("p2pkv_failovers_total") >= n, "a failover")
            wait_for(lambda: cluster.status("decode")[0]["running"], "the stream to go on")
        assert tokens_of([*seen, *events]) == greedy(tiny, [5, 6], 50, ignore_eos=True)


def test_a_pause_of_the_proxy_is_not_taken_from_the_failover_timeout(tiny):
    with Cluster(tiny) as cluster:
        cluster.start_proxy(failover_timeout=1.5)
        doomed = cluster.start_worker("colocated", fault=SLOW)
        events = cluster.ready().events(cluster.body([5], max_tokens=1500, ignore_eos=True))
        next(events)
        started = time.monotonic()
        cluster.end(doomed)
        wait_for(lambda: cluster.metric("p2pkv_failovers_total"), "the failover")
        cluster.proxy.send_signal(signal.SIGSTOP)
        time.sleep(2)
        cluster.proxy.send_signal(signal.SIGCONT)
        *_, failure, _ = events
        assert failure["error"]["code"] == "worker_lost"
        assert time.monotonic() - started > 3


@pytest.mark.gpu
def test_a_fatal_cuda_error_ends_even_an_idle_worker(tiny):
    with Cluster(tiny, device="cuda") as cluster:
        cluster.start_proxy()
        worker = cluster.start_worker("colocated", fault="break_cuda")
        cluster.ready()
        worker.send_signal(signal.SIGALRM)
        assert worker.wait(30) == 1


def test_an_idle_worker_hears_a_signal_that_does_not_interrupt_its_wait(tiny):
    with Cluster(tiny) as cluster:
        cluster.start(0, 0, colocated=1).idle()
        (worker,) = cluster.workers
        os.kill(psutil.Process(worker.pid).threads()[-1].id, signal.SIGTERM)  # Linux prefers that thread
        assert worker.wait(20) == 0


def test_a_departed_decode_worker_is_forgotten(tiny):
    with Cluster(tiny) as cluster:
        cluster.start_proxy(heartbeat_timeout=1)
        prefill, _, departed = (cluster.start_worker(role) for role in ("prefill", "decode", "decode"))
        cluster.ready()
        departed.send_signal(signal.SIGSTOP)
        wait_for(lambda: len(cluster.of(prefill)["links"]) == 1, "the link to be dropped")
        cluster.assert_parity([random_prompt(20, seed) for seed in range(50)], 4)
        assert cluster.metric("p2pkv_failovers_total") == 0


def test_decode_computes_short_prompts_only_when_told_to(tiny):
    with Cluster(tiny) as cluster:
        cluster.start_proxy(local_prefill_tokens=20)
        for role in "prefill", "decode":
            cluster.start_worker(role)
        prompts = [random_prompt(length, length) for length in (20, 21)]
        outputs = at_once(lambda prompt: cluster.ready().tokens(prompt, max_tokens=8), prompts)
        assert outputs == [greedy(tiny, prompt, 8) for prompt in prompts]
        assert [cluster.total(role, "prompt_tokens_computed") for role in ("decode", "prefill")] == [20, 21]
        assert cluster.metric("p2pkv_local_prefills_total") == 1
