"""Routing, and outputs that reach the proxy in any order."""

from collections import Counter

import pytest

from p2pkv.protocol.control import Cancel, Heartbeat, LinkStatus, Report, WorkerInfo, WorkerStats
from p2pkv.protocol.requests import Output, Request
from p2pkv_proxy.core.fleet import Fleet
from p2pkv_proxy.core.ledger import Fail, Ledger, Send
from p2pkv_proxy.core.routing import choose, routes


def fleet_of(**workers):
    """Each worker's role is in its first letter, and its value lists the peers it has an open link to."""
    fleet = Fleet("proxy", {}, timeout_s=4)
    for name, peers in workers.items():
        role = {"p": "prefill", "d": "decode", "c": "colocated"}[name[0]]
        sizes = {"vocab_size": 9, "max_model_len": 99, "max_num_seqs": 9, "block_size": 8, "blocks_total": 9}
        info = WorkerInfo(id=name, role=role, pid=1, device="cpu", metrics_address="m", identity={}, **sizes)
        links = [LinkStatus(peer=peer, state="open", reason="") for peer in peers]
        fleet.heartbeat(Heartbeat(info=info, stats=WorkerStats(), links=links), now=0)
    return fleet


def opened(fleet, count=1):
    ledger = Ledger()
    for number in range(count):
        ledger.open(Request(id=f"r{number}", prompt=[1], max_tokens=3), choose(routes(fleet), 1, 3))
    return ledger


def report(ledger, worker, position, tokens, finish_reason=None):
    ledger.actions = []
    output = Output(
        request="r0", position=position, tokens=tokens, finish_reason=finish_reason, last=bool(finish_reason)
    )
    ledger.report(Report(worker=worker, outputs=[output], failures=[]))
    return ledger.actions


def test_load_spreads_over_open_links_only():
    ledger = opened(fleet_of(p0=["d0", "d1"], p1=["d0", "d1"], p2=[], d0=[], d1=[], d2=[], c0=[]), count=12)
    assert Counter(send.worker.info.id for send in ledger.actions) == {
        "p0": 4,
        "p1": 4,
        "d0": 4,
        "d1": 4,
        "c0": 4,
    }


@pytest.mark.parametrize("order", [("p", "d"), ("d", "p")])
def test_the_first_token_is_delivered_once_whichever_copy_comes_first(order):
    ledger = opened(fleet_of(p=["d"], d=[]))
    assert [[output.tokens for output in report(ledger, worker, 0, [5])] for worker in order] == [[[5]], []]
    assert report(ledger, "d", 0, [5, 6])[0].tokens == [6]


def test_a_first_token_that_ends_the_request_releases_both_workers():
    _, *sends = report(opened(fleet_of(p=["d"], d=[])), "p", 0, [2], "stop")
    assert [(send.worker.info.id, send.message) for send in sends] == [
        (name, Cancel(request="r0")) for name in "pd"
    ]


def test_a_gap_fails_the_request():
    actions = report(opened(fleet_of(p=["d"], d=[])), "d", 1, [6])
    assert [type(action) for action in actions] == [Fail, Send, Send]
