"""Control messages between engines of one machine: their order over two lanes, and who reads them."""

import os
import signal
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from p2pkv.net import shortcuts
from p2pkv.protocol.lanes import Lanes
from p2pkv.protocol.peers import Envelope, Ping
from p2pkv.protocol.transfers import MAX_REMEMBERED
from p2pkv.transfer import TransferEngine, TransferError, handles
from p2pkv.transfer.inbound import Inbound
from p2pkv.transfer.transports.ends import End
from tests.support.cluster import wait_for

pytestmark = pytest.mark.skipif(not shortcuts.AVAILABLE, reason="needs Linux")


@given(st.lists(st.sampled_from(["shortcut", "zmq", "lost"]), max_size=12), st.randoms())
def test_envelopes_come_out_as_they_were_sent_however_late_zmq_is(ways, random):
    sent, posted = [], 0
    for number, way in enumerate(["zmq", *ways, "zmq"]):
        posted += way != "shortcut"
        sent += [(way, Envelope("a", "i", number, [], posted=posted))] * (way != "lost")
    lanes, heard, unread = Lanes(), [], list(sent)
    while unread:
        passing = [each for each in unread if each[0] == "shortcut"][:1] if heard else []
        unread.remove(chosen := random.choice([unread[0], *passing]))
        heard += (lanes.by_zmq if chosen[0] == "zmq" else lanes.by_shortcut)(chosen[1])
    assert heard == [envelope for _, envelope in sent]


def test_all_the_transfers_that_may_wait_can_do_so_behind_one_zmq_frame():
    lanes, late = Lanes(), Envelope("a", "i", 0, [], posted=2)
    lanes.by_zmq(Envelope("a", "i", 0, [], posted=1))
    burst = [Envelope("a", "i", number, [], posted=2) for number in range(4 * MAX_REMEMBERED)]
    assert not any(map(lanes.by_shortcut, burst))
    assert lanes.by_zmq(late) == [late, *burst]


def test_the_shortcut_carries_nothing_of_a_former_incarnation():
    lanes, successor = Lanes(), Envelope("a", "new", 0, [], posted=9)
    lanes.by_zmq(Envelope("a", "old", 0, [], posted=1))
    assert lanes.by_shortcut(Envelope("a", "old", 0, [], posted=2)) == []
    assert lanes.by_zmq(successor) == [successor]
    assert lanes.by_shortcut(Envelope("a", "old", 1, [], posted=2)) == []


def test_a_full_shortcut_refuses_whole_frames_and_keeps_the_others():
    listener = shortcuts.Listener()
    shortcut, frames = shortcuts.Shortcut(listener.name), []
    assert not shortcut.send(bytes(shortcuts.MAX_FRAME_BYTES + 1))
    while shortcut.send(frame := os.urandom(shortcuts.MAX_FRAME_BYTES)):
        frames.append(frame)
    shortcut.close()
    assert frames and list(iter(listener.take, None)) == frames
    assert not listener.has_news()
    listener.close()
    assert not shortcuts.Shortcut(listener.name).send(b"to nobody")


def test_neither_end_talks_to_another_user(monkeypatch):
    listener, other = shortcuts.Listener(), os.geteuid() + 1
    early = shortcuts.Shortcut(listener.name)
    monkeypatch.setattr(os, "geteuid", lambda: other)
    assert not shortcuts.Shortcut(listener.name).send(b"a secret")
    assert early.send(b"an order") and listener.take() is None
    early.close(), listener.close()


@pytest.fixture
def engines():
    with TransferEngine("a") as a, TransferEngine("b") as b:
        a.add_peer("b", b.address)
        b.add_peer("a", a.address)
        a.open_link("b")
        wait_for(lambda: a.links()[0].state == "open", "the link")
        yield a, b


def test_small_and_large_notes_keep_their_order_on_two_lanes(engines):
    (a, b), offers, lanes = engines, [], set()
    hear = b._peers["a"].hear

    def note_the_lane(envelope, by_shortcut, now):
        lanes.update((len(each.note), by_shortcut) for each in envelope.messages if hasattr(each, "note"))
        hear(envelope, by_shortcut, now)

    b._peers["a"].hear = note_the_lane
    b.on_offer(lambda _, key: offers.append(key))
    notes = {str(number): bytes(1 if number % 3 else 100_000) for number in range(600)}
    for key, note in notes.items():
        a.send("b", key, [], note)
    wait_for(lambda: len(offers) == len(notes), "the offers")
    assert offers == list(notes) and lanes >= {(1, True), (100_000, False)}
    assert {key: b.receive("a", key, []).wait(30) for key in notes} == notes


def test_the_late_pings_of_a_former_incarnation_fail_nothing(engines):
    """An engine that was frozen wakes to the frames of both, in any order."""
    a, b = engines
    late = a._peers["b"].channel._envelope([Ping(card=a._site.card)])
    a.remove_peer("b")
    a.add_peer("b", b.address)
    wait_for(lambda: a._peers["b"].channel.answered, "the new incarnation")
    incoming = b.receive("a", "key", [])
    with b._site.mailbox._reading:
        b._deliver(late, False)
    a.send("b", "key", [], b"note")
    assert incoming.wait(30) == b"note"


def test_a_live_incarnation_is_heard_again_after_the_late_ping_of_one_never_met(engines):
    a, b = engines
    channel = a._peers["b"].channel
    with b._site.mailbox._reading:
        b._deliver(Envelope("a", "short-lived", 0, [Ping(card=a._site.card)]), False)
        assert b._peers["a"].channel.incarnation == "short-lived"
    wait_for(lambda: b._peers["a"].channel.incarnation == channel.own_incarnation, "the live one")


@pytest.fixture
def caller_reads(engines, monkeypatch):
    """As over CUDA IPC, a waiting caller polls. Here the receiving engine's own thread reads no more."""
    (a, b), idle = engines, threading.Event()
    monkeypatch.setattr(End, "worth_polling", True)
    monkeypatch.setattr(handles, "POLL_S", 30)
    with (channel := a._peers["b"].channel).turn():
        channel.ping = lambda: None  # what follows a ping would wait for that thread
    wait_for(lambda: b._peers["a"]._lanes._posted == channel._posted, "the last ping")
    b._site.mailbox.read = lambda **_: (idle.set(), time.sleep(0.01))
    assert idle.wait(30)
    return engines


def test_a_waiting_caller_reads_its_own_messages_and_keeps_its_timeout(caller_reads):
    a, b = caller_reads
    incoming, threads = b.receive("a", "key", []), []
    incoming.done.add_done_callback(lambda _: threads.append(threading.current_thread()))
    with pytest.raises(TimeoutError):
        incoming.wait(0.01)
    a.send("b", "key", [], b"note")
    assert incoming.wait(30) == b"note" and threads == [threading.current_thread()]


def test_ctrl_c_in_mid_message_comes_after_it_and_fails_nothing(caller_reads, monkeypatch):
    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        handle(*arguments)

    (a, b), handle = caller_reads, Inbound.handle
    incoming, outgoing = b.receive("a", "key", []), a.send("b", "key", [], b"note")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Inbound, "handle", interrupted)
        incoming.wait(30)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert incoming.wait(30) == b"note" and outgoing.done.exception(30) is None


def test_a_fault_in_mid_message_fails_the_transfers_on_both_sides(caller_reads, monkeypatch):
    a, b = caller_reads
    incoming, outgoing = b.receive("a", "key", []), a.send("b", "key", [])
    monkeypatch.setattr(b._peers["a"].inbound, "handle", lambda *_: 1 / 0)
    for handle in incoming, outgoing:
        with pytest.raises(TransferError, match="cut short"):
            handle.wait(30)
