"""When a refusal ends a worker, and what a new proxy may take from it."""

from p2pkv.protocol.control import Heartbeat, PeerList, Rejection, WorkerInfo, WorkerStats
from p2pkv.protocol.membership import SETTLE_S, Membership, Peers, Stop

REFUSAL = Rejection("dtype differs")


def peer_list(registration, **peers):
    return PeerList(registration, 0, peers, [], timeout_s=4)


def stops(membership):
    return [event for event in membership.events if isinstance(event, Stop)]


def test_a_newcomer_exits_unless_another_proxy_takes_it_soon():
    for accepted in False, True:
        membership = Membership("w", "decode", ["wrong", "other"], drain_timeout_s=9)
        membership.hear("wrong", REFUSAL, now=0)
        assert not stops(membership)
        if accepted:
            membership.hear("other", peer_list("p/1"), now=1)
        membership.hear("wrong", REFUSAL, now=SETTLE_S + 1)
        assert bool(stops(membership)) is not accepted


def test_a_worker_that_has_served_outlasts_a_wrong_proxy():
    membership = Membership("w", "decode", ["only"], drain_timeout_s=9)
    membership.hear("only", peer_list("p/1"), now=0)
    for now in range(1, 9):
        membership.hear("only", REFUSAL, now)
    assert not (stops(membership) or membership.ready)
    membership.hear("only", peer_list("q/1"), now=9)
    assert membership.ready


def test_peers_outlast_a_new_proxys_first_rosters():
    membership = Membership("w", "decode", ["only"], drain_timeout_s=9)
    for now, each in (
        (0, peer_list("p/1", a=["h:1"])),
        (10, peer_list("q/1")),
        (11, peer_list("q/1", a=["h:1"])),
        (13, peer_list("q/1")),
    ):
        membership.hear("only", each, now)
    assert [event.addresses for event in membership.events if isinstance(event, Peers)] == [
        {"a": ["h:1"]},
        {},
    ]


def test_a_heartbeat_tells_lost_orders_from_a_silent_proxy():
    info = WorkerInfo("w", "decode", 1, "cpu", "m", {}, 9, 99, 4, 8, 20, "kv")
    membership = Membership("w", "decode", ["only"], drain_timeout_s=9)

    def told():
        ((_, beat),) = membership.heartbeats(Heartbeat(info, WorkerStats(), []))
        return beat.renounced, beat.lost_orders

    membership.hear("only", PeerList("p/1", 1, {}, [], timeout_s=4), now=0)  # counts an order that never came
    assert told() == ("p/1", True)
    membership.hear("only", peer_list("p/2"), now=1)
    membership.tick(now=6, idle=True)
    assert told() == ("p/2", False)
