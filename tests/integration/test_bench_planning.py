"""`p2pkv bench plan` and `p2pkv bench balancing`, at small sizes."""

import json
import random
import subprocess
import sys
from collections import Counter

import pytest

from p2pkv.planner.profile import write_profile
from tests.support.cluster import Daemon
from tests.support.profiles import slow_profile

pytestmark = pytest.mark.load


def bench(tmp_path, name, *flags):
    path = tmp_path / "figures.json"
    arguments = "bench", name, "--profile", tmp_path / "profile.json", "--json", path, *flags
    # A `Daemon` may not fork, and the simulations do.
    result = subprocess.run(
        [sys.executable, "-m", "p2pkv", *map(str, arguments)], capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    return json.loads(path.read_bytes())


def test_the_check_of_a_plan_measures_every_role_and_averages_its_errors(tiny, tmp_path):
    flags = "--device", "cpu", "--max-model-len", 1024, "--max-num-seqs", 16
    profiler = Daemon("profile", tiny, *flags, "--output", tmp_path / "profile.json")
    assert profiler.wait(300) == 0, profiler.log
    rows = bench(tmp_path, "plan", "--seconds", 1)["rows"]
    figures = [row for row in rows if "measured" in row]
    assert Counter(row["load"].partition(",")[0] for row in figures) == {
        "colocated": 9,
        "prefill": 4,
        "decode": 2,
    }
    means = {row["figure"]: row["error"] for row in rows if "target" in row}
    for name in "ttft_ms", "tpot_ms", "goodput":
        errors = [abs(row["predicted"] / row["measured"] - 1) for row in figures if row["figure"] == name]
        assert means[name] == pytest.approx(sum(errors) / 5)


def test_the_comparison_finds_the_split_and_the_step_size_that_long_prompts_need(tmp_path):
    rng = random.Random(0)
    lines = [f"{time},1000,8" for time in sorted(rng.uniform(0, 60) for _ in range(100))]
    trace = tmp_path / "prompts.csv"
    trace.write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *lines]))
    write_profile(slow_profile(), tmp_path / "profile.json")
    flags = "--gpus", 3, "--azure-trace", trace, "--only", "prompts", "--goodput", "ttft:1000", "itl:60"
    saved = bench(tmp_path, "balancing", *flags)
    (row,) = saved["rows"]
    assert saved["hardware"].startswith("Simulated")
    assert row["best_split"] == "2P1D"
    assert 0.6 < row["split"] / (2 / 0.24) < 1.2  # a prompt takes two steps of 120 ms
    assert row["best_step_tokens"] == 128  # a step of 256 tokens exceeds the limit on gaps
    assert row["balanced"] > 0.9 * max(row["split"], row["colocated"])
