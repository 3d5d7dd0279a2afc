"""The proxy's log of a worker that takes another role."""

from msgspec import structs

from tests.support.scripted_fleet import ScriptedFleet


def test_a_role_change_is_logged_once(caplog):
    fleet = ScriptedFleet(p=["d"], d=[])
    caplog.set_level("INFO", "p2pkv_proxy")
    fleet.heartbeat("d", info=structs.replace(fleet.worker("d").info, role="prefill"))
    fleet.heartbeat("d")
    assert caplog.messages.count("'d' changed its role from decode to prefill") == 1
