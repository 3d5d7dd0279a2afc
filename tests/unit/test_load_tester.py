"""The load tester's metrics, arrival times, sweep, canary, prompts and dataset files."""

import json
import math
import random
import statistics
from itertools import pairwise
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from p2pkv.bench.serve import datasets
from p2pkv.bench.serve.canary import TokenLogprobs, largest_gap
from p2pkv.bench.serve.client import Reply, Usage
from p2pkv.bench.serve.config import PromptsConfig, ResultConfig
from p2pkv.bench.serve.load import LoadResult, arrival_times
from p2pkv.bench.serve.metrics import Metrics
from p2pkv.bench.serve.prompts import Prompt
from p2pkv.bench.serve.report import Report
from p2pkv.bench.serve.single_turn import PromptGenerator
from p2pkv.bench.serve.sweep import is_hopeless, next_rate
from p2pkv.bench.serve.tokenizer import Tokenizer
from p2pkv.protocol.errors import SetupError

RECORDS = [{"prompt": "héllo\u2028there", "output_tokens": 12}, {"prompt": "two"}]
LINES = "\n".join(json.dumps(each, ensure_ascii=False) for each in RECORDS)


def test_the_metrics_follow_vllm_s_definitions():
    def reply(sent_at, arrivals, tokens, error=""):
        return Reply(Prompt("", 9, 0), sent_at, arrivals=arrivals, usage=Usage(10, tokens), error=error)

    replies = [reply(0, [0.1, 0.2, 0.5], 5), reply(1, [1.3], 1), reply(1, [1.1], 9, "cut")]
    load = LoadResult(rate=1, replies=replies, duration_s=2, canaries=None)
    metrics = Metrics(load, limits_ms={"ttft": 200, "tpot": 101}, count_tokens=len)
    expected = {
        "completed": 2,
        "failed": 1,
        "total_input_tokens": 20,
        "output_throughput": 3,
        "median_ttft_ms": 200,
        "p99.5_ttft_ms": 299,
        "mean_tpot_ms": 100,
        "std_itl_ms": 100,
        "mean_e2el_ms": 400,
        "request_goodput": 0.5,
        "goodput_attainment": 1 / 3,
    }
    summary = metrics.summary(["ttft", "tpot", "itl", "e2el"], [99.5])
    assert {key: summary[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("burstiness", "spread"), [(1, 1), (100, 0.1), (0.25, 2), (math.inf, 0)])
def test_arrivals_keep_the_rate_and_have_the_spread_of_their_burstiness(burstiness, spread):
    times = arrival_times(5000, 4, burstiness, random.Random(0))
    assert times[-1] == pytest.approx(1250)
    relative_gaps = [4 * (later - earlier) for earlier, later in pairwise(times)]
    assert statistics.pstdev(relative_gaps) == pytest.approx(spread, rel=0.1, abs=1e-9)
    assert arrival_times(3, math.inf, burstiness, random.Random(0)) == [0, 0, 0]


@pytest.mark.parametrize("capacity", [0.3, 1, 5, 37])
def test_the_sweep_ends_within_a_tenth_of_the_capacity(capacity):
    passed = {}
    rate = 1
    while rate:
        passed[rate] = rate <= capacity
        rate = next_rate(passed)
    assert capacity / 1.1 <= max(rate for rate in passed if passed[rate]) <= capacity
    assert len(passed) <= 10


def test_the_sweep_goes_lower_while_queueing_can_explain_the_misses():
    assert not is_hopeless(shortfall=0.07, in_flight=0.3)
    assert not is_hopeless(shortfall=0.9, in_flight=0.6)
    assert is_hopeless(shortfall=0.9, in_flight=0.3)


def test_a_canary_s_gap_is_small_for_a_near_tie_and_large_for_any_other_change():
    same = TokenLogprobs("a", -0.1, {"a": -0.1, "b": -3})
    tie = TokenLogprobs("b", -0.7, {"b": -0.7, "c": -0.8, "d": -5})
    swapped = TokenLogprobs("c", -0.7, {"c": -0.7, "b": -0.8})
    far = TokenLogprobs("x", -0.7, {"x": -0.7, "b": -0.8})
    assert largest_gap([same, tie, same], [same, swapped, far]) == (pytest.approx(0.1), 1)
    assert largest_gap([same, tie], [same, far]) == (pytest.approx(4.3), 1)
    assert largest_gap([same, same], [same, same._replace(logprob=-2.1)]) == (pytest.approx(2), 1)


@pytest.mark.parametrize(
    "text",
    [
        LINES,
        "\ufeff" + LINES.replace("\n", "\r\n") + "\r\n\r\n",
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(each, indent=2) for each in RECORDS),
        LINES.replace("12", '"12"').replace('"two"', '"two", "output_tokens": null, "id": 3'),
        LINES.replace("12", "12.0"),
    ],
)
def test_a_prompt_file_reads_the_same_however_it_was_saved(tmp_path, text):
    path = tmp_path / "prompts"
    path.write_bytes(text.encode())
    assert datasets.read_custom(path) == [("héllo\u2028there", "", 12), ("two", "", None)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LINES.encode("utf-16"), "save it as UTF-8"),
        (f'{LINES}\n\n{{"prompt": "cut'.encode(), "line 4"),
        (f'{LINES}\n{{"text": "a"}}'.encode(), "line 3 has no text in \"prompt\"; its fields are ['text']"),
        (LINES.replace("12", "1.5").encode(), "no positive whole number"),
        (b"[" * 100_000, "neither JSON nor"),
        (b'[{"prompt": "a"}, 4]', "entry 2 is no JSON object"),
        (b" \n", "holds no prompt"),
    ],
    ids=range(7),
)
def test_a_bad_prompt_file_is_refused_with_its_cause(tmp_path, content, cause):
    path = tmp_path / "prompts"
    path.write_bytes(content)
    with pytest.raises(SetupError) as error:
        datasets.read_custom(path)
    assert cause in str(error.value)


def test_half_an_emoji_becomes_a_question_mark(tmp_path):
    turns = [{"from": speaker, "value": "cut \ud83d"} for speaker in ("human", "gpt")]
    path = tmp_path / "prompts"
    path.write_text(json.dumps({"prompt": "cut \ud83d", "conversations": turns}))
    assert datasets.read_custom(path) == [("cut ?", "", None)]
    assert datasets.read_sharegpt(path) == [("cut ?", "cut ?", None)]


def test_sharegpt_gives_each_first_question_that_fits_and_the_length_of_its_answer(tiny, tmp_path, caplog):
    def conversation(*turns):
        return {"conversations": [{"from": speaker, "value": text} for speaker, text in turns]}

    answer = "an answer of some length"
    conversations = [
        conversation(
            ("system", "be brief"), (" Human", "first question"), ("gpt", answer), ("human", "later")
        ),
        conversation(("human", "never answered")),
        conversation(("human", "too long " * 1000), ("gpt", answer)),
        {
            "messages": [
                {"role": "user", "content": "second question"},
                {"role": "assistant", "content": answer},
            ]
        },
    ]
    path = tmp_path / "conversations.json"
    path.write_text(json.dumps(conversations))
    config = PromptsConfig(dataset_name="sharegpt", dataset_path=path, disable_shuffle=True)
    prompts = PromptGenerator(config, Tokenizer(str(tiny)), False, random.Random(0)).batch(3)
    assert [each.text for each in prompts] == ["first question", "second question", "first question"]
    assert "left out 1 conversations" in caplog.text
    answer_len = len(AutoTokenizer.from_pretrained(tiny).encode(answer))
    assert {prompt.num_output_tokens for prompt in prompts} == {answer_len}


def test_random_prompts_have_their_exact_length_and_share_only_their_prefixes(tiny):
    lengths = {"prefix_repetition_prefix_len": 50, "prefix_repetition_suffix_len": 30}
    config = PromptsConfig(dataset_name="prefix_repetition", prefix_repetition_num_prefixes=3, **lengths)
    prompts = PromptGenerator(config, Tokenizer(str(tiny)), False, random.Random(0))
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    ids = [tuple(tokenizer.encode(each.text)) for each in prompts.batch(20) + prompts.batch(20)]
    assert {len(each) for each in ids} == {80}
    assert len({each[:45] for each in ids}) == 6  # three prefixes in each of the two batches
    assert len(set(ids)) == 40


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_saving_to_a_full_disk_names_the_file_and_the_cause():
    settings = {"backend": "vllm", "model_id": "model", "request_rate": 1, "max_concurrency": None}
    report = Report(ResultConfig(result_dir=Path("/dev"), result_filename="full"), settings, sweep=False)
    with pytest.raises(SetupError, match="cannot save to /dev/full: No space"):
        report.save({})
