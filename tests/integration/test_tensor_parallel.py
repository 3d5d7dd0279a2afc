"""Tensor parallelism through real daemons. The model has two KV heads, so four ranks hold each one twice."""

import signal
from contextlib import contextmanager

import psutil
import pytest

from tests.support import checkpoints
from tests.support.checkpoints import TOKEN_BYTES, greedy, random_prompt
from tests.support.cluster import PATHS, Cluster, at_once, ended, wait_for
from tests.support.generation import logits_of
from tests.support.traffic import InFlight

LENGTHS = [1, 2, 15, 16, 17, 33, 130]
SLOW = "slower_steps late_results"
CPU_TCP = ("cpu", "tcp")


@contextmanager
def split_cluster(model, prefill_size, decode_size, path=CPU_TCP):
    """A prefill worker and a decode worker with these tensor-parallel sizes."""
    device, transport = path
    with Cluster(model, device=device, transport=transport, max_num_batched_tokens=48) as cluster:
        cluster.start_proxy()
        cluster.start_worker("prefill", tensor_parallel_size=prefill_size, block_size=8, fault="late_results")
        cluster.start_worker("decode", tensor_parallel_size=decode_size, verify_kv=True, fault="late_results")
        sizes = {worker["role"]: worker["tensor_parallel_size"] for worker in cluster.ready().status()}
        assert sizes == {"prefill": prefill_size, "decode": decode_size}
        yield cluster


def followers_of(worker):
    return psutil.Process(worker.pid).children()


@pytest.mark.parametrize(
    ("prefill_size", "decode_size", "path"),
    [
        (2, 1, CPU_TCP),
        (1, 2, CPU_TCP),
        (2, 2, CPU_TCP),
        (2, 4, CPU_TCP),
        (4, 1, CPU_TCP),
        *(pytest.param(2, 1, *path.values, marks=path.marks) for path in PATHS[1:3]),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, tuple) else None,
)
def test_any_sizes_equal_transformers_and_transfer_only_the_heads_that_are_needed(
    tiny, cases, prefill_size, decode_size, path
):
    with split_cluster(tiny, prefill_size, decode_size, path) as cluster:
        prompts = [random_prompt(length, length) for length in LENGTHS]
        cluster.assert_parity(prompts, 12, ignore_eos=True)
        cluster.assert_parity(prompts[-1:], 12, ignore_eos=True)  # decode lacks only the last two tokens
        copies_of_each_head = max(1, decode_size // 2)
        needed_bytes = (sum(LENGTHS) + 2) * TOKEN_BYTES * copies_of_each_head
        workers = cluster.idle()
        assert sum(worker["kv_bytes_sent"] for worker in workers) == needed_bytes
        assert sum(worker["kv_bytes_received"] for worker in workers) == needed_bytes
        if {prefill_size, decode_size} == {1, 2}:  # these also run every kind of request
            with InFlight(cluster, cases):
                pass


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("granitemoehybrid", {"layer_types": ["attention"] * 4, "tie_word_embeddings": True}),
    ],
)
def test_shares_that_overlap_in_part_with_biases_or_fused_and_tied_weights(tmp_path, family, changes):
    """Two prefill ranks with three heads each send to three decode ranks with two heads each."""
    shape = {"num_attention_heads": 6, "num_key_value_heads": 6, "hidden_size": 96, "intermediate_size": 168}
    model = checkpoints.make(family, tmp_path, **shape | changes)
    with split_cluster(model, 2, 3) as cluster:
        cluster.assert_parity([random_prompt(length, length) for length in LENGTHS], 12)


def test_an_allowed_token_is_found_in_any_ranks_share_of_the_vocabulary(tmp_path, tokenizer):
    """Four ranks divide 331 ids into shares of 88, 88, 88 and 67."""
    model = checkpoints.make("qwen3", tmp_path, vocab_size=331)
    prompt = random_prompt(20, 0, vocab=331)
    letter_by_id = {tokenizer.encode(letter)[0]: letter for letter in "Az "}
    assert [token // 88 for token in letter_by_id] == [0, 1, 2]
    allow_one_token = [{"structured_outputs": {"choice": [letter]}} for letter in letter_by_id.values()]
    # The last rank's id 330 has no token bytes, so no grammar can select it. Biases ban all the others.
    allow_one_token.append({"logit_bias": dict.fromkeys(map(str, range(330)), -100)})
    allow_none = {"structured_outputs": {"choice": [" "]}, "logit_bias": {str(max(letter_by_id)): -100}}
    with Cluster(model, tensor_parallel_size=4) as cluster:
        cluster.start(prefill=0, decode=0, colocated=1)
        bodies = [cluster.body(prompt, max_tokens=1, **fields) for fields in (*allow_one_token, allow_none)]
        *answered, refused = at_once(lambda body: cluster.http.post("/v1/completions", json=body), bodies)
        outputs = [response.json()["choices"][0]["token_ids"] for response in answered]
        assert outputs == [[token] for token in (*letter_by_id, 330)]
        assert refused.status_code == 400
        assert "no token is allowed" in refused.json()["error"]["message"]
        assert cluster.total("colocated", "dead_ends") == 1

        (choice,) = cluster.complete(prompt, max_tokens=8, echo=True, logprobs=0, ignore_eos=True)["choices"]
        assert choice["token_ids"] == greedy(model, prompt, 8, ignore_eos=True)
        tokens = prompt + choice["token_ids"]
        expected = logits_of(model, tokens[:-1]).log_softmax(1)[range(27), tokens[1:]].tolist()
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=2e-4)


def test_ranks_drain_freeze_and_die_as_one_worker_and_no_request_is_lost(tiny, cases):
    long_cases = [case for case in cases if "stop" not in case.fields]
    with Cluster(tiny) as cluster:
        cluster.start_proxy(routing="round-robin", heartbeat_timeout=2)
        cluster.start_worker("prefill")
        drained, frozen, _ = (
            cluster.start_worker("decode", fault=SLOW, tensor_parallel_size=size) for size in (2, 2, 1)
        )
        cluster.ready()
        (drained_follower,) = followers_of(drained)
        (frozen_follower,) = followers_of(frozen)
        with InFlight(cluster, long_cases):
            wait_for(lambda: cluster.status_of(drained)["tokens_generated"], "decoding")
            for process in drained_follower, drained:  # a supervisor signals the whole process group
                process.send_signal(signal.SIGTERM)
            assert drained.wait() == 0
            assert ended(drained_follower)
            assert cluster.metric("p2pkv_moves_total") > 0
            assert cluster.metric("p2pkv_failovers_total") == 0
            assert not any(worker["tokens_recomputed"] for worker in cluster.status("decode"))
            frozen_follower.suspend()
        assert cluster.metric("p2pkv_workers_lost_total") == 1
        assert cluster.metric("p2pkv_failovers_total") >= 1
        frozen_follower.resume()
        cluster.workers.remove(drained)
        before = cluster.ready().status_of(frozen)["tokens_generated"]
        expected = greedy(tiny, [5] * 20, 3, ignore_eos=True)
        for _ in range(2):  # one request for each decode worker
            assert cluster.tokens([5] * 20, max_tokens=3, ignore_eos=True) == expected
        wait_for(
            lambda: cluster.status_of(frozen)["tokens_generated"] > before, "the resumed worker's tokens"
        )

        frozen_follower.kill()
        assert frozen.wait() == 1
        assert "rank 1 has failed" in frozen.log
        cluster.workers.remove(frozen)
        orphaned = cluster.start_worker("decode", tensor_parallel_size=2)
        cluster.ready()
        (orphan,) = followers_of(orphaned)
        orphan.suspend()
        cluster.end(orphaned)
        wait_for(lambda: ended(orphan), "the follower to end")


@pytest.mark.parametrize(
    ("family", "size", "cause"),
    [
        ("llama", 3, "does not divide the num_attention_heads, 4"),
        ("qwen2", 3, "does not divide the MLP's width, 160"),
        ("mamba2", 3, "does not divide the number of Mamba2 heads, 4"),
    ],
)
def test_what_cannot_be_split_is_refused_at_start(tmp_path, family, size, cause):
    with Cluster(checkpoints.make(family, tmp_path)) as cluster:
        worker = cluster.start_worker("decode", tensor_parallel_size=size)
        assert worker.wait() == 1
        assert cause in worker.log
        assert "Traceback" not in worker.log
