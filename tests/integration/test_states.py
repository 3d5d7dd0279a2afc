"""Delta nets, Mamba2 and latents between workers of unequal tensor-parallel sizes, against transformers."""

import itertools
import json
import signal

import pytest
import torch
from transformers import AutoTokenizer

from tests.support import checkpoints, quantized
from tests.support.chat_formats import DROPS_OLD_REASONING
from tests.support.checkpoints import greedy, random_prompt
from tests.support.cluster import PATHS, Cluster, wait_for
from tests.support.traffic import InFlight, catalogue

HOST_GIB = 0.01
KEY_SCALE = 0.005  # so small that some of a latent is clamped


def on_each_path(usual, others):
    """On the CPU, the other families run only in `make chaos-test`."""
    parameters = []
    for family, path in itertools.product([*usual, *others], PATHS[:3]):
        marks = path.marks or ([pytest.mark.load] if family in others else [])
        parameters.append(pytest.param(family, *path.values, marks=marks, id=f"{family}-{path.id}"))
    return pytest.mark.parametrize(("family", "path"), parameters)


@on_each_path(
    ["qwen3_5_text", "deepseek_v3"],
    ["qwen3_next", "qwen3_5_moe_text", "nemotron_h", "mamba2", "granitemoehybrid"],
)
def test_beams_a_drain_and_a_failover(tmp_path, allowed, decode, family, path):
    model = checkpoints.make(family, tmp_path)
    cases = [case for case in catalogue(model, allowed, decode) if "stop" not in case.fields]
    device, transport = path
    with Cluster(model, device=device, transport=transport, verify_kv=True) as cluster:
        cluster.start_proxy(routing="round-robin")
        cluster.start_worker("prefill")
        drained, killed, survivor = (
            cluster.start_worker("decode", fault="slower_steps late_results", **flags)
            for flags in ({"tensor_parallel_size": 2}, {"block_size": 8}, {"block_size": 32})
        )
        with InFlight(cluster.ready(), cases):
            wait_for(lambda: cluster.status_of(drained)["tokens_generated"], "decoding")
            drained.send_signal(signal.SIGTERM)
            assert drained.wait() == 0
            assert cluster.metric("p2pkv_moves_total") > 0
            assert cluster.metric("p2pkv_failovers_total") == 0
        assert cluster.total("decode", "tokens_recomputed") == 0
        # Links that open and close can make a drain outlast those requests, so the kill gets new ones.
        num_tokens_before = cluster.status_of(killed)["tokens_generated"]
        with InFlight(cluster, cases):
            wait_for(lambda: cluster.status_of(killed)["tokens_generated"] > num_tokens_before, "decoding")
            cluster.end(killed)
        assert cluster.total("decode", "prompt_tokens_computed") == 0
        assert cluster.status_of(survivor)["tokens_recomputed"] > 0


@pytest.mark.parametrize(
    ("prefill_size", "decode_size"),
    [(4, 1), pytest.param(1, 4, marks=pytest.mark.load), pytest.param(4, 2, marks=pytest.mark.load)],
)
def test_each_decode_rank_gets_one_copy_of_the_latent(tmp_path, prefill_size, decode_size):
    model = checkpoints.make("deepseek_v3", tmp_path)
    with Cluster(model, num_blocks=8) as cluster:
        cluster.start_proxy()
        cluster.start_worker("prefill", tensor_parallel_size=prefill_size)
        cluster.start_worker("decode", tensor_parallel_size=decode_size)
        for seed in range(2):  # the second prompt needs the blocks of the first, on every rank
            cluster.ready().assert_parity([random_prompt(100, seed)], 4)
        token_bytes = 3 * (40 + 8) * 4  # layers, the latent with the rotated key, float32
        assert cluster.total("prefill", "kv_bytes_sent") == 200 * token_bytes * decode_size


@pytest.mark.parametrize("path", PATHS[:2])
def test_a_latent_narrows_to_fp8_with_the_keys_scale(tmp_path, path):
    plain = checkpoints.make("deepseek_v3", tmp_path / "plain")
    scales = {f"model.layers.{layer}.self_attn.k_scale": torch.tensor(KEY_SCALE) for layer in range(3)}
    folder = quantized.save_copy(plain, tmp_path / "scaled", quantized.read_weights(plain) | scales)
    prompt = random_prompt(50, seed=0)
    device, transport = path
    with Cluster(folder, device=device, transport=transport, verify_kv=True) as cluster:
        cluster.start_proxy()
        cluster.start_worker("prefill")
        cluster.start_worker("decode", kv_cache_dtype="fp8")
        (choice,) = cluster.ready().complete(prompt, max_tokens=12, ignore_eos=True, logprobs=0)["choices"]
        assert cluster.total("decode", "kv_bytes_received") == 50 * 3 * (40 + 8)

    reference = checkpoints.reference(plain)
    cache = reference(torch.tensor([prompt])).past_key_values
    for layer in reference.model.layers:
        expand = layer.self_attn.expand_kv
        layer.self_attn.expand_kv = lambda *parts, expand=expand: expand(*map(rounded, parts))
    tokens = choice["token_ids"]
    logits = reference(torch.tensor([tokens[:-1]]), cache=cache).logits[0]
    expected = logits.log_softmax(1)[range(11), tokens[1:]].tolist()
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=0.01)


def rounded(x):
    return (x / KEY_SCALE).clamp(-448, 448).to(quantized.FP8).float() * KEY_SCALE


class Chats:
    def __init__(self, cluster):
        self._cluster = cluster
        self._tokenizer = AutoTokenizer.from_pretrained(cluster.model)

    def tokens(self, messages):
        return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def ask(self, messages):
        """Check the answer. Returns the number of cached tokens."""
        body = {"messages": messages, "max_tokens": 3, "temperature": 0, "ignore_eos": True}
        reply = self._cluster.http.post("/v1/chat/completions", json=body | {"return_token_ids": True}).json()
        assert reply["choices"][0]["token_ids"] == greedy(self._cluster.model, self.tokens(messages), 3, True)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def assert_hits_what_it_shares(self, messages, earlier):
        """The hit may end up to a block and a token before the two prompts part."""
        pairs = zip(self.tokens(messages), self.tokens(earlier), strict=False)
        num_shared = [first == second for first, second in pairs].index(False)
        assert num_shared - 16 <= self.ask(messages) <= num_shared


def open_links_both_ways(cluster):
    """Between colocated workers, the first pull only asks for its link. Requests take turns."""
    seeds = itertools.count(100)

    def has_pulled():
        for prompt in [random_prompt(200, next(seeds))] * 2 + [[5]]:
            cluster.complete(prompt, max_tokens=1)
            workers = cluster.idle()
        return all(worker["peer_tokens"] for worker in workers)

    wait_for(has_pulled, "a pull in each direction")


def message(role, seed, **fields):
    return {"role": role, "content": json.dumps(random_prompt(6, seed))} | fields


@on_each_path(["qwen3_5_text"], ["qwen3_next", "nemotron_h"])
def test_a_chat_hits_its_history_and_its_system_prompt_from_any_worker_or_host_tier(tmp_path, family, path):
    model = checkpoints.make(family, tmp_path)
    (model / "chat_template.jinja").write_text(DROPS_OLD_REASONING)
    device, transport = path
    flags = {"num_blocks": 40, "num_state_snapshots": 4, "kv_offloading_size": HOST_GIB}
    with Cluster(model, device=device, transport=transport, max_num_batched_tokens=512, **flags) as cluster:
        cluster.start_proxy(routing="round-robin")
        cluster.start_worker(
            "colocated", fault="lasting_links", tensor_parallel_size=2, block_size=8, num_blocks=80
        )
        cluster.start_worker("colocated", fault="lasting_links")
        open_links_both_ways(cluster.ready())
        chats = Chats(cluster)
        system = {"role": "system", "content": json.dumps(random_prompt(20, seed=0))}
        messages = [system, message("user", 1)]
        assert chats.ask(messages) == 0
        for turn in range(1, 4):
            if turn == 3:
                for seed in range(4):  # these fill both devices' pools
                    cluster.complete(random_prompt(600, seed), max_tokens=1)
            cluster.idle()
            earlier = messages
            answer = message("assistant", 10 * turn, reasoning_content="Let me think.")
            messages = [*messages, answer, message("user", 10 * turn + 1)]
            chats.assert_hits_what_it_shares(messages, earlier)
        cluster.idle()
        chats.assert_hits_what_it_shares([system, {"role": "user", "content": "Another question."}], messages)
