"""Which links the proxy asks its workers to keep open."""

import random
from collections import Counter

import pytest

from p2pkv.cli.serve import has_standing_links
from p2pkv.protocol.control import LinkStatus, WorkerStats
from p2pkv.protocol.errors import SetupError
from p2pkv_proxy.core.links import KEEP_S, OPEN_TIMEOUT_S
from p2pkv_proxy.core.policy import Policy
from tests.support.scripted_fleet import ScriptedFleet


def names(num_prefill, num_decode):
    return [f"p{number}" for number in range(num_prefill)] + [f"d{number}" for number in range(num_decode)]


def fleet_of(worker_names, policy=None):
    """A fleet whose standing links are open."""
    fleet = ScriptedFleet(policy, **dict.fromkeys(worker_names, ()))
    fleet.open_asked_links()
    return fleet


def asked_links(fleet):
    fleet.wait(0)
    return {(name, peer) for name in fleet.control_plane.fleet.workers for peer in fleet.receivers[name]}


def handoff_links(fleet):
    return {link for link in asked_links(fleet) if link[0].startswith("p")}


# Standing links.


@pytest.mark.parametrize("sizes", [(1, 1), (1, 5), (5, 1), (4, 4), (3, 8), (16, 5)])
def test_each_worker_has_a_standing_pair_in_both_directions_whatever_the_order_of_joining(sizes):
    workers = names(*sizes)
    fleet = fleet_of([*workers, "c"])
    pairs = handoff_links(fleet)
    assert len(pairs) == max(sizes)
    assert asked_links(fleet) == pairs | {(decode, prefill) for prefill, decode in pairs}
    degrees = Counter(name for each in pairs for name in each)
    assert degrees.keys() == set(workers)
    assert max(degrees.values()) == -(-max(sizes) // min(sizes))
    random.Random(0).shuffle(workers)
    assert handoff_links(fleet_of(workers)) == pairs


def test_a_worker_that_leaves_disturbs_few_others():
    workers = names(16, 16)
    before = handoff_links(fleet_of(workers))
    num_opened = [len(handoff_links(fleet_of(set(workers) - {gone})) - before) for gone in workers]
    assert sum(num_opened) / len(workers) < 3


@pytest.mark.parametrize(
    ("large", "options"), [("max_model_len", {"max_tokens": 100}), ("max_num_seqs", {"n": 100})]
)
@pytest.mark.parametrize("large_decode", ["d0", "d1", "d2"])
def test_a_request_that_only_the_largest_workers_can_hold_finds_them_linked(large, options, large_decode):
    fleet = ScriptedFleet()
    for name in names(3, 3):
        fleet.join(name, **{large: 500 if name in ("p0", large_decode) else 50})
    fleet.open_asked_links()
    assert len(handoff_links(fleet)) == 3
    assert fleet.open([1] * 60, **options) == ["p0", large_decode]


@pytest.mark.parametrize(("state", "after_s"), [("failed", 0.25), ("opening", OPEN_TIMEOUT_S + 1)])
def test_a_pair_that_cannot_be_linked_is_replaced_until_it_heals(state, after_s):
    fleet = fleet_of(names(2, 2))
    pairs = handoff_links(fleet)
    (partner,) = fleet.receivers["p0"]
    fleet.heartbeat("p0", links=[LinkStatus(partner, state, "")])
    fleet.wait(0)
    fleet.wait(after_s)
    assert len(handoff_links(fleet)) == 4
    fleet.open_asked_links()
    assert handoff_links(fleet) == pairs


def test_the_only_pair_is_tried_again():
    fleet = fleet_of(names(1, 1))
    fleet.heartbeat("p0", links=[LinkStatus("d0", "failed", "")])
    assert handoff_links(fleet) == {("p0", "d0")}


def test_a_draining_worker_links_to_its_migration_targets_and_its_partner_gets_another():
    fleet = fleet_of([*names(2, 2), "c"])
    fleet.heartbeat("d0", drain=1)
    assert handoff_links(fleet) == {("p0", "d1"), ("p1", "d1")}
    assert fleet.receivers["d0"] == ["c", "d1"]


def test_serve_waits_for_standing_links_and_stops_only_for_a_failed_handoff_link():
    fleet = ScriptedFleet(p=[], d=[])

    def readiness():
        return [has_standing_links(status.describe()) for status in fleet.control_plane.statuses()]

    assert readiness() == [False, False]
    fleet.heartbeat("p", links=[LinkStatus("d", "open", "")])
    fleet.heartbeat("d", links=[LinkStatus("p", "opening", "")])
    assert readiness() == [True, False]
    fleet.heartbeat("d", links=[LinkStatus("p", "failed", "a firewall")])
    assert readiness() == [True, True]
    fleet.heartbeat("p", links=[LinkStatus("d", "failed", "a firewall")])
    with pytest.raises(SetupError, match="no transport works to d: a firewall"):
        readiness()


# Wanted links.


@pytest.mark.parametrize("routing", ["load", "round-robin"])
@pytest.mark.parametrize("sizes", [(4, 4), (3, 2), (2, 5)])
def test_even_load_spreads_evenly_once_the_wanted_links_are_open(routing, sizes):
    fleet = fleet_of(names(*sizes), Policy(routing))
    chosen = Counter()
    for _ in range(60):
        chosen.update(fleet.open([1] * 50))
        fleet.open_asked_links()
    for name in names(*sizes):
        assert chosen[name] == pytest.approx(60 / sizes[name.startswith("d")], abs=1)


def test_a_better_pair_is_asked_for_at_once_and_kept_while_it_is_used():
    fleet = fleet_of(names(2, 2))
    standing = asked_links(fleet)
    (partner,) = fleet.receivers["p0"]
    (other,) = fleet.receivers["p1"]
    fleet.heartbeat("p1", stats=WorkerStats(queued_prompt_tokens=9000))
    fleet.heartbeat(partner, stats=WorkerStats(sequences=30))
    assert fleet.open() == ["p0", partner]
    assert other in fleet.receivers["p0"]
    assert "p0" in fleet.receivers[other]
    fleet.open_asked_links()
    fleet.wait(KEEP_S - 1)
    assert fleet.open() == ["p0", other]
    fleet.wait(KEEP_S - 1)
    assert asked_links(fleet) == standing | {("p0", other), (other, "p0")}
    fleet.wait(1)
    assert asked_links(fleet) == standing


@pytest.mark.parametrize("opened_by_another_proxy", [0, 10])
def test_wanted_links_stop_at_thirty_for_a_worker(opened_by_another_proxy):
    fleet = ScriptedFleet(**{f"c{number}": [] for number in range(50)})
    foreign = [LinkStatus(f"c{49 - number}", "open", "") for number in range(opened_by_another_proxy)]
    fleet.heartbeat("c0", links=foreign, stats=WorkerStats(queued_prompt_tokens=1 << 20))
    fleet.wait(0)
    prompt = list(range(17))
    fleet.store("c0", prompt)
    for _ in range(39):  # they spread over the others, which would all like to pull from c0
        fleet.open(prompt)
    assert len({*fleet.receivers["c0"], *(link.peer for link in foreign)}) == 30


def test_standing_links_have_no_limit():
    assert len(asked_links(fleet_of(names(1, 40)))) == 80
