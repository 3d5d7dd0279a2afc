"""Structured output across the handoff, against llguidance's masks on transformers' logits."""

import json
import re

import pydantic
import pytest

from tests.support import schemas
from tests.support.checkpoints import EOS, VOCAB, greedy, random_prompt
from tests.support.cluster import PATHS, Cluster, at_once
from tests.support.generation import model_search, sample

PROMPT = random_prompt(19, seed=3)
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "size": {"enum": ["small", "large"]}},
    "required": ["ok", "size"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},  # a random model would never stop writing spaces
}
# Each constraint, and a pattern that the finished text must match.
CONSTRAINTS = [
    ({"json": SCHEMA}, r'\{"ok":(true|false),"size":"(small|large)"\}'),
    ({"regex": "[a-f]{3}-[0-9]{2,4}é"}, "[a-f]{3}-[0-9]{2,4}é"),
    ({"choice": ["a", "b"]}, "a|b"),
    ({"choice": ["the prefill", 'say "世界"']}, 'the prefill|say "世界"'),
    ({"choice": ["a<|end|>b"]}, r"a<\|end\|>b"),  # as text, not as the special token
    ({"json": {"const": "<|start|>"}}, r'"<\|start\|>"'),
    ({"grammar": 'root ::= "x" [0-9] ("+" [0-9])?'}, r"x\d(\+\d)?"),
    ({"grammar": 'start: "(" start ")" | "o"'}, r"\(*o\)*"),
]


def test_each_token_advances_the_grammar_once(split, allowed):
    cases = [
        (constraint, pattern, {"max_tokens": limit, "temperature": 1.0, "seed": limit, "n": 2})
        for constraint, pattern in CONSTRAINTS
        for limit in (1, 2, 64)
    ]

    def complete(case):
        constraint, _, fields = case
        return split.complete(PROMPT, structured_outputs=constraint, **fields)

    replies = at_once(complete, cases)
    for (constraint, pattern, fields), reply in zip(cases, replies, strict=True):
        for choice in reply["choices"]:
            expected = sample(split.model, PROMPT, fields, choice["index"], allowed=allowed(constraint))
            assert choice["token_ids"] == expected
            assert choice["finish_reason"] == ("stop" if expected[-1] in EOS else "length")
            if fields["max_tokens"] == 64:
                assert choice["finish_reason"] == "stop"
            if choice["finish_reason"] == "stop":
                assert re.fullmatch(pattern, choice["text"])


@pytest.mark.parametrize("route", ["completions", "chat/completions"])
def test_response_format_on_both_routes(split, route):
    body = {"prompt": "a"} if route == "completions" else {"messages": [{"role": "user", "content": "a"}]}

    def text(response_format, **fields):
        fields |= {"response_format": response_format, "max_tokens": 200, "seed": 1}
        (choice,) = split.http.post(f"/v1/{route}", json=body | fields).json()["choices"]
        return choice["text"] if route == "completions" else choice["message"]["content"]

    named = {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": SCHEMA}}
    assert json.loads(text(named)).keys() == {"ok", "size"}
    assert json.loads(text(named, ignore_eos=True)).keys() == {"ok", "size"}
    # Without a bias towards these, a random model would never close the object.
    closing_tokens = split.http.post("/tokenize", json={"prompt": '}":'}).json()["tokens"]
    biases = dict(zip(map(str, closing_tokens), (9, 7, 7), strict=True))
    assert isinstance(json.loads(text({"type": "json_object"}, logit_bias=biases)), dict)


def test_a_wide_pydantic_model_with_a_tagged_union_is_served_whole(split):
    fields = {f"field_{index}": (bool | None, None) for index in range(600)}
    closed = pydantic.ConfigDict(extra="forbid")
    model = pydantic.create_model("Wide", __config__=closed, **fields, fish=(schemas.Fish, ...))
    schema = model.model_json_schema() | {"x-guidance": SCHEMA["x-guidance"]}
    for definition in schema["$defs"].values():
        definition["additionalProperties"] = False
    reply = split.complete("a", structured_outputs={"json": schema}, max_tokens=1000, temperature=1.0, seed=1)
    assert model.model_validate_json(reply["choices"][0]["text"]).fish.kind == "fish"


def test_a_dead_end_fails_its_request_alone_and_is_counted(split, tokenizer):
    a, b = (str(tokenizer.encode(letter)[0]) for letter in "ab")
    count_before = sum(worker["dead_ends"] for worker in split.idle())
    dead_ends = [
        {"structured_outputs": {"choice": ["a"]}, "logit_bias": {a: -100}},  # on prefill
        {"structured_outputs": {"regex": "[ac]b"}, "logit_bias": {b: -100}},  # on decode
        {"structured_outputs": {"choice": ["a"]}, "min_tokens": 2},
        {"logit_bias": dict.fromkeys(map(str, range(3, VOCAB)), -100) | {"0": -100}, "min_tokens": 1},
    ]
    bodies = [split.body(PROMPT, max_tokens=30, **fields) for fields in [{}, *dead_ends]]
    plain, *failed = at_once(lambda body: split.http.post("/v1/completions", json=body), bodies)
    assert plain.json()["choices"][0]["token_ids"] == greedy(split.model, PROMPT, 30)
    for response, position in zip(failed, (0, 1, 1, 0), strict=True):
        assert response.status_code == 400
        assert f"no token is allowed after {position} of output" in response.json()["error"]["message"]
    assert sum(worker["dead_ends"] for worker in split.idle()) - count_before == 4
    *events, error, _ = split.events(bodies[2])
    assert "no token is allowed" in error["error"]["message"]
    assert sum(len(event["choices"][0]["token_ids"]) for event in events) <= 1


def test_a_grammar_that_would_crash_the_compiler_is_refused_and_others_go_on(split):
    def nested(depth):
        definitions = {}
        for level in range(depth):
            definitions[str(level)] = {"type": "array", "items": {"$ref": f"#/$defs/{level + 1}"}}
        definitions[str(depth)] = {"type": "null"}
        return {"json": {"$ref": "#/$defs/0", "$defs": definitions}}

    def post(constraint):
        return split.http.post("/v1/completions", json=split.body(PROMPT, structured_outputs=constraint))

    for response in at_once(post, [nested(2000), {"regex": "a?" * 50_000}]):
        assert response.status_code == 400
        assert "nests too deeply, or takes more than 5 s or 2 GiB" in response.json()["error"]["message"]
    for response in at_once(post, [nested(100), nested(101)]):
        assert response.json()["choices"][0]["text"].startswith("[")


def test_a_dead_beam_is_dropped_while_others_live(split, tokenizer, allowed):
    constraint = {"regex": "AX|[BCD][0-9]{3}"}
    fields = {"n": 4, "max_tokens": 8}
    fields["logit_bias"] = {str(tokenizer.encode("X")[0]): -100}
    before = split.total("decode", "dead_ends")
    choices = split.complete(PROMPT, use_beam_search=True, structured_outputs=constraint, **fields)["choices"]
    expected = model_search(split.model, PROMPT, fields, allowed=allowed(constraint))
    assert [choice["token_ids"] for choice in choices] == [beam.tokens for beam in expected]
    expected_scores = [beam.score for beam in expected]
    assert [choice["beam_score"] for choice in choices] == pytest.approx(expected_scores, abs=1e-4)
    assert len(choices) == 4
    assert split.total("decode", "dead_ends") - before == 1

    body = split.body(PROMPT, use_beam_search=True, structured_outputs={"regex": "[AB]X"}, **fields)
    assert "no token is allowed" in split.http.post("/v1/completions", json=body).json()["error"]["message"]


@pytest.mark.parametrize("path", PATHS[:2])
@pytest.mark.parametrize("roles", [("prefill", "decode"), ("colocated",)], ids=["split", "colocated"])
def test_all_generation_state_survives_preemption(tiny, path, roles, allowed, decode):
    digits = {"regex": "([a-z]{2}[0-9]){14}"}
    sampled = {"temperature": 1.0, "seed": 9, "n": 3, "max_tokens": 48, "ignore_eos": True}
    cases = [
        sampled,
        sampled | {"frequency_penalty": 1.0, "min_tokens": 30, "stop": ["zz"], "ignore_eos": False},
    ]
    cases += [sampled | {"structured_outputs": digits, "ignore_eos": False}]
    search = {"n": 3, "max_tokens": 40, "use_beam_search": True, "min_tokens": 35}
    searches = [search, search | {"structured_outputs": digits, "beam_width_array": [1, 2, 3]}]
    expected = []
    for fields in cases + searches:
        mask = allowed(digits) if "structured_outputs" in fields else None
        if fields in searches:
            expected.append([beam.tokens for beam in model_search(tiny, PROMPT, fields, decode, mask)])
        else:
            expected.append([sample(tiny, PROMPT, fields, choice, decode, mask) for choice in range(3)])

    device, _ = path
    flags = {"device": device, "block_size": 8, "num_blocks": 26, "max_num_batched_tokens": 16}
    with Cluster(tiny, **flags) as cluster:
        for role in roles:
            cluster.start_worker(role, fault="late_results")
        cluster.start_proxy()
        cluster.ready()
        replies = at_once(lambda fields: cluster.streamed(PROMPT, **fields), (cases + searches) * 2)
        assert [[choice["token_ids"] for choice in choices] for choices in replies] == expected * 2
        assert cluster.total(roles[-1], "preemptions") >= 5
        assert cluster.total("decode", "prompt_tokens_computed") == 0

        response = cluster.http.post("/v1/completions", json=cluster.body(PROMPT, n=3, max_tokens=62))
        assert "in each of 3 sequences, and there is room for 61" in response.json()["error"]["message"]
        assert len(cluster.tokens(PROMPT, **sampled | {"max_tokens": 61})) == 61
