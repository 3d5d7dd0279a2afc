"""What a worker's engine adds to the library: links on demand, notices, and pools in host memory."""

import logging
import queue
import threading
import time

import pytest
import torch

from p2pkv.transfer import PagedPool, Span, TransferEngine, TransferError, link_selector
from p2pkv.transfer.channel.peer_channel import MAX_NOTE_BYTES
from p2pkv.transfer.link import ReceiveLink
from p2pkv.transfer.link_selector import LinkSelector
from p2pkv.transfer.runtime import TICK_S
from p2pkv.transfer.state.receiver import is_checksum_error
from p2pkv.transfer.transports import tcp
from p2pkv.transfer.transports.endpoint import LinkError
from p2pkv.transfer.worker_engine import WorkerEngine
from tests.support import faults
from tests.support.cluster import wait_for

MIB = 1 << 20


class QuicklyIdleEngine(WorkerEngine):
    _idle_link_s = 0.1


def introduce(a, b):
    a.add_peer(b.name, b.address)
    b.add_peer(a.name, a.address)


@pytest.fixture
def engines():
    with QuicklyIdleEngine("a") as a, QuicklyIdleEngine("b") as b:
        introduce(a, b)
        yield a, b


def whole(tensor):
    return [Span(PagedPool(tensor), [0], 0, tensor.shape[2])]


def begin_transfer(sender, receiver, key):
    """Returns a function that waits for the transfer, and checks its data."""
    source = torch.randn(2, 1, 8, 4)
    target = torch.full_like(source, torch.nan)
    incoming = receiver.receive(sender.name, key, whole(target))
    outgoing = sender.send(receiver.name, key, whole(source))

    def finish():
        incoming.wait(30)
        outgoing.wait(30)
        assert torch.equal(source, target)

    return finish


def link_threads():
    return {thread for thread in threading.enumerate() if thread.name == "p2pkv-tcp"}


def test_an_idle_link_closes_quietly_and_its_totals_survive(engines, caplog):
    a, b = engines
    earlier_threads = link_threads()
    begin_transfer(a, b, "first")()
    wait_for(lambda: not a.links() and link_threads() <= earlier_threads, "both ends to close")
    a.keep_links({"b"})
    begin_transfer(a, b, "second")()
    (link,) = a.links()
    assert (link.state, link.sent_bytes, link.breaks) == ("open", 2 * 256, 0)
    assert a.stats().links_broken == b.stats().links_broken == 0
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_transfer_that_is_offered_while_the_link_closes_takes_the_next_link(engines, monkeypatch):
    a, b = engines
    may_stop = threading.Event()
    monkeypatch.setattr(tcp.TcpSendEndpoint, "revoke", lambda _: may_stop.wait(30))
    begin_transfer(a, b, "first")()
    wait_for(lambda: not a.links(), "the close to begin")
    finish = begin_transfer(a, b, "second")
    time.sleep(0.1)  # for the accept
    may_stop.set()
    finish()
    assert a.stats().links_broken == b.stats().links_broken == 0


def test_a_link_stays_open_while_it_is_kept_or_has_a_transfer_or_is_the_librarys():
    with QuicklyIdleEngine("a") as a, QuicklyIdleEngine("b") as b, TransferEngine("c") as c:
        a.keep_links({"b"})  # before the peer is added
        introduce(a, b)
        introduce(b, c)
        waiting = b.offer("c", "never accepted", [])
        c.open_link("b")
        wait_for(lambda: all(each.links()[0].state == "open" for each in (a, b, c)), "the links")
        time.sleep(3 * TICK_S)
        assert [each.links()[0].state for each in (a, b, c)] == ["open"] * 3
        a.keep_links(set())
        waiting.cancel()
        wait_for(lambda: not a.links() and not b.links(), "the idle links to close")
        assert c.links()


def test_a_failed_link_that_nobody_wants_is_not_tried_again(engines, monkeypatch):
    a, _ = engines
    attempts = []

    def refuse(*_):
        attempts.append(True)
        raise LinkError("no route")

    monkeypatch.setattr(tcp.TcpSendEndpoint, "connect", refuse)
    monkeypatch.setattr(link_selector, "RETRY_S", 0)
    with pytest.raises(TransferError, match="no route"):
        a.send("b", "key", []).wait(30)
    wait_for(lambda: not a.links(), "the link to be forgotten")
    num_attempts = len(attempts)
    time.sleep(2 * TICK_S)
    assert len(attempts) == num_attempts


def test_notices_arrive_in_order_without_a_link_and_may_be_answered(engines):
    a, b = engines
    answers = queue.SimpleQueue()
    a.on_notice(lambda peer, payload: answers.put((peer, payload)))
    b.on_notice(lambda peer, payload: b.notify(peer, payload.upper()))
    payloads = [b"one", b"x" * MIB, b"two"]
    for payload in payloads:
        a.notify("b", payload)
    assert [answers.get(timeout=30) for _ in payloads] == [("b", each.upper()) for each in payloads]
    assert a.links() == b.links() == []
    with pytest.raises(TransferError, match="not a peer"):
        a.notify("c", b"")
    with pytest.raises(ValueError, match="a notice must be bytes"):
        a.notify("b", bytes(MAX_NOTE_BYTES + 1))


@pytest.mark.parametrize("verify", [False, True], ids=["plain", "verified"])
@pytest.mark.parametrize("row_words", [8, 2048], ids=["staged", "in place"])
@pytest.mark.parametrize("parts", [None, 2], ids=["whole rows", "half rows"])
def test_a_block_major_pool_sends_the_blocks_that_it_names(verify, row_words, parts):
    num_layers, block_size = 3, 4
    host = torch.randn(5, num_layers, block_size, row_words)
    blocks = [4, 0, 2]
    expected = host[blocks].transpose(0, 1).flatten(1, 2)[:, 1:11]
    with WorkerEngine("a", verify=verify) as a, WorkerEngine("b") as b:
        introduce(a, b)
        pool = a.register_block_major(host)
        ids = [block * num_layers for block in blocks]
        if parts:
            pool = pool.narrow(parts)
            ids = [(each * block_size + row) * parts + 1 for each in ids for row in range(block_size)]
            expected = expected[..., row_words // 2 :]
        target = torch.full((num_layers, 1, 16, expected.shape[2]), torch.nan)
        a.send("b", "key", [Span(pool, ids, 1, 11)])
        b.receive("a", "key", [Span(PagedPool(target), [0], 1, 11)]).wait(30)
    assert torch.equal(target[:, 0, 1:11], expected)


def test_a_links_rate_is_that_of_its_best_recent_long_burst():
    selector = LinkSelector("b")
    selector.request()

    def rate_after(started_at, num_pieces, piece_mib, piece_s):
        selector.on_busy(started_at)
        for number in range(1, num_pieces + 1):
            selector.on_landed(piece_mib * MIB, started_at + number * piece_s)
        return selector.status_with_totals(started_at + num_pieces * piece_s).bytes_per_s / MIB

    # Answers that a busy receiver lands late must not make the link look too slow for a whole history.
    for turn in range(100):
        assert rate_after(100 + turn / 10, num_pieces=1, piece_mib=12, piece_s=0.05) == 0
    assert rate_after(110, num_pieces=16, piece_mib=16, piece_s=1 / 64) == 1024
    assert rate_after(111, num_pieces=1, piece_mib=12, piece_s=2) == 1024
    assert rate_after(130, num_pieces=2, piece_mib=5, piece_s=0.5) == 10
    assert selector.status_with_totals(162).bytes_per_s == 0


def test_both_ends_recognize_a_checksum_error(monkeypatch):
    monkeypatch.setattr(faults.Copier, "launch", faults.Copier.launch)  # so that the fault is undone
    faults.flip_bit(times=100)
    with WorkerEngine("a", verify=True) as a, WorkerEngine("b") as b:
        introduce(a, b)
        outgoing = a.send("b", "key", whole(torch.randn(1, 1, 8, 4)))
        incoming = b.receive("a", "key", whole(torch.zeros(1, 1, 8, 4)))
        for handle in outgoing, incoming:
            assert is_checksum_error(str(handle.done.exception(30)))
    assert not is_checksum_error("cancelled")


def test_every_withdrawal_during_a_piece_is_answered(engines, monkeypatch):
    a, b = engines
    is_landing = threading.Event()
    may_land = threading.Event()
    land = ReceiveLink._land

    def land_late(link, job, arrival):
        if job.span:
            is_landing.set()
            may_land.wait(30)
        land(link, job, arrival)

    monkeypatch.setattr(ReceiveLink, "_land", land_late)
    a.send("b", "key", whole(torch.randn(1, 1, 8, 4)))
    incoming = b.receive("a", "key", whole(torch.zeros(1, 1, 8, 4)))
    assert is_landing.wait(30)
    withdrawals = [incoming.withdraw(), incoming.withdraw()]
    assert not any(each.done() for each in withdrawals)
    may_land.set()
    assert all(each.result(30) for each in withdrawals)
    assert incoming.withdraw().result(30)
