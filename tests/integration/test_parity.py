"""A request that is split over real prefill and decode daemons gets the answer that transformers gives."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
from transformers import AutoTokenizer

from tests.support import checkpoints, generation
from tests.support.checkpoints import SMOLLM, TOKEN_BYTES, greedy, random_prompt
from tests.support.cluster import PATHS, Cluster

# Prompt lengths around the block sizes of 16 and 32, the 96 tokens of a step, and the query tile.
EDGES = [1, 2, 15, 16, 17, 31, 32, 33, 95, 96, 97, 128, 129, 400, 1500]

QUESTIONS = [
    "What is the capital of France?",
    "Write a haiku about the sea.",
    "Explain in one sentence why the sky is blue.",
    "Translate 'good morning' into German, please. Danke schön! 😀",
    "List three prime numbers.",
    "Summarize: " + "The prefill worker reads the prompt, and the decode worker writes the answer. " * 8,
]


@pytest.mark.parametrize("num_workers", [1, pytest.param(2, marks=pytest.mark.load)], ids=["1P1D", "2P2D"])
def test_smollm_under_concurrent_load(num_workers):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats
    ]
    with Cluster(SMOLLM, num_blocks=128, max_num_batched_tokens=128) as cluster:
        cluster.start(prefill=num_workers, decode=num_workers).assert_parity(prompts, 24)
        assert all(worker["kv_bytes_sent"] or worker["kv_bytes_received"] for worker in cluster.status())


def edge_prompts():
    return [random_prompt(length, seed=length) for length in EDGES]


@pytest.mark.parametrize("path", PATHS[:2])
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_other_attention_families(tmp_path, family, path):
    device, transport = path
    model = checkpoints.make(family, tmp_path)
    flags = {"max_num_batched_tokens": 96, "enforce_eager": family == "qwen2"}
    with Cluster(model, device=device, transport=transport, **flags) as cluster:
        cluster.start().assert_parity(edge_prompts(), 20)


@pytest.fixture(scope="module", params=PATHS)
def cluster(request, tiny):
    device, transport = request.param
    with Cluster(tiny, device=device, transport=transport, max_num_batched_tokens=96) as cluster:
        cluster.start_proxy()
        cluster.prefill = cluster.start_worker("prefill", block_size=32)
        cluster.decode = cluster.start_worker("decode", block_size=16, verify_kv=True)
        assert cluster.ready().status_of(cluster.prefill)["links"][0]["transport"] == transport
        yield cluster


class Work(NamedTuple):
    computed: int  # the prompt tokens that prefill computed
    received: float  # the tokens whose KV decode received


def total_work(cluster):
    cluster.idle()
    computed = cluster.status_of(cluster.prefill)["prompt_tokens_computed"]
    received = cluster.status_of(cluster.decode)["kv_bytes_received"] / TOKEN_BYTES
    return Work(computed, received)


def work_since(cluster, before):
    now = total_work(cluster)
    return Work(now.computed - before.computed, now.received - before.received)


def num_cached_tokens(cluster, prompt, **fields):
    """Check the greedy answer to a prompt, and return the length of its prefix hit."""
    reply = cluster.complete(prompt, max_tokens=8, ignore_eos=True, **fields)
    assert reply["choices"][0]["token_ids"] == greedy(cluster.model, prompt, 8, ignore_eos=True)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_llama_at_every_block_and_chunk_edge(cluster):
    cluster.assert_parity(edge_prompts(), 40)
    assert cluster.status_of(cluster.decode)["checksum_mismatches"] == 0


def test_each_side_reuses_its_own_prefix(cluster):
    prompt = random_prompt(128, seed=1000)
    before = total_work(cluster)
    assert num_cached_tokens(cluster, prompt) == 0
    assert work_since(cluster, before) == Work(computed=128, received=128)
    # Prefill must compute the last token, so it computes its last block again. Decode has every block.
    assert num_cached_tokens(cluster, prompt) == 96
    assert work_since(cluster, before) == Work(computed=160, received=128)
    assert num_cached_tokens(cluster, prompt[:90] + random_prompt(20, seed=1001)) == 64
    assert work_since(cluster, before) == Work(computed=206, received=158)


def test_a_salt_keeps_tenants_apart(cluster):
    prompt = random_prompt(70, seed=2000)
    before = total_work(cluster)
    hits = [num_cached_tokens(cluster, prompt, cache_salt=salt) for salt in ("a", "b", "", "a")]
    assert hits == [0, 0, 0, 64]
    assert work_since(cluster, before).received == 3 * 70 + 6


def test_a_request_for_one_token_transfers_no_kv(cluster):
    prompt = random_prompt(50, seed=3000)
    before = total_work(cluster)
    assert cluster.tokens(prompt, max_tokens=1) == greedy(cluster.model, prompt, 1)
    assert work_since(cluster, before) == Work(computed=50, received=0)


def test_every_eos_id_ends_a_request_on_either_worker(cluster):
    model = checkpoints.reference(cluster.model)
    prompt_by_eos = {}  # for each EOS id, a prompt whose first output token it is
    for seed in range(4000):
        prompt = random_prompt(4, seed)
        first_token = int(model(torch.tensor([prompt])).logits[0, -1].argmax())
        if first_token in checkpoints.EOS:
            prompt_by_eos[first_token] = prompt
        if len(prompt_by_eos) == 2:
            break
    assert len(prompt_by_eos) == 2
    for eos, prompt in prompt_by_eos.items():
        reply = cluster.complete(prompt, max_tokens=20)
        choice = reply["choices"][0]
        assert choice["text"] == ""
        assert choice["token_ids"] == [eos]
        assert choice["finish_reason"] == "stop"
        assert reply["usage"]["completion_tokens"] == 1
        *events, done = cluster.events(cluster.body(prompt, max_tokens=20))
        assert [event["choices"][0]["finish_reason"] for event in events] == ["stop"]
        assert done == "[DONE]"
        choice = cluster.complete(prompt, max_tokens=20, ignore_eos=True)["choices"][0]
        assert choice["token_ids"] == greedy(cluster.model, prompt, 20, ignore_eos=True)
        assert choice["finish_reason"] == "length"
    cluster.idle()


def test_a_seed_fixes_a_sample_whatever_the_batch_and_the_placement(cluster):
    prompt = random_prompt(40, seed=4000)
    options = {"temperature": 1.2, "top_p": 0.9, "top_k": 100}

    def sample(seed):
        return cluster.tokens(prompt, max_tokens=24, ignore_eos=True, seed=seed, **options)

    alone = [sample(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(sample, range(4))) == alone
    assert len({tuple(tokens) for tokens in [*alone, sample(None), sample(None)]}) == 6
    assert alone[0] == generation.sample(
        cluster.model, prompt, options | {"max_tokens": 24, "ignore_eos": True, "seed": 0}
    )


@pytest.mark.parametrize("path", PATHS[:3])
def test_small_pools_preempt_and_resume_with_unchanged_output(tiny, path):
    device, transport = path
    with Cluster(tiny, device=device, transport=transport, enable_prefix_caching=False) as cluster:
        cluster.start_worker("prefill", block_size=8, num_blocks=16, kv_streaming=False)
        cluster.start_worker("decode", block_size=32, num_blocks=10)
        cluster.start_proxy()
        prompts = [random_prompt(20 + 5 * (seed % 8), seed % 8) for seed in range(16)]
        cluster.ready().assert_parity(prompts, 120, ignore_eos=True)
        assert cluster.total("decode", "preemptions") > 0
        assert cluster.total("prefill", "prompt_tokens_computed") == sum(map(len, prompts))

        # The first request is too long for prefill's pool, and the second for decode's.
        for prompt_len, max_tokens in (129, 2), (100, 221):
            body = cluster.body([5] * prompt_len, max_tokens=max_tokens)
            response = cluster.http.post("/v1/completions", json=body)
            assert response.status_code == 400
            assert "320 tokens, with at most 128 in the prompt" in response.json()["error"]["message"]
        assert len(cluster.tokens([5] * 128, max_tokens=192, ignore_eos=True)) == 192


@pytest.mark.parametrize("path", PATHS[:2])
def test_a_colocated_worker_gives_the_same_answers(tiny, path):
    device, _ = path
    with Cluster(tiny, device=device, num_blocks=120, max_num_batched_tokens=96) as cluster:
        cluster.start(prefill=0, decode=0, colocated=1).assert_parity(edge_prompts(), 40)
