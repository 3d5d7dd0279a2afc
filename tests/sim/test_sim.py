"""Whole fleets on a fake clock and network. `python -m tests.sim.run FIRST STOP` runs any seeds."""

import pytest
from msgspec import structs

from p2pkv.protocol.membership import Membership
from p2pkv.scheduling.choice import Choice
from p2pkv.scheduling.kv_cache.manager import KVCacheManager
from p2pkv.scheduling.reuse.transfers import PrefixTransfer
from p2pkv_proxy.core.control_plane import ControlPlane
from tests.sim.run import run


def test_each_request_ends_once_with_the_right_tokens_and_everything_is_freed():
    seen = run(range(220))
    assert seen["answers"] > 3000
    assert seen["failovers"] > 500
    assert min(seen["moves"], seen["preemptions"]) > 50
    assert min(seen["role_changes"], seen["fallback_requests"], seen["local_prefills"]) > 100
    assert seen["late_masks"] > 1000
    assert min(seen["host_tokens"], seen["peer_tokens"]) > 1000
    for event in "host_copies_failed", "pulls_short", "pulls_failed", "pulls_cancelled", "prefixes_dropped":
        assert seen[event], event


def test_a_seed_replays_its_run():
    assert run([7, 8]) == run([7, 8])


# Each of these plants a bug behind a public method, to show that the simulator would notice it.


def transfers_pin_nothing(monkeypatch):
    monkeypatch.setattr(KVCacheManager, "pin", lambda self, block_tables: None)
    monkeypatch.setattr(KVCacheManager, "unpin", lambda self, block_tables: None)


def a_copy_does_not_pin_its_source(monkeypatch):
    pin = PrefixTransfer.pin

    def pin_only_targets(self, pool, blocks):
        is_source = self.kind in ("write-back", "serve") and set(blocks) <= set(pool.cached_blocks())
        pin(self, pool, [] if is_source else blocks)

    monkeypatch.setattr(PrefixTransfer, "pin", pin_only_targets)


def evictions_are_not_reported(monkeypatch):
    take_updates = KVCacheManager.take_updates
    monkeypatch.setattr(
        KVCacheManager,
        "take_updates",
        lambda self: [structs.replace(each, evicted=[]) for each in take_updates(self)],
    )


def a_state_is_forked_too_late(monkeypatch):
    monkeypatch.setattr(KVCacheManager, "max_chunk_stop", lambda self, request, sequence, stop: stop)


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


FIRST_SEEDS = {transfers_pin_nothing: 60}  # few seeds show this one, so the search begins near such a seed


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (transfers_pin_nothing, "two writers"),
        (a_copy_does_not_pin_its_source, "wrong tokens|a wrong state|a torn state|a wrong window"),
        (evictions_are_not_reported, "an index differs"),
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
        run(range(FIRST_SEEDS.get(plant, 0), 300))
