"""When a rejection stops a worker, what a worker keeps when a proxy restarts, and who sets its role."""

import pytest
from msgspec import structs

from p2pkv.protocol.control import (
    ChangeRole,
    Drain,
    Heartbeat,
    PeerList,
    Rejection,
    Unpin,
    WorkerInfo,
    WorkerStats,
)
from p2pkv.protocol.membership import DISCOVERY_S, Membership, Peers, Stop

REJECTION = Rejection("dtype differs")


def make_membership(*proxies):
    return Membership("w", "decode", list(proxies), drain_timeout_s=9)


def peer_list(registration, num_orders=0, **peers):
    return PeerList(registration, num_orders, peers, [], timeout_s=4)


def has_stopped(membership):
    return any(isinstance(event, Stop) for event in membership.events)


@pytest.mark.parametrize("is_accepted", [False, True])
def test_a_new_worker_that_is_rejected_exits_unless_another_proxy_accepts_it_soon(is_accepted):
    membership = make_membership("wrong", "other")
    membership.on_message("wrong", REJECTION, now=0)
    assert not has_stopped(membership)
    if is_accepted:
        membership.on_message("other", peer_list("p/1"), now=1)
    membership.on_message("wrong", REJECTION, now=DISCOVERY_S + 1)
    assert has_stopped(membership) is not is_accepted


def test_a_worker_that_has_been_registered_outlasts_a_proxy_that_rejects_it():
    membership = make_membership("only")
    membership.on_message("only", peer_list("p/1"), now=0)
    for now in range(1, 9):
        membership.on_message("only", REJECTION, now)
    assert not has_stopped(membership)
    assert not membership.ready
    membership.on_message("only", peer_list("q/1"), now=9)
    assert membership.ready


def test_a_peer_is_kept_while_a_new_proxy_may_not_know_it_yet():
    membership = make_membership("only")
    membership.on_message("only", peer_list("p/1", a=["h:1"]), now=0)
    membership.on_message("only", peer_list("q/1"), now=10)
    membership.on_message("only", peer_list("q/1", a=["h:1"]), now=11)
    membership.on_message("only", peer_list("q/1"), now=13)
    changes = [event.addresses for event in membership.events if isinstance(event, Peers)]
    assert changes == [{"a": ["h:1"]}, {}]


def test_a_heartbeat_tells_lost_orders_from_a_silent_proxy():
    info = WorkerInfo("w", "decode", 1, "cpu", "m", {}, 9, 99, 4, 8, 20, "kv")
    membership = make_membership("only")

    def next_heartbeat():
        heartbeats = dict(membership.heartbeats(Heartbeat(info, WorkerStats(), [])))
        assert list(heartbeats) == ["only"]
        return heartbeats["only"]

    membership.on_message("only", peer_list("p/1", num_orders=1), now=0)  # that order never came
    assert next_heartbeat().ended_registration == "p/1"
    assert next_heartbeat().lost_orders
    membership.on_message("only", peer_list("p/2"), now=1)
    membership.tick(now=6, idle=True)
    assert next_heartbeat().ended_registration == "p/2"
    assert not next_heartbeat().lost_orders


def registered_with_two_balancers():
    """Each proxy's address is its id."""
    membership = make_membership("a", "b")
    for proxy in "ba":
        membership.on_message(proxy, structs.replace(peer_list(f"{proxy}/1"), balances=True), now=0)
    return membership


def test_only_one_proxy_may_change_the_role_until_its_lease_expires():
    membership = registered_with_two_balancers()
    membership.on_message("b", ChangeRole("prefill", 0, ""), now=3)
    assert membership.role == "decode"
    membership.tick(now=5, idle=True)  # `a` has been silent for too long
    membership.on_message("a", ChangeRole("colocated", 0, ""), now=5)
    membership.on_message("b", ChangeRole("prefill", 0, ""), now=5)
    assert membership.role == "prefill"


def test_an_order_that_was_decided_before_the_last_change_is_refused():
    membership = registered_with_two_balancers()
    membership.on_message("a", ChangeRole("prefill", 0, ""), now=1)
    membership.on_message("a", ChangeRole("colocated", 0, ""), now=1)
    assert membership.role == "prefill"


def test_no_balancer_overrides_an_operators_role_or_drain():
    membership = registered_with_two_balancers()
    membership.on_message("b", Drain("decode"), now=1)
    membership.on_message("a", ChangeRole("prefill", 0, ""), now=1)
    assert membership.role == "decode"
    membership.on_message("b", Unpin(), now=1)
    membership.on_message("a", ChangeRole("prefill", 0, ""), now=1)
    membership.on_message("b", Drain(), now=1)
    membership.on_message("a", ChangeRole("colocated", 1, ""), now=1)
    assert membership.role == "prefill"
