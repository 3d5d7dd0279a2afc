"""The transfer library between real processes, on every transport."""

import socket
import time
from contextlib import contextmanager

import pytest
import torch

from p2pkv.net.addresses import split_address
from p2pkv.transfer import SetupError, Span, TransferEngine, TransferError
from tests.support import faults
from tests.support.cluster import PATHS, wait_for
from tests.support.nodes import SHAPE, Node, transfer_and_check

NUM_LAYERS, _, ROW_WORDS = SHAPE
TOKEN_BYTES = NUM_LAYERS * ROW_WORDS * 4
LARGE = (8, 8192, 1024)  # 256 MiB, which is more pieces than a window holds


@contextmanager
def linked(path, sender_block=16, receiver_block=16, shape=SHAPE, **settings):
    device, transport = path
    settings |= {"device": device, "transport": transport, "shape": shape}
    with Node("a", sender_block, **settings) as sender, Node("b", receiver_block, **settings) as receiver:
        link = sender.link_to(receiver)
        assert (link.state, link.transport) == ("open", transport), link
        yield sender, receiver


@pytest.fixture(scope="module", params=PATHS)
def pair(request):
    with linked(request.param, sender_block=32, receiver_block=8) as nodes:
        yield nodes


@pytest.mark.parametrize(("tokens", "start"), [(1, 0), (31, 0), (33, 0), (1000, 0), (1000, 424), (4096, 8)])
def test_the_missing_tokens_cross_and_no_other_byte(pair, tokens, start):
    sender, receiver = pair
    sent = sender.stats().bytes_sent
    received = receiver.stats().bytes_received
    transfer_and_check(sender, receiver, f"exact-{tokens}-{start}", tokens, start)
    assert sender.stats().bytes_sent - sent == (tokens - start) * TOKEN_BYTES
    assert receiver.stats().bytes_received - received == (tokens - start) * TOKEN_BYTES


def test_an_empty_transfer_delivers_its_note_and_releases_the_sender(pair):
    sender, receiver = pair
    sent = sender.stats().bytes_sent
    transfer_and_check(sender, receiver, "empty", 64, start=64)
    assert sender.stats().bytes_sent == sent


def test_layers_leave_before_the_transfer_is_sealed(pair):
    sender, receiver = pair
    source = sender.block_table(1, 100)
    target = receiver.block_table(2, 100)
    before = receiver.stats().bytes_received
    sender.fill(5, source, 100)
    receiver.poison()
    sender.begin("offer", "b", "stream", source, 0, 100)
    receiver.begin("receive", "a", "stream", target, 0, 100)
    for stop, layers, rows in (60, 1, 60), (60, 4, 240), (100, 2, 320):
        sender.on_transfer("stream", "advance", stop, layers)
        expected = before + rows * TOKEN_BYTES // NUM_LAYERS
        wait_for(lambda expected=expected: receiver.stats().bytes_received == expected, "the layers")
    with pytest.raises(TimeoutError):
        receiver.wait("stream", 0.05)
    sender.on_transfer("stream", "seal", b"done")
    assert receiver.wait("stream") == b"done"
    assert receiver.holds_exactly(5, target, 0, 100)


def test_a_run_of_streamed_pieces_lands_whole_while_another_transfer_stalls(pair):
    sender, receiver = pair
    source = sender.block_table(1, 400)
    target = receiver.block_table(2, 400)
    sender.fill(7, source, 400)
    receiver.poison()
    for key, start, stop in ("stalled", 0, 96), ("running", 96, 400):
        sender.begin("offer", "b", key, source, start, stop)
        receiver.begin("receive", "a", key, target, start, stop)
    sender.on_transfer("stalled", "advance", 50)
    for stop in range(100, 400, 20):  # more than a window holds
        sender.on_transfer("running", "advance", stop)
    for key in "running", "stalled":
        sender.on_transfer(key, "seal", key.encode())
        assert receiver.wait(key) == key.encode()
    assert receiver.holds_exactly(7, target, 0, 400)


def test_withdrawn_memory_is_left_alone_and_a_later_accept_gets_everything(pair):
    sender, receiver = pair
    source = sender.block_table(1, 90)
    first = receiver.block_table(2, 90)
    second = receiver.block_table(3, 90)
    sender.fill(6, source, 90)
    receiver.begin("receive", "a", "again", first, 0, 90)
    sender.begin("offer", "b", "again", source, 0, 90)
    sender.on_transfer("again", "advance", 50)
    assert receiver.withdraw("again")
    receiver.poison()
    sender.on_transfer("again", "seal")
    receiver.accept("again", second, 0, 90)
    receiver.wait("again")
    assert receiver.holds_exactly(6, second, 0, 90)


def test_a_cancel_that_overtakes_the_other_side_is_remembered(pair):
    sender, receiver = pair
    sender.begin("offer", "b", "early", sender.block_table(1, 9), 0, 9)
    sender.on_transfer("early", "cancel", "changed my mind")
    transfer_and_check(sender, receiver, "after-early", 9)
    receiver.begin("receive", "a", "early", receiver.block_table(1, 9), 0, 9)
    with pytest.raises(TransferError, match="changed my mind"):
        receiver.wait("early")
    with pytest.raises(ValueError, match="already used"):
        receiver.begin("receive", "a", "early", receiver.block_table(1, 9), 0, 9)


@pytest.mark.parametrize("start", [0, 48])
def test_a_token_count_that_differs_fails_both_sides(pair, start):
    sender, receiver = pair
    receiver.begin("receive", "a", f"count{start}", receiver.block_table(1, 48), start, 48)
    sender.begin("send", "b", f"count{start}", sender.block_table(1, 50), 0, 50)
    for node in pair:
        with pytest.raises(TransferError, match=r"50.*48"):
            node.wait(f"count{start}")


@pytest.mark.parametrize(("side", "block_size"), [("sender", 32), ("receiver", 8)])
def test_a_block_out_of_bounds_fails_its_transfer_alone(pair, side, block_size):
    sender, receiver = pair
    key = f"bounds-{side}"
    tables = {"sender": sender.block_table(1, 64), "receiver": receiver.block_table(2, 64)}
    tables[side][1] = 1 << 20
    before = sum(node.stats().copy_violations for node in pair)
    receiver.begin("receive", "a", key, tables["receiver"], 0, 64)
    sender.begin("send", "b", key, tables["sender"], 0, 64)
    for node in pair:
        with pytest.raises(TransferError, match=f"out of bounds.*block {1 << 20}"):
            node.wait(key)
    assert sum(node.stats().copy_violations for node in pair) - before == block_size
    transfer_and_check(sender, receiver, f"after-{key}", 64)
    assert sender.stats().links_broken == 0


def flip_bit(_, times):
    faults.flip_bit(times)


def slow_landing(_, seconds):
    faults.slow_landing(seconds)


@pytest.mark.parametrize("path", PATHS)
def test_a_flipped_bit_is_counted_and_sent_again(path):
    with linked(path, shape=LARGE, verify=True) as (sender, receiver):
        receiver.run(flip_bit, 1)
        transfer_and_check(sender, receiver, "once", 8000)
        assert receiver.stats().checksum_mismatches == 1
        receiver.run(flip_bit, 100)
        with pytest.raises(TransferError, match="checksum differed in 3 attempts"):
            transfer_and_check(sender, receiver, "always", 100)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("victim", ["sender", "receiver"])
def test_a_frozen_peer_costs_only_its_own_transfer_and_gets_a_fresh_link(path, victim):
    device, transport = path
    settings = {"device": device, "transport": transport, "timeout": 3, "shape": LARGE}
    with (
        Node("hub", **settings) as hub,
        Node("frozen", **settings) as frozen,
        Node("healthy", **settings) as healthy,
    ):
        sender, receiver = (frozen, hub) if victim == "sender" else (hub, frozen)
        other_sender, other_receiver = (healthy, hub) if victim == "sender" else (hub, healthy)
        assert sender.link_to(receiver).state == "open"
        assert other_sender.link_to(other_receiver).state == "open"
        receiver.run(slow_landing, 0.2)
        receiver.begin("receive", sender.name, "stuck", receiver.block_table(1, 8192), 0, 8192)
        sender.begin("offer", receiver.name, "stuck", sender.block_table(1, 8192), 0, 8192)
        if victim == "receiver":
            time.sleep(0.3)  # its accept is on the way
            frozen.freeze()
        sender.on_transfer("stuck", "advance", 8192)
        if victim == "sender":
            time.sleep(0.05)
            frozen.freeze()

        other_sender.begin("send", other_receiver.name, "beside", [0], 0, 9)
        other_receiver.begin("receive", other_sender.name, "beside", [0], 0, 9)
        other_receiver.wait("beside")
        with pytest.raises(TransferError, match=r"silent|no progress"):
            hub.wait("stuck")
        assert hub.stats().links_broken == 1

        frozen.thaw()
        with pytest.raises(TransferError):
            frozen.wait("stuck")
        wait_for(
            lambda: sender.stats().links_broken and sender.link(receiver).state == "open", "a fresh link"
        )
        transfer_and_check(sender, receiver, "afterwards", 100)
        assert hub.stats().staging_bytes == 0


@pytest.mark.parametrize("path", PATHS)
def test_a_killed_sender_fails_its_transfer_and_a_new_process_takes_its_address(path):
    with linked(path, shape=LARGE, timeout=3) as (sender, receiver):
        transfer_and_check(sender, receiver, "reused key", 10)
        receiver.run(slow_landing, 0.1)
        receiver.begin("receive", "a", "cut", receiver.block_table(1, 8192), 0, 8192)
        sender.begin("offer", "b", "cut", sender.block_table(1, 8192), 0, 8192)
        sender.on_transfer("cut", "advance", 8192)
        _, port = split_address(sender.address())
        sender.kill()
        with pytest.raises(TransferError):
            receiver.wait("cut")
        device, transport = path
        with Node("a", shape=LARGE, device=device, transport=transport, port=port) as successor:
            assert successor.link_to(receiver).state == "open"
            transfer_and_check(successor, receiver, "reused key", 100)


@pytest.mark.parametrize("path", PATHS)
def test_crossing_transfers_do_not_wait_for_each_other(path):
    with linked(path, shape=LARGE) as (a, b):
        assert b.link_to(a).state == "open"
        for node, other in (a, b), (b, a):
            node.begin("receive", other.name, f"to-{node.name}", list(range(256)), 0, 4096)
        for node, other in (a, b), (b, a):
            node.begin("send", other.name, f"to-{other.name}", list(range(256, 512)), 0, 4096, note=b"x")
        assert a.wait("to-a") == b.wait("to-b") == b"x"


def test_a_transfer_that_nobody_takes_ends_at_its_deadline():
    with linked(("cpu", "tcp"), queue_timeout=0.5) as (sender, receiver):
        sender.begin("send", "b", "unwanted", [0], 0, 9)
        with pytest.raises(TransferError, match=r"not complete after 0\.5 s"):
            sender.wait("unwanted")
        receiver.begin("receive", "a", "unwanted", [0], 0, 9)
        with pytest.raises(TransferError, match="not complete"):
            receiver.wait("unwanted")


def test_a_stranger_on_the_data_port_takes_no_link():
    with TransferEngine("a") as sender, TransferEngine("b") as receiver:
        with socket.create_connection(("127.0.0.1", receiver._runtime.info.data_port)) as stranger:
            stranger.sendall(b"x" * 32)
            assert stranger.recv(1) == b""
        source = torch.randn(1, 1, 8, 4)
        target = torch.full_like(source, torch.nan)
        sender.add_peer("b", receiver.address)
        sender.send("b", "key", [Span(sender.register(source), [0], 0, 8)])  # before the peer knows of us
        receiver.add_peer("a", sender.address)
        receiver.receive("a", "key", [Span(receiver.register(target), [0], 0, 8)]).wait(30)
        assert torch.equal(source, target)


@pytest.mark.parametrize("transport", ["nccl", "cuda-ipc"])
def test_a_forced_transport_that_cannot_work_is_an_error(transport):
    with pytest.raises(SetupError, match=f"{transport} cannot work: a pool is on the CPU"):
        TransferEngine("a", transport=transport)


@pytest.mark.parametrize("name", ["cuda:99", "gpu"])
def test_an_engine_names_a_device_that_it_cannot_use(name):
    with pytest.raises(SetupError, match=f"cannot use the device '{name}'"):
        TransferEngine("alone", device=name)
