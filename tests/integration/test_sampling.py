"""Every sampling option gives what one process would, from the first token on."""

from itertools import pairwise

import pytest
import torch

from tests.support.checkpoints import EOS, TOKEN_BYTES, greedy, random_prompt
from tests.support.cluster import at_once
from tests.support.generation import logits_of, logprobs_of, sample

PROMPT = random_prompt(21, seed=1)
HELLO = [{"role": "user", "content": "hello"}]


def test_options_in_one_batch(split):
    first = greedy(split.model, PROMPT, 1)[0]
    prompt = [first, *PROMPT[1:]]
    sampled = {"temperature": 1.3, "seed": 5}
    cases = [
        {},
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 0.2},
        {"frequency_penalty": 1.5, "logit_bias": {"7": 9}},
        {"presence_penalty": 2, "logit_bias": {"7": 6}},
        {"presence_penalty": -2, "frequency_penalty": -1},
        {"logit_bias": {str(greedy(split.model, prompt, 1)[0]): -100}},
        {"logit_bias": {"1": 100}, "min_tokens": 1},
        {"logit_bias": {"9": 100}, "stop_token_ids": [9], "min_tokens": 5, "ignore_eos": True},
        sampled,
        sampled | {"min_p": 0.3},
        sampled | {"min_p": 1.0},
        sampled
        | {"min_p": 0.1, "top_p": 0.7, "top_k": 30, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    ]
    cases = [fields | {"max_tokens": 20} for fields in cases]
    outputs = at_once(lambda fields: split.tokens(prompt, **fields), cases)
    assert outputs == [sample(split.model, prompt, fields) for fields in cases]
    # A min_p of 1 is greedy. Every other option must have changed the output.
    assert len(set(map(tuple, outputs))) == len(cases) - 1
    assert [len(output) for output in outputs[7:9]] == [2, 6]  # the two cases with min_tokens


@pytest.mark.parametrize("length", [1, 15, 16, 17, 100])
def test_samples_are_independent_and_the_prompt_is_sent_once(split, length):
    prompt = random_prompt(length, seed=length)
    bytes_before = split.total("decode", "kv_bytes_received")
    fields = {"n": 4, "temperature": 1.0, "seed": 3, "max_tokens": 24, "stop_token_ids": list(range(20, 45))}
    reply = split.complete(prompt, **fields)
    expected = [sample(split.model, prompt, fields, choice) for choice in range(4)]
    assert [(choice["index"], choice["token_ids"]) for choice in reply["choices"]] == list(
        enumerate(expected)
    )
    assert len(set(map(tuple, expected))) == 4
    assert reply["usage"]["prompt_tokens"] == length
    assert reply["usage"]["completion_tokens"] == sum(map(len, expected))
    assert split.total("decode", "kv_bytes_received") - bytes_before == length * TOKEN_BYTES


def test_some_samples_end_on_their_first_token(split):
    fields = {"n": 8, "temperature": 1.0, "max_tokens": 6, "logit_bias": {"1": 6.5}}
    cases = [fields | {"seed": seed} for seed in range(12)]
    expected = [[sample(split.model, PROMPT, case, choice) for choice in range(8)] for case in cases]
    assert any(len(outputs[0]) == 1 < len(outputs[1]) for outputs in expected)
    replies = at_once(lambda case: split.complete(PROMPT, **case), cases * 4)
    assert [[choice["token_ids"] for choice in reply["choices"]] for reply in replies] == expected * 4


def test_a_list_of_prompts_is_answered_in_order_streamed_or_not(split, tokenizer):
    prompts = ["the prefill", "a request", "世界"]
    fields = {"n": 2, "temperature": 1.0, "seed": 0, "max_tokens": 7}
    ids = [tokenizer.encode(prompt) for prompt in prompts]
    expected = [sample(split.model, prompt, fields, choice) for prompt in ids for choice in range(2)]
    for given in prompts, ids:
        reply = split.complete(given, **fields)
        assert [choice["token_ids"] for choice in reply["choices"]] == expected
        assert reply["usage"]["prompt_tokens"] == sum(map(len, ids))
        assert split.streamed(given, **fields) == reply["choices"]


@pytest.mark.parametrize("n", [1, 3])
def test_a_first_token_that_is_eos(split, n):
    fields = {"max_tokens": 20, "logit_bias": {str(EOS[1]): 100}, "n": n}
    choices = split.complete(PROMPT, **fields)["choices"]
    results = [(choice["text"], choice["token_ids"], choice["finish_reason"]) for choice in choices]
    assert results == [("", [2], "stop")] * n
    assert split.streamed(PROMPT, **fields) == choices
    choice = split.complete(PROMPT, **fields, ignore_eos=True)["choices"][-1]
    assert choice["token_ids"] == [2] * 20
    assert choice["finish_reason"] == "length"
    split.idle()


def output_of_letters(model, decode):
    """Return request fields under which the output has only letters, and that output."""
    biases = {str(token): -100 for token in range(384) if not decode([token]).isalpha()}
    fields = {"max_tokens": 16, "logit_bias": biases, "presence_penalty": 2}
    return fields, sample(model, PROMPT, fields)


def test_stop_tokens_and_strings_at_each_place(split, decode):
    fields, output = output_of_letters(split.model, decode)
    text = decode(output)
    cases = [{"stop_token_ids": [output[position]]} for position in (0, 1, 5)]
    cases += [{"stop": [text[start:stop], "never"]} for start, stop in ((0, 1), (0, 3), (1, 2), (3, 9))]
    cases += [{"stop": [text[4:6], text[2:6], text[1:5] + "!"]}]
    for case in cases:
        (choice,) = split.complete(PROMPT, **fields, **case)["choices"]
        tokens = sample(split.model, PROMPT, fields | case, decode=decode)
        matches = [(text.find(stop), stop) for stop in case.get("stop", []) if stop in decode(tokens)]
        if matches:
            stop_offset, stop_reason = min(matches)
            expected_text = text[:stop_offset]
        else:
            stop_reason = tokens[-1]
            expected_text = decode(tokens[:-1])
        assert choice["token_ids"] == tokens
        assert choice["finish_reason"] == "stop"
        assert choice["text"] == expected_text
        assert choice["stop_reason"] == stop_reason
        assert split.streamed(PROMPT, **fields, **case) == [choice]
    (unstopped,) = split.streamed(PROMPT, **fields, stop=text[-2:] + "!")
    assert unstopped["text"] == text
    assert unstopped["finish_reason"] == "length"
    split.idle()


def test_a_stop_string_waits_for_min_tokens_and_may_end_within_a_token(split, tokenizer):
    (word,) = tokenizer.encode(" request")
    fields = {"logit_bias": {str(word): 100}, "max_tokens": 9}
    for stop_fields, text in (
        ({"stop": "q"}, " re"),
        ({"stop": "t r"}, " reques"),
        ({"stop": "q", "min_tokens": 2}, " request request re"),
    ):
        assert [choice["text"] for choice in split.streamed(PROMPT, **fields, **stop_fields)] == [text]


def test_logprobs_are_raw_and_aligned_from_the_first_token(split):
    fields = {"max_tokens": 4, "n": 2, "temperature": 1.5, "seed": 1, "logit_bias": {"40": 3}}
    reply = split.complete(PROMPT, **fields, logprobs=5)
    for choice in reply["choices"] + split.streamed(PROMPT, **fields, logprobs=5):
        rows, token_logprobs = logprobs_of(split.model, PROMPT, choice["token_ids"])
        logprobs = choice["logprobs"]
        assert logprobs["token_logprobs"] == pytest.approx(token_logprobs, abs=1e-4)
        positions = zip(rows, logprobs["top_logprobs"], logprobs["tokens"], token_logprobs, strict=True)
        for row, top, name, logprob in positions:
            assert list(top.values())[:5] == pytest.approx(row.topk(5).values.tolist(), abs=1e-4)
            assert top[name] == pytest.approx(logprob, abs=1e-4)


def test_chat_logprobs_are_raw_and_their_bytes_make_up_the_text(split, tokenizer):
    body = {
        "messages": HELLO,
        "logprobs": True,
        "top_logprobs": 3,
        "max_tokens": 30,
        "return_token_ids": True,
    }
    (choice,) = split.http.post("/v1/chat/completions", json=body | {"seed": 2}).json()["choices"]
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    rows, token_logprobs = logprobs_of(split.model, prompt, choice["token_ids"])
    content = choice["logprobs"]["content"]
    assert [entry["logprob"] for entry in content] == pytest.approx(token_logprobs, abs=1e-4)
    best = torch.tensor([[top["logprob"] for top in entry["top_logprobs"]] for entry in content])
    torch.testing.assert_close(best, rows.topk(3).values, atol=1e-4, rtol=0)
    text_bytes = bytes(byte for entry in content for byte in entry["bytes"])
    assert text_bytes.decode(errors="replace") == choice["message"]["content"]


@pytest.mark.parametrize("max_tokens", [0, 1, 3])
def test_prompt_logprobs_cold_and_on_a_warm_cache(split, max_tokens):
    prompts = [random_prompt(length, seed=50 + max_tokens) for length in (1, 49, 130)]
    for _ in "cold", "warm":
        reply = split.complete(prompts, echo=True, logprobs=2, max_tokens=max_tokens, ignore_eos=True)
        for prompt, choice in zip(prompts, reply["choices"], strict=True):
            assert choice["token_ids"] == greedy(split.model, prompt, 3, ignore_eos=True)[:max_tokens]
            tokens = prompt + choice["token_ids"]
            logprobs = choice["logprobs"]
            rows = logits_of(split.model, tokens)[:-1].log_softmax(1)
            assert logprobs["token_logprobs"][0] is None
            assert logprobs["top_logprobs"][0] is None
            token_logprobs = rows[torch.arange(len(rows)), tokens[1:]].tolist()
            assert logprobs["token_logprobs"][1:] == pytest.approx(token_logprobs, abs=2e-4)
            best = [next(iter(top.values())) for top in logprobs["top_logprobs"][1:]]
            assert best == pytest.approx(rows.max(1).values.tolist(), abs=2e-4)
        assert reply["usage"]["completion_tokens"] == 3 * max_tokens
        usage = split.complete(prompts[2], max_tokens=2)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 128


def test_echo_puts_the_prompt_first_and_offsets_point_into_the_text(split, tokenizer, decode):
    text = "<|start|>the prefill worker"
    fields, _ = output_of_letters(split.model, decode)
    for prompt in text, tokenizer.encode(text):
        (plain,) = split.streamed(prompt, **fields, echo=False, logprobs=0)
        (echoed,) = split.streamed(prompt, **fields, echo=True, logprobs=0)
        assert echoed["text"] == text + plain["text"]
        assert echoed["token_ids"] == plain["token_ids"]
        offsets = [*echoed["logprobs"]["text_offset"], None]
        token_texts = [echoed["text"][start:stop] for start, stop in pairwise(offsets)]
        assert token_texts == echoed["logprobs"]["tokens"]
