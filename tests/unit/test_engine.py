"""The transfer library's edge cases, with two engines in one process."""

import threading
import time

import numpy as np
import pytest
import torch
import zmq

from p2pkv.net import sockets
from p2pkv.net.addresses import free_ports
from p2pkv.transfer import PagedPool, SetupError, Span, TensorExchange, TransferEngine, TransferError
from p2pkv.transfer.channel.peer_channel import MAX_NOTE_BYTES, Channel
from tests.support.cluster import wait_for

SMALL_BUFFERS = {"send_bytes": 1 << 16, "receive_bytes": 1, "spill_bytes": 0}


@pytest.fixture
def engines():
    with TransferEngine("a") as a, TransferEngine("b") as b:
        a.add_peer("b", b.address)
        b.add_peer("a", a.address)
        yield a, b


def round_trip(a, b, key):
    """Once this returns, `b` has every message that `a` sent before it."""
    a.send("b", key, [])
    b.receive("a", key, []).wait(30)


def restart(b, a):
    """To `a`, it looks as if `b` had died without a word, and a new process had taken its name."""
    b._peers["a"].channel.close()
    b.remove_peer("a")
    b.add_peer("a", a.address)


def whole(tensor):
    return [Span(PagedPool(tensor), [0], 0, 8)]


def test_a_span_keeps_its_own_plain_integers():
    pool = PagedPool(torch.zeros(1, 4, 8, 4))
    blocks = np.array([3, 1])
    span = Span(pool, blocks, np.int64(0), torch.tensor(9))
    blocks[0] = 0
    assert repr((span.blocks, span.start, span.stop)) == "([3, 1], 0, 9)"
    with pytest.raises(ValueError, match="32 bits"):
        Span(pool, [1 << 31], 0, 1)


def test_a_callback_that_raises_harms_no_transfer(engines):
    a, b = engines
    b.on_offer(lambda peer, key: 1 / 0)
    a.send("b", "unexpected", [])
    a.send("b", "next", [], note=b"fine")
    assert b.receive("a", "next", []).wait(30) == b"fine"


def test_an_engine_that_was_held_up_does_not_take_its_peer_for_silent():
    with TransferEngine("a") as a, TransferEngine("b", timeout=2) as b:
        a.add_peer("b", b.address)
        b.add_peer("a", a.address)
        round_trip(a, b, "first")
        waiting = b.receive("a", "last", [])
        has_resumed = threading.Event()

        def hold_up_the_engines_thread(peer, key):
            time.sleep(2.5)
            has_resumed.set()

        b.on_offer(hold_up_the_engines_thread)
        a.send("b", "unexpected", [])
        assert has_resumed.wait(30)
        a.send("b", "last", [], note=b"fine")
        assert waiting.wait(30) == b"fine"


def test_a_put_may_come_before_the_exchange_and_be_tried_again_after_a_timeout(engines):
    a, b = engines
    sending = TensorExchange(a, **SMALL_BUFFERS)
    first = sending.put_async("b", "first", torch.tensor(1))
    round_trip(a, b, "behind it")
    receiving = TensorExchange(b, **SMALL_BUFFERS)
    first.wait(30)
    with pytest.raises(TimeoutError):
        sending.put("b", "second", torch.tensor(2), timeout=0.1)
    sending.put_async("b", "second", torch.tensor(3))
    round_trip(a, b, "behind both")
    assert [int(receiving.get("a", name, 30)) for name in ("first", "second")] == [1, 3]


def test_no_wait_outlasts_its_peer(engines):
    _, b = engines
    exchange = TensorExchange(b, **SMALL_BUFFERS)
    expected = b.expect("a", "never")
    peer = b._peers["a"]
    b.remove_peer("a")
    for wait in expected.wait, expected.offered.result, lambda: exchange.get("a", "never"):
        with pytest.raises(TransferError):
            wait()
    with pytest.raises(TransferError, match="no longer a peer"):
        peer.offer("raced the removal", [], b"")


def test_a_used_key_cannot_be_replayed(engines):
    a, b = engines
    a.send("b", "once", [], note=b"handoff")
    assert b.receive("a", "once", []).wait(30) == b"handoff"
    with pytest.raises(ValueError, match="already used"):
        b.expect("a", "once")


def test_a_lost_message_ends_the_transfers_on_both_sides(engines):
    a, b = engines
    round_trip(a, b, "first")
    waiting = b.expect("a", "lost")
    with a._context.lock:
        a._peers["b"].channel._num_sent += 1
    with pytest.raises(TransferError, match="were lost"):
        waiting.wait(30)


def test_a_peer_may_be_removed_and_added_again(engines):
    a, b = engines
    for key in "before", "after":
        sent = a.send("b", key, [], note=b"fine")
        wait_for(lambda key=key: key in b._peers["a"]._receiving.machine._transfers, "the offer")
        assert b.receive("a", key, []).wait(30) == b"fine"
        sent.wait(30)
        a.remove_peer("b")
        a.add_peer("b", b.address)


def test_a_send_from_the_callback_that_reports_a_restart_reaches_the_new_process(engines):
    a, b = engines
    round_trip(a, b, "hello")
    a.send("b", "first", []).done.add_done_callback(lambda _: a.send("b", "again", [], note=b"retry"))
    restart(b, a)
    assert b.receive("a", "again", []).wait(30) == b"retry"


def test_the_handle_of_an_ended_transfer_cannot_touch_a_later_one_with_its_key(engines):
    a, b = engines
    source = torch.full((1, 1, 8, 4), 1.0)
    stale = torch.full((1, 1, 8, 4), 2.0)
    target = torch.full((1, 1, 8, 4), 3.0)
    old_outgoing = a.offer("b", "key", whole(stale))
    old_incoming = a.expect("b", "back")
    b.expect("a", "key").offered.result(30)
    restart(b, a)
    incoming = b.receive("a", "key", whole(target))
    back = b.send("a", "back", whole(source))
    peer = a._peers["b"]
    wait_for(lambda: old_outgoing.done.done() and old_incoming.done.done(), "the old transfers to end")
    wait_for(
        lambda: peer._sending.machine._transfers and peer._receiving.machine._transfers,
        "their keys to come back",
    )

    old_outgoing.advance(8)
    old_outgoing.seal(b"stale")
    old_outgoing.cancel()
    old_incoming.accept(whole(stale))
    old_incoming.withdraw()
    old_incoming.cancel()

    a.send("b", "key", whole(source), note=b"fresh")
    assert incoming.wait(30) == b"fresh"
    assert torch.equal(target, source)
    a.receive("b", "back", whole(target)).wait(30)
    assert back.wait(30) == b""
    assert (stale == 2).all()


def test_a_port_is_free_as_soon_as_its_listener_is_closed():
    (port,) = free_ports(1)
    for _ in range(200):
        socket, bound = sockets.bind(zmq.PULL, "127.0.0.1", port, "a test", None)
        sockets.unlisten(socket)
        assert bound == port


def test_a_peer_is_reached_once_it_has_the_right_cluster_key():
    (port,) = free_ports(1)
    key = "a key of some length"
    with TransferEngine("a", cluster_key=key, timeout=1) as a:
        with TransferEngine("b", port=port) as b:
            a.add_peer("b", b.address)
            sent = a.send("b", "patient", [], note=b"fine")
            with pytest.raises(TimeoutError):
                sent.wait(0.5)
        with TransferEngine("b", port=port, cluster_key=key) as b:
            b.add_peer("a", a.address)
            assert b.receive("a", "patient", []).wait(30) == b"fine"


def test_what_a_peer_could_not_decode_is_refused_at_the_call(engines):
    a, _ = engines
    for call in (
        lambda: a.send("b", "f\udcff", []),
        lambda: a.expect("b", "key").cancel(None),
        lambda: a.register(torch.zeros(4097, 1, 1, 4)),
    ):
        with pytest.raises(ValueError):
            call()


def test_notes_that_pile_up_beyond_a_frame_all_arrive():
    with TransferEngine("a") as a, TransferEngine("b") as b:
        a.add_peer("b", b.address)
        sent = [a.send("b", str(number), [], note=bytes(MAX_NOTE_BYTES)) for number in range(5)]
        b.add_peer("a", a.address)
        assert [len(b.receive("a", each.key, []).wait(60)) for each in sent] == [MAX_NOTE_BYTES] * 5
        wait_for(lambda: all(each.done.done() for each in sent), "the receipts")


@pytest.mark.parametrize("address", ["http://127.0.0.1:5", "a b:5", "127.0.0.1", "127.0.0.1:0"])
def test_a_bad_address_is_named(engines, address):
    a, _ = engines
    with pytest.raises(SetupError, match="HOST:PORT"):
        a.add_peer("c", address)


def test_an_invitation_that_answers_the_first_ping_at_once_is_not_lost(monkeypatch):
    ping = Channel.ping
    pauses_s = [0.5]  # only after the receiver's first ping

    def ping_and_pause(channel):
        ping(channel)
        if channel._own_name == "receiver" and pauses_s:
            time.sleep(pauses_s.pop())

    monkeypatch.setattr(Channel, "ping", ping_and_pause)
    with TransferEngine("sender") as sender, TransferEngine("receiver") as receiver:
        sender.add_peer("receiver", receiver.address)
        sender.open_link("receiver")
        receiver.add_peer("sender", sender.address)
        wait_for(lambda: sender.links()[0].state != "opening", "the link", timeout=30)
        assert sender.links()[0].state == "open"
