"""Sliding windows through real daemons: what crosses a handoff, and what can be reused."""

import signal

import pytest

from tests.support import checkpoints
from tests.support.checkpoints import greedy, random_prompt
from tests.support.cluster import PATHS, Cluster, wait_for
from tests.support.generation import logits_of
from tests.support.traffic import InFlight, catalogue

LAYER_BYTES = 2 * 2 * 16 * 4  # a token's KV in one layer: KV heads, K and V, head_dim, float32


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Two layers with a window of 24, and one of full attention."""
    return checkpoints.make("gpt_oss", tmp_path_factory.mktemp("gpt_oss"))


def ask(cluster, prompt, max_tokens=4):
    """Check the answer against transformers. Returns the prompt with it, and the number of cached tokens."""
    reply = cluster.complete(prompt, max_tokens=max_tokens, ignore_eos=True)
    answer = reply["choices"][0]["token_ids"]
    assert answer == greedy(cluster.model, prompt, max_tokens, ignore_eos=True)
    return prompt + answer, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module", params=PATHS[:2])
def cluster(request, model):
    """The pools of the windows hold far less than the longest prompt, and decode has a host tier."""
    device, transport = request.param
    with Cluster(model, device=device, transport=transport, max_num_batched_tokens=48) as cluster:
        cluster.start_proxy()
        cluster.start_worker("prefill", block_size=32, num_blocks=64, num_window_blocks=24)
        cluster.start_worker(
            "decode", block_size=8, num_blocks=256, num_window_blocks=96, kv_offloading_size=0.01
        )
        yield cluster.ready()
        assert cluster.total("decode", "prompt_tokens_computed") == 0
        assert cluster.total("decode", "tokens_recomputed") == 0


def test_only_the_window_of_a_long_prompt_crosses(cluster):
    before = cluster.total("decode", "kv_bytes_received")
    ask(cluster, random_prompt(1600, seed=1))
    assert cluster.total("decode", "kv_bytes_received") - before == (1600 + 2 * 32) * LAYER_BYTES


def test_generating_and_scoring_see_the_same_window(cluster):
    history, _ = ask(cluster, random_prompt(5, seed=2), max_tokens=60)
    (choice,) = cluster.complete(history, max_tokens=0, echo=True, logprobs=0)["choices"]
    expected = logits_of(cluster.model, history[:-1]).log_softmax(1)[range(64), history[1:]]
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected.tolist(), abs=2e-4)


def test_an_answer_is_pulled_from_decodes_device_and_from_its_host_tier(cluster):
    history, _ = ask(cluster, random_prompt(70, seed=3), max_tokens=70)
    history, num_cached = ask(cluster, history + random_prompt(9, seed=4), max_tokens=50)
    assert num_cached == 128
    for seed in range(2):
        cluster.complete(random_prompt(2000, 1000 + seed), max_tokens=2)
    before = cluster.total("prefill", "peer_tokens")
    assert ask(cluster, history + random_prompt(5, seed=5))[1] == 192
    assert cluster.total("prefill", "peer_tokens") - before == 192


@pytest.mark.parametrize("path", [PATHS[0], PATHS[2]])
def test_every_kind_of_request_survives_a_drain_and_a_failover(model, allowed, decode, path):
    cases = [case for case in catalogue(model, allowed, decode) if "stop" not in case.fields]
    device, transport = path
    with Cluster(model, device=device, transport=transport) as cluster:
        cluster.start_proxy(routing="round-robin")
        cluster.start_worker("prefill")
        drained, killed, survivor = (
            cluster.start_worker("decode", fault="slower_steps late_results", block_size=size)
            for size in (16, 8, 32)
        )
        with InFlight(cluster.ready(), cases):
            wait_for(lambda: cluster.status_of(drained)["tokens_generated"], "decoding")
            drained.send_signal(signal.SIGTERM)
            assert drained.wait() == 0
            assert cluster.metric("p2pkv_moves_total") > 0
            assert not any(worker["tokens_recomputed"] for worker in cluster.status("decode"))
        cluster.idle()
        num_tokens_before = cluster.status_of(killed)["tokens_generated"]
        with InFlight(cluster, cases):
            wait_for(lambda: cluster.status_of(killed)["tokens_generated"] > num_tokens_before, "decoding")
            cluster.end(killed)
        assert cluster.total("decode", "prompt_tokens_computed") == 0
        assert cluster.status_of(survivor)["tokens_recomputed"] > 0
