"""Routing, failover and moves at the proxy, one message at a time."""

from collections import Counter

import pytest
from msgspec import structs

from p2pkv.protocol.control import (
    Cancel,
    Heartbeat,
    LinkStatus,
    Migrate,
    PeerList,
    Report,
    Submit,
    WorkerInfo,
    WorkerStats,
)
from p2pkv.protocol.requests import Failure, Migrated, Output, Request
from p2pkv_proxy.core.hub import Hub
from p2pkv_proxy.core.policy import Policy
from p2pkv_proxy.core.tracker import MAX_INTERRUPTIONS, PAUSE_S, Deliver, Fail, Send

ROLES = {"p": "prefill", "d": "decode", "c": "colocated"}


class Desk:
    """A hub, and workers whose role is their first letter. Their values list the peers that they reach."""

    def __init__(self, policy=Policy(), **workers):  # noqa: B008
        self.hub, self.now, self._opened = Hub("x", {}, policy), 0, 0
        for name, peers in workers.items():
            info = WorkerInfo(name, ROLES[name[0]], 1, "cpu", "m", {}, 9, 9999, 64, 8, 2000, "kv")
            self.hub.heartbeat(
                Heartbeat(info, WorkerStats(), [LinkStatus(peer, "open", "") for peer in peers]), 0
            )

    def beat(self, name, **changes):
        worker = self.hub.fleet.workers[name]
        self.hub.heartbeat(structs.replace(worker.beat, reports=worker.reports, **changes), self.now)

    def open(self, prompt=(1,), **options):
        """The workers that it goes to."""
        request = Request(f"r{self._opened}", list(prompt), max_tokens=9, **options)
        self._opened += 1
        self.taken()
        self.hub.tracker.open(request, self.hub.router.choose(request, self.now))
        return [name for name, _ in self.taken()]

    def report(self, name, *news):
        kinds = ([each for each in news if isinstance(each, kind)] for kind in (Output, Failure, Migrated))
        self.hub.report(Report(name, self.hub.fleet.workers[name].reports, *kinds), self.now)
        return self.taken()

    def kill(self, name):
        self.hub.lose(self.hub.fleet.workers[name], "died", self.now)
        return self.taken()

    def drop(self, name, lost_orders=False):
        """The worker says that it has dropped the proxy's requests."""
        self.beat(name, renounced=self.hub.fleet.workers[name].registration, lost_orders=lost_orders)
        return self.taken()

    def pause(self, seconds):
        """The proxy does not run. Nothing has been read when it next ticks."""
        self.now += seconds
        self.hub.discount(seconds, self.now)
        self.hub.tick(self.now)
        return self.taken()

    def wait(self, seconds):
        self.now += seconds
        for name in list(self.hub.fleet.workers):
            self.beat(name)
        self.hub.tick(self.now)
        return self.taken()

    def taken(self):
        """Orders with their worker, delivered tokens, and errors."""
        actions = self.hub.tracker.take_actions() + self.hub.tracker.take_actions()
        plain = {
            Send: lambda send: (send.worker.id, send.message),
            Deliver: lambda deliver: deliver.output.tokens,
            Fail: lambda fail: fail.error,
        }
        return [
            plain[type(each)](each)
            for each in actions
            if not isinstance(getattr(each, "message", 0), PeerList)
        ]


@pytest.mark.parametrize("routing", ["load", "round-robin"])
def test_load_spreads_over_open_links_only(routing):
    desk = Desk(Policy(routing), p0=["d0", "d1"], p1=["d0", "d1"], p2=[], d0=[], d1=[], d2=[], c0=[])
    assert Counter(name for _ in range(12) for name in desk.open()) == dict.fromkeys(
        ["p0", "p1", "d0", "d1", "c0"], 4
    )


@pytest.mark.parametrize(
    ("busy", "stats", "route"),
    [("p0", {"queued_prompt_tokens": 5000}, ["p1", "d0"]), ("d0", {"blocks_in_use": 1500}, ["p0", "d1"])],
)
def test_another_proxys_load_counts_unless_the_policy_is_round_robin(busy, stats, route):
    for routing, expected in ("load", route), ("round-robin", ["p0", "d0"]):
        desk = Desk(Policy(routing), p0=["d0", "d1"], p1=["d0", "d1"], d0=[], d1=[])
        desk.beat(busy, stats=WorkerStats(**stats))
        assert desk.open() == expected


def test_a_prompt_follows_its_prefix_until_that_workers_queue_is_longer():
    desk, shared = Desk(p0=["d"], p1=["d"], d=[]), [1] * 640
    assert desk.open(shared) == ["p0", "d"]
    desk.report("p0", Output("x/r0.1", 0, [5]))
    assert [desk.open(shared + [2] * 50)[0] for _ in range(2)] == ["p0", "p1"]


def test_a_salt_hides_a_prefix_from_the_router():
    desk = Desk(p0=["d"], p1=["d"], d=[])
    desk.open([1] * 640)
    desk.report("p0", Output("x/r0.1", 0, [5]))
    assert desk.open([1] * 640, cache_salt="other") == ["p1", "d"]


def test_only_short_prompts_stay_on_decode_and_they_are_counted():
    desk = Desk(Policy(local_prefill_tokens=3), p=["d"], d=[])
    assert [desk.open([1] * length) for length in (3, 4)] == [["d"], ["p", "d"]]
    assert desk.hub.tracker.counts["local_prefills"] == 1


@pytest.mark.parametrize("order", [("p", "d"), ("d", "p")])
def test_the_first_token_is_delivered_once_whichever_copy_comes_first(order):
    (desk := Desk(p=["d"], d=[])).open()
    assert [desk.report(worker, Output("x/r0.1", 0, [5])) for worker in order] == [[[5]], []]
    assert desk.report("d", Output("x/r0.1", 0, [5, 6])) == [[6]]


def test_a_first_token_that_ends_the_request_releases_both_workers():
    (desk := Desk(p=["d"], d=[])).open()
    ending = Output("x/r0.1", 0, [2], finish_reason="stop", last=True)
    assert desk.report("p", ending) == [[2], ("p", Cancel("x/r0.1")), ("d", Cancel("x/r0.1"))]


def test_a_failover_resumes_from_what_was_delivered_and_drops_the_old_attempt():
    (desk := Desk(c0=[], c1=[])).open()
    desk.report("c0", Output("x/r0.1", 0, [5, 6]))
    _, (worker, submit) = desk.report("c0", Failure("x/r0.1", "unlucky"))
    assert (worker, submit.request.id, submit.resume[0].tokens) == ("c1", "x/r0.2", [5, 6])
    assert desk.report("c0", Output("x/r0.1", 2, [1])) == []
    assert desk.report("c1", Output("x/r0.2", 2, [7])) == [[7]]


def test_samples_start_together_or_not_at_all():
    (desk := Desk(c0=[], c1=[])).open(n=2)
    assert desk.report("c0", Output("x/r0.1", 0, [5])) == []
    assert desk.kill("c0")[-1][1].resume is None


@pytest.mark.parametrize("output", [Output("x/r0.1", 1, [6]), Output("x/r0.1", 0, [6], choice=1, last=True)])
def test_an_output_out_of_place_is_not_delivered(output):
    (desk := Desk(c0=[], c1=[])).open()
    assert [(name, type(order)) for name, order in desk.report("c0", output)] == [
        ("c0", Cancel),
        ("c1", Submit),
    ]


def test_a_request_that_keeps_killing_workers_is_given_up():
    desk = Desk(Policy(max_attempts=2), c0=[], c1=[], c2=[])
    desk.open()
    desk.kill("c0")
    error = desk.kill("c1")[-1]
    assert (error.status, error.code) == (500, "attempts_exhausted") and "c1 died" in error.message


def test_with_no_survivor_a_request_waits_and_then_gets_a_503():
    (desk := Desk(Policy(failover_timeout_s=3), c=[])).open()
    desk.kill("c")
    assert desk.wait(2) == []
    assert [error.code for error in desk.wait(1)] == ["worker_lost"]


def test_a_move_that_fails_leaves_the_request_where_it_was():
    (desk := Desk(c0=["c1"], c1=[])).open()
    desk.report("c0", Output("x/r0.1", 0, [5]))
    desk.beat("c0", drain=1)
    assert desk.wait(0.25)[-1] == ("c0", Migrate("x/r0.1", "x/r0.2", "c1", [1], 9))
    desk.report("c0", Failure("x/r0.2", "no room"))
    assert desk.report("c1", Output("x/r0.2", 1, [1])) == []
    assert desk.report("c0", Output("x/r0.1", 1, [6])) == [[6]]
    assert desk.hub.tracker.counts["failovers"] == 0


def test_a_late_word_of_a_move_that_was_called_off_does_not_pass_for_the_next():
    (desk := Desk(c0=["c1"], c1=[])).open()
    desk.report("c0", Output("x/r0.1", 0, [5]))
    desk.beat("c0", drain=1)
    desk.wait(0.25)
    desk.report("c1", Failure("x/r0.2", "the handoff is damaged"))
    assert desk.wait(1)[-1][1].attempt == "x/r0.3"
    assert desk.report("c0", Migrated("x/r0.1", "x/r0.2"))[-1][1].resume[0].tokens == [5]


def test_workers_that_die_together_and_a_drain_that_ends_badly_cost_one_attempt():
    desk = Desk(Policy(max_attempts=2), c0=[], c1=[], c2=[], c3=[], c4=[])
    desk.open()
    for name in "c0", "c1", "c2":  # each is found dead when the request is sent to it
        desk.hub.disconnected(desk.hub.fleet.workers[name], now=0)
    assert desk.taken()[-1][0] == "c3"
    desk.beat("c3", drain=1)
    assert desk.kill("c3")[-1][0] == "c4"


def errors(taken):
    return [each.code for each in taken if isinstance(each, Exception)]


def submitted(taken):
    """The ids of the attempts that were begun."""
    orders = (each[1] for each in taken if isinstance(each, tuple))
    return [order.request.id for order in orders if isinstance(order, Submit)]


def lose_a_report(desk, name):
    desk.hub.report(Report(name, desk.hub.fleet.workers[name].reports + 1, [], [], []), desk.now)
    return desk.taken()


def lose_an_order(desk, name):
    return desk.drop(name, lost_orders=True)


def test_a_worker_that_gives_up_on_its_proxy_costs_no_attempt():
    (desk := Desk(Policy(max_attempts=1), c=[])).open()
    assert errors(desk.drop("c")) == []
    assert submitted(desk.wait(0.25)) == ["x/r0.2"]


def test_a_failure_that_another_request_caused_costs_no_attempt():
    desk = Desk(Policy(max_attempts=1), c=[])
    desk.open()
    assert submitted(desk.report("c", Failure("x/r0.1", "its grammar is stalled", unrelated=True))) == [
        "x/r0.2"
    ]


@pytest.mark.parametrize("lose", [lose_a_report, lose_an_order])
def test_lost_messages_cost_an_attempt_only_if_that_attempt_gave_no_token(lose):
    (desk := Desk(Policy(max_attempts=1), c0=[], c1=[])).open()
    desk.report("c0", Output("x/r0.1", 0, [5]))
    assert submitted(lose(desk, "c0")) == ["x/r0.2"]
    assert errors(lose(desk, "c1")) == ["attempts_exhausted"]


@pytest.mark.parametrize("ticks_first", [False, True])
@pytest.mark.parametrize(("paused_s", "codes"), [(4.6, []), (2, ["attempts_exhausted"])])
def test_a_transfer_that_fails_in_a_long_pause_of_the_proxy_costs_no_attempt(ticks_first, paused_s, codes):
    (desk := Desk(Policy(max_attempts=1), p=["d"], d=[])).open()
    if ticks_first:
        desk.pause(paused_s)
    else:
        desk.now += paused_s
    assert errors(desk.report("d", Failure("x/r0.1", "the KV transfer failed: cancelled"))) == codes


def test_a_pause_of_the_proxy_excuses_no_later_attempt():
    (desk := Desk(Policy(max_attempts=1), c0=[], c1=[])).open()
    desk.pause(5)
    assert submitted(desk.drop("c0")) == ["x/r0.2"]
    assert errors(desk.kill("c1")) == ["attempts_exhausted"]


def test_a_pause_of_the_proxy_counts_towards_no_timeout():
    (desk := Desk(Policy(failover_timeout_s=3), c=[], d=[])).open()
    desk.kill("c")
    assert desk.wait(2) == desk.pause(100) == []
    assert list(desk.hub.fleet.workers) == ["d"]
    assert desk.wait(0.5) == []
    assert errors(desk.wait(0.5)) == ["worker_lost"]


def test_a_worker_that_froze_before_the_request_came_costs_no_attempt():
    desk = Desk(Policy(max_attempts=1), c=[])
    desk.now = 2
    desk.hub.tick(desk.now)
    desk.open()
    desk.now = 4.25
    desk.hub.tick(desk.now)
    assert desk.hub.tracker.counts["failovers"] == 1
    assert errors(desk.taken()) == []


def test_failovers_that_cost_no_attempt_are_paced_and_end_unless_tokens_come():
    (desk := Desk(c=[])).open()
    for _ in range(MAX_INTERRUPTIONS - 1):
        desk.drop("c")
        (attempt,) = submitted(desk.wait(1))
    desk.report("c", Output(attempt, 0, [5]))  # the count starts over
    desk.drop("c")
    assert submitted(desk.wait(0.01))
    for _ in range(MAX_INTERRUPTIONS - 2):
        assert errors(desk.drop("c")) == []
        assert submitted(desk.wait(PAUSE_S / 2)) == []
        assert submitted(desk.wait(PAUSE_S))
    assert errors(desk.drop("c")) == ["worker_lost"]
