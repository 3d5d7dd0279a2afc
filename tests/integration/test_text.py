"""With a Llama 2 style tokenizer: the join of prompt and output, and stop strings of special tokens."""

import pytest
import torch

from tests.support import tokenizer_styles
from tests.support.checkpoints import CONTEXT, random_prompt, reference
from tests.support.cluster import Cluster

LLAMA2 = tokenizer_styles.llama2()


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama2")
    LLAMA2.save_pretrained(folder)
    with Cluster(tiny, tokenizer=folder) as cluster:
        cluster.start_proxy(tokenizer=folder)
        cluster.start_worker("prefill")
        cluster.start_worker("decode")
        yield cluster.ready()


def always(piece):
    """The fields that make every output token this one."""
    return {"logit_bias": {LLAMA2.convert_tokens_to_ids(piece): 100}, "temperature": 0}


@pytest.mark.parametrize("prompt", ["The 天空", LLAMA2.encode("The 天空")], ids=["text", "ids"])
def test_a_word_after_fallback_bytes_keeps_its_space(cluster, prompt):
    fields = always("▁blue") | {"max_tokens": 2}
    assert cluster.complete(prompt, **fields)["choices"][0]["text"] == " blue blue"
    assert cluster.streamed(prompt, echo=True, **fields)[0]["text"] == "The 天空 blue blue"


def test_a_chat_reply_continues_its_prompt_too(cluster):
    body = {"messages": [{"role": "assistant", "content": "The 天空"}], "max_tokens": 1} | always("▁blue")
    body |= {"continue_final_message": True, "add_generation_prompt": False}
    reply = cluster.http.post("/v1/chat/completions", json=body).json()
    assert reply["choices"][0]["message"]["content"] == " blue"


@pytest.mark.parametrize("count", [1, 3], ids=["on prefill", "across the handoff"])
def test_a_stop_string_of_special_tokens_ends_the_choice(cluster, count):
    stop = "<|start|>" * count
    fields = always("<|start|>") | {"stop": [stop], "max_tokens": 9}
    for (choice,) in cluster.complete("The", **fields)["choices"], cluster.streamed("The", **fields):
        assert choice["text"] == ""
        assert choice["token_ids"] == [0] * count
        assert choice["finish_reason"] == "stop"
        assert choice["stop_reason"] == stop


@pytest.mark.parametrize("n", [1, 2])
def test_a_prompt_as_long_as_the_context_can_be_scored(cluster, n):
    prompt = random_prompt(CONTEXT, seed=5)
    reply = cluster.complete(prompt, max_tokens=0, echo=True, logprobs=0, n=n)
    with torch.no_grad():
        logprobs = reference(cluster.model)(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)
    expected = logprobs.gather(1, torch.tensor(prompt[1:])[:, None])[:, 0].tolist()
    assert reply["usage"]["total_tokens"] == CONTEXT
    for choice in reply["choices"]:
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=2e-3)
