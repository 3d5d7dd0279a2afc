"""Dummy weights in bf16. The output is checked as the load test checks its canary, by the log-prob gap."""

import pytest
import torch
from transformers import AutoTokenizer

from p2pkv.bench.models import dummy_model
from tests.support import checkpoints, vllm_client
from tests.support.cluster import Cluster

SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 60000,
    "max_position_embeddings": 16384,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@pytest.fixture(scope="module")
def cluster():
    with (
        dummy_model(**SHAPE) as model,
        Cluster(model, load_format="dummy", dtype="bfloat16", num_blocks=128) as cluster,
    ):
        for path in model.glob("tokenizer*"):  # a worker needs nothing but the config
            path.unlink()
        cluster.start_proxy(tokenizer=checkpoints.SMOLLM, served_model_name="base_model")
        cluster.start_worker("prefill")
        cluster.start_worker("decode", fault="damage_block")
        yield cluster.ready()


def test_the_answer_is_the_references_and_one_damaged_block_shows(cluster):
    reference = checkpoints.with_dummy_weights(cluster.model, torch.bfloat16, "cpu")
    prompt = checkpoints.random_prompt(96, seed=0, vocab=60000)
    undamaged = cluster.tokens(prompt, max_tokens=32, cache_salt="sound")
    damaged = cluster.tokens(prompt, max_tokens=32, cache_salt="damage")  # this salt triggers the fault
    assert len(set(undamaged)) > 16
    assert checkpoints.logprob_gap(reference, prompt, undamaged) < 1
    assert checkpoints.logprob_gap(reference, prompt, damaged) > 1


def test_ids_beyond_the_tokenizer_decode_to_nothing(cluster):
    tokenizer = AutoTokenizer.from_pretrained(checkpoints.SMOLLM)
    choice = cluster.complete("Hello", max_tokens=40, temperature=2, seed=1)["choices"][0]
    known = [token for token in choice["token_ids"] if token < len(tokenizer)]
    assert len(known) < len(choice["token_ids"])
    assert choice["text"] == tokenizer.decode(known, skip_special_tokens=True)


@vllm_client.needs_client
def test_vllms_client_gets_every_token(cluster):
    def count_tokens():
        cluster.idle()
        (prefill,) = cluster.status("prefill")
        (decode,) = cluster.status("decode")
        return prefill["prompt_tokens_computed"], prefill["tokens_generated"] + decode["tokens_generated"]

    input_before, output_before = count_tokens()
    result = vllm_client.bench(cluster, checkpoints.SMOLLM, requests=12, prompt=64, output=16, rate=20)
    input_after, output_after = count_tokens()
    assert input_after - input_before == result["total_input_tokens"]
    assert output_after - output_before == result["total_output_tokens"]
