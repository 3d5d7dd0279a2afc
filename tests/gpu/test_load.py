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
# Batch shape changes bf16 results, so a canary may take a near-best token. A garbled one is far behind.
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

        def canary(salt=""):  # a fresh salt, so that its KV moves every time
            return tuple(
                cluster.tokens(CANARY, max_tokens=32, ignore_eos=True, cache_salt=salt + uuid.uuid4().hex)
            )

        with ThreadPoolExecutor(1) as pool:
            flying = pool.submit(lambda: [canary() for _ in iter(lambda: finished.wait(0.75), True)])
            try:
                theirs = vllm_client.bench(cluster, TOKENIZER, requests=60, **LOAD)
                ours = vllm_client.bench(cluster, TOKENIZER, requests=300, **LOAD, ours=True)
            finally:
                finished.set()
        canaries, damaged = flying.result(), canary("damage")
        assert not any(
            cluster.total("decode", each) for each in ("prompt_tokens_computed", "tokens_recomputed")
        )

    reference = checkpoints.with_dummy_weights(LLAMA_8B, torch.bfloat16, "cuda")
    worst = max(checkpoints.logprob_gap(reference, CANARY, list(output)) for output in set(canaries))
    damage = checkpoints.logprob_gap(reference, CANARY, list(damaged))
    del reference
    torch.cuda.empty_cache()
    print(f"{len(canaries)} canaries, worst log-prob gap {worst:.3f}; with one damaged block {damage:.3f}")
    assert len(canaries) >= 20
    assert worst < MAX_GAP < damage
    for median in (f"median_{latency}_ms" for latency in ("ttft", "tpot", "itl", "e2el")):
        assert ours[median] == pytest.approx(theirs[median], rel=0.05), median
