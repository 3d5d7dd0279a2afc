"""Control messages between engines on one machine: their order over two sockets, and who reads them."""

import os
import signal
import threading
import time
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from p2pkv.net import unix_sockets
from p2pkv.net.unix_sockets import MAX_FRAME_BYTES, UnixListener, UnixSender
from p2pkv.protocol.peers import Envelope, Ping, Seal
from p2pkv.transfer import TransferEngine, TransferError, handles
from p2pkv.transfer.channel.reorder_buffer import ReorderBuffer
from p2pkv.transfer.state.receiver import Receiver
from p2pkv.transfer.state.table import MAX_TRANSFERS
from p2pkv.transfer.transports.endpoint import Endpoint
from tests.support.cluster import wait_for

pytestmark = pytest.mark.skipif(not unix_sockets.AVAILABLE, reason="needs Linux")


class Frame(NamedTuple):
    path: str
    envelope: Envelope


def envelope(num_zmq_frames, number=0, incarnation="i"):
    return Envelope("a", incarnation, number, [], num_zmq_frames=num_zmq_frames)


@given(st.lists(st.sampled_from(["unix", "zmq", "lost in zmq"]), max_size=12), st.randoms())
def test_envelopes_come_out_as_they_were_sent_however_late_zmq_is(paths, random):
    sent = []
    num_zmq_frames = 0
    for number, path in enumerate(["zmq", *paths, "zmq"]):
        if path != "unix":
            num_zmq_frames += 1
        if path != "lost in zmq":
            sent.append(Frame(path, envelope(num_zmq_frames, number)))

    buffer = ReorderBuffer()
    delivered = []
    unread = list(sent)
    while unread:
        # Once the first ZMQ frame has come, the next frame of the Unix socket may overtake the others.
        overtaking = [frame for frame in unread if frame.path == "unix"][:1] if delivered else []
        frame = random.choice([unread[0], *overtaking])
        unread.remove(frame)
        if frame.path == "zmq":
            delivered += buffer.add_from_zmq(frame.envelope)
        else:
            delivered += buffer.add_from_unix_socket(frame.envelope)
    assert delivered == [frame.envelope for frame in sent]


def test_all_the_transfers_that_may_wait_can_do_so_behind_one_zmq_frame():
    buffer = ReorderBuffer()
    buffer.add_from_zmq(envelope(1))
    late = envelope(2)
    burst = [envelope(2, number) for number in range(4 * MAX_TRANSFERS)]
    assert not any(map(buffer.add_from_unix_socket, burst))
    assert buffer.add_from_zmq(late) == [late, *burst]


def test_the_unix_socket_delivers_nothing_of_a_former_incarnation():
    buffer = ReorderBuffer()
    buffer.add_from_zmq(envelope(1, incarnation="old"))
    assert buffer.add_from_unix_socket(envelope(2, incarnation="old")) == []
    successor = envelope(9, incarnation="new")
    assert buffer.add_from_zmq(successor) == [successor]
    assert buffer.add_from_unix_socket(envelope(2, number=1, incarnation="old")) == []


def test_a_full_unix_socket_refuses_whole_frames_and_keeps_the_others():
    listener = UnixListener()
    sender = UnixSender(listener.name)
    assert not sender.send(bytes(MAX_FRAME_BYTES + 1))
    frames = []
    while sender.send(frame := os.urandom(MAX_FRAME_BYTES)):
        frames.append(frame)
    sender.close()
    assert frames
    assert list(iter(listener.receive, None)) == frames
    assert not listener.is_readable()
    listener.close()
    assert not UnixSender(listener.name).send(b"to nobody")


def test_neither_end_talks_to_another_user(monkeypatch):
    listener = UnixListener()
    connected_earlier = UnixSender(listener.name)
    other_user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    assert not UnixSender(listener.name).send(b"a secret")
    assert connected_earlier.send(b"an order")
    assert listener.receive() is None
    connected_earlier.close()
    listener.close()


@pytest.fixture
def engines():
    with TransferEngine("a") as a, TransferEngine("b") as b:
        a.add_peer("b", b.address)
        b.add_peer("a", a.address)
        a.open_link("b")
        wait_for(lambda: a.links()[0].state == "open", "the link")
        yield a, b


def channel(engine, peer):
    return engine._peers[peer].channel


def test_small_and_large_notes_keep_their_order_over_two_sockets(engines, monkeypatch):
    a, b = engines
    seen = set()  # each size of note, with whether it came from the Unix socket
    receive = channel(b, "a").receive

    def record_and_receive(envelope, from_unix_socket, now):
        seen.update(
            (len(each.note), from_unix_socket) for each in envelope.messages if isinstance(each, Seal)
        )
        receive(envelope, from_unix_socket, now)

    monkeypatch.setattr(channel(b, "a"), "receive", record_and_receive)
    offers = []
    b.on_offer(lambda _, key: offers.append(key))
    notes = {str(number): bytes(1 if number % 3 else 100_000) for number in range(600)}
    for key, note in notes.items():
        a.send("b", key, [], note)
    wait_for(lambda: len(offers) == len(notes), "the offers")
    assert offers == list(notes)
    assert seen >= {(1, True), (100_000, False)}
    assert {key: b.receive("a", key, []).wait(30) for key in notes} == notes


def test_the_late_pings_of_a_former_incarnation_fail_nothing(engines):
    """An engine that was frozen wakes to the frames of both incarnations, in any order."""
    a, b = engines
    late_ping = channel(a, "b")._envelope([Ping(a._runtime.info)])
    a.remove_peer("b")
    a.add_peer("b", b.address)
    wait_for(lambda: channel(a, "b").is_answered, "the new incarnation")
    incoming = b.receive("a", "key", [])
    with b._runtime._mailbox._read_lock:
        channel(b, "a").receive(late_ping, False, time.monotonic())
    a.send("b", "key", [], b"note")
    assert incoming.wait(30) == b"note"


def test_a_live_incarnation_is_heard_again_after_the_late_ping_of_one_never_met(engines):
    a, b = engines
    late_ping = Envelope("a", "short-lived", 0, [Ping(a._runtime.info)])
    with b._runtime._mailbox._read_lock:
        channel(b, "a").receive(late_ping, False, time.monotonic())
        assert channel(b, "a").peer_incarnation == "short-lived"
    wait_for(lambda: channel(b, "a").peer_incarnation == channel(a, "b").own_incarnation, "the live one")


@pytest.fixture
def polling_engines(engines, monkeypatch):
    """A waiting caller polls, as over CUDA IPC. The thread of the receiving engine reads no messages."""
    a, b = engines
    monkeypatch.setattr(Endpoint, "is_worth_polling", True)
    monkeypatch.setattr(handles, "POLL_S", 30)

    # Pings take ZMQ, which only the engine's thread reads. Later messages would be held behind them.
    with a._context.lock:
        channel(a, "b").ping = lambda: None
    reorder_buffer = channel(b, "a")._reorder_buffer
    wait_for(lambda: reorder_buffer._num_zmq_frames == channel(a, "b")._num_zmq_frames, "the last ping")

    has_stopped_reading = threading.Event()

    def read_nothing(**_):
        has_stopped_reading.set()
        time.sleep(0.01)

    b._runtime._mailbox.read = read_nothing
    assert has_stopped_reading.wait(30)
    return engines


def test_a_waiting_caller_reads_its_own_messages_and_keeps_its_timeout(polling_engines):
    a, b = polling_engines
    incoming = b.receive("a", "key", [])
    callback_threads = []
    incoming.done.add_done_callback(lambda _: callback_threads.append(threading.current_thread()))
    with pytest.raises(TimeoutError):
        incoming.wait(0.01)
    a.send("b", "key", [], b"note")
    assert incoming.wait(30) == b"note"
    assert callback_threads == [threading.current_thread()]


def test_ctrl_c_in_mid_message_comes_after_it_and_fails_nothing(polling_engines, monkeypatch):
    a, b = polling_engines
    on_message = Receiver.on_message

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        on_message(*arguments)

    incoming = b.receive("a", "key", [])
    outgoing = a.send("b", "key", [], b"note")
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Receiver, "on_message", interrupted)
        incoming.wait(30)
    assert signal.signal(signal.SIGINT, original_handler) is signal.default_int_handler
    assert incoming.wait(30) == b"note"
    assert outgoing.done.exception(30) is None


def test_a_fault_in_mid_message_fails_the_transfers_on_both_sides(polling_engines, monkeypatch):
    a, b = polling_engines
    incoming = b.receive("a", "key", [])
    outgoing = a.send("b", "key", [])
    monkeypatch.setattr(Receiver, "on_message", lambda *_: 1 / 0)
    for handle in incoming, outgoing:
        with pytest.raises(TransferError, match="cut short"):
            handle.wait(30)
