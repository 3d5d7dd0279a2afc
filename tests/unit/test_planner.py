"""Profiles, workloads and simulated fleets."""

import json
import random

import pytest
from msgspec import structs

from p2pkv.bench.report import publish_as_they_come
from p2pkv.bench.serve.config import MultiTurnConfig, PromptsConfig, TraceConfig
from p2pkv.bench.serve.trace_files import TraceRow
from p2pkv.planner.bench_loads import varied_lengths, workload_of
from p2pkv.planner.config import PlanConfig
from p2pkv.planner.layouts import first_rates
from p2pkv.planner.profile import OtherCache, read_profile, shipped_names, write_profile
from p2pkv.planner.report import command_for
from p2pkv.planner.search import Experiment, Search
from p2pkv.planner.simulation.fleet import Layout
from p2pkv.planner.simulation.sizes import scheduler_config
from p2pkv.planner.workload import make_workload, sample_by_conversation
from p2pkv.protocol.costs import StepShape
from p2pkv.protocol.errors import SetupError
from tests.support.profiles import slow_profile

SPLIT = Layout(prefill=1, decode=1, max_num_batched_tokens=512)


def simulate(layout, rate, prompts, turns=None, profile=None, link_bytes_per_s=1e11, num_prompts=8):
    config = PlanConfig(goodput=["ttft:1000"], num_prompts=num_prompts, burstiness=float("inf"))
    workload = make_workload(config, prompts, turns or MultiTurnConfig(), TraceConfig(), "none", 4096)
    experiment = Experiment(
        profile=profile or slow_profile(),
        workload=workload,
        link_bytes_per_s=link_bytes_per_s,
        limits_ms=config.limits_ms,
        attainment=0.9,
    )
    return experiment.run(layout, rate, may_give_up=False)


@pytest.mark.parametrize("is_gpu", [True, False])
def test_a_request_that_is_alone_takes_its_steps_and_the_overhead(is_gpu):
    layout = Layout(colocated=1, max_num_batched_tokens=256)
    outcome = simulate(
        layout, 0.1, PromptsConfig(input_len=512, output_len=5), profile=slow_profile(is_gpu=is_gpu)
    )
    assert outcome.mean_ms["ttft"] == pytest.approx(3 + 2 * 70, abs=0.5)
    assert outcome.mean_ms["tpot"] == pytest.approx(20, abs=0.5)


def test_a_slow_link_delays_the_second_token_by_the_time_of_its_bytes():
    prompts = PromptsConfig(input_len=512, output_len=2)
    fast, slow = (simulate(SPLIT, 0.1, prompts, link_bytes_per_s=rate).mean_ms for rate in (1e13, 1 << 26))
    assert slow["ttft"] == pytest.approx(fast["ttft"])
    assert slow["tpot"] - fast["tpot"] == pytest.approx(1000, abs=1)  # 64 MiB


HOST_TIER = {"num_host_blocks": 20000, "flags": ["--kv-offloading-size", "8.0"]}


@pytest.mark.parametrize(
    ("kv_bytes_per_token", "cache", "num_host_blocks"),
    [
        (0, OtherCache("state", 1, 64, 1 << 24), 512),
        (1 << 16, OtherCache("state", 1, 64, 1 << 24), 256),
        (0, OtherCache("window", 128, 400, 1 << 16), 8192),
    ],
)
def test_a_host_tier_of_8_gib_holds_what_the_workers_does(kv_bytes_per_token, cache, num_host_blocks):
    profile = slow_profile(
        block_size=16, kv_bytes_per_token=kv_bytes_per_token, other_caches=[cache], **HOST_TIER
    )
    assert scheduler_config(profile, 512).num_host_blocks[1] == num_host_blocks


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"num_blocks": 20, "num_host_blocks": 500},
        {"other_caches": [OtherCache("window", 128, 400, 1 << 16)]},
        {"other_caches": [OtherCache("state", 1, 64, 1 << 24)], **HOST_TIER},
    ],
    ids=["attention", "host tier", "windows", "states"],
)
def test_later_turns_reuse_their_history_with_each_kind_of_cache(changes):
    turns = MultiTurnConfig(multi_turn=True, per_turn_input_len=64, multi_turn_delay_ms=3000)
    outcome = simulate(SPLIT, 2, PromptsConfig(input_len=512, output_len=64), turns, slow_profile(**changes))
    assert 0.5 < outcome.hit_rate <= (576 + 704) / (512 + 640 + 768)


def test_an_overloaded_fleet_with_a_small_pool_ends_every_request():
    profile = slow_profile(num_blocks=12)
    outcome = simulate(
        SPLIT, 50, PromptsConfig(input_len=130, output_len=200), profile=profile, num_prompts=30
    )
    assert outcome.attainment < 0.9
    assert outcome.mean_ms["e2el"] > 10000


def rates_tried(search, highest_passing_rate):
    rates = []
    while rate := search.next_rate():
        rates.append(rate)
        search.add(rate, has_passed=rate <= highest_passing_rate)
    return rates


@pytest.mark.parametrize("true_goodput", [3, 70, 99, 101, 119, 121, 2000])
def test_a_search_is_precise_only_for_a_layout_that_beats_the_leader(true_goodput):
    search = Search(first_rate=100, rate_to_beat=110)
    rates_tried(search, true_goodput)
    assert search.goodput <= true_goodput < search.failing_rate
    assert search.failing_rate / search.goodput < (1.0251 if true_goodput > 110 else 1.2001)


def test_a_beaten_layout_with_a_good_prediction_takes_two_runs():
    assert len(rates_tried(Search(first_rate=50, rate_to_beat=110), highest_passing_rate=45)) == 2


def test_a_benchmark_that_fails_keeps_the_rows_that_it_has(tmp_path, capsys):
    def rows():
        yield {"load": "first", "error": 0.25}
        raise SetupError("the daemon died")

    with pytest.raises(SetupError, match="died"):
        publish_as_they_come(rows(), "some hardware", tmp_path / "rows.json")
    assert json.loads((tmp_path / "rows.json").read_text())["rows"] == [{"load": "first", "error": 0.25}]
    assert "0.250" in capsys.readouterr().out


def test_a_trace_is_sampled_as_whole_conversations():
    rows = []
    for turn in range(4):
        for conversation in range(1, 101):
            chunks = [0, *(f"{conversation}.{index}" for index in range(2 + turn)), f"end {len(rows)}"]
            rows.append(TraceRow(len(rows), 16 * len(chunks), conversation, chunks))
    sample = sample_by_conversation(rows, 40, random.Random(0))
    assert len(sample) == 40
    assert sample == sorted(sample)
    assert len({row.output_len for row in sample}) == 10


def test_every_shipped_profile_opens():
    """They are of version 1, and stay so when a later version is added."""
    assert shipped_names()
    assert all(read_profile(name).costs.model().products_s[0] > 0 for name in shipped_names())


def test_the_command_from_a_dummy_profile_serves_the_real_weights():
    flags = ["--tokenizer", "stand-in", "--dtype", "float16", "--load-format", "dummy"]
    profile = structs.replace(slow_profile(), model="org/model", flags=flags)
    command = command_for(Layout(colocated=2, max_num_batched_tokens=64), profile)
    assert command == "p2pkv serve org/model --dtype float16 --colocated 2 --max-num-batched-tokens 64"


def test_colocated_workers_are_also_tried_with_steps_that_fit_a_tight_limit():
    profile = read_profile("smollm2-135m-cpu")
    workload = workload_of(profile, 10, varied_lengths(500, 50))
    layouts = first_rates(profile, 2, workload, {"tpot": 300})
    smallest = min(each.max_num_batched_tokens for each in layouts)
    assert smallest < 256
    assert profile.costs.model().step_s(StepShape(smallest, 1)) <= 0.3


def test_a_profile_survives_an_editor(tmp_path):
    write_profile(slow_profile(), tmp_path / "saved")
    text = (tmp_path / "saved").read_text().replace("\n", "\r\n")
    (tmp_path / "saved").write_text(text, encoding="utf-8-sig")
    assert read_profile(str(tmp_path / "saved")) == slow_profile()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 2}, "of version 2"),
        ({"num_blocks": 0}, r"\$\.num_blocks"),
        ({"blocks": 9}, "`blocks`"),
        ({"block_size": 3}, "power of two"),
    ],
)
def test_a_bad_profile_is_refused_with_its_cause(tmp_path, changes, cause):
    path = tmp_path / "profile.json"
    write_profile(slow_profile(), path)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(SetupError, match=cause):
        read_profile(str(path))
