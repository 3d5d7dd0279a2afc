"""Workers of several ranks, through real daemons. Four ranks hold each of the two KV heads twice."""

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


@contextmanager
def split(model, prefill, decode, path=("cpu", "tcp"), **flags):
    with Cluster(model, device=path[0], transport=path[1], max_num_batched_tokens=48, **flags) as cluster:
        cluster.start_proxy()
        cluster.start_worker("prefill", tensor_parallel_size=prefill, block_size=8, fault="late_results")
        cluster.start_worker("decode", tensor_parallel_size=decode, verify_kv=True, fault="late_results")
        assert {each["role"]: each["tensor_parallel_size"] for each in cluster.ready().status()} == {
            "prefill": prefill,
            "decode": decode,
        }
        yield cluster


def ranks_of(worker):
    return psutil.Process(worker.pid).children()


@pytest.mark.parametrize(
    ("senders", "receivers", "path"),
    [
        *((*sizes, ("cpu", "tcp")) for sizes in [(2, 1), (1, 2), (2, 2), (2, 4), (4, 1)]),
        *(pytest.param(2, 1, *path.values, marks=path.marks) for path in PATHS[1:3]),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, tuple) else None,
)
def test_any_sizes_equal_transformers_and_move_only_the_heads_that_are_needed(
    tiny, cases, senders, receivers, path
):
    with split(tiny, senders, receivers, path) as cluster:
        prompts = [random_prompt(length, length) for length in LENGTHS]
        cluster.assert_parity(prompts, 12, ignore_eos=True)
        cluster.assert_parity(prompts[-1:], 12, ignore_eos=True)  # decode lacks only the last two tokens
        needed = (sum(LENGTHS) + 2) * TOKEN_BYTES * max(1, receivers // 2)
        moved = {
            name: sum(each[name] for each in cluster.idle())
            for name in ("kv_bytes_sent", "kv_bytes_received")
        }
        assert moved == dict.fromkeys(moved, needed)
        if senders + receivers == 3:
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
    """From two ranks of three heads to three of two."""
    shape = {"num_attention_heads": 6, "num_key_value_heads": 6, "hidden_size": 96, "intermediate_size": 168}
    model = checkpoints.make(family, tmp_path, **shape | changes)
    with split(model, 2, 3) as cluster:
        cluster.assert_parity([random_prompt(length, length) for length in LENGTHS], 12)


def test_a_token_in_any_ranks_share_is_no_dead_end(tmp_path, tokenizer):
    """At size 4, the shares of 331 ids are 88, 88, 88 and 67."""
    model, prompt = checkpoints.make("qwen3", tmp_path, vocab_size=331), random_prompt(20, 0, vocab=331)
    letters = {tokenizer.encode(letter)[0]: letter for letter in "Az "}
    assert [token // 88 for token in letters] == [0, 1, 2]
    only = [{"structured_outputs": {"choice": [letter]}} for letter in letters.values()]
    only += [{"logit_bias": dict.fromkeys(map(str, range(330)), -100)}]  # the last id has no spelling
    doomed = {"structured_outputs": {"choice": [" "]}, "logit_bias": {str(max(letters)): -100}}
    with Cluster(model, tensor_parallel_size=4) as cluster:
        cluster.start(0, 0, colocated=1)
        bodies = [cluster.body(prompt, max_tokens=1, **fields) for fields in (*only, doomed)]
        *alive, dead = at_once(lambda body: cluster.http.post("/v1/completions", json=body), bodies)
        assert [each.json()["choices"][0]["token_ids"] for each in alive] == [[t] for t in (*letters, 330)]
        assert dead.status_code == 400 and "no token is allowed" in dead.json()["error"]["message"]
        assert cluster.total("colocated", "dead_ends") == 1

        (choice,) = cluster.complete(prompt, max_tokens=8, echo=True, logprobs=0, ignore_eos=True)["choices"]
        assert choice["token_ids"] == greedy(model, prompt, 8, ignore_eos=True)
        tokens = prompt + choice["token_ids"]
        expected = logits_of(model, tokens[:-1]).log_softmax(1)[range(27), tokens[1:]].tolist()
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=2e-4)


def test_ranks_drain_freeze_and_die_as_one_worker_and_no_request_is_lost(tiny, cases):
    long = [case for case in cases if "stop" not in case.fields]
    with Cluster(tiny) as cluster:
        cluster.start_proxy(routing="round-robin", heartbeat_timeout=2)
        cluster.start_worker("prefill")
        drained, frozen, _ = (
            cluster.start_worker("decode", fault=SLOW, tensor_parallel_size=size) for size in (2, 2, 1)
        )
        cluster.ready()
        (leaving,), (stuck,) = ranks_of(drained), ranks_of(frozen)
        with InFlight(cluster, long):
            wait_for(lambda: cluster.of(drained)["tokens_generated"], "decoding")
            for process in leaving, drained:  # as a supervisor signals a whole group
                process.send_signal(signal.SIGTERM)
            assert drained.wait() == 0 and ended(leaving)
            assert cluster.metric("p2pkv_moves_total") > 0 == cluster.metric("p2pkv_failovers_total")
            assert not any(worker["tokens_recomputed"] for worker in cluster.status("decode"))
            stuck.suspend()
        assert cluster.metric("p2pkv_workers_lost_total") == 1 <= cluster.metric("p2pkv_failovers_total")
        stuck.resume()
        cluster.workers.remove(drained)
        before = cluster.ready().of(frozen)["tokens_generated"]
        for _ in range(2):  # one for each decode worker
            assert cluster.tokens([5] * 20, max_tokens=3, ignore_eos=True) == greedy(tiny, [5] * 20, 3, True)
        wait_for(lambda: cluster.of(frozen)["tokens_generated"] > before, "the thawed worker's tokens")

        stuck.kill()
        assert frozen.wait() == 1 and "rank 1 has failed" in frozen.log
        cluster.workers.remove(frozen)
        orphaned = cluster.start_worker("decode", tensor_parallel_size=2)
        cluster.ready()
        (orphan,) = ranks_of(orphaned)
        orphan.suspend()
        cluster.end(orphaned)
        wait_for(lambda: ended(orphan), "the follower to end")


@pytest.mark.parametrize(
    ("family", "size", "cause"),
    [
        ("llama", 3, "does not divide the num_attention_heads, 4"),
        ("qwen2", 3, "does not divide the MLP's width, 160"),
        ("granitemoehybrid", 2, "Mamba2 layers run on one rank only"),
    ],
)
def test_what_cannot_be_split_is_refused_at_start(tmp_path, family, size, cause):
    with Cluster(checkpoints.make(family, tmp_path)) as cluster:
        worker = cluster.start_worker("decode", tensor_parallel_size=size)
        assert worker.wait() == 1 and cause in worker.log and "Traceback" not in worker.log
