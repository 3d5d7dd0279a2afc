"""Handoffs, migrations and failovers at the proxy, one message at a time."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import pytest
from msgspec import structs

from p2pkv.protocol.control import (
    Cancel,
    Heartbeat,
    LinkStatus,
    Migrate,
    Order,
    PeerList,
    Report,
    Submit,
    WorkerInfo,
    WorkerStats,
)
from p2pkv.protocol.requests import Failure, Migrated, Output, Request
from p2pkv_proxy.core.control_plane import ControlPlane
from p2pkv_proxy.core.outbox import Deliver, Fail
from p2pkv_proxy.core.policy import Policy
from p2pkv_proxy.core.tracker import MAX_INTERRUPTIONS, RETRY_DELAY_S

ROLE_BY_INITIAL = {"p": "prefill", "d": "decode", "c": "colocated"}
# The ids of the first request's attempts.
FIRST = "x/r0.1"
SECOND = "x/r0.2"
THIRD = "x/r0.3"


class Sent(NamedTuple):
    worker: str
    order: Order


@dataclass
class Effects:
    """What the control plane did in answer to an event, apart from sending peer lists."""

    sent: list = field(default_factory=list)
    delivered: list = field(default_factory=list)  # the tokens of each output
    errors: list = field(default_factory=list)

    @property
    def submitted(self):
        """The ids of the attempts that were begun."""
        return [order.request.id for _, order in self.sent if isinstance(order, Submit)]

    @property
    def error_codes(self):
        return [error.code for error in self.errors]


NOTHING = Effects()


class ScriptedFleet:
    """A real control plane, whose workers and clock the test plays.

    Each keyword names a worker, and lists the peers that it has a link to. Its initial gives its role.
    """

    def __init__(self, policy=None, **peers_by_worker):
        self.control_plane = ControlPlane("x", {}, policy or Policy())
        self.now = 0
        self._num_opened = 0
        for name, peers in peers_by_worker.items():
            info = WorkerInfo(
                id=name,
                role=ROLE_BY_INITIAL[name[0]],
                pid=1,
                device="cpu",
                metrics_address="m",
                identity={},
                vocab_size=9,
                max_model_len=9999,
                max_num_seqs=64,
                block_size=8,
                blocks_total=2000,
                kv_address="kv",
            )
            links = [LinkStatus(peer, "open", "") for peer in peers]
            self.control_plane.heartbeat(Heartbeat(info, WorkerStats(), links), self.now)

    def worker(self, name):
        return self.control_plane.fleet.workers[name]

    def heartbeat(self, name, **changes):
        worker = self.worker(name)
        self.control_plane.heartbeat(
            structs.replace(worker.heartbeat, reports=worker.num_reports, **changes), self.now
        )

    def open(self, prompt=(1,), **options):
        """Open a request, and return the workers that it is sent to."""
        request = Request(f"r{self._num_opened}", list(prompt), max_tokens=9, **options)
        self._num_opened += 1
        self.take_effects()
        self.control_plane.tracker.open(request, self.control_plane.router.choose(request, self.now))
        return [sent.worker for sent in self.take_effects().sent]

    def report(self, name, item):
        report = Report(
            worker=name,
            number=self.worker(name).num_reports,
            outputs=[item] if isinstance(item, Output) else [],
            failures=[item] if isinstance(item, Failure) else [],
            migrated=[item] if isinstance(item, Migrated) else [],
        )
        self.control_plane.report(report, self.now)
        return self.take_effects()

    def kill(self, name):
        self.control_plane.lose_worker(self.worker(name), "died", self.now)
        return self.take_effects()

    def end_registration(self, name, lost_orders=False):
        """The worker says that it has dropped the proxy's requests."""
        self.heartbeat(name, ended_registration=self.worker(name).registration, lost_orders=lost_orders)
        return self.take_effects()

    def lose_a_report(self, name):
        self.control_plane.report(Report(name, self.worker(name).num_reports + 1, [], [], []), self.now)
        return self.take_effects()

    def lose_an_order(self, name):
        return self.end_registration(name, lost_orders=True)

    def pause_proxy(self, seconds):
        """The proxy does not run for a while, and then ticks before it has read any message."""
        self.now += seconds
        self.control_plane.discount_pause(seconds, self.now)
        self.control_plane.tick(self.now)
        return self.take_effects()

    def wait(self, seconds):
        """Time passes, every worker sends a heartbeat, and the proxy ticks."""
        self.now += seconds
        for name in list(self.control_plane.fleet.workers):
            self.heartbeat(name)
        self.control_plane.tick(self.now)
        return self.take_effects()

    def take_effects(self):
        effects = Effects()
        while actions := self.control_plane.take_actions():
            for action in actions:
                if isinstance(action, Deliver):
                    effects.delivered.append(action.output.tokens)
                elif isinstance(action, Fail):
                    effects.errors.append(action.error)
                elif not isinstance(action.message, PeerList):
                    effects.sent.append(Sent(action.worker.id, action.message))
        return effects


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


def test_a_prompt_follows_its_prefix_until_that_workers_queue_is_longer():
    fleet = ScriptedFleet(p0=["d"], p1=["d"], d=[])
    prefix = [1] * 640
    assert fleet.open(prefix) == ["p0", "d"]
    fleet.report("p0", Output(FIRST, 0, [5]))
    assert fleet.open(prefix + [2] * 50) == ["p0", "d"]
    assert fleet.open(prefix + [2] * 50) == ["p1", "d"]


def test_a_salt_hides_a_prefix_from_the_router():
    fleet = ScriptedFleet(p0=["d"], p1=["d"], d=[])
    fleet.open([1] * 640)
    fleet.report("p0", Output(FIRST, 0, [5]))
    assert fleet.open([1] * 640, cache_salt="other") == ["p1", "d"]


def test_only_short_prompts_stay_on_decode_and_they_are_counted():
    fleet = ScriptedFleet(Policy(local_prefill_tokens=3), p=["d"], d=[])
    assert fleet.open([1] * 3) == ["d"]
    assert fleet.open([1] * 4) == ["p", "d"]
    assert fleet.control_plane.tracker.counts["local_prefills"] == 1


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
    fleet = ScriptedFleet(Policy(failover_timeout_s=3), c=[], d=[])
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
