"""Through real daemons, a split request gives transformers' answer."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer

from tests.support import checkpoints, generation
from tests.support.checkpoints import SMOLLM, TOKEN_BYTES, greedy, random_prompt
from tests.support.cluster import PATHS, Cluster

EDGES = [1, 2, 15, 16, 17, 31, 32, 33, 95, 96, 97, 128, 129, 400, 1500]

QUESTIONS = [
    "What is the capital of France?",
    "Write a haiku about the sea.",
    "Explain in one sentence why the sky is blue.",
    "Translate 'good morning' into German, please. Danke schön! 😀",
    "List three prime numbers.",
    "Summarize: " + "The prefill worker reads the prompt, and the decode worker writes the answer. " * 8,
]


@pytest.mark.parametrize("count", [1, 2], ids=["1P1D", "2P2D"])
def test_smollm_under_concurrent_load(count):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats
    ]
    with Cluster(SMOLLM, num_blocks=128, max_num_batched_tokens=128) as cluster:
        cluster.start(prefill=count, decode=count).assert_parity(prompts, 24)
        assert all(worker["kv_bytes_sent"] or worker["kv_bytes_received"] for worker in cluster.status())


@pytest.mark.parametrize(("family", "path"), [
    pytest.param(family, *path.values, id=f"{family}-{path.id}", marks=path.marks)
    for family, paths in (("qwen2", PATHS[:2]), ("qwen3", PATHS[:2]))
    for path in paths
])  # fmt: skip
def test_qwen(tmp_path, family, path):
    model = checkpoints.make(family, tmp_path)
    with Cluster(model, device=path[0], transport=path[1], max_num_batched_tokens=96) as cluster:
        cluster.start().assert_parity([random_prompt(length, length) for length in EDGES], 20)


@pytest.fixture(scope="module", params=PATHS)
def cluster(request, tiny):
    device, transport = request.param
    with Cluster(tiny, device=device, transport=transport, max_num_batched_tokens=96) as cluster:
        cluster.start_proxy()
        cluster.prefill = cluster.start_worker("prefill", block_size=32)
        cluster.decode = cluster.start_worker("decode", block_size=16, verify_kv=True)
        assert cluster.ready().of(cluster.prefill)["links"][0]["transport"] == transport
        yield cluster


def moved(cluster):
    """Tokens that prefill has computed, and tokens that decode has received."""
    cluster.idle()
    prefill, decode = cluster.of(cluster.prefill), cluster.of(cluster.decode)
    return complex(prefill["prompt_tokens_computed"], decode["kv_bytes_received"] / TOKEN_BYTES)


def cached(cluster, prompt, **fields):
    reply = cluster.complete(prompt, max_tokens=8, ignore_eos=True, **fields)
    assert reply["choices"][0]["token_ids"] == greedy(cluster.model, prompt, 8, ignore_eos=True)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_llama_at_every_block_and_chunk_edge(cluster):
    cluster.assert_parity([random_prompt(length, length) for length in EDGES], 40)
    assert cluster.of(cluster.decode)["checksum_mismatches"] == 0


def test_each_side_reuses_its_own_prefix(cluster):
    prompt, before = random_prompt(128, seed=1000), moved(cluster)
    assert cached(cluster, prompt) == 0
    assert moved(cluster) - before == 128 + 128j
    # Prefill must compute the last token, and so its last block. Decode lacks nothing.
    assert cached(cluster, prompt) == 96
    assert moved(cluster) - before == 160 + 128j
    assert cached(cluster, prompt[:90] + random_prompt(20, seed=1001)) == 64
    assert moved(cluster) - before == 206 + 158j


def test_a_salt_keeps_tenants_apart(cluster):
    prompt, before = random_prompt(70, seed=2000), moved(cluster)
    assert [cached(cluster, prompt, cache_salt=salt) for salt in ("a", "b", "", "a")] == [0, 0, 0, 64]
    assert (moved(cluster) - before).imag == 3 * 70 + 6


def test_one_token_moves_no_kv(cluster):
    prompt, before = random_prompt(50, seed=3000), moved(cluster)
    assert cluster.tokens(prompt, max_tokens=1) == greedy(cluster.model, prompt, 1)
    assert moved(cluster) - before == 50


def test_every_eos_id_ends_a_request_on_either_worker(cluster):
    model = checkpoints.reference(cluster.model)
    endings = {}
    for seed in range(4000):
        prompt = random_prompt(4, seed)
        first = int(model(torch.tensor([prompt])).logits[0, -1].argmax())
        if first in checkpoints.EOS:
            endings[first] = prompt
        if len(endings) == 2:
            break
    assert len(endings) == 2
    for eos, prompt in endings.items():
        reply = cluster.complete(prompt, max_tokens=20)
        choice = reply["choices"][0]
        assert (choice["text"], choice["token_ids"], choice["finish_reason"]) == ("", [eos], "stop")
        assert reply["usage"]["completion_tokens"] == 1
        *events, done = cluster.events(cluster.body(prompt, max_tokens=20))
        assert [event["choices"][0]["finish_reason"] for event in events] == ["stop"] and done == "[DONE]"
        choice = cluster.complete(prompt, max_tokens=20, ignore_eos=True)["choices"][0]
        assert choice["token_ids"] == greedy(cluster.model, prompt, 20, ignore_eos=True)
        assert choice["finish_reason"] == "length"
    cluster.idle()


def test_a_seed_fixes_a_sample_whatever_the_batch_and_the_placement(cluster):
    prompt, options = random_prompt(40, seed=4000), {"temperature": 1.2, "top_p": 0.9, "top_k": 100}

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
    with Cluster(tiny, device=path[0], transport=path[1], enable_prefix_caching=False) as cluster:
        cluster.start_worker("prefill", block_size=8, num_blocks=16, kv_streaming=False)
        cluster.start_worker("decode", block_size=32, num_blocks=10)
        cluster.start_proxy()
        prompts = [random_prompt(20 + 5 * (seed % 8), seed % 8) for seed in range(16)]
        cluster.ready().assert_parity(prompts, 120, ignore_eos=True)
        assert cluster.total("decode", "preemptions") > 0
        assert cluster.total("prefill", "prompt_tokens_computed") == sum(map(len, prompts))

        for prompt, max_tokens in (129, 2), (100, 221):  # too long for prefill, and for decode
            response = cluster.http.post(
                "/v1/completions", json=cluster.body([5] * prompt, max_tokens=max_tokens)
            )
            assert response.status_code == 400
            assert "320 tokens, with at most 128 in the prompt" in response.json()["error"]["message"]
        assert len(cluster.tokens([5] * 128, max_tokens=192, ignore_eos=True)) == 192


@pytest.mark.parametrize("path", PATHS[:2])
def test_colocated(tiny, path):
    with Cluster(tiny, device=path[0], num_blocks=120, max_num_batched_tokens=96) as cluster:
        cluster.start(0, 0, colocated=1).assert_parity(
            [random_prompt(length, length) for length in EDGES], 40
        )
