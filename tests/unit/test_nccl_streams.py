"""How NCCL endpoints use their streams: that they cannot deadlock, and what their delays cost and save.

The real endpoints run on a model of a GPU. Its streams run their work in order, on a clock of its own.
"""

from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from unittest.mock import Mock

import pytest
import torch

from p2pkv.protocol.peers import Open, Opened, PeerInfo
from p2pkv.transfer.cuda import StreamPool
from p2pkv.transfer.transports import nccl
from p2pkv.transfer.transports.endpoint import LinkConfig, LinkError

STEP_S = 0.0005  # of the model's clock
MIB = 1 << 20
PIECE_BYTES = 64 * MIB  # what prefill streams at a time
LINK_S = 0.012  # for a piece to cross, once both ends have posted it and the one before has crossed
KERNEL_S = 0.002  # the least that a kernel takes, even if its data is waiting
PROMISED_DELAY_S = 0.04  # the manual gives this as the longest that a piece is held


class Event:
    def __init__(self):
        self._has_fired = False

    def record(self, stream):
        stream.queue.append(self)

    def query(self):
        return self._has_fired

    def run(self, now):
        self._has_fired = True
        return True


class Pause:
    def __init__(self, seconds):
        self._seconds = seconds
        self._ends_at = None

    def run(self, now):
        if self._ends_at is None:
            self._ends_at = now + self._seconds
        return now >= self._ends_at


@dataclass
class Kernel:
    """A send or a receive. It holds its stream until the other end's kernel runs and the data has crossed."""

    posted_at: float
    link_s: float
    other_end: list  # its kernels, in order
    index: int
    started_at: float | None = None
    ended_at: float | None = None

    def run(self, now):
        if self.started_at is None:
            self.started_at = now
        if self.index >= len(self.other_end):
            return False
        other = self.other_end[self.index]
        if other.started_at is None:
            return False
        crosses_from = max(self.posted_at, other.posted_at)
        if self.index:
            crosses_from = max(crosses_from, self.other_end[self.index - 1].ended_at)
        if now < max(crosses_from + self.link_s, self.started_at + KERNEL_S):
            return False
        self.ended_at = now
        return True


class Stream:
    def __init__(self):
        self.queue = deque()
        self.cuda_stream = self  # its handle


class Communicator:
    def __init__(self, gpu):
        self.error = None
        self._gpu = gpu

    def join(self, nccl_id, rank):
        ends = self._gpu.ends_by_id.setdefault(nccl_id, ([], []))
        self.kernels = ends[rank]
        self._other_kernels = ends[1 - rank]

    def send(self, pointer, nbytes, peer, stream):
        kernel = Kernel(self._gpu.now, self._gpu.link_s, self._other_kernels, len(self.kernels))
        self.kernels.append(kernel)
        stream.queue.append(kernel)

    receive = send

    def check(self):
        if self.error:
            raise self.error


class Gpu:
    def __init__(self):
        self.now = 0.0
        self.link_s = LINK_S
        self.streams = []
        self.ends_by_id = {}

    def new_stream(self, *_, **__):
        self.streams.append(Stream())
        return self.streams[-1]

    def step(self):
        self.now += STEP_S
        for stream in self.streams:
            while stream.queue and stream.queue[0].run(self.now):
                stream.queue.popleft()


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "Stream", gpu.new_stream)
    monkeypatch.setattr(nccl, "Communicator", lambda: Communicator(gpu))
    monkeypatch.setattr(nccl, "pause", lambda stream, seconds: stream.queue.append(Pause(seconds)))
    monkeypatch.setattr(nccl, "create_id", lambda: bytes([len(gpu.ends_by_id)]) * nccl.ID_BYTES)
    monkeypatch.setattr(nccl, "_check_invitation", lambda *_: None)
    monkeypatch.setattr(nccl, "_configure_for_link", lambda _: {})
    monkeypatch.setattr(nccl, "version", lambda: "2.28.9")
    return gpu


@dataclass
class Rank:
    info: PeerInfo
    streams: StreamPool


def new_rank(gpu_name="0"):
    return Rank(PeerInfo(machine="m", gpu=gpu_name), StreamPool(torch.device("cuda")))


class Link:
    """Two connected endpoints, driven as the threads of a real link drive them."""

    def __init__(self, gpu, sender, receiver):
        self._gpu = gpu
        self._sender = nccl.NcclSendEndpoint(self._config(sender, receiver))
        self._receiver = nccl.NcclReceiveEndpoint(self._config(receiver, sender))
        invitation = Open("link", "nccl", **self._sender.invite([]))
        answer = Opened("link", **self._receiver.answer(invitation))
        self._receiver.connect(invitation)
        self._sender.connect(invitation, answer)
        self.receiver_communicator = self._receiver._communicator
        self.receives = self.receiver_communicator.kernels
        self.ready_at = []  # for each piece
        self._posted = deque()

    def send(self, nbytes=PIECE_BYTES):
        self._sender.send(Mock(), nbytes)

    def receive(self, nbytes=PIECE_BYTES, is_last=False):
        self._posted.append(self._receiver.receive(Mock(nbytes=nbytes), is_last, Mock()))

    def poll(self):
        while self._posted and self._posted[0].is_ready():
            self._posted.popleft()
            self.ready_at.append(self._gpu.now)

    def run(self, seconds):
        for _ in range(round(seconds / STEP_S)):
            self._gpu.step()
            self.poll()

    def stream(self, num_pieces, interval_s):
        """Send pieces at this interval, or later if the window is full. The last one completes its span."""
        for index in range(num_pieces):
            while len(self._posted) == self._receiver.window:
                self.run(STEP_S)
            self.send()
            self.receive(is_last=index == num_pieces - 1)
            self.run(interval_s)
        self.run(1)
        assert len(self.ready_at) == len(self.receives)

    def _config(self, own, peer):
        return LinkConfig(None, own.streams, "host", own.info, "peer", peer.info, 10, self._now, None)

    def _now(self):
        return self._gpu.now


@pytest.fixture
def link(gpu):
    """Between two processes on one GPU."""
    return Link(gpu, new_rank(), new_rank())


def run_ring(gpu, ranks):
    """Each rank queues a send to the next before any rank posts a receive. Returns the pieces that came."""
    links = [Link(gpu, sender, receiver) for sender, receiver in pairwise([*ranks, ranks[0]])]
    for link in links:
        link.send()
    for link in links:
        link.receive(is_last=True)
    for link in links:
        link.run(0.1)
    return sum(len(link.ready_at) for link in links)


@pytest.mark.parametrize("num_ranks", [2, 3, 8])
def test_a_cycle_of_ranks_that_all_send_first_does_not_deadlock(gpu, num_ranks):
    assert run_ring(gpu, [new_rank(str(index)) for index in range(num_ranks)]) == num_ranks


def test_that_cycle_would_deadlock_if_a_ranks_links_shared_a_stream(gpu):
    ranks = [new_rank(str(index)) for index in range(3)]
    for rank in ranks:
        rank.streams.acquire = Mock(return_value=gpu.new_stream())
    assert run_ring(gpu, ranks) == 0


def test_a_peer_that_never_sends_holds_up_no_other_link(gpu):
    receiver = new_rank("0")
    stuck = Link(gpu, new_rank("1"), receiver)
    healthy = Link(gpu, new_rank("2"), receiver)
    stuck.receive()
    healthy.stream(5, interval_s=0.02)
    stuck.poll()
    assert stuck.ready_at == []


def test_a_piece_is_not_ready_before_its_data_has_come_however_long_that_takes(link):
    link.receive()
    link.run(1)
    assert link.ready_at == []
    link.send()
    link.run(2 * LINK_S)
    assert link.ready_at == [link.receives[0].ended_at]


def test_a_streamed_piece_with_no_successor_is_held_only_briefly(link):
    link.send()
    link.receive()
    link.run(1)
    (ready_at,) = link.ready_at
    assert link.receives[0].ended_at < ready_at <= PROMISED_DELAY_S + STEP_S


def test_on_a_shared_gpu_a_streamed_receive_hardly_spins_for_its_data(link):
    link.stream(10, interval_s=0.02)
    for receive in link.receives[:-1]:
        assert receive.ended_at - receive.started_at < LINK_S / 4


def test_on_a_shared_gpu_each_scatter_shares_the_time_slice_of_the_next_receive(link):
    link.stream(10, interval_s=0.02)
    assert link.ready_at[:-1] == [receive.started_at for receive in link.receives[1:]]


@pytest.mark.parametrize(
    ("receiver_gpu", "nbytes", "is_last"),
    [("1", PIECE_BYTES, False), ("0", PIECE_BYTES, True), ("0", PIECE_BYTES + 1, False)],
    ids=["on two GPUs", "the last of a span", "too large for NCCL to buffer"],
)
def test_other_pieces_are_not_delayed(gpu, receiver_gpu, nbytes, is_last):
    link = Link(gpu, new_rank("0"), new_rank(receiver_gpu))
    link.send(nbytes)
    link.receive(nbytes, is_last)
    link.run(1)
    (receive,) = link.receives
    assert receive.started_at == STEP_S
    assert link.ready_at == [receive.ended_at]


def test_delays_do_not_add_up_on_a_link_that_lags_and_they_resume_afterwards(gpu, link):
    def burst_s(link):
        started_at = gpu.now
        link.stream(60, interval_s=0)
        return link.ready_at[-1] - started_at

    gpu.link_s = LINK_S / 3  # a pause now lasts longer than a piece's crossing
    never_delayed = Link(gpu, new_rank("0"), new_rank("1"))
    assert burst_s(link) < burst_s(never_delayed) + 2 * PROMISED_DELAY_S

    gpu.link_s = LINK_S
    link.stream(2, interval_s=0.02)
    streamed = link.receives[-2]
    assert streamed.ended_at - streamed.started_at < LINK_S / 4


def test_an_error_of_the_communicator_shows_while_a_piece_is_held(link):
    link.send()
    link.receive()
    link.run(2 * LINK_S)
    assert link.ready_at == []
    link.receiver_communicator.error = LinkError("the peer has gone")
    with pytest.raises(LinkError, match="has gone"):
        link.poll()
