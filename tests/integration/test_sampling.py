"""Every sampling option gives what one process would, from the first token on."""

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
    warm = {"temperature": 1.3, "seed": 5}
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
        warm,
        warm | {"min_p": 0.3},
        warm | {"min_p": 1.0},
        warm | {"min_p": 0.1, "top_p": 0.7, "top_k": 30, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    ]
    cases = [fields | {"max_tokens": 20} for fields in cases]
    outputs = at_once(lambda fields: split.tokens(prompt, **fields), cases)
    assert outputs == [sample(split.model, prompt, fields) for fields in cases]
    assert len(set(map(tuple, outputs))) == len(cases) - 1  # min_p of 1 is greedy; all else made a difference
    assert [len(output) for output in outputs[7:9]] == [2, 6]


@pytest.mark.parametrize("length", [1, 15, 16, 17, 100])
def test_samples_are_independent_and_the_prompt_moves_once(split, length):
    prompt, before = random_prompt(length, seed=length), split.total("decode", "kv_bytes_received")
    fields = {"n": 4, "temperature": 1.0, "seed": 3, "max_tokens": 24, "stop_token_ids": list(range(20, 45))}
    reply = split.complete(prompt, **fields)
    expected = [sample(split.model, prompt, fields, choice) for choice in range(4)]
    assert [(each["index"], each["token_ids"]) for each in reply["choices"]] == list(enumerate(expected))
    assert len(set(map(tuple, expected))) == 4
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (
        length,
        sum(map(len, expected)),
    )
    assert split.total("decode", "kv_bytes_received") - before == length * TOKEN_BYTES


def test_some_samples_end_on_their_first_token(split):
    fields = {"n": 8, "temperature": 1.0, "max_tokens": 6, "logit_bias": {"1": 6.5}}
    cases = [fields | {"seed": seed} for seed in range(12)]
    expected = [[sample(split.model, PROMPT, each, choice) for choice in range(8)] for each in cases]
    assert any(len(outputs[0]) == 1 < len(outputs[1]) for outputs in expected)
    replies = at_once(lambda each: split.complete(PROMPT, **each), cases * 4)
    assert [[each["token_ids"] for each in reply["choices"]] for reply in replies] == expected * 4


def test_a_list_of_prompts_is_answered_in_order_streamed_or_not(split, tokenizer):
    prompts, fields = (
        ["the prefill", "a request", "世界"],
        {"n": 2, "temperature": 1.0, "seed": 0, "max_tokens": 7},
    )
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
    assert [(each["text"], each["token_ids"], each["finish_reason"]) for each in choices] == [
        ("", [2], "stop")
    ] * n
    assert split.streamed(PROMPT, **fields) == choices
    choice = split.complete(PROMPT, **fields, ignore_eos=True)["choices"][-1]
    assert (choice["token_ids"], choice["finish_reason"]) == ([2] * 20, "length")
    split.idle()


def printable_run(model, decode):
    """A prompt whose greedy output starts with tokens that are whole characters, and that output."""
    biases = {str(token): -100 for token in range(384) if not decode([token]).isalpha()}
    fields = {"max_tokens": 16, "logit_bias": biases, "presence_penalty": 2}
    return fields, sample(model, PROMPT, fields)


def test_stop_tokens_and_strings_at_each_place(split, decode):
    fields, output = printable_run(split.model, decode)
    text = decode(output)
    cases = [{"stop_token_ids": [output[at]]} for at in (0, 1, 5)]
    cases += [{"stop": [text[start:stop], "never"]} for start, stop in ((0, 1), (0, 3), (1, 2), (3, 9))]
    cases += [{"stop": [text[4:6], text[2:6], text[1:5] + "!"]}]
    for case in cases:
        (choice,) = split.complete(PROMPT, **fields, **case)["choices"]
        tokens = sample(split.model, PROMPT, fields | case, decode=decode)
        found = sorted((text.find(stop), stop) for stop in case.get("stop", []) if stop in decode(tokens))
        expected = (text[: found[0][0]], found[0][1]) if found else (decode(tokens[:-1]), tokens[-1])
        assert (choice["token_ids"], choice["finish_reason"]) == (tokens, "stop")
        assert (choice["text"], choice["stop_reason"]) == expected
        assert split.streamed(PROMPT, **fields, **case) == [choice]
    (unmet,) = split.streamed(PROMPT, **fields, stop=text[-2:] + "!")
    assert (unmet["text"], unmet["finish_reason"]) == (text, "length")
    split.idle()


def test_a_stop_string_waits_for_min_tokens_and_may_end_within_a_token(split, tokenizer):
    (word,) = tokenizer.encode(" request")
    fields = {"logit_bias": {str(word): 100}, "max_tokens": 9}
    for more, text in (
        ({"stop": "q"}, " re"),
        ({"stop": "t r"}, " reques"),
        ({"stop": "q", "min_tokens": 2}, " request request re"),
    ):
        assert [choice["text"] for choice in split.streamed(PROMPT, **fields, **more)] == [text]


def test_logprobs_are_raw_and_aligned_from_the_first_token(split, tokenizer):
    fields = {"max_tokens": 4, "n": 2, "temperature": 1.5, "seed": 1, "logit_bias": {"40": 3}}
    reply = split.complete(PROMPT, **fields, logprobs=5)
    for choice in reply["choices"] + split.streamed(PROMPT, **fields, logprobs=5):
        rows, taken = logprobs_of(split.model, PROMPT, choice["token_ids"])
        logprobs = choice["logprobs"]
        assert logprobs["token_logprobs"] == pytest.approx(taken, abs=1e-4)
        for row, top, name, own in zip(
            rows, logprobs["top_logprobs"], logprobs["tokens"], taken, strict=True
        ):
            assert list(top.values())[:5] == pytest.approx(row.topk(5).values.tolist(), abs=1e-4)
            assert top[name] == pytest.approx(own, abs=1e-4)

    body = {
        "messages": HELLO,
        "logprobs": True,
        "top_logprobs": 3,
        "max_tokens": 30,
        "return_token_ids": True,
    }
    (choice,) = split.http.post("/v1/chat/completions", json=body | {"seed": 2}).json()["choices"]
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    (rows, taken), content = (
        logprobs_of(split.model, prompt, choice["token_ids"]),
        choice["logprobs"]["content"],
    )
    assert [entry["logprob"] for entry in content] == pytest.approx(taken, abs=1e-4)
    best = torch.tensor([[each["logprob"] for each in entry["top_logprobs"]] for entry in content])
    torch.testing.assert_close(best, rows.topk(3).values, atol=1e-4, rtol=0)
    spelled = bytes(byte for entry in content for byte in entry["bytes"])
    assert spelled.decode(errors="replace") == choice["message"]["content"]


@pytest.mark.parametrize("max_tokens", [0, 1, 3])
def test_prompt_logprobs_cold_and_on_a_warm_cache(split, max_tokens):
    prompts = [random_prompt(length, seed=50 + max_tokens) for length in (1, 49, 130)]
    for _ in "cold", "warm":
        reply = split.complete(prompts, echo=True, logprobs=2, max_tokens=max_tokens, ignore_eos=True)
        for prompt, choice in zip(prompts, reply["choices"], strict=True):
            assert choice["token_ids"] == greedy(split.model, prompt, 3, ignore_eos=True)[:max_tokens]
            tokens, logprobs = prompt + choice["token_ids"], choice["logprobs"]
            rows = logits_of(split.model, tokens)[:-1].log_softmax(1)
            assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
            taken = rows[torch.arange(len(rows)), tokens[1:]].tolist()
            assert logprobs["token_logprobs"][1:] == pytest.approx(taken, abs=2e-4)
            best = [next(iter(top.values())) for top in logprobs["top_logprobs"][1:]]
            assert best == pytest.approx(rows.max(1).values.tolist(), abs=2e-4)
        assert reply["usage"]["completion_tokens"] == 3 * max_tokens
        assert (
            split.complete(prompts[2], max_tokens=2)["usage"]["prompt_tokens_details"]["cached_tokens"] == 128
        )


def test_echo_puts_the_prompt_first_and_offsets_point_into_the_text(split, tokenizer, decode):
    text, (fields, _) = "<|start|>the prefill worker", printable_run(split.model, decode)
    for prompt in text, tokenizer.encode(text):
        (plain,), (choice,) = (
            split.streamed(prompt, **fields, echo=echo, logprobs=0) for echo in (False, True)
        )
        assert (choice["text"], choice["token_ids"]) == (text + plain["text"], plain["token_ids"])
        names, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
        assert [
            choice["text"][start:stop] for start, stop in zip(offsets, [*offsets[1:], None], strict=True)
        ] == names
