"""Whole fleets on a fake clock and network. `python -m tests.sim.run FIRST STOP` runs any seeds."""

import pytest
from msgspec import structs

from p2pkv.protocol.membership import Membership
from p2pkv.scheduling.choice import Choice
from p2pkv.scheduling.kv_cache.manager import KVCacheManager
from p2pkv.scheduling.kv_cache.recurrent import RecurrentStateManager
from p2pkv_proxy.core.control_plane import ControlPlane
from tests.sim.run import run


def test_each_request_ends_once_with_the_right_tokens_and_everything_is_freed():
    seen = run(range(300))
    assert seen["answers"] > 3000
    assert seen["failovers"] > 500
    assert min(seen["moves"], seen["preemptions"]) > 50
    assert seen["late_masks"] > 1000


def test_a_seed_replays_its_run():
    assert run([7, 8]) == run([7, 8])


# Each of these plants a bug behind a public method, to show that the simulator would notice it.


def transfers_pin_nothing(monkeypatch):
    monkeypatch.setattr(KVCacheManager, "pin", lambda self, block_tables: None)
    monkeypatch.setattr(KVCacheManager, "unpin", lambda self, block_tables: None)


def a_state_is_forked_too_late(monkeypatch):
    monkeypatch.setattr(RecurrentStateManager, "max_chunk_stop", lambda self, request, sequence, stop: stop)


def beam_scores_are_lost(monkeypatch):
    replay = Choice.replay
    monkeypatch.setattr(
        Choice, "replay", lambda self, index, state: replay(self, index, structs.replace(state, score=0.0))
    )


def a_grammar_is_not_replayed(monkeypatch):
    replay = Choice.replay

    def replay_without_grammar(self, index, state):
        choice = replay(self, index, state)
        choice.matcher = self.matcher.fork() if self.matcher else None
        return choice

    monkeypatch.setattr(Choice, "replay", replay_without_grammar)


def a_stop_string_is_not_matched_across_a_handoff(monkeypatch):
    replay = Choice.replay

    def replay_without_text(self, index, state):
        choice = replay(self, index, state)
        choice.text_tail = b""
        return choice

    monkeypatch.setattr(Choice, "replay", replay_without_text)


def the_proxy_never_hears_of_lost_orders(monkeypatch):
    heartbeats = Membership.heartbeats

    def heartbeats_without_news(self, heartbeat):
        return [
            (proxy, structs.replace(each, ended_registration=None))
            for proxy, each in heartbeats(self, heartbeat)
        ]

    monkeypatch.setattr(Membership, "heartbeats", heartbeats_without_news)


def the_proxy_ignores_failures(monkeypatch):
    report = ControlPlane.report
    monkeypatch.setattr(
        ControlPlane, "report", lambda self, each, now: report(self, structs.replace(each, failures=[]), now)
    )


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (transfers_pin_nothing, "two writers"),
        (a_state_is_forked_too_late, "a wrong state"),
        (beam_scores_are_lost, "wrong tokens"),
        (a_grammar_is_not_replayed, "wrong tokens"),
        (a_stop_string_is_not_matched_across_a_handoff, "wrong tokens|was lost|never ended"),
        (the_proxy_never_hears_of_lost_orders, "never ended|not free"),
        (the_proxy_ignores_failures, "never ended|not free|after its end|was lost"),
    ],
)
def test_a_bug_planted_in_the_real_code_is_caught(monkeypatch, plant, symptom):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        run(range(300))
