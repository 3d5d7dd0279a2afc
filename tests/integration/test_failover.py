"""Workers that die, freeze or get stuck. Their clients must get the same answers as without that."""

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


def restore_worker(cluster, worker, signal_number):
    """Let a frozen worker run again, or start a new worker in place of a killed one."""
    if signal_number == signal.SIGSTOP:
        worker.send_signal(signal.SIGCONT)
        return worker
    cluster.end(worker)
    return cluster.start_worker(worker.args[0], fault=SLOW)


@pytest.mark.parametrize("path", PATHS[:3])
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_every_kind_of_request_survives_its_worker_at_each_stage(tiny, cases, path, signal_number):
    with Cluster(tiny, device=path[0], transport=path[1], max_num_batched_tokens=24) as cluster:
        cluster.start_proxy(heartbeat_timeout=2, routing="round-robin")
        for role in "prefill", "decode":  # these two survive
            cluster.start_worker(role, fault=SLOW)
        doomed = {role: cluster.start_worker(role, fault=SLOW) for role in ("prefill", "decode")}
        for role, counter, progress in (
            ("prefill", "kv_bytes_sent", 1),
            ("decode", "kv_bytes_received", 1),
            ("decode", "tokens_generated", 40),
        ):
            worker = doomed[role]
            failovers = cluster.ready().metric("p2pkv_failovers_total")
            goal = cluster.status_of(worker)[counter] + progress
            traffic = cases * 2
            if counter != "tokens_generated":
                traffic += cases[:1] * 6  # a backlog of prompts, so that some requests are at every stage
            with InFlight(cluster, traffic):
                wait_for(lambda w=worker, c=counter, g=goal: cluster.status_of(w)[c] >= g, counter)
                worker.send_signal(signal_number)
            assert cluster.metric("p2pkv_failovers_total") > failovers
            doomed[role] = restore_worker(cluster, worker, signal_number)
        assert cluster.ready().total("decode", "tokens_recomputed") > 0
        assert cluster.total("decode", "prompt_tokens_computed") == 0


def test_a_stream_waits_for_a_new_worker_and_keeps_its_usage_and_prompt_logprobs(tiny):
    prompt = random_prompt(40, seed=5)
    with Cluster(tiny) as cluster:
        cluster.start_proxy(keep_alive=0.2)
        doomed = cluster.start_worker("colocated", fault=SLOW)
        cluster.ready().complete(prompt, max_tokens=1)
        options = {"max_tokens": 60, "ignore_eos": True, "stream_options": {"include_usage": True}}
        plain = cluster.events(cluster.body(prompt, **options))
        scored = cluster.events(cluster.body(prompt, **options, echo=True, logprobs=0))
        first_plain = next(plain)
        first_scored = next(scored)
        with cluster.http.stream(
            "POST", "/v1/completions", json=cluster.body(prompt, stream=True, **options)
        ) as raw:
            cluster.end(doomed)
            assert any(line.startswith(":") for line in raw.iter_lines())
        cluster.start_worker("colocated")
        *seen, usage, _done = first_plain, *plain
        assert tokens_of(seen) == greedy(tiny, prompt, 60, ignore_eos=True)
        assert usage["usage"]["completion_tokens"] == 60
        assert usage["usage"]["prompt_tokens_details"] == {"cached_tokens": 32}
        whole = prompt + tokens_of(seen)
        expected = logits_of(tiny, whole[:-1]).log_softmax(1)[range(99), whole[1:]].tolist()
        *scored_events, _usage, _done = first_scored, *scored
        scores = [
            each for event in scored_events for each in event["choices"][0]["logprobs"]["token_logprobs"]
        ]
        assert scores[1:] == pytest.approx(expected, abs=1e-3)


def test_with_no_survivor_the_sdk_raises_in_mid_stream(tiny):
    openai = pytest.importorskip("openai")
    with Cluster(tiny) as cluster:
        cluster.start_proxy(failover_timeout=0.5)
        doomed = cluster.start_worker("colocated", fault=SLOW)
        sdk = openai.OpenAI(base_url=f"{cluster.ready().url}/v1", api_key="none")
        stream = sdk.completions.create(
            model=str(tiny), prompt="a", max_tokens=1500, stream=True, extra_body={"ignore_eos": True}
        )
        cluster.end(doomed)
        with pytest.raises(openai.APIError, match="disconnected, and nothing could take over"):
            list(stream)


@pytest.mark.parametrize(("salt", "cause"), [("crash", "a planted fault"), ("hang", "--step-timeout")])
def test_a_poisonous_request_ends_only_as_many_workers_as_it_has_attempts(tiny, salt, cause):
    with Cluster(tiny, step_timeout=2) as cluster:
        cluster.start_proxy(max_attempts=2, heartbeat_timeout=1)  # a long step is not a freeze
        workers = [cluster.start_worker("colocated", fault="poison") for _ in range(3)]
        response = cluster.ready().http.post("/v1/completions", json=cluster.body([5], cache_salt=salt))
        assert response.status_code == 500
        assert response.json()["error"]["code"] == "attempts_exhausted"
        (survivor,) = cluster.status()
        for worker in workers:
            if worker.pid != survivor["pid"]:
                assert worker.wait() == 1
                assert cause in worker.log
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
        # Linux prefers to deliver a signal to the thread whose id it was sent to.
        other_thread = psutil.Process(worker.pid).threads()[-1]
        os.kill(other_thread.id, signal.SIGTERM)
        assert worker.wait(20) == 0


def test_a_departed_decode_worker_is_forgotten(tiny):
    with Cluster(tiny) as cluster:
        cluster.start_proxy(heartbeat_timeout=1)
        prefill = cluster.start_worker("prefill")
        cluster.start_worker("decode")
        departed = cluster.start_worker("decode")
        cluster.ready()
        departed.send_signal(signal.SIGSTOP)
        wait_for(lambda: len(cluster.status_of(prefill)["links"]) == 1, "the link to be dropped")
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
        assert cluster.total("decode", "prompt_tokens_computed") == 20
        assert cluster.total("prefill", "prompt_tokens_computed") == 21
        assert cluster.metric("p2pkv_local_prefills_total") == 1
