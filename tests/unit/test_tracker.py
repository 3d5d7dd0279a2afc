"""Handoffs, migrations and failovers at the proxy, one message at a time."""

from collections import Counter

import pytest

from p2pkv.protocol.control import Cancel, Migrate, Submit, WorkerStats
from p2pkv.protocol.requests import Failure, Migrated, Output
from p2pkv_proxy.core.policy import Policy
from p2pkv_proxy.core.tracker import MAX_INTERRUPTIONS, RETRY_DELAY_S
from tests.support.scripted_fleet import FIRST, NOTHING, SECOND, THIRD, Effects, ScriptedFleet, Sent

# Placements, and the load that they add.


@pytest.mark.parametrize("routing", ["load", "round-robin"])
def test_load_spreads_over_open_links_only(routing):
    fleet = ScriptedFleet(
        Policy(routing), p0=["d0", "d1"], p1=["d0", "d1"], p2=[], d0=[], d1=[], d2=[], c0=[]
    )
    chosen = Counter(name for _ in range(12) for name in fleet.open())
    assert chosen == {"p0": 4, "p1": 4, "d0": 4, "d1": 4, "c0": 4}


@pytest.mark.parametrize(
    ("busy", "stats", "placement"),
    [("p0", {"queued_prompt_tokens": 5000}, ["p1", "d0"]), ("d0", {"blocks_in_use": 1500}, ["p0", "d1"])],
)
def test_another_proxys_load_counts_unless_the_policy_is_round_robin(busy, stats, placement):
    for routing, expected in ("load", placement), ("round-robin", ["p0", "d0"]):
        fleet = ScriptedFleet(Policy(routing), p0=["d0", "d1"], p1=["d0", "d1"], d0=[], d1=[])
        fleet.heartbeat(busy, stats=WorkerStats(**stats))
        assert fleet.open() == expected


def test_only_short_prompts_stay_on_decode_and_they_are_counted():
    fleet = ScriptedFleet(Policy(local_prefill_tokens=3), p=["d"], d=[])
    assert fleet.open([1] * 3) == ["d"]
    assert fleet.open([1] * 4) == ["p", "d"]
    assert fleet.control_plane.counts()["local_prefills"] == 1


# Handoffs.


@pytest.mark.parametrize(("earlier", "later"), [("p", "d"), ("d", "p")])
def test_the_first_token_is_delivered_once_whichever_copy_comes_first(earlier, later):
    fleet = ScriptedFleet(p=["d"], d=[])
    fleet.open()
    assert fleet.report(earlier, Output(FIRST, 0, [5])) == Effects(delivered=[[5]])
    assert fleet.report(later, Output(FIRST, 0, [5])) == NOTHING
    assert fleet.report("d", Output(FIRST, 0, [5, 6])) == Effects(delivered=[[6]])


def test_a_first_token_that_ends_the_request_releases_both_workers():
    fleet = ScriptedFleet(p=["d"], d=[])
    fleet.open()
    effects = fleet.report("p", Output(FIRST, 0, [2], finish_reason="stop", last=True))
    assert effects == Effects(delivered=[[2]], sent=[Sent("p", Cancel(FIRST)), Sent("d", Cancel(FIRST))])


# Migrations.


@pytest.fixture
def draining():
    """A request has its first token from c0, which has just begun to drain and has a link to c1."""
    fleet = ScriptedFleet(c0=["c1"], c1=[])
    fleet.open()
    fleet.report("c0", Output(FIRST, 0, [5]))
    fleet.heartbeat("c0", drain=1)
    return fleet


def test_a_migration_that_fails_leaves_the_request_where_it_was(draining):
    assert draining.wait(0.25).sent[-1] == Sent("c0", Migrate(FIRST, SECOND, "c1", [1], 9))
    draining.report("c0", Failure(SECOND, "no room"))
    assert draining.report("c1", Output(SECOND, 1, [1])) == NOTHING
    assert draining.report("c0", Output(FIRST, 1, [6])) == Effects(delivered=[[6]])
    assert draining.control_plane.tracker.counts["failovers"] == 0


def test_a_late_report_of_a_cancelled_migration_does_not_complete_the_next_one(draining):
    draining.wait(0.25)
    draining.report("c1", Failure(SECOND, "the handoff is damaged"))
    _, migrate = draining.wait(1).sent[-1]
    assert migrate.target_request_id == THIRD
    _, submit = draining.report("c0", Migrated(FIRST, SECOND)).sent[-1]
    assert submit.resume[0].tokens == [5]


# Failovers.


def test_a_failover_resumes_from_what_was_delivered_and_drops_the_old_attempt():
    fleet = ScriptedFleet(c0=[], c1=[])
    fleet.open()
    fleet.report("c0", Output(FIRST, 0, [5, 6]))
    _, resubmitted = fleet.report("c0", Failure(FIRST, "unlucky")).sent
    assert resubmitted.worker == "c1"
    assert resubmitted.order.request.id == SECOND
    assert resubmitted.order.resume[0].tokens == [5, 6]
    assert fleet.report("c0", Output(FIRST, 2, [1])) == NOTHING
    assert fleet.report("c1", Output(SECOND, 2, [7])) == Effects(delivered=[[7]])


def test_samples_start_together_or_not_at_all():
    fleet = ScriptedFleet(c0=[], c1=[])
    fleet.open(n=2)
    assert fleet.report("c0", Output(FIRST, 0, [5])) == NOTHING
    assert fleet.kill("c0").sent[-1].order.resume is None


@pytest.mark.parametrize("output", [Output(FIRST, 1, [6]), Output(FIRST, 0, [6], choice=1, last=True)])
def test_an_output_out_of_place_is_not_delivered(output):
    fleet = ScriptedFleet(c0=[], c1=[])
    fleet.open()
    effects = fleet.report("c0", output)
    assert effects.delivered == []
    assert effects.errors == []
    assert [(name, type(order)) for name, order in effects.sent] == [("c0", Cancel), ("c1", Submit)]


def test_a_request_that_keeps_killing_workers_is_given_up():
    fleet = ScriptedFleet(Policy(max_attempts=2), c0=[], c1=[], c2=[])
    fleet.open()
    fleet.kill("c0")
    (error,) = fleet.kill("c1").errors
    assert error.status == 500
    assert error.code == "attempts_exhausted"
    assert "c1 died" in error.message


def test_with_no_survivor_a_request_waits_and_then_gets_a_503():
    fleet = ScriptedFleet(Policy(failover_timeout_s=3), c=[])
    fleet.open()
    fleet.kill("c")
    assert fleet.wait(2) == NOTHING
    effects = fleet.wait(1)
    assert effects.error_codes == ["worker_lost"]
    assert effects.sent == []


def test_a_retry_that_is_still_delayed_records_no_placement():
    fleet = ScriptedFleet(c=[])
    fleet.open()
    last_chosen = fleet.worker("c").last_chosen
    assert fleet.report("c", Failure(FIRST, "unlucky")).submitted == []
    assert fleet.wait(RETRY_DELAY_S / 2) == NOTHING
    assert fleet.worker("c").last_chosen == last_chosen
    assert fleet.wait(RETRY_DELAY_S).submitted == [SECOND]


# Which failovers count towards --max-attempts.


def test_workers_that_die_together_and_a_drain_that_ends_badly_cost_one_attempt():
    fleet = ScriptedFleet(Policy(max_attempts=2), c0=[], c1=[], c2=[], c3=[], c4=[])
    fleet.open()
    for name in "c0", "c1", "c2":  # each is found dead when the request is sent to it
        fleet.control_plane.on_send_failed(fleet.worker(name), now=0)
    assert fleet.take_effects().sent[-1].worker == "c3"
    fleet.heartbeat("c3", drain=1)
    assert fleet.kill("c3").sent[-1].worker == "c4"


def test_a_worker_that_gives_up_on_its_proxy_costs_no_attempt():
    fleet = ScriptedFleet(Policy(max_attempts=1), c=[])
    fleet.open()
    assert fleet.end_registration("c").errors == []
    assert fleet.wait(0.25).submitted == [SECOND]


def test_a_failure_that_another_request_caused_costs_no_attempt():
    fleet = ScriptedFleet(Policy(max_attempts=1), c=[])
    fleet.open()
    failure = Failure(FIRST, "its grammar is stalled", unrelated=True)
    assert fleet.report("c", failure).submitted == [SECOND]


@pytest.mark.parametrize("lose_a_message", [ScriptedFleet.lose_a_report, ScriptedFleet.lose_an_order])
def test_lost_messages_cost_an_attempt_only_if_that_attempt_gave_no_token(lose_a_message):
    fleet = ScriptedFleet(Policy(max_attempts=1), c0=[], c1=[])
    fleet.open()
    fleet.report("c0", Output(FIRST, 0, [5]))
    assert lose_a_message(fleet, "c0").submitted == [SECOND]
    assert lose_a_message(fleet, "c1").error_codes == ["attempts_exhausted"]


@pytest.mark.parametrize("ticks_first", [False, True])
@pytest.mark.parametrize(("paused_s", "codes"), [(4.6, []), (2, ["attempts_exhausted"])])
def test_a_transfer_that_fails_in_a_long_pause_of_the_proxy_costs_no_attempt(ticks_first, paused_s, codes):
    fleet = ScriptedFleet(Policy(max_attempts=1), p=["d"], d=[])
    fleet.open()
    if ticks_first:
        fleet.pause_proxy(paused_s)
    else:
        fleet.now += paused_s
    assert fleet.report("d", Failure(FIRST, "the KV transfer failed: cancelled")).error_codes == codes


def test_a_pause_of_the_proxy_excuses_no_later_attempt():
    fleet = ScriptedFleet(Policy(max_attempts=1), c0=[], c1=[])
    fleet.open()
    fleet.pause_proxy(5)
    assert fleet.end_registration("c0").submitted == [SECOND]
    assert fleet.kill("c1").error_codes == ["attempts_exhausted"]


def test_a_pause_of_the_proxy_counts_towards_no_timeout():
    fleet = ScriptedFleet(Policy(failover_timeout_s=3, role_fallback=False), c=[], d=[])
    fleet.open()
    fleet.kill("c")
    assert fleet.wait(2) == NOTHING
    assert fleet.pause_proxy(100) == NOTHING
    assert list(fleet.control_plane.fleet.workers) == ["d"]
    assert fleet.wait(0.5) == NOTHING
    assert fleet.wait(0.5).error_codes == ["worker_lost"]


def test_a_worker_that_froze_before_the_request_came_costs_no_attempt():
    fleet = ScriptedFleet(Policy(max_attempts=1), c=[])
    fleet.now = 2
    fleet.control_plane.tick(fleet.now)
    fleet.open()
    fleet.now = 4.25
    fleet.control_plane.tick(fleet.now)
    assert fleet.control_plane.tracker.counts["failovers"] == 1
    assert fleet.take_effects().errors == []


def test_failovers_that_cost_no_attempt_are_paced_and_end_unless_tokens_come():
    fleet = ScriptedFleet(c=[])
    fleet.open()
    for _ in range(MAX_INTERRUPTIONS - 1):
        fleet.end_registration("c")
        (attempt_id,) = fleet.wait(1).submitted
    fleet.report("c", Output(attempt_id, 0, [5]))  # the count starts over
    fleet.end_registration("c")
    assert fleet.wait(0.01).submitted
    for _ in range(MAX_INTERRUPTIONS - 2):
        assert fleet.end_registration("c").errors == []
        assert fleet.wait(RETRY_DELAY_S / 2).submitted == []
        assert fleet.wait(RETRY_DELAY_S).submitted
    assert fleet.end_registration("c").error_codes == ["worker_lost"]
