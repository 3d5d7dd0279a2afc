"""The families beyond Llama and Qwen, through real daemons and against transformers."""

import pytest
from transformers import AutoTokenizer

from tests.support import checkpoints
from tests.support.checkpoints import random_prompt
from tests.support.cluster import PATHS, Cluster, at_once, wait_for
from tests.support.generation import logits_of

# Prompt lengths around the window of 24, the blocks of 8 and 16, the 40 tokens of a step, and the query tile.
EDGES = [1, 2, 15, 16, 17, 23, 24, 25, 39, 40, 41, 48, 49, 64, 65, 200]
TWO_RANKS = {"tensor_parallel_size": 2}
FOUR_RANKS = {"tensor_parallel_size": 4}
TWO_RANKS_OF_EXPERTS = TWO_RANKS | {"enable_expert_parallel": True}
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def check_greedy(cluster, prompt, max_tokens=12):
    """Compare the tokens and their log-probs. Returns the number of cached tokens."""
    reply = cluster.complete(prompt, max_tokens=max_tokens, ignore_eos=True, logprobs=0)
    (choice,) = reply["choices"]
    tokens = choice["token_ids"]
    assert len(tokens) == max_tokens
    expected = logits_of(cluster.model, prompt + tokens[:-1])[-max_tokens:].log_softmax(1).max(1)
    assert tokens == expected.indices.tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected.values.tolist(), abs=3e-4)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("path", [PATHS[0], PATHS[2]])
@pytest.mark.parametrize(
    ("family", "changes", "prefill_flags", "decode_flags"),
    [
        ("granite", {}, TWO_RANKS, {}),
        ("mistral", {}, {}, TWO_RANKS),
        ("gemma3_text", {}, TWO_RANKS, {}),
        ("mixtral", {}, {}, TWO_RANKS),
        ("granitemoe", {}, TWO_RANKS_OF_EXPERTS, {}),
        ("granitemoehybrid", checkpoints.EXPERTS | {"mamba_n_groups": 1}, TWO_RANKS, {}),
        ("qwen3_moe", {}, {}, TWO_RANKS_OF_EXPERTS),
        ("glm4_moe", {}, TWO_RANKS_OF_EXPERTS, {}),
        ("gpt_oss", {}, TWO_RANKS_OF_EXPERTS, FOUR_RANKS),
        ("qwen3_next", {}, FOUR_RANKS, {}),
        ("qwen3_5_text", {}, {}, FOUR_RANKS),
        ("qwen3_5_moe_text", {}, TWO_RANKS_OF_EXPERTS, FOUR_RANKS),
        ("deepseek_v3", {}, FOUR_RANKS, TWO_RANKS),
        ("nemotron_h", {}, {}, TWO_RANKS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_family_cold_and_cached_with_unequal_ranks(
    tmp_path, path, family, changes, prefill_flags, decode_flags
):
    device, transport = path
    model = checkpoints.make(family, tmp_path, **changes)
    with Cluster(model, device=device, transport=transport, max_num_batched_tokens=40) as cluster:
        cluster.start_proxy()
        cluster.start_worker("prefill", block_size=8, **prefill_flags)
        cluster.start_worker("decode", block_size=16, **decode_flags)
        cluster.ready()
        prompts = [random_prompt(length, seed=length) for length in EDGES]
        assert not any(at_once(lambda prompt: check_greedy(cluster, prompt), prompts))
        hits = at_once(lambda prompt: check_greedy(cluster, prompt), prompts)
        assert hits == [(length - 1) // 8 * 8 for length in EDGES]
        (decode,) = (worker for worker in cluster.idle() if worker["role"] == "decode")
        assert decode["prompt_tokens_computed"] == decode["tokens_recomputed"] == 0


def test_a_worker_with_another_rope_scaling_is_refused(tiny):
    with Cluster(tiny) as cluster:
        cluster.start_proxy()
        cluster.start_worker("prefill", hf_overrides='{"rope_scaling": {"rope_type": "yarn", "factor": 2}}')
        cluster.ready()
        other = cluster.start_worker(
            "decode", hf_overrides='{"rope_scaling": {"rope_type": "yarn", "factor": 4}}'
        )
        wait_for(lambda: other.poll() is not None, "the worker to exit")
        assert "config" in other.log.splitlines()[-1]


@pytest.mark.real_weights
@pytest.mark.timeout(1800)
def test_the_real_granite_moe_gives_transformers_text():
    tokenizer = AutoTokenizer.from_pretrained(GRANITE_MOE)
    questions = "What is the capital of France?", "Write a haiku about the sea.", "Why is the sky blue?"
    prompts = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": each}], add_generation_prompt=True, return_dict=False
        )
        for each in questions
    ]
    checkpoints.reference(GRANITE_MOE)  # so that the download does not count against the workers' start
    with Cluster(GRANITE_MOE, device="auto", num_blocks=64, max_model_len=1024) as cluster:
        cluster.start().assert_parity(prompts, 32)
        assert "Paris" in cluster.complete(prompts[0], max_tokens=32)["choices"][0]["text"]
