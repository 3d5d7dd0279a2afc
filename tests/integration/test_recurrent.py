"""Mamba2 and a hybrid through real daemons. Each token must be applied to a state exactly once."""

from functools import cache

import httpx
import pytest

from tests.support import checkpoints
from tests.support.checkpoints import TOKEN_BYTES, greedy, random_prompt
from tests.support.cluster import PATHS, Cluster, at_once
from tests.support.generation import logits_of, logprobs_of
from tests.support.traffic import InFlight, catalogue

# Prompt lengths around the convolution's kernel size of 4, the block sizes of 8 and 16, the 48 tokens of a
# step and the scan's tile of 64.
EDGES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 47, 48, 49, 64, 65, 96, 97, 300]


FAMILIES = "mamba2", "granitemoehybrid"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: checkpoints.make(family, tmp_path_factory.mktemp(family)) for family in FAMILIES}


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, models):
    return models[request.param]


_cached_catalogue = cache(catalogue)  # pytest switches between the models several times


@pytest.fixture(scope="module")
def cases(model, allowed, decode):
    return _cached_catalogue(model, allowed, decode)


@pytest.fixture(scope="module", params=PATHS)
def cluster(request, model):
    device, transport = request.param
    with Cluster(model, device=device, transport=transport, max_num_batched_tokens=48) as cluster:
        cluster.start_proxy()
        cluster.start_worker("prefill", block_size=8, fault="late_results")
        cluster.start_worker("decode", block_size=16, verify_kv=True, fault="late_results")
        yield cluster.ready()
        (decode,) = (worker for worker in cluster.idle() if worker["role"] == "decode")
        assert decode["prompt_tokens_computed"] == 0
        assert decode["tokens_recomputed"] == 0


def num_cached_tokens(cluster, prompt, **fields):
    """Check the greedy answer and its log-probs, and return the length of the prefix hit."""
    reply = cluster.complete(prompt, max_tokens=10, ignore_eos=True, logprobs=0, **fields)
    (choice,) = reply["choices"]
    all_logprobs, token_logprobs = logprobs_of(cluster.model, prompt, choice["token_ids"])
    assert choice["token_ids"] == all_logprobs.argmax(1).tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(token_logprobs, abs=2e-4)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_every_edge_cold_and_cached(cluster):
    prompts = [random_prompt(length, length) for length in EDGES]
    checkpoints.reference(cluster.model)  # load it now, so that the threads below do not all load it at once
    cold_hits = [0] * len(EDGES)
    warm_hits = [(length - 1) // 8 * 8 for length in EDGES]
    for expected in cold_hits, warm_hits:
        assert at_once(lambda prompt: num_cached_tokens(cluster, prompt), prompts) == expected
    cluster.assert_parity(prompts[::4], 20)


def test_a_hit_ends_at_a_snapshot_and_the_state_is_always_transferred(cluster):
    def bytes_received(prompt, expected_hit, **fields):
        before = cluster.total("decode", "kv_bytes_received")
        assert num_cached_tokens(cluster, prompt, **fields) == expected_hit
        return cluster.total("decode", "kv_bytes_received") - before

    prompt = random_prompt(80, seed=1000)
    cold_bytes = bytes_received(prompt, expected_hit=0)
    state_bytes = bytes_received(prompt, expected_hit=72)  # decode now has every block
    # Both models have two Mamba2 layers, each with an SSM state and a conv state in float32. Those have
    # 128 * 16 + 3 * (128 + 2 * 2 * 16) numbers, which are padded to 16 rows of 176.
    assert state_bytes == 2 * 4 * 16 * 176
    # `TOKEN_BYTES` is for three attention layers, and the hybrid has two.
    kv_bytes = 80 * TOKEN_BYTES * 2 // 3 if "granite" in cluster.model.name else 0
    assert cold_bytes - state_bytes == kv_bytes
    diverging = [prompt[:67] + random_prompt(9, seed) for seed in (1001, 1002)]
    assert [num_cached_tokens(cluster, each) for each in diverging] == [48, 64]
    assert num_cached_tokens(cluster, prompt, cache_salt="another tenant") == 0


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
    device, _ = path
    with Cluster(model, device=device, max_num_batched_tokens=40, num_state_snapshots=3) as cluster:
        cluster.start_proxy()
        cluster.start_worker("colocated", num_blocks=24, num_state_slots=9, fault="late_results")
        with InFlight(cluster.ready(), cases * 2):
            pass
        (worker,) = cluster.idle()
        assert worker["max_num_seqs"] == 9
        assert worker["state_slots_total"] == 12
        assert worker["preemptions"] > 0


@pytest.mark.parametrize("path", PATHS[:2])
def test_a_wrong_slot_is_refused_counted_and_logged_and_harms_nobody_else(model, path):
    prompt = random_prompt(20, seed=3000)
    device, _ = path
    with Cluster(model, device=device) as cluster:
        cluster.start_proxy(max_attempts=1)
        worker = cluster.start_worker("colocated", fault="slow_steps late_results wrong_slot")
        bystander = cluster.ready().events(cluster.body(prompt, max_tokens=30, ignore_eos=True))
        first_event = next(bystander)
        # The salt tells the fault which column of the state table to damage.
        for column, salt in enumerate(("source", "own")):
            body = cluster.body(prompt[:5], n=2, ignore_eos=True, cache_salt=salt)
            error = cluster.http.post("/v1/completions", json=body).json()["error"]
            assert f"column {column}, block 99999" in error["message"]
        *events, _done = first_event, *bystander
        tokens = [token for event in events for token in event["choices"][0]["token_ids"]]
        assert tokens == greedy(model, prompt, 30, ignore_eos=True)
        metrics = httpx.get(f"http://{cluster.status_of(worker)['metrics_address']}/metrics").text
        assert "p2pkv_worker_copy_violations_total 2.0" in metrics
        assert "a copy was refused" in worker.log
