"""The load tester's conversations and traces, and the best hit rate that they allow."""

import json
import random

import pytest
from transformers import AutoTokenizer

from p2pkv.bench.serve import datasets, possible_hits
from p2pkv.bench.serve.client import Reply
from p2pkv.bench.serve.config import (
    LoadConfig,
    LoadTestConfig,
    MultiTurnConfig,
    PromptsConfig,
    RequestConfig,
    ResultConfig,
    ServerConfig,
    TraceConfig,
)
from p2pkv.bench.serve.load import with_history
from p2pkv.bench.serve.tokenizer import Tokenizer
from p2pkv.bench.serve.trace_files import TraceRow, read_trace
from p2pkv.bench.serve.traces import trace_prompts
from p2pkv.bench.serve.workload import GeneratedWorkload
from p2pkv.protocol.errors import SetupError

AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 23:59:59.5000000,40,7
2023-11-17 00:00:01.0000000,20,3
"""
MOONCAKE = """{"timestamp": 500, "input_length": 40, "output_length": 7, "hash_ids": [0, 1, 2]}
{"timestamp": 2000, "input_length": 20, "output_length": 3, "hash_ids": [0, 3]}
"""


@pytest.fixture
def saved(tmp_path):
    def save(text):
        path = tmp_path / "file"
        path.write_bytes(text.encode())
        return path

    return save


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(str(tiny))


def num_shared(first, second):
    pairs = list(zip(first, second, strict=False))
    return next((index for index, (one, other) in enumerate(pairs) if one != other), len(pairs))


def slow_possible_hit_rate(exchanges):
    num_hits = 0
    for index, (prompt, _) in enumerate(exchanges):
        histories = [earlier + answer for earlier, answer in exchanges[:index]]
        num_hits += max((num_shared(prompt[:-1], each) for each in histories), default=0)
    return num_hits / sum(len(prompt) for prompt, _ in exchanges)


def upside_down(text, num_header_lines=0):
    lines = text.splitlines(keepends=True)
    return "".join(lines[:num_header_lines] + lines[num_header_lines:][::-1])


@pytest.mark.parametrize(
    "text",
    [
        AZURE,
        "\ufeff" + AZURE.replace("\n", "\r\n\r\n") + ",,\r\n",
        AZURE.replace(",", ";"),
        AZURE.replace(",", ", ").lower(),
        AZURE.replace("2023-11-17 00:00:01.0000000", "2023-11-17T02:00:01+02:00"),
        upside_down(AZURE, num_header_lines=1),
        ',GeneratedTokens,TIMESTAMP,ContextTokens\n0,7.0,10,"40"\n1,3,11.5,20\n2,0,12,20',
    ],
    ids=range(7),
)
def test_azure_s_trace_reads_the_same_however_it_was_saved(saved, text):
    assert read_trace(saved(text), TraceConfig()) == [(0, 40, 7, []), (1.5, 20, 3, [])]


@pytest.mark.parametrize(
    "text",
    [
        MOONCAKE,
        "\ufeff\n" + upside_down(MOONCAKE).replace("\n", "\r\n\r\n"),
        json.dumps([json.loads(line) for line in MOONCAKE.splitlines()], indent=2),
    ],
    ids=range(3),
)
def test_mooncake_s_trace_reads_the_same_however_it_was_saved(saved, text):
    rows = read_trace(saved(text), TraceConfig(timed_trace_sec_multiplier=0.001))
    assert rows == [(0, 40, 7, [0, 1, 2]), (1.5, 20, 3, [0, 3])]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (AZURE.replace("2023-11-17 00:00:01.0000000", "00:01.0"), "line 3 has \"TIMESTAMP\": '00:01.0'"),
        (AZURE.replace("2023-11-17 00:00:01.0000000", "45247"), "line 3 has a time of another kind"),
        (AZURE.replace(",40,", ",4,000,"), "line 2 has 4 cells, but the header on line 1 has 3"),
        (AZURE.replace(",40,", ",4.000,"), "line 2 has \"ContextTokens\": '4.000'"),
        (AZURE.replace(",20,3", ",20"), 'line 3 has no "output_length"'),
        (AZURE.replace("ContextTokens", "In"), "--timed-trace-label-input-length"),
        (AZURE.replace(",40,", ",999999999,"), "the limit is"),
        (AZURE.splitlines()[0], "holds no request"),
        (MOONCAKE.replace("20,", "1000,"), "line 2 has 2 hash ids for 1000 tokens"),
        (MOONCAKE.replace("[0, 3]", "[[0], 3]"), 'line 2 has "hash_ids"'),
        (MOONCAKE.replace("2000", "NaN"), 'line 2 has "timestamp"'),
    ],
    ids=range(11),
)
def test_a_bad_trace_is_refused_with_its_line_and_cause(saved, text, cause):
    with pytest.raises(SetupError) as error:
        read_trace(saved(text), TraceConfig())
    assert cause in str(error.value)


def test_a_trace_s_prompts_share_exactly_what_their_ids_say_even_with_few_tokens_to_choose_from():
    rng = random.Random(0)
    rows = []
    for _ in range(150):
        path = "".join(rng.choices("abc", k=rng.randint(1, 5)))
        hash_ids = [path[: depth + 1] for depth in range(len(path))]
        rows.append(TraceRow(0, 4 * len(path) - rng.randrange(4), 1, hash_ids))
    rows += [TraceRow(0, 9, 1, []), TraceRow(0, 9, 1, []), TraceRow(0, 6, 1, ["a"])]
    prompts = trace_prompts(rows, 4, list(range(5)), rng)
    token_ids = [prompt.body(False)["prompt"] for prompt in prompts]
    for index, row in enumerate(rows):
        assert len(token_ids[index]) == row.input_len
        for other, other_ids in zip(rows[:index], token_ids, strict=False):
            num_shared_ids = num_shared(row.hash_ids, other.hash_ids)
            expected = min(4 * num_shared_ids, row.input_len, other.input_len)
            assert num_shared(token_ids[index], other_ids) == expected
    assert possible_hits.of_trace(prompts) == slow_possible_hit_rate([(each, []) for each in token_ids])


def test_the_possible_hit_rate_counts_the_longest_prefix_of_any_earlier_prompt_and_answer():
    rng = random.Random(0)
    vocabulary = [1, 256, 257]  # some of their bytes are equal

    def tokens():
        return rng.choices(vocabulary, k=rng.randint(1, 6))

    exchanges = [possible_hits.Exchange(tokens(), tokens()) for _ in range(200)]
    assert possible_hits.of_exchanges(exchanges) == slow_possible_hit_rate(exchanges)
    assert possible_hits.of_exchanges([]) is None


def test_a_recorded_conversation_may_have_parts_and_tool_calls_but_no_images(saved, caplog):
    def user(*parts):
        return {"role": "user", "content": list(parts)}

    answer = {"role": "assistant", "content": [{"type": "output_text", "text": "done"}]}
    messages = [
        {"role": "developer", "content": "be brief"},
        {"role": "assistant", "content": "a greeting"},
        user({"type": "text", "text": "one"}, "two"),
        {"role": "assistant", "tool_calls": [{"id": 1}]},
        {"role": "tool", "content": "result"},
        user({"type": "input_text", "text": "three"}),
        answer,
        user("never answered"),
    ]
    chats = messages, [user({"type": "image_url", "image_url": {}}), answer] * 2, [user("short"), answer]
    path = saved("\n".join(json.dumps({"messages": each}) for each in chats))
    turns = [("one\ntwo", '[{"id": 1}]', None), ("result\nthree", "done", None)]
    assert datasets.read_dialogues(path, min_turns=2) == [("be brief", turns)]
    assert "line 2 has a part of type 'image_url'" in caplog.text
    assert [record.prompt for record in datasets.read_sharegpt(path)] == ["one\ntwo", "short"]
    assert datasets.read_custom(saved('{"prompt": [{"type": "text", "text": "a"}]}')) == [("a", "", None)]


@pytest.mark.parametrize("ending", ["", "<|end|>"])
def test_a_recorded_conversation_s_token_ids_are_those_of_the_chat_template(tiny, tokenizer, saved, ending):
    turns = [("system", "be brief"), ("human", "one"), ("gpt", "the worker"), ("human", "two"), ("gpt", "x")]
    path = saved(json.dumps({"conversations": [{"from": role, "value": text} for role, text in turns]}))
    config = PromptsConfig(dataset_name="sharegpt", dataset_path=path)
    workload = GeneratedWorkload(
        config, MultiTurnConfig(multi_turn=True), tokenizer, False, None, random.Random(0)
    )
    ((first, second),) = workload.batch(1).conversations
    reference = AutoTokenizer.from_pretrained(tiny)
    reply = Reply(first, 0, token_ids=reference.encode(f"real{ending}"))
    reply.finish_reason = "stop" if ending else "length"
    history = [("system", "be brief"), ("user", "one"), ("assistant", "real"), ("user", "two")]
    messages = [{"role": role, "content": text} for role, text in history]
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert with_history(reply, second).token_ids == expected
    assert first.num_output_tokens == len(reference.encode("the worker"))


def test_a_conversation_ends_before_the_turn_that_would_exceed_the_context(tokenizer):
    def batch(max_model_len):
        config = PromptsConfig(random_input_len=30, random_output_len=5)
        turns = MultiTurnConfig(multi_turn=True, multi_turn_num_turns=4, per_turn_input_len=10)
        return GeneratedWorkload(config, turns, tokenizer, False, max_model_len, random.Random(0)).batch(2)

    assert [len(conversation) for conversation in batch(65).conversations] == [3, 3]
    assert batch(64).num_too_long == 4
    with pytest.raises(SetupError, match="all 8 requests"):
        batch(34)


def test_single_prompts_can_be_sent_as_token_ids(tokenizer):
    def first_body(**flags):
        config = PromptsConfig(random_input_len=30, **flags)
        workload = GeneratedWorkload(config, MultiTurnConfig(), tokenizer, False, None, random.Random(0))
        return workload.batch(1).conversations[0][0].body(False)

    assert tokenizer.decode(first_body(prompt_token_ids=True)["prompt"]) == first_body()["prompt"]


@pytest.mark.parametrize(
    ("dataset", "changes", "cause"),
    [
        ("random", {"trace": TraceConfig(self_timed=True)}, "is for --dataset-name timed_trace"),
        ("custom", {"turns": MultiTurnConfig(multi_turn=True)}, "random or sharegpt"),
        ("timed_trace", {"load": LoadConfig(request_rate=2)}, "needs --no-self-timed"),
        ("timed_trace", {"server": ServerConfig(backend="openai-chat")}, "sends token ids"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(dataset, changes, cause):
    configs = {
        "server": ServerConfig(),
        "prompts": PromptsConfig(dataset_name=dataset, dataset_path=None if dataset == "random" else "file"),
        "turns": MultiTurnConfig(),
        "trace": TraceConfig(),
        "request": RequestConfig(),
        "load": LoadConfig(),
        "result": ResultConfig(),
    }
    with pytest.raises(SetupError, match=cause):
        LoadTestConfig(**configs | changes)
