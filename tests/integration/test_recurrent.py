"""Mamba2 and a hybrid through real daemons. Each token must enter a state exactly once."""

import signal

import httpx
import pytest

from tests.support import checkpoints
from tests.support.checkpoints import TOKEN_BYTES, greedy, random_prompt
from tests.support.cluster import PATHS, Cluster, at_once, wait_for
from tests.support.generation import logits_of, logprobs_of
from tests.support.traffic import InFlight, catalogue

# Around the window of 4, the blocks of 8 and 16, a scan's 64 tokens and the chunks of 48.
EDGES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 47, 48, 49, 64, 65, 96, 97, 300]
SLOW = "slow_steps late_results"


@pytest.fixture(scope="module", params=["mamba2", "granitemoehybrid"])
def model(request, tmp_path_factory):
    return checkpoints.make(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def cases(model, allowed, decode):
    return catalogue(model, allowed, decode)


@pytest.fixture(scope="module", params=PATHS)
def cluster(request, model):
    device, transport = request.param
    with Cluster(model, device=device, transport=transport, max_num_batched_tokens=48) as cluster:
        cluster.start_proxy()
        cluster.start_worker("prefill", block_size=8, fault="late_results")
        cluster.start_worker("decode", block_size=16, verify_kv=True, fault="late_results")
        yield cluster.ready()
        (decode,) = (worker for worker in cluster.idle() if worker["role"] == "decode")
        assert decode["prompt_tokens_computed"] == decode["tokens_recomputed"] == 0


def hit(cluster, prompt, **fields):
    """Checks a greedy answer and its log-probs, and returns the prefix hit."""
    reply = cluster.complete(prompt, max_tokens=10, ignore_eos=True, logprobs=0, **fields)
    (choice,) = reply["choices"]
    rows, taken = logprobs_of(cluster.model, prompt, choice["token_ids"])
    assert choice["token_ids"] == rows.argmax(1).tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(taken, abs=2e-4)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_every_edge_cold_and_cached(cluster):
    prompts = [random_prompt(length, length) for length in EDGES]
    checkpoints.reference(cluster.model)  # not from several threads at once
    for expected in [0] * len(EDGES), [(length - 1) // 8 * 8 for length in EDGES]:
        assert at_once(lambda prompt: hit(cluster, prompt), prompts) == expected
    cluster.assert_parity(prompts[::4], 20)


def test_a_hit_ends_at_a_snapshot_and_the_state_always_moves(cluster):
    def received(prompt, expected_hit, **fields):
        before = cluster.total("decode", "kv_bytes_received")
        assert hit(cluster, prompt, **fields) == expected_hit
        return cluster.total("decode", "kv_bytes_received") - before

    prompt = random_prompt(80, seed=1000)
    cold, state = received(prompt, 0), received(prompt, 72)  # decode then has every block
    # Each has two Mamba2 layers. The hybrid's other two attend, where the Llama has three.
    assert state == 2 * 4 * (128 * 16 + 3 * (128 + 2 * 2 * 16))
    assert cold - state == (80 * TOKEN_BYTES * 2 // 3 if "granite" in cluster.model.name else 0)
    parting = [prompt[:67] + random_prompt(9, seed) for seed in (1001, 1002)]
    assert [hit(cluster, each) for each in parting] == [48, 64]
    assert hit(cluster, prompt, cache_salt="another tenant") == 0


def test_prompt_logprobs_are_right_on_a_warm_cache(cluster):
    prompt = random_prompt(60, seed=2000)
    expected = logits_of(cluster.model, prompt[:-1]).log_softmax(1)[range(59), prompt[1:]].tolist()
    for _ in range(2):
        (choice,) = cluster.complete(prompt, max_tokens=2, echo=True, logprobs=0)["choices"]
        assert choice["logprobs"]["token_logprobs"][1:60] == pytest.approx(expected, abs=2e-4)


def test_samples_beams_and_grammars(cluster, cases):
    with InFlight(cluster, cases * 2):
        pass


@pytest.mark.parametrize("path", PATHS[:2])
def test_few_slots_are_reused_and_preemption_changes_nothing(model, cases, path):
    with Cluster(model, device=path[0], max_num_batched_tokens=40, num_state_snapshots=3) as cluster:
        cluster.start_proxy()
        cluster.start_worker("colocated", num_blocks=24, num_state_slots=9, fault="late_results")
        with InFlight(cluster.ready(), cases * 2):
            pass
        (worker,) = cluster.idle()
        assert (worker["max_num_seqs"], worker["state_slots_total"]) == (9, 12) and worker["preemptions"] > 0


@pytest.mark.parametrize("path", PATHS[:3])
def test_a_drain_moves_the_states_and_a_failover_rebuilds_them(model, cases, path):
    long = [case for case in cases if "stop" not in case.fields]
    with Cluster(model, device=path[0], transport=path[1]) as cluster:
        cluster.start_proxy(routing="round-robin")
        cluster.start_worker("prefill")
        drained, killed, last = (
            cluster.start_worker("decode", fault="slower_steps late_results", block_size=size)
            for size in (16, 8, 32)
        )
        with InFlight(cluster.ready(), long):
            wait_for(lambda: cluster.of(drained)["tokens_generated"], "decoding")
            drained.send_signal(signal.SIGTERM)
            assert drained.wait() == 0
            assert cluster.metric("p2pkv_moves_total") > 0 == cluster.metric("p2pkv_failovers_total")
            assert not any(worker["tokens_recomputed"] for worker in cluster.status("decode"))
            cluster.end(killed)
        assert cluster.total("decode", "prompt_tokens_computed") == 0 < cluster.of(last)["tokens_recomputed"]


@pytest.mark.parametrize("path", PATHS[:2])
def test_a_wrong_slot_is_refused_counted_and_logged_and_harms_nobody_else(model, path):
    prompt = random_prompt(20, seed=3000)
    with Cluster(model, device=path[0]) as cluster:
        cluster.start_proxy(max_attempts=1)
        worker = cluster.start_worker("colocated", fault=f"{SLOW} wrong_slot")
        bystander = cluster.ready().events(cluster.body(prompt, max_tokens=30, ignore_eos=True))
        events = [next(bystander)]
        for column, end in enumerate(("source", "own")):
            body = cluster.body(prompt[:5], n=2, ignore_eos=True, cache_salt=end)
            error = cluster.http.post("/v1/completions", json=body).json()["error"]
            assert f"column {column}, block 99999" in error["message"]
        tokens = [token for event in [*events, *bystander][:-1] for token in event["choices"][0]["token_ids"]]
        assert tokens == greedy(model, prompt, 30, ignore_eos=True)
        metrics = httpx.get(f"http://{cluster.of(worker)['metrics_address']}/metrics").text
        assert "p2pkv_worker_copy_violations_total 2.0" in metrics and "a copy was refused" in worker.log
