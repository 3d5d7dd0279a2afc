"""A fleet that has been ready serves on without a role, or without any link."""

import pytest

from p2pkv.cli.operate import last_of_role_warning
from p2pkv.protocol.control import LinkStatus, Migrate
from p2pkv.protocol.requests import Output
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.core.policy import Policy
from tests.support.scripted_fleet import FIRST, SECOND, ScriptedFleet


def ready_fleet(policy=None, **peers_by_worker):
    fleet = ScriptedFleet(policy, **peers_by_worker or {"p": ["d"], "d": ["p"]})
    fleet.wait(0.25)
    return fleet


@pytest.mark.parametrize(("lost", "survivor"), ["pd", "dp"])
def test_the_survivor_does_both_phases_until_the_role_is_back(lost, survivor):
    fleet = ready_fleet()
    fleet.open()
    assert fleet.kill(lost).submitted == [SECOND]
    assert fleet.open() == [survivor]
    assert fleet.control_plane.status().in_role_fallback
    assert fleet.control_plane.counts()["fallback_requests"] == 2
    fleet.join(lost, [survivor])
    assert fleet.open() == ["p", "d"]
    assert not fleet.control_plane.status().in_role_fallback


def test_without_a_link_both_workers_take_requests():
    fleet = ready_fleet()
    fleet.heartbeat("p", links=[LinkStatus("d", "failed", "no route")])
    assert sorted(fleet.open() + fleet.open()) == ["d", "p"]


def test_a_decode_worker_is_not_left_idle_beside_a_colocated_one():
    fleet = ready_fleet(p=["d"], d=[], c=[])
    fleet.kill("p")
    assert sorted(fleet.open() + fleet.open()) == ["c", "d"]


def test_a_new_proxy_learns_from_the_workers_that_the_fleet_was_ready():
    fleet = ScriptedFleet(d=[])
    with pytest.raises(ApiError, match="no prefill worker"):
        fleet.open()
    fleet.heartbeat("d", was_in_ready_fleet=True)
    assert fleet.open() == ["d"]


def test_the_flag_keeps_the_503():
    fleet = ready_fleet(Policy(role_fallback=False))
    fleet.kill("p")
    with pytest.raises(ApiError, match="no prefill worker"):
        fleet.open()


def test_the_last_decode_workers_streams_migrate_to_a_prefill_worker():
    fleet = ready_fleet()
    fleet.open()
    fleet.report("d", Output(FIRST, 0, [3]))
    fleet.heartbeat("d", drain=1)
    assert [order.target for _, order in fleet.wait(0.25).sent if isinstance(order, Migrate)] == ["p"]


def test_streams_leave_a_prefill_worker_once_a_decode_worker_is_back():
    fleet = ready_fleet()
    fleet.kill("d")
    fleet.open()
    fleet.report("p", Output(FIRST, 0, [3]))
    assert not fleet.wait(0.25).sent
    fleet.join("d")
    assert [order.target for _, order in fleet.wait(0.25).sent if isinstance(order, Migrate)] == ["d"]


@pytest.mark.parametrize(
    ("workers", "new_role", "has_fallback", "consequence"),
    [
        ("p d", None, True, "will do both phases"),
        ("p d", "decode", False, "will get a 503"),
        ("p d c", None, False, "only the colocated"),
        ("p", None, True, "will get a 503"),
        ("p p2 d", None, True, None),
        ("p d", "prefill", True, None),
        ("p", "colocated", True, None),
    ],
)
def test_an_operator_is_warned_before_taking_a_roles_last_worker(
    workers, new_role, has_fallback, consequence
):
    fleet = ScriptedFleet(Policy(role_fallback=has_fallback), **dict.fromkeys(workers.split(), ()))
    warning = last_of_role_warning(fleet.control_plane.status(), "p", new_role)
    assert consequence in warning if consequence else warning is None
