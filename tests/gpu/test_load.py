"""An 8B-shaped model under vLLM's client and ours, with a canary throughout. `make load-test` runs it."""

import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from p2pkv.bench.models import LLAMA_8B
from tests.support import checkpoints, vllm_client
from tests.support.cluster import Cluster

pytestmark = [pytest.mark.gpu, pytest.mark.load, vllm_client.needs_client, pytest.mark.timeout(900)]

TOKENIZER = os.environ.get("LOAD_TEST_TOKENIZER", checkpoints.SMOLLM)
CANARY = checkpoints.random_prompt(96, seed=0, vocab=128000)  # six blocks
# The batch's shape changes bf16 results, so a canary may pick a token whose log-prob is close to the best.
# A token that comes from damaged KV is much further behind.
MAX_GAP = 1.0
LOAD = {"prompt": 1024, "output": 1024, "rate": 1}


def test_both_clients_agree_no_canary_is_garbled_and_one_damaged_block_would_show():
    flags = {"device": "cuda", "dtype": "bfloat16", "load_format": "dummy", "transport": "nccl"}
    flags |= {"num_blocks": 4096, "max_num_seqs": None}
    with Cluster(LLAMA_8B, **flags) as cluster:
        cluster.start_proxy(tokenizer=TOKENIZER, served_model_name="base_model")
        cluster.start_worker("prefill")
        cluster.start_worker("decode", fault="damage_block")
        cluster.ready()
        finished = threading.Event()

        def canary(salt_prefix=""):
            salt = salt_prefix + uuid.uuid4().hex  # with a new salt, the KV is transferred every time
            return tuple(cluster.tokens(CANARY, max_tokens=32, ignore_eos=True, cache_salt=salt))

        def repeat_canary():
            outputs = []
            while not finished.wait(0.75):
                outputs.append(canary())
            return outputs

        with ThreadPoolExecutor(1) as pool:
            repeating = pool.submit(repeat_canary)
            try:
                theirs = vllm_client.bench(cluster, TOKENIZER, requests=60, **LOAD)
                ours = vllm_client.bench(cluster, TOKENIZER, requests=300, **LOAD, ours=True)
            finally:
                finished.set()
        canaries = repeating.result()
        damaged = canary("damage")  # this salt triggers the decode worker's fault
        assert cluster.total("decode", "prompt_tokens_computed") == 0
        assert cluster.total("decode", "tokens_recomputed") == 0

    reference = checkpoints.with_dummy_weights(LLAMA_8B, torch.bfloat16, "cuda")
    worst = max(checkpoints.logprob_gap(reference, CANARY, list(output)) for output in set(canaries))
    damage = checkpoints.logprob_gap(reference, CANARY, list(damaged))
    del reference
    torch.cuda.empty_cache()
    print(f"{len(canaries)} canaries, worst log-prob gap {worst:.3f}; with one damaged block {damage:.3f}")
    assert len(canaries) >= 20
    assert worst < MAX_GAP < damage
    for median in "median_ttft_ms", "median_tpot_ms", "median_itl_ms", "median_e2el_ms":
        assert ours[median] == pytest.approx(theirs[median], rel=0.05), median
