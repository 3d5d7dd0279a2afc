"""Models of real shapes under load, with a canary throughout. `make load-test` runs it."""

import json
import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from p2pkv.bench.models import LLAMA_8B, QWEN3_30B_A3B
from tests.support import checkpoints, quantized, vllm_client
from tests.support.cluster import Cluster, at_once

pytestmark = [pytest.mark.gpu, pytest.mark.load, pytest.mark.timeout(900)]

TOKENIZER = os.environ.get("LOAD_TEST_TOKENIZER", checkpoints.SMOLLM)
CANARY = checkpoints.random_prompt(96, seed=0, vocab=128000)  # six blocks
# The batch's shape changes bf16 results, so a canary may pick a token whose log-prob is close to the best.
# A token that comes from damaged KV is much further behind. Qwen3's norms on its queries and keys undo the
# dummy weights' sharper attention, so both of its gaps are smaller.
MAX_GAP_OF_LLAMA = 1.0
MAX_GAP_OF_QWEN = 0.25
# The reference does not round activations or KV to fp8. That alone gives gaps of up to 1, as large as those
# of one damaged block. So this limit finds only larger damage, and checksums stand in for the rest.
MAX_GAP_OF_QWEN_IN_FP8 = 1.5
LOAD = {"prompt": 1024, "output": 1024, "rate": 1}


def run_canary(cluster, salt_prefix=""):
    salt = salt_prefix + uuid.uuid4().hex  # with a new salt, the KV is transferred every time
    return tuple(cluster.tokens(CANARY, max_tokens=32, ignore_eos=True, cache_salt=salt))


@contextmanager
def repeating_canary(cluster):
    """Yields a list, which gets each canary's tokens."""
    outputs = []
    finished = threading.Event()

    def repeat():
        while not finished.wait(0.75):
            outputs.append(run_canary(cluster))

    with ThreadPoolExecutor(1) as pool:
        repeating = pool.submit(repeat)
        try:
            yield outputs
        finally:
            finished.set()
    repeating.result()


def rounded_by_block(name, weight):
    if not quantized.MATRIX_NAME.search(name):
        return weight
    *_, numbers = quantized.to_fp8(weight.float(), "block", headroom=1)
    return numbers


def assert_only_the_damage_shows(model, canaries, damaged, max_gap, **reference_options):
    reference = checkpoints.with_dummy_weights(model, torch.bfloat16, "cuda", **reference_options)
    worst = max(checkpoints.logprob_gap(reference, CANARY, list(output)) for output in set(canaries))
    damage = checkpoints.logprob_gap(reference, CANARY, list(damaged))
    del reference
    torch.cuda.empty_cache()
    print(f"{len(canaries)} canaries, worst log-prob gap {worst:.3f}; with damage {damage:.3f}")
    assert worst < max_gap < damage


@vllm_client.needs_client
def test_both_clients_agree_no_canary_is_garbled_and_one_damaged_block_would_show():
    flags = {"device": "cuda", "dtype": "bfloat16", "load_format": "dummy", "transport": "nccl"}
    flags |= {"num_blocks": 4096, "max_num_seqs": None}
    with Cluster(LLAMA_8B, **flags) as cluster:
        cluster.start_proxy(tokenizer=TOKENIZER, served_model_name="base_model")
        cluster.start_worker("prefill")
        cluster.start_worker("decode", fault="damage_block")
        with repeating_canary(cluster.ready()) as canaries:
            theirs = vllm_client.bench(cluster, TOKENIZER, requests=60, **LOAD)
            ours = vllm_client.bench(cluster, TOKENIZER, requests=300, **LOAD, ours=True)
        damaged = run_canary(cluster, "damage")  # this salt triggers the decode worker's fault
        assert cluster.total("decode", "prompt_tokens_computed") == 0
        assert cluster.total("decode", "tokens_recomputed") == 0

    assert len(canaries) >= 20
    assert_only_the_damage_shows(LLAMA_8B, canaries, damaged, MAX_GAP_OF_LLAMA)
    for median in "median_ttft_ms", "median_tpot_ms", "median_itl_ms", "median_e2el_ms":
        assert ours[median] == pytest.approx(theirs[median], rel=0.05), median


def canaries_of_qwen(decode_flags, **flags):
    """The canaries that ran beside other requests, and one whose KV the decode worker damaged."""
    flags |= {"device": "cuda", "dtype": "bfloat16", "load_format": "dummy", "max_model_len": 2048}
    flags |= {"num_blocks": 2048, "max_num_batched_tokens": 2048}
    prompts = [checkpoints.random_prompt(1024, seed, vocab=128000) for seed in range(16)]
    with Cluster(QWEN3_30B_A3B, **flags) as cluster:
        cluster.start_proxy(tokenizer=TOKENIZER)
        cluster.start_worker("prefill")
        cluster.start_worker("decode", **decode_flags)
        with repeating_canary(cluster.ready()) as canaries:
            while len(canaries) < 10:
                salt = uuid.uuid4().hex
                at_once(partial(cluster.tokens, max_tokens=200, ignore_eos=True, cache_salt=salt), prompts)
        damaged = run_canary(cluster, "damage")
        assert cluster.total("decode", "prompt_tokens_computed") == 0
        assert cluster.total("decode", "checksum_mismatches") == 0
    return canaries, damaged


def test_no_canary_of_a_mixture_of_experts_is_garbled():
    if torch.cuda.get_device_properties(0).total_memory < 130 << 30:
        pytest.skip("two copies of the model need an H200")
    canaries, damaged = canaries_of_qwen({"fault": "damage_block"})
    assert_only_the_damage_shows(QWEN3_30B_A3B, canaries, damaged, MAX_GAP_OF_QWEN)


def test_no_canary_is_garbled_in_fp8_over_nccl():
    overrides = json.dumps({"quantization_config": quantized.CONFIGS["block"]})
    decode_flags = {"kv_cache_dtype": "fp8", "fault": "shift_layers"}
    canaries, damaged = canaries_of_qwen(
        decode_flags, hf_overrides=overrides, transport="nccl", verify_kv=True
    )
    assert_only_the_damage_shows(
        QWEN3_30B_A3B,
        canaries,
        damaged,
        MAX_GAP_OF_QWEN_IN_FP8,
        quantize=rounded_by_block,
        reference_dtype=torch.bfloat16,
    )
