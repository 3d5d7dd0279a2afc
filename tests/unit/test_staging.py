"""The staging memory that an engine's links share.

Real engines run on the CPU with small buffers. NCCL and CUDA IPC are fakes, which read a sender's buffer at
the last possible moment. So a buffer that is reused too early shows as wrong data.
"""

import ctypes
import os
import threading
import time
from collections import Counter, defaultdict, deque
from contextlib import ExitStack
from itertools import permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from p2pkv.protocol.peers import IpcTensor, PeerInfo, Region
from p2pkv.transfer import PagedPool, Span, TransferError, engine, link, sending, staging, upload
from p2pkv.transfer.cuda import StreamPool
from p2pkv.transfer.pool import BlockMajorPool
from p2pkv.transfer.staging import MAX_BUFFERS_PER_LINK, NUM_DEVICE_BUFFERS, StagingError, StagingPool
from p2pkv.transfer.transports import ipc, nccl
from p2pkv.transfer.worker_engine import WorkerEngine
from tests.support.cluster import wait_for

BUFFER_BYTES = 64 << 10  # enough for a probe
NUM_LAYERS = 2
BLOCK_SIZE = 8
ROW_WORDS = 256
NUM_BLOCKS = 32  # 8 pieces
NUM_TOKENS = NUM_BLOCKS * BLOCK_SIZE


class Stream:
    def __init__(self, *_, **__):
        self.cuda_stream = self  # its handle
        self.last_receive_is_done = lambda: True

    def synchronize(self):
        pass


class Event:
    def record(self, stream):
        self.query = stream.last_receive_is_done


class Communicator:
    """A receive copies from its send's buffer when it is first seen to be done."""

    def __init__(self, fleet):
        self._fleet = fleet

    def join(self, nccl_id, rank):
        self._sends = self._fleet.sends_by_id[nccl_id]

    def send(self, pointer, nbytes, peer, stream):
        self._sends.append(pointer)

    def receive(self, pointer, nbytes, peer, stream):
        has_copied = False

        def is_done():
            nonlocal has_copied
            if not has_copied and self._sends and self.route not in self._fleet.stuck_routes:
                ctypes.memmove(pointer, self._sends.popleft(), nbytes)
                has_copied = True
            return has_copied

        stream.last_receive_is_done = is_done

    def check(self):
        pass

    def abort(self):
        self._fleet.may_abort.wait()


class Fleet:
    """Engines that each seem to have a GPU. Data does not cross a route in `stuck_routes`, but pings do."""

    def __init__(self, stack):
        self.sends_by_id = defaultdict(deque)
        self.stuck_routes = set()  # of a sender's and a receiver's name
        self.may_abort = threading.Event()
        self.may_abort.set()
        self.num_allocated = Counter()  # by the engine's name
        self._stack = stack

    def add(self, name, transport="nccl", **settings):
        def allocate(_):
            self.num_allocated[name] += 1
            return torch.full((BUFFER_BYTES // 4,), -1, dtype=torch.int32)

        info = PeerInfo("m", gpu=name, cupy=True, transport=transport, verify=settings.pop("verify", False))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(engine, "describe_engine", lambda *_: info)
            patch.setattr(staging, "_allocate_on_device", allocate)
            return self._stack.enter_context(WorkerEngine(name, **settings))

    def link(self, routes):
        for sender, receiver in routes:
            sender.add_peer(receiver.name, receiver.address)
            receiver.add_peer(sender.name, sender.address)
            sender.keep_links(sender._context.kept_links | {receiver.name})
        senders = {sender for sender, _ in routes}
        wait_for(lambda: all(each.state == "open" for one in senders for each in one.links()), "the links")


@pytest.fixture
def fleet(monkeypatch):
    init = nccl._NcclEndpoint.__init__

    def init_with_route(endpoint, config):
        init(endpoint, config)
        endpoint._communicator.route = config.peer_info.gpu, config.info.gpu

    with ExitStack() as stack:
        fleet = Fleet(stack)
        monkeypatch.setattr(torch.cuda, "Stream", Stream)
        monkeypatch.setattr(torch.cuda, "Event", Event)
        monkeypatch.setattr(link, "POLL_S", 0.002)
        monkeypatch.setattr(sending, "DEVICE_BUFFER_BYTES", BUFFER_BYTES)
        monkeypatch.setattr(nccl._NcclEndpoint, "piece_bytes", BUFFER_BYTES)
        monkeypatch.setattr(nccl._NcclEndpoint, "__init__", init_with_route)
        monkeypatch.setattr(nccl, "Communicator", lambda: Communicator(fleet))
        monkeypatch.setattr(nccl, "create_id", lambda: os.urandom(nccl.ID_BYTES))
        monkeypatch.setattr(nccl, "version", lambda: "2.28.9")
        monkeypatch.setattr(nccl, "_configure_for_link", lambda _: {})
        monkeypatch.setattr(nccl, "_check_invitation", lambda *_: None)
        yield fleet
        fleet.may_abort.set()


class Transfer:
    """More pieces than a link can stage at once, from a block-major pool into a poisoned one."""

    def __init__(self, sender, receiver, key="key"):
        source = torch.randn(NUM_BLOCKS, NUM_LAYERS, BLOCK_SIZE, ROW_WORDS)
        blocks = torch.randperm(NUM_BLOCKS)
        self._expected = source[blocks].transpose(0, 1)
        self._target = torch.full(self._expected.shape, torch.nan)
        target_span = Span(PagedPool(self._target), range(NUM_BLOCKS), 0, NUM_TOKENS)
        source_span = Span(sender.register_block_major(source), blocks * NUM_LAYERS, 0, NUM_TOKENS)
        self.incoming = receiver.receive(sender.name, key, [target_span])
        self.outgoing = sender.send(receiver.name, key, [source_span])

    def check(self):
        self.incoming.wait(30)
        self.outgoing.wait(30)
        assert torch.equal(self._target, self._expected)


def device_pool(worker, is_sending):
    runtime = worker._runtime
    return (runtime._send_staging if is_sending else runtime._receive_staging)["nccl"]


def num_held(pool):
    return NUM_DEVICE_BUFFERS - pool._num_free


def test_sixteen_peers_send_and_receive_at_once_within_the_bound(fleet):
    hub = fleet.add("hub")
    peers = [fleet.add(f"peer{index}") for index in range(16)]
    routes = [(hub, peer) for peer in peers] + [(peer, hub) for peer in peers]
    fleet.link(routes)
    for transfer in [Transfer(*route) for route in routes]:
        transfer.check()
    assert fleet.num_allocated["hub"] <= staging.MAX_STAGING_BYTES // staging.DEVICE_BUFFER_BYTES
    assert hub.stats().links_broken == 0
    for is_sending in True, False:
        wait_for(lambda: not num_held(device_pool(hub, is_sending)), "the buffers")  # noqa: B023


def test_workers_that_all_send_to_each_other_need_only_one_buffer_each_way(fleet, monkeypatch):
    monkeypatch.setattr(staging, "NUM_DEVICE_BUFFERS", 1)
    routes = list(permutations([fleet.add(name) for name in "abcd"], 2))
    fleet.link(routes)
    for transfer in [Transfer(*route) for route in routes]:
        transfer.check()
    assert set(fleet.num_allocated.values()) == {2}


@pytest.mark.parametrize("is_sending", [True, False], ids=["sends", "receives"])
def test_a_lone_link_fills_its_window_and_three_stuck_links_leave_room_for_another(fleet, is_sending):
    hub = fleet.add("hub", timeout=60)
    peers = [fleet.add(name, timeout=60) for name in "abcd"]
    routes = [(hub, peer) if is_sending else (peer, hub) for peer in peers]
    fleet.link(routes)
    pool = device_pool(hub, is_sending)
    stuck = []
    for (sender, receiver), expected in zip(routes, [3, 4, 5], strict=False):
        fleet.stuck_routes.add((sender.name, receiver.name))
        stuck.append(Transfer(sender, receiver))
        wait_for(lambda: num_held(pool) == expected, "the stuck link's buffers")  # noqa: B023
    Transfer(*routes[-1]).check()
    fleet.stuck_routes.clear()
    for transfer in stuck:
        transfer.check()


@pytest.mark.parametrize("is_sending", [True, False], ids=["at the sender", "at the receiver"])
def test_a_wait_for_staging_is_not_a_lack_of_progress(fleet, is_sending):
    sender = fleet.add("a", timeout=1)
    receiver = fleet.add("b", timeout=1)
    fleet.link([(sender, receiver)])
    pool = device_pool(sender if is_sending else receiver, is_sending)
    for other_link in range(NUM_DEVICE_BUFFERS):
        assert pool.acquire(other_link, wait_s=30) is not None
    transfer = Transfer(sender, receiver)
    time.sleep(1.75)
    if is_sending:
        assert receiver.stats().staging_bytes == 0  # no receive is posted for a piece that is not gathered
    assert not transfer.incoming.done.done()
    pool.forget(0)
    transfer.check()


def test_a_link_whose_abort_hangs_keeps_its_buffers_until_the_abort_ends(fleet):
    sender = fleet.add("a", timeout=1)
    receiver = fleet.add("b", timeout=1)
    fleet.link([(sender, receiver)])
    sender.keep_links(set())
    pools = device_pool(sender, is_sending=True), device_pool(receiver, is_sending=False)
    fleet.may_abort.clear()
    fleet.stuck_routes.add(("a", "b"))
    with pytest.raises(TransferError, match="no progress"):
        Transfer(sender, receiver).outgoing.wait(30)
    fleet.stuck_routes.clear()
    Transfer(sender, receiver, "on the next link").check()
    wait_for(lambda: [num_held(pool) for pool in pools] == [MAX_BUFFERS_PER_LINK] * 2, "the others")
    fleet.may_abort.set()
    wait_for(lambda: not any(num_held(pool) for pool in pools), "the buffers")


def test_a_link_that_never_gets_a_buffer_fails_and_says_why(fleet, monkeypatch):
    sender = fleet.add("a")
    receiver = fleet.add("b")
    fleet.link([(sender, receiver)])
    for other_link in range(NUM_DEVICE_BUFFERS):
        device_pool(sender, is_sending=True).acquire(other_link, wait_s=30)
    monkeypatch.setattr(link, "MAX_WAIT_IN_TIMEOUTS", 0.01)
    with pytest.raises(TransferError, match="other links have held all the staging memory"):
        Transfer(sender, receiver).outgoing.wait(30)


def test_an_nccl_link_that_would_share_a_stream_is_refused_until_another_closes(fleet, monkeypatch):
    monkeypatch.setattr(StreamPool, "MAX_NCCL_STREAMS", 1)
    monkeypatch.setattr("p2pkv.transfer.link_selector.RETRY_S", 0)
    a, b, c = (fleet.add(name) for name in "abc")
    fleet.link([(a, b)])
    a.add_peer("c", c.address)
    c.add_peer("a", a.address)
    with pytest.raises(TransferError, match="only 1 NCCL links"):
        a.send("c", "refused", []).wait(30)
    a.remove_peer("b")
    fleet.link([(a, c)])
    Transfer(a, c).check()


@pytest.fixture
def fake_ipc(monkeypatch):
    """A handle stands for a tensor of this process, and there is no lease. Each read comes late."""
    exported = {}

    def export(_, words):
        handle = id(words).to_bytes(64, "little")
        exported[handle] = words
        return IpcTensor(handle=handle, offset=0, shape=list(words.shape))

    land = link.ReceiveLink._land

    def land_late(*arguments):
        time.sleep(0.01)
        land(*arguments)

    monkeypatch.setattr(link.ReceiveLink, "_land", land_late)
    monkeypatch.setattr(ipc.IpcSendEndpoint, "_export", export)
    monkeypatch.setattr(ipc.IpcSendEndpoint, "invite", lambda *_: {})
    monkeypatch.setattr(ipc.IpcSendEndpoint, "connect", lambda *_: None)
    monkeypatch.setattr(ipc.IpcReceiveEndpoint, "_map", lambda _, tensor: exported[tensor.handle])
    for method in "connect", "after_copy", "check_copy":
        monkeypatch.setattr(ipc.IpcReceiveEndpoint, method, lambda *_: None)


@pytest.mark.parametrize("verify", [False, True], ids=["plain", "verified"])
def test_cuda_ipc_reads_a_host_pool_through_the_senders_staging(fleet, fake_ipc, verify):
    sender = fleet.add("a", "cuda-ipc", verify=verify)
    receiver = fleet.add("b", "cuda-ipc")
    fleet.link([(sender, receiver)])
    for transfer in [Transfer(sender, receiver, key) for key in "xy"]:
        transfer.check()
    assert 1 < fleet.num_allocated["a"] <= MAX_BUFFERS_PER_LINK
    assert fleet.num_allocated["b"] == 0


def test_starved_links_are_served_in_order_and_a_closed_one_stops_waiting():
    pool = StagingPool(1, lambda: torch.empty(1))
    pool.acquire("holder", wait_s=0)
    outcomes = []

    def wait_and_give_back(name):
        try:
            pool.acquire(name, wait_s=30)
            outcomes.append(name)
        except StagingError:
            outcomes.append(f"{name} gave up")
        pool.forget(name)

    for name in "abcd":
        threading.Thread(target=wait_and_give_back, args=(name,)).start()
        wait_for(lambda: pool.is_starved(name), "the wait")  # noqa: B023
    pool.interrupt("b")
    wait_for(lambda: outcomes, "the interrupt")
    pool.release_oldest("holder")
    wait_for(lambda: len(outcomes) == 4, "the others")
    assert outcomes == ["b gave up", "a", "c", "d"]


def test_a_failed_allocation_costs_no_buffer():
    results = iter([lambda: 1 / 0, lambda: torch.empty(1)])
    pool = StagingPool(1, lambda: next(results)())
    with pytest.raises(ZeroDivisionError):
        pool.acquire("a", wait_s=0)
    assert pool.acquire("b", wait_s=0) is not None


@given(st.booleans(), st.permutations(range(5)), st.integers(0, 2), st.integers(0, 19), st.data())
def test_an_uploads_strided_copies_pack_the_region(is_block_major, blocks, first_layer, start, data):
    by_layer = torch.arange(3 * 5 * 4 * 4, dtype=torch.int32).view(3, 5, 4, 4)
    span = Span(PagedPool(by_layer), blocks, 0, 20)
    if is_block_major:
        span = Span(
            BlockMajorPool(by_layer.transpose(0, 1).contiguous()), [3 * each for each in blocks], 0, 20
        )
    layers = data.draw(st.integers(1, 3 - first_layer))
    tokens = data.draw(st.integers(1, 20 - start))
    region = Region(0, first_layer, layers, start, tokens)
    buffer = torch.full((by_layer.numel(),), -1, dtype=torch.int32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(upload, "MIN_COPY_BYTES", 0)
        copies = upload.plan_upload(region, span.pool.words, span.blocks_of(region), buffer)
    for copy in copies:
        assert copy.width <= min(copy.source_pitch, copy.target_pitch)  # as CUDA requires
        for run in range(copy.height):
            target = copy.target + run * copy.target_pitch
            ctypes.memmove(target, copy.source + run * copy.source_pitch, copy.width)
    rows = by_layer[:, blocks].flatten(1, 2)[first_layer : first_layer + layers, start : start + tokens]
    assert torch.equal(buffer[: rows.numel()], rows.flatten())
    assert (buffer[rows.numel() :] == -1).all()


@pytest.mark.parametrize(("block", "is_planned"), [(1, True), (2, False), (-1, False)])
def test_an_upload_leaves_a_block_out_of_bounds_to_the_kernel(block, is_planned):
    words = torch.empty(1, 2, 1, upload.MIN_COPY_BYTES // 4, dtype=torch.int32)
    region = Region(0, first_layer=0, layers=1, start=0, tokens=1)
    blocks = Span(PagedPool(words), [block], 0, 1).blocks_of(region)
    assert bool(upload.plan_upload(region, words, blocks, words.flatten())) is is_planned
