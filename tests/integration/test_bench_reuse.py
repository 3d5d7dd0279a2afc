"""`p2pkv bench reuse` at its small sizes, with real daemons on the CPU. It needs `-m load`."""

import json

import pytest

from tests.support.cluster import Daemon

pytestmark = pytest.mark.load


@pytest.fixture
def bench(tmp_path):
    """Runs these parts, and returns their rows by name."""

    def run(*parts):
        path = tmp_path / "figures.json"
        flags = [word for part in parts for word in ("--only", part)]
        command = Daemon("bench", "reuse", "--device", "cpu", "--json", path, *flags)
        assert command.wait(300) == 0, command.log
        return {row["work"]: row for row in json.loads(path.read_bytes())["rows"]}

    return run


def test_the_next_turn_reuses_the_answer(bench):
    rows = bench("answers")
    assert rows["answers: tokens reused"]["reference"] == 2 * 400
    assert rows["answers: tokens reused"]["ratio"] >= 0.95


def test_conversations_reuse_their_history_from_every_source(bench):
    rows = bench("conversations")
    prompt_lens = [768, 768 + 180, 768 + 2 * 180]
    num_prompt_tokens = 6 * sum(prompt_lens)
    num_possible = 5 * 256 + 6 * (prompt_lens[0] + prompt_lens[1] + 2 * 40)
    hits = rows["1P1D: prompt tokens hit"]
    assert hits["reference"] == pytest.approx(100 * num_possible / num_prompt_tokens, abs=0.05)
    assert hits["measured"] > hits["reference"] - 10
    num_by_source = [
        rows[f"1P1D: tokens from {source}"]["measured"]
        for source in ("the worker's own pool", "a host tier", "a peer")
    ]
    assert min(num_by_source) > 0
    assert sum(num_by_source) == pytest.approx(hits["measured"] / 100 * num_prompt_tokens)
    assert rows["whole run"]["reference"] == rows["colocated, 512 tokens a step: whole run"]["measured"]


def test_a_failover_takes_the_prompt_from_the_one_place_that_holds_it(bench):
    rows = bench("failover")
    for holder, source in ("a host tier", "a host tier"), ("another decode worker", "a peer"):
        assert rows[f"failover from {holder}: recomputed on prefill"]["measured"] <= 16
        assert rows[f"failover from {holder}: tokens from {source}"]["measured"] >= 2048 - 16
