"""Prefixes from the device, the host tier and peers, through real daemons and against transformers."""

import signal

import psutil
import pytest

from tests.support import checkpoints
from tests.support.checkpoints import TOKEN_BYTES, greedy, random_prompt
from tests.support.cluster import PATHS, Cluster, at_once, wait_for

HOST_GIB = 0.01  # far more than any test here needs
COUNTERS = ("device_tokens", "host_tokens", "peer_tokens", "prompt_tokens_computed", "tokens_recomputed")


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    families = "mamba2", "granitemoehybrid", "qwen3_5_text", "deepseek_v3"
    return {"llama": tiny} | {
        each: checkpoints.make(each, tmp_path_factory.mktemp(each)) for each in families
    }


def ask(cluster, prompt, max_tokens=4, **fields):
    """Check the answer against transformers. Returns the prompt with it, and the number of cached tokens."""
    reply = cluster.complete(prompt, max_tokens=max_tokens, ignore_eos=True, **fields)
    answer = reply["choices"][0]["token_ids"]
    assert answer == greedy(cluster.model, prompt, max_tokens, ignore_eos=True)
    return prompt + answer, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def flush(cluster, num_tokens, seed=1000):
    """Send a fresh prompt that fills the device pools. The host tiers keep what it evicts."""
    cluster.complete(random_prompt(num_tokens, seed), max_tokens=2)


def totals(cluster, role, names=COUNTERS):
    workers = [worker for worker in cluster.idle() if worker["role"] == role]
    return {name: sum(worker[name] for worker in workers) for name in names}


def wait_for_link(cluster, sender, receiver):
    def is_open():
        peer = cluster.status_of(receiver)["id"]
        links = cluster.status_of(sender)["links"]
        return any(link["peer"] == peer and link["state"] == "open" for link in links)

    wait_for(is_open, "a link")


def wait_for_true_index(cluster):
    def is_true():
        workers = cluster.status()
        return all(
            each["indexed_blocks"] == each["blocks_cached"] + each["host_blocks_cached"] for each in workers
        )

    wait_for(is_true, "the index to equal the caches")


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("family", "prefill_flags", "decode_flags"),
    [
        ("llama", {"block_size": 8}, {"block_size": 32, "verify_kv": True}),
        ("llama", {"block_size": 32}, {"block_size": 8, "tensor_parallel_size": 2}),
        ("granitemoehybrid", {"block_size": 32}, {"block_size": 16}),
        ("qwen3_5_text", {"block_size": 32}, {"block_size": 16, "tensor_parallel_size": 2}),
        ("deepseek_v3", {"block_size": 32, "tensor_parallel_size": 2}, {"block_size": 16}),
    ],
    ids=["verified", "tensor-parallel", "hybrid", "delta net", "latent"],
)
def test_prefill_pulls_from_decodes_device_and_from_its_host_tier(
    models, path, family, prefill_flags, decode_flags
):
    device, transport = path
    snapshots = {} if family in ("llama", "deepseek_v3") else {"num_state_snapshots": 2}
    with Cluster(models[family], device=device, transport=transport, **snapshots) as cluster:
        cluster.start_proxy()
        prefill, decode = (
            cluster.start_worker(role, num_blocks=256 // flags["block_size"], **flags, **tier)
            for role, flags, tier in [
                ("prefill", prefill_flags, {}),
                ("decode", decode_flags, {"kv_offloading_size": HOST_GIB}),
            ]
        )
        wait_for_link(cluster.ready(), decode, prefill)

        # The answer's KV ends at token 109, and only decode has any of it.
        history, num_cached = ask(cluster, random_prompt(70, seed=1), max_tokens=40)
        assert num_cached == 0
        history, num_cached = ask(cluster, history + random_prompt(9, seed=2), max_tokens=20)
        assert num_cached == 96
        assert totals(cluster, "prefill")["peer_tokens"] == 32

        for seed in range(3):
            flush(cluster, 250, 1000 + seed)
        before = totals(cluster, "prefill")
        _, num_cached = ask(cluster, history + random_prompt(5, seed=3))
        assert num_cached == 128
        after = totals(cluster, "prefill")
        assert after["peer_tokens"] - before["peer_tokens"] == 128
        assert after["prompt_tokens_computed"] - before["prompt_tokens_computed"] == len(history) + 5 - 128
        assert not any(totals(cluster, "decode").values())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["llama", "mamba2", "granitemoehybrid"])
def test_an_evicted_prefix_comes_back_from_the_host_tier_until_a_reset(models, family, device):
    snapshots = {} if family == "llama" else {"num_state_snapshots": 2}
    flags = {"device": device, "num_blocks": 16, "kv_offloading_size": HOST_GIB, **snapshots}
    with Cluster(models[family], **flags).start(prefill=0, decode=0, colocated=1) as cluster:
        history, _ = ask(cluster, random_prompt(100, seed=1), max_tokens=40, cache_salt="ours")
        for seed in range(3):
            flush(cluster, 250, 1000 + seed)
        assert ask(cluster, history, cache_salt="ours")[1] == 128
        assert totals(cluster, "colocated")["host_tokens"] == 128
        assert ask(cluster, history, cache_salt="theirs")[1] == 0

        assert cluster.http.post("/reset_prefix_cache").status_code == 200
        (worker,) = cluster.idle()
        assert worker["blocks_cached"] == worker["host_blocks_cached"] == 0
        assert ask(cluster, history, cache_salt="ours")[1] == 0


@pytest.mark.parametrize("path", PATHS[:3])
def test_a_later_turn_computes_only_its_new_tokens_wherever_it_is_routed(tiny, path):
    device, transport = path
    with Cluster(tiny, device=device, transport=transport) as cluster:
        cluster.start_proxy(routing="round-robin")
        for role in "prefill", "prefill", "decode", "decode":
            cluster.start_worker(role)
        cluster.ready()

        def num_recomputed(seed):
            """Over a conversation. Its first pull over each link only asks for that link."""
            history, _ = ask(cluster, random_prompt(50, seed), max_tokens=40)
            total = 0
            for turn in range(4):
                num_old_blocks = (len(history) - 1) // 16
                history, num_cached = ask(cluster, history + random_prompt(20, 100 * seed + turn), 40)
                total += 16 * num_old_blocks - num_cached
            return total

        seeds = iter(range(1, 100))
        wait_for(lambda: not num_recomputed(next(seeds)), "the links to open")
        assert totals(cluster, "prefill")["peer_tokens"] > 0
        assert not any(totals(cluster, "decode").values())

        # A new proxy learns what the workers hold.
        history, _ = ask(cluster, random_prompt(100, seed=500), max_tokens=40)
        cluster.proxy.kill()
        cluster.proxy.wait()
        cluster.start_proxy()
        wait_for_true_index(cluster.ready())
        assert ask(cluster, history)[1] >= 96


def test_a_pull_stops_at_the_first_block_that_differs_and_a_frozen_source_only_costs_time(tiny):
    with Cluster(tiny) as cluster:
        cluster.start_proxy(heartbeat_timeout=30)
        prefill = cluster.start_worker("prefill")
        decode = cluster.start_worker("decode")
        wait_for_link(cluster.ready(), decode, prefill)
        history, _ = ask(cluster, random_prompt(40, seed=1), max_tokens=80)
        assert ask(cluster, history[:70] + history[100:])[1] == 64

        # A request for one token needs no decode worker, and so can end while that one is frozen.
        expected = greedy(tiny, history, 1, ignore_eos=True)
        decode.send_signal(signal.SIGSTOP)
        try:
            reply = cluster.complete(history, max_tokens=1, ignore_eos=True)
        finally:
            decode.send_signal(signal.SIGCONT)
        assert reply["choices"][0]["token_ids"] == expected
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
        assert totals(cluster, "prefill", ["pulls_late"]) == {"pulls_late": 1}
        assert cluster.metric("p2pkv_failovers_total") == 0


def test_after_a_bad_checksum_the_fleet_drops_the_prefix_and_the_retry_reuses_nothing(tiny):
    with Cluster(tiny, verify_kv=True, kv_offloading_size=HOST_GIB) as cluster:
        cluster.start_proxy()
        prefill = cluster.start_worker("prefill", fault="flip_every_bit")  # only a pull lands on it
        decode = cluster.start_worker("decode")
        wait_for_link(cluster.ready(), decode, prefill)
        history, _ = ask(cluster, random_prompt(70, seed=1), max_tokens=40)
        assert ask(cluster, history, max_tokens=1)[1] == 0
        cluster.idle()
        assert cluster.status_of(prefill)["pulls_failed"] == 1
        assert cluster.status_of(decode)["blocks_cached"] == 0
        assert cluster.status_of(decode)["host_blocks_cached"] == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_ranks_agree_on_a_nearly_full_host_tier_though_one_is_slow_and_fails_a_load(tiny, device):
    host_gib = 40 * 16 * TOKEN_BYTES / 2**30
    with Cluster(tiny, device=device, num_blocks=12, kv_offloading_size=host_gib) as cluster:
        cluster.start_proxy()
        cluster.start_worker("colocated", tensor_parallel_size=2, fault="slow_and_failing_host_copies")
        cluster.ready()
        prompts = [random_prompt(150, seed) for seed in range(4)]
        for prompt in prompts:
            ask(cluster, prompt)
        assert [ask(cluster, prompt)[1] for prompt in prompts] == [0, 144, 144, 144]
        assert ask(cluster, prompts[0])[1] == 144
        (worker,) = cluster.idle()
        assert worker["host_copies_failed"] == 1
        assert worker["host_blocks_total"] == 40
        assert worker["host_blocks_in_use"] == 0


@pytest.mark.parametrize("path", PATHS[:3])
@pytest.mark.parametrize("host_gib", [HOST_GIB, None], ids=["host", "peer"])
def test_a_preempted_request_gets_its_prompt_back_without_computing_it(tiny, path, host_gib):
    device, transport = path
    with Cluster(tiny, device=device, transport=transport) as cluster:
        cluster.start_proxy()
        cluster.start_worker("prefill")
        cluster.start_worker("decode", num_blocks=20, kv_offloading_size=host_gib, fault="slow_steps")
        cluster.ready()
        # Each needs 9 blocks to start and 14 to end. The one that goes on evicts most of the other's prompt.
        at_once(lambda seed: ask(cluster, random_prompt(136, seed), max_tokens=88), [1, 2])
        (decode,) = (worker for worker in cluster.idle() if worker["role"] == "decode")
        assert decode["preemptions"] > 0
        num_pulls = decode["pulls_complete"]
        assert num_pulls == 0 if host_gib else num_pulls > 0
        # The prefill worker has only the prompt's full blocks. The host tier has the answer's too.
        assert decode["tokens_recomputed"] <= (16 if host_gib else 48) * decode["preemptions"]


def test_a_failover_takes_the_prompt_from_the_host_tier(tiny):
    with Cluster(tiny) as cluster:
        cluster.start_proxy(role_fallback=False)  # or the new worker could take it before its link opens
        cluster.start_worker("prefill", num_blocks=16, kv_offloading_size=HOST_GIB)
        decode = cluster.start_worker("decode", fault="slower_steps")
        prompt = random_prompt(200, seed=1)
        events = cluster.ready().events(cluster.body(prompt, max_tokens=100, ignore_eos=True))
        tokens = [token for _ in range(3) for token in next(events)["choices"][0]["token_ids"]]
        cluster.complete(random_prompt(250, seed=2), max_tokens=1)
        cluster.end(decode)
        cluster.start_worker("decode")
        tokens += [
            token for event in events if event != "[DONE]" for token in event["choices"][0]["token_ids"]
        ]
        assert tokens == greedy(tiny, prompt, 100, ignore_eos=True)
        prefill = totals(cluster, "prefill")
        assert prefill["host_tokens"] == 192
        assert prefill["prompt_tokens_computed"] == 200 + 250 + 8


def test_two_host_tiers_hold_twice_the_history_of_one(tiny):
    host_gib = 40 * 16 * TOKEN_BYTES / 2**30
    with Cluster(tiny, num_blocks=12, kv_offloading_size=host_gib) as cluster:
        cluster.start_proxy()
        prefill = cluster.start_worker("prefill")
        decode = cluster.start_worker("decode")
        wait_for_link(cluster.ready(), decode, prefill)
        prompts = [random_prompt(150, seed) for seed in range(8)]  # 72 blocks
        for prompt in prompts:
            ask(cluster, prompt)
        assert [ask(cluster, prompt)[1] for prompt in prompts] == [144] * 8
        assert [worker["host_blocks_cached"] for worker in cluster.idle()] == [36, 36]
        wait_for_true_index(cluster)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_worker_joins_once_its_ranks_have_all_the_host_memory_that_was_asked_for(tiny, device):
    def resident_gib(worker):
        leader = psutil.Process(worker.pid)
        return sum(each.memory_info().rss for each in (leader, *leader.children())) / 2**30

    # Small steps keep the start-up's activations, which the allocator may retain, out of the comparison.
    sizes = {"block_size": 128, "num_blocks": 16, "max_num_seqs": 4, "max_num_batched_tokens": 16}
    with Cluster(tiny, device=device, tensor_parallel_size=2, **sizes) as cluster:
        cluster.start_proxy()
        plain = cluster.start_worker("colocated")
        with_tier = cluster.start_worker("colocated", kv_offloading_size=1.1, fault="late_host_tier")
        cluster.ready()
        assert resident_gib(with_tier) - resident_gib(plain) == pytest.approx(1.1, rel=0.08)
