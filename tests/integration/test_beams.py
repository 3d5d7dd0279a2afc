"""Beam search through real daemons, against transformers and against a plain search."""

import itertools

import pytest

from tests.support.checkpoints import TOKEN_BYTES, greedy, random_prompt
from tests.support.cluster import at_once
from tests.support.generation import logits_of, logprobs_of, model_search, transformers_search

PROMPT = random_prompt(20, seed=7)
ENDS_OFTEN = {"stop_token_ids": list(range(100, 130))}


def search_beams(cluster, prompt, fields):
    return cluster.complete(prompt, use_beam_search=True, **fields)["choices"]


def assert_same_beams(choices, expected):
    assert [(choice["index"], choice["token_ids"], choice["finish_reason"]) for choice in choices] == [
        (index, beam.tokens, beam.finish_reason) for index, beam in enumerate(expected)
    ]
    expected_scores = [beam.score for beam in expected]
    assert [choice["beam_score"] for choice in choices] == pytest.approx(expected_scores, abs=2e-4)


def test_widths_penalties_and_stopping_modes_in_one_batch_equal_transformers(split):
    grid = itertools.product((2, 4, 5), (0.0, 1.0, 2.0), (False, True, "never"), (ENDS_OFTEN, {}))
    cases = []
    for seed, (n, length_penalty, early_stopping, stops) in enumerate(grid):
        fields = {
            "n": n,
            "length_penalty": length_penalty,
            "early_stopping": early_stopping,
            "max_tokens": 12,
        }
        cases.append((random_prompt(14 + seed % 5, seed), fields | stops))
    cases += [
        (PROMPT, {"n": 2, "best_of": 6, "max_tokens": 10, "min_tokens": 4} | ENDS_OFTEN),
        (PROMPT, {"n": 3, "max_tokens": 10, "repetition_penalty": 1.4, "logit_bias": {"1": 2.5}}),
        (PROMPT, {"n": 4, "max_tokens": 1}),
        (PROMPT, {"n": 4, "max_tokens": 2}),
    ]

    def run(case):
        if case is None:  # an ordinary request shares the batch
            return split.tokens(PROMPT, max_tokens=40)
        return search_beams(split, *case)

    plain, *results = at_once(run, [None, *cases])
    assert plain == greedy(split.model, PROMPT, 40)
    for (prompt, fields), choices in zip(cases, results, strict=True):
        assert_same_beams(choices, transformers_search(split.model, prompt, fields))
        for choice in choices:
            _, token_logprobs = logprobs_of(split.model, prompt, choice["token_ids"])
            assert choice["cumulative_logprob"] == pytest.approx(sum(token_logprobs), abs=1e-3)
    finish_reasons = [{choice["finish_reason"] for choice in choices} for choices in results]
    assert finish_reasons.count({"stop", "length"}) > 3


@pytest.mark.parametrize("length", [15, 16, 17])
def test_a_beam_that_ends_on_the_first_token_is_kept_and_the_prompt_is_sent_once(split, length):
    prompt = random_prompt(length, seed=100 + length)
    bytes_before = split.total("decode", "kv_bytes_received")
    second_best = int(logits_of(split.model, prompt)[-1].topk(2).indices[1])
    fields = {"n": 4, "max_tokens": 8, "stop_token_ids": [second_best], "length_penalty": 0.5}
    choices = search_beams(split, prompt, fields)
    assert_same_beams(choices, transformers_search(split.model, prompt, fields))
    assert [second_best] in [choice["token_ids"] for choice in choices]
    assert split.total("decode", "kv_bytes_received") - bytes_before == length * TOKEN_BYTES


def test_diversity_stop_strings_and_variable_width_equal_a_plain_search(split, decode):
    letters = {"stop": [*"abcdefghijklmnop", "é"]}
    growing = {"n": 4, "beam_width_array": [2, 3, 4]}
    cases = [(random_prompt(10 + seed, seed), growing) for seed in range(4)]
    cases += [(PROMPT, growing | ENDS_OFTEN), (PROMPT, growing | {"max_tokens": 2}), (PROMPT, {"n": 1})]
    cases += [(PROMPT, {"n": 4, "beam_search_diversity_rate": rate}) for rate in (0, 0.4, 3, -0.5)]
    cases += [(PROMPT, {"n": 3, "beam_search_diversity_rate": 0.4, "early_stopping": 1} | ENDS_OFTEN)]
    cases += [(random_prompt(9, seed), {"n": 3} | letters) for seed in range(3)]
    cases = [(prompt, {"max_tokens": 12} | fields) for prompt, fields in cases]
    results = at_once(lambda case: search_beams(split, *case), cases)
    for (prompt, fields), choices in zip(cases, results, strict=True):
        fields = fields | {"early_stopping": bool(fields.get("early_stopping"))}
        assert_same_beams(choices, model_search(split.model, prompt, fields, decode))
    assert len(results[5]) == 3  # it ended before it reached its width, and nothing pads it
    assert len({str(choices) for choices in results[7:11]}) == 4  # each diversity rate made a difference


def test_a_stop_string_that_spans_tokens_follows_its_beam(split, decode):
    fields = {"n": 4, "max_tokens": 10, "length_penalty": 0.0}
    fields["logit_bias"] = {str(token): -100 for token in range(384) if not decode([token]).isalpha()}
    tokens = search_beams(split, PROMPT, fields)[-1]["token_ids"]
    fields["stop"] = [decode(tokens[2:6])]
    choices = search_beams(split, PROMPT, fields)
    assert_same_beams(choices, model_search(split.model, PROMPT, fields, decode))
    assert choices[0]["token_ids"] == tokens[:6]
    assert choices[0]["text"] == decode(tokens[:2])
    assert choices[-1]["finish_reason"] == "length"


def test_streamed_beams_come_once_final_with_their_logprobs(split):
    fields = {"use_beam_search": True, "n": 3, "max_tokens": 6, "logprobs": 2}
    *events, _ = split.events(split.body(PROMPT, **fields))
    choices = [event["choices"][0] for event in events]
    assert_same_beams(choices, transformers_search(split.model, PROMPT, fields))
    for choice in choices:
        rows, token_logprobs = logprobs_of(split.model, PROMPT, choice["token_ids"])
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(token_logprobs, abs=1e-4)
        assert choice["cumulative_logprob"] == pytest.approx(sum(choice["logprobs"]["token_logprobs"]))
        best = [next(iter(top.values())) for top in choice["logprobs"]["top_logprobs"]]
        assert best == pytest.approx(rows.max(1).values.tolist(), abs=1e-4)


def test_a_search_that_is_over_after_one_token_frees_decode(split):
    (first,) = greedy(split.model, PROMPT, 1)
    (choice,) = search_beams(
        split, PROMPT, {"max_tokens": 9, "stop_token_ids": [first], "early_stopping": True}
    )
    assert choice["token_ids"] == [first]
    assert choice["finish_reason"] == "stop"
    split.idle()
