"""One direction between two engines. Each end has a thread, the only one that ever waits on the peer."""

import queue
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Generic, Protocol, TypeVar

import torch
from msgspec import Struct

from p2pkv.protocol.peers import Open, Opened, PeerMessage, Piece, Region, Transport
from p2pkv.transfer.copier import Copier, Outcome, Place
from p2pkv.transfer.cuda import Fence, Streams, spawn
from p2pkv.transfer.pool import PagedPool, Span
from p2pkv.transfer.transports.ends import Arrival, End, LinkError, Pair, ReceiveEnd, SendEnd

OPEN_TIMEOUT_S = 60  # opening compiles the copy kernels, and NCCL searches the topology
POLL_S = 0.0002
PROBE = Region(segment=0, first_layer=0, layers=2, start=0, tokens=29)
PROBE_ROW_BYTES = 1024


class SendJob(Struct, frozen=True):
    key: str
    round: int
    region: Region
    span: Span
    fence: Fence


class ReceiveJob(Struct, frozen=True):
    piece: Piece
    span: Span | None  # None: read it and drop it
    fence: Fence


class Owner(Protocol):
    """What a link's threads call, each time within a turn."""

    def turn(self) -> AbstractContextManager[None]: ...

    def post(self, message: PeerMessage) -> None: ...

    def break_link(self, reason: str) -> None: ...

    def stopped(self) -> None:
        """After `close`: no pool is touched any more, by us or by the peer."""


class SendOwner(Owner, Protocol):
    def gather_failed(self, key: str, outcome: Outcome) -> None: ...


class ReceiveOwner(Owner, Protocol):
    def landed(self, piece: Piece, outcome: Outcome | None) -> None: ...


def _probe_span(device: torch.device, seed: int) -> Span:
    shape = (PROBE.layers, 4, 8, PROBE_ROW_BYTES // 4)
    words = torch.randint(1 << 31, shape, generator=torch.Generator().manual_seed(seed))
    return Span(PagedPool(words.to(torch.int32).to(device)), [2, 0, 3, 1], 0, PROBE.tokens)


E = TypeVar("E", bound=End)
J = TypeVar("J")
W = TypeVar("W", bound=Owner)


class Link(ABC, Generic[E, J, W]):
    def __init__(self, link_id: str, transport: Transport, end: E, pair: Pair, owner: W) -> None:
        self.id, self.transport, self.end = link_id, transport, end
        self.closed = False
        self.pieces = 0  # announced, the probe included
        self.under_way: deque[int] = deque()  # the bytes of each that has not landed
        self.deadline: float | None = time.monotonic() + max(OPEN_TIMEOUT_S, pair.timeout_s)
        self._pair, self._owner = pair, owner
        self._jobs: queue.SimpleQueue[J | None] = queue.SimpleQueue()
        self._gate = threading.Lock()
        self._closers: list[threading.Thread] = []
        self._closing = threading.Event()
        self.thread = self._spawn(self._main)

    @property
    def is_open(self) -> bool:
        return self.pieces > len(self.under_way) and not self.closed

    def submit(self, job: J) -> None:
        self._jobs.put(job)

    def announced(self, piece: Piece) -> None:
        self.pieces += 1
        self.under_way.append(piece.nbytes)
        self.deadline = self.deadline or time.monotonic() + self._pair.timeout_s

    def progressed(self) -> int:
        """The oldest piece has landed. The clock runs only while another is under way."""
        nbytes = self.under_way.popleft()
        self.deadline = time.monotonic() + self._pair.timeout_s if self.under_way else None
        return nbytes

    def close(self) -> None:
        """Returns at once. An abort can hang, so the pools are let go without waiting for it."""
        self.closed, self.deadline = True, None
        self._jobs.put(None)
        self._closers = [self._spawn(self.end.interrupt), self._spawn(self._let_go)]
        self._closing.set()

    @abstractmethod
    def _serve(self) -> None: ...

    def _revoke(self) -> None:
        pass

    def _runs(self, span: Span | None, region: Region, verify: bool) -> list[memoryview] | None:
        """A piece's memory, if the transport can use it in place. Checksums and bad ids need the copier."""
        return span.runs_of(region) if span and not verify and self.end.reaches(span.pool) else None

    @contextmanager
    def _touching_pool(self) -> Iterator[None]:
        """Around every use of a pool. Only `move` waits on the peer inside, and closing ends that."""
        with self._gate:
            if self.closed:
                raise LinkError("closed")
            yield

    @contextmanager
    def _turn(self) -> Iterator[W]:
        """A closed link has no more say: its owner may already have another."""
        with self._owner.turn():
            if self.closed:
                raise LinkError("closed")
            yield self._owner

    def _post(self, message: PeerMessage) -> None:
        with self._turn() as owner:
            owner.post(message)

    def _fail(self, error: Exception) -> None:
        """Whatever a transport raises ends this link and no more."""
        with suppress(LinkError), self._turn() as owner:
            owner.break_link(str(error) or type(error).__name__)

    def _let_go(self) -> None:
        with self._gate:
            self._revoke()
        with self._owner.turn():
            self._owner.stopped()

    def _main(self) -> None:
        device, streams = self._pair.device, self._pair.streams
        stream = streams.take(Streams.COPY) if device.type == "cuda" else None
        try:
            if stream:
                torch.cuda.set_stream(stream)
            self._copier = Copier(device, stream)
            self._serve()
        except Exception as error:
            self._fail(error)
        self._closing.wait()
        for closer in self._closers:
            closer.join()
        if stream:
            streams.give_back(stream, Streams.COPY)
        self.end.close()

    def _spawn(self, target: Callable[[], None]) -> threading.Thread:
        return spawn(target, self._pair.device, f"p2pkv-{self.transport}")


class SendLink(Link[SendEnd, SendJob | Opened, SendOwner]):
    def __init__(
        self, transport: Transport, end: SendEnd, pair: Pair, pools: list[PagedPool], owner: SendOwner
    ) -> None:
        self._pools = pools
        self._verify = pair.card.verify or pair.peer_card.verify
        self._given = 1  # pieces, with the probe
        super().__init__(uuid.uuid4().hex, transport, end, pair, owner)

    def send(self, job: SendJob) -> None:
        """Within a turn. A piece with nothing to wait for or gather is announced in this very turn."""
        pool, next_in_line = job.span.pool, self._given == self.pieces
        self._given += 1
        if next_in_line and not (job.fence or self._verify) and self.end.is_shared(pool):
            self._owner.post(self._piece(job, Place(pool.words, job.span.blocks_of(job.region)), None))
        else:
            self.submit(job)

    def _serve(self) -> None:
        invitation = Open(link=self.id, transport=self.transport, **self.end.invite(self._pools))
        self._post(invitation)
        while job := self._jobs.get():
            if isinstance(job, Opened):
                self.end.connect(invitation, job)
                self._send(SendJob("probe", 0, PROBE, _probe_span(self._pair.device, 1), None), True)
            else:
                self._send(job, self._verify)

    def _send(self, job: SendJob, verify: bool) -> None:
        pool = job.span.pool
        place, staging, checksum = Place(pool.words, job.span.blocks_of(job.region)), self.end.staging(), None
        if job.fence:
            job.fence.synchronize()
        if runs := self._runs(job.span, job.region, verify):
            self._post(self._piece(job, place, None))
            with self._touching_pool():
                self.end.move(runs)
            return
        if staging is not None or verify:
            with self._touching_pool():
                target = None if staging is None else Place(staging)
                self._copier.launch(job.region, pool.row_bytes // 4, place, target, verify)
                outcome = self._copier.finish()
            checksum = outcome.checksum if verify else None
            if outcome.error:
                with self._turn() as owner:
                    owner.gather_failed(job.key, outcome)  # the piece still goes, and is dropped there
        # Announced only once it is gathered: a posted NCCL receive holds up the receiver's kernel loads.
        piece = self._piece(job, place, checksum)
        self._post(piece)
        if staging is not None:
            self.end.send(staging, piece.nbytes)

    def _piece(self, job: SendJob, place: Place, checksum: int | None) -> Piece:
        return Piece(
            link=self.id,
            number=self.pieces,
            key=job.key,
            round=job.round,
            region=job.region,
            row_bytes=job.span.pool.row_bytes,
            checksum=checksum,
            **self.end.describe(place),
        )

    def _revoke(self) -> None:
        self.end.revoke()


class ReceiveLink(Link[ReceiveEnd, ReceiveJob, ReceiveOwner]):
    def __init__(self, invitation: Open, end: ReceiveEnd, pair: Pair, owner: ReceiveOwner) -> None:
        self._invitation = invitation
        self._given = self._through = 0  # pieces, to and by the link's thread
        super().__init__(invitation.link, invitation.transport, end, pair, owner)

    def take(self, job: ReceiveJob) -> None:
        """After a turn, on the mailbox's reader. A piece with nothing to wait for lands right here."""
        try:
            next_in_line = self._given == self._through and (not job.fence or job.fence.query())
            # The deadlines wait for this thread, so it must never wait behind a call that only they can end.
            if next_in_line and not self._pair.streams.had_wire and (arrival := self.end.at_hand(job.piece)):
                self._land(job, arrival)
            else:
                self._given += 1
                self.submit(job)
        except Exception as error:
            self._fail(error)

    def _serve(self) -> None:
        self._post(Opened(link=self.id, **self.end.answer(self._invitation)))
        self.end.connect(self._invitation)
        posted: deque[tuple[ReceiveJob, Arrival]] = deque()
        while not self.closed:
            if posted and posted[0][1].ready():
                self._land(*posted.popleft())
                self._through += 1
                continue
            with suppress(queue.Empty):
                if not (job := self._jobs.get(timeout=POLL_S if posted else None)):
                    continue
                if not posted and (
                    runs := self._runs(job.span, job.piece.region, job.piece.checksum is not None)
                ):
                    self._land_in_place(job.piece, runs)
                    self._through += 1
                else:
                    last = job.span is None or job.span.ends_with(job.piece.region)
                    posted.append((job, self.end.receive(job.piece, last)))

    def _land_in_place(self, piece: Piece, runs: list[memoryview]) -> None:
        with self._touching_pool():
            self.end.move(runs)
        with self._turn() as owner:
            owner.landed(piece, Outcome(violations=0, error=None, checksum=0))

    def _land(self, job: ReceiveJob, arrival: Arrival) -> None:
        piece, outcome = job.piece, None
        span = _probe_span(self._pair.device, 2) if piece.number == 0 else job.span
        if span:
            if job.fence:
                job.fence.synchronize()
            target = Place(span.pool.words, span.blocks_of(piece.region))
            with self._touching_pool():
                try:
                    words, verify = piece.row_bytes // 4, piece.checksum is not None
                    self._copier.launch(piece.region, words, arrival.place, target, verify)
                    self.end.after_copy(self._copier.stream)
                finally:
                    outcome = self._copier.finish()
                self.end.confirm()
        with self._turn() as owner:
            owner.landed(piece, outcome)
