"""A link carries pieces in one direction between two engines, over one transport.

Each side of a link has a thread, which is the only one that ever waits for the peer. A link knows nothing of
transfers or of the channel. It is given jobs, and it reports events.
"""

import queue
import threading
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from msgspec import Struct
from torch import Tensor

from p2pkv.protocol.peers import Open, Opened, Piece, Region, Transport
from p2pkv.transfer.copier import Copier, CopyResult, Location
from p2pkv.transfer.cuda import Fence, StreamPool
from p2pkv.transfer.pool import PagedPool, Span, fp8_view_of
from p2pkv.transfer.staging import MAX_WAIT_IN_TIMEOUTS
from p2pkv.transfer.transports.endpoint import (
    Arrival,
    Endpoint,
    LinkConfig,
    LinkError,
    ReceiveEndpoint,
    SendEndpoint,
)

OPEN_TIMEOUT_S = 60  # opening compiles the copy kernels, and NCCL searches the topology
POLL_S = 0.0002  # between two checks of a posted receive
NO_PROGRESS = "the link made no progress within its deadline"

# A link's first piece is a probe: random data with a checksum. The link is open once that has landed.
PROBE_NUMBER = 0
PROBE_REGION = Region(segment=0, first_layer=0, layers=2, start=0, tokens=29)
PROBE_ROW_BYTES = 1024


class SendJob(Struct, frozen=True):
    key: str
    round: int
    region: Region
    span: Span
    fence: Fence  # the region is written once it has passed


class ReceiveJob(Struct, frozen=True):
    piece: Piece
    span: Span | None  # without one, the piece is read and dropped
    fence: Fence  # the span may be overwritten once it has passed


class _PostedReceive(Struct, frozen=True):
    job: ReceiveJob
    arrival: Arrival


class GatherRefused(Struct, frozen=True):
    """A piece of this transfer names a block that is out of bounds."""

    key: str
    result: CopyResult


class PieceLanded(Struct, frozen=True):
    piece: Piece
    result: CopyResult | None  # None if the piece was dropped


class LinkFailed(Struct, frozen=True):
    reason: str


class LinkStopped(Struct, frozen=True):
    """This follows `close`. Our side no longer touches the pools, and the peer discards any later read."""


# The first three are messages to send to the peer.
LinkEvent = Open | Opened | Piece | GatherRefused | PieceLanded | LinkFailed | LinkStopped
# The handler takes the engine's lock. If the link is closed by then, it ignores every event but
# `LinkStopped`, and returns False.
OnLinkEvent = Callable[["Link", LinkEvent], bool]


def _probe_span(device: torch.device, seed: int) -> Span:
    shape = (PROBE_REGION.layers, 4, 8, PROBE_ROW_BYTES // 4)
    words = torch.randint(1 << 31, shape, generator=torch.Generator().manual_seed(seed))
    return Span(PagedPool(words.to(torch.int32).to(device)), [2, 0, 3, 1], 0, PROBE_REGION.tokens)


def _location_of(span: Span, region: Region) -> Location:
    return Location(span.pool.words, span.blocks_of(region), fp8_view_of(span.pool))


class Link(ABC):
    """Owns one side of a link: its endpoint, its thread, its copy stream, and the pieces in flight.

    The public methods need the engine's lock, unless they say otherwise. Every use of a pool holds the
    link's pool lock, so taking that lock once after `close` proves that the pools are free.

    It borrows staging buffers from the engine, and gives them back in the order in which it took them.
    """

    def __init__(
        self,
        link_id: str,
        transport: Transport,
        endpoint: Endpoint,
        config: LinkConfig,
        on_event: OnLinkEvent,
    ) -> None:
        self.id = link_id
        self.transport = transport
        self.endpoint = endpoint
        self.is_closed = False
        self.in_flight: deque[int] = deque()  # the size of each piece that is announced and has not landed
        self.thread: threading.Thread | None = None
        self._config = config
        self._staging = config.staging
        self._on_event = on_event
        self._num_announced = 0  # pieces, with the probe
        self._deadline: float | None = config.now() + max(OPEN_TIMEOUT_S, config.timeout_s)
        self._pool_lock = threading.Lock()
        self._closing_threads: list[threading.Thread] = []
        self._closing_has_begun = threading.Event()

    @property
    def is_open(self) -> bool:
        """Whether the probe has landed. A link that is still opening is neither open nor closed."""
        probe_has_landed = self._num_announced > len(self.in_flight)
        return probe_has_landed and not self.is_closed

    def is_live_with_id(self, link_id: str) -> bool:
        """Whether a message about `link_id` is for this link. Those about a closed link are ignored."""
        return self.id == link_id and not self.is_closed

    def is_overdue(self, now: float) -> bool:
        return self._deadline is not None and now > self._deadline

    def is_starved(self) -> bool:
        """Whether it is waiting for staging memory that other links hold."""
        return self._staging is not None and self._staging.is_starved(self)

    def postpone_deadline(self) -> None:
        """The wait so far was no fault of this link's."""
        if self._deadline is not None:
            self._deadline = max(self._deadline, self._config.now() + self._config.timeout_s)

    def start(self) -> None:
        self.thread = self._config.start_thread(self._run)

    def add_in_flight(self, piece: Piece) -> None:
        self._num_announced += 1
        self.in_flight.append(piece.nbytes)
        if self._deadline is None:
            self._deadline = self._config.now() + self._config.timeout_s

    def pop_in_flight(self) -> int:
        """The oldest piece has landed. Returns its size. An idle link has no deadline."""
        nbytes = self.in_flight.popleft()
        self._deadline = self._config.now() + self._config.timeout_s if self.in_flight else None
        return nbytes

    def close(self) -> None:
        """Returns at once. The interrupt can hang, so the pools are released on a separate thread."""
        self.is_closed = True
        self._deadline = None
        self._wake_thread()
        if self._staging:
            self._staging.interrupt(self)
        self._closing_threads = [
            self._config.start_thread(self.endpoint.interrupt),
            self._config.start_thread(self._release_pools),
        ]
        self._closing_has_begun.set()

    @abstractmethod
    def _wake_thread(self) -> None:
        """End the thread's wait for a job."""

    @abstractmethod
    def _serve(self) -> None:
        """Connect, and then run jobs until the link is closed."""

    def _run(self) -> None:
        device = self._config.device
        streams = self._config.streams
        stream = streams.acquire(StreamPool.COPY_PRIORITY) if device.type == "cuda" else None
        try:
            if stream:
                torch.cuda.set_stream(stream)
            self._copier = Copier(device, stream)
            self._serve()
        except Exception as error:
            self._fail(error)
        self._closing_has_begun.wait()
        for thread in self._closing_threads:
            thread.join()
        if stream:
            streams.release(stream, StreamPool.COPY_PRIORITY)
        self.endpoint.close()
        # Only now is the lease revoked, NCCL aborted and every stream idle. If one of those hangs, the link
        # keeps its buffers for good.
        if self._staging:
            self._staging.forget(self)

    def _acquire_staging(self) -> Tensor:
        assert self._staging
        wait_s = MAX_WAIT_IN_TIMEOUTS * self._config.timeout_s
        buffer = self._staging.acquire(self, wait_s)
        if buffer is None:
            raise LinkError(f"other links have held all the staging memory for {wait_s:g} s")
        return buffer

    def _release_staging(self) -> None:
        assert self._staging
        self._staging.release_oldest(self)

    def _report(self, event: LinkEvent) -> None:
        if not self._on_event(self, event):
            raise LinkError("closed")

    def _fail(self, error: Exception) -> None:
        """Whatever a transport raises ends this link, and nothing else."""
        self._on_event(self, LinkFailed(str(error) or type(error).__name__))

    def _release_pools(self) -> None:
        with self._pool_lock:
            self.endpoint.revoke()
        self._on_event(self, LinkStopped())

    @contextmanager
    def _using_pool(self) -> Iterator[None]:
        """Hold the pool lock, which `_release_pools` must be able to take after `close`.

        So nothing in the block may wait for the peer, except `transfer_in_place`, which `interrupt` ends.
        """
        with self._pool_lock:
            if self.is_closed:
                raise LinkError("closed")
            yield

    def _in_place_runs(self, span: Span | None, region: Region, verify: bool) -> list[memoryview] | None:
        """A piece's memory, if the endpoint can use it in place. Checksums and bad ids need the copier."""
        if span and not verify and self.endpoint.can_transfer_in_place(span.pool):
            return span.runs_of(region)
        return None


class SendLink(Link):
    """The sender's side. Its thread gathers each piece, has it announced, and gives it to the endpoint."""

    endpoint: SendEndpoint

    def __init__(
        self,
        transport: Transport,
        endpoint: SendEndpoint,
        config: LinkConfig,
        pools: list[PagedPool],
        on_event: OnLinkEvent,
    ) -> None:
        super().__init__(uuid.uuid4().hex, transport, endpoint, config, on_event)
        self._pools = pools
        self._verify = config.info.verify or config.peer_info.verify
        self._jobs: queue.SimpleQueue[SendJob | Opened | None] = queue.SimpleQueue()
        self._num_jobs = 1  # with the probe
        self._staged_numbers: deque[int] = deque()  # of the pieces that hold a buffer until they have landed

    def pop_in_flight(self) -> int:
        number = self._num_announced - len(self.in_flight)
        if self._staged_numbers and self._staged_numbers[0] == number:
            self._staged_numbers.popleft()
            self._release_staging()
        return super().pop_in_flight()

    def send(self, job: SendJob) -> Piece | None:
        """Queue a job for the thread, or if it needs no wait and no copy, return its piece to announce."""
        pool = job.span.pool
        is_next = self._num_jobs == self._num_announced
        self._num_jobs += 1
        if is_next and not job.fence and not self._verify and self.endpoint.is_mapped_by_peer(pool):
            return self._describe_piece(job, _location_of(job.span, job.region), None)
        self.submit(job)
        return None

    def submit(self, job: SendJob | Opened) -> None:
        """Give the thread a piece to send, or the receiver's answer to its invitation."""
        self._jobs.put(job)

    def _wake_thread(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        invitation = Open(link=self.id, transport=self.transport, **self.endpoint.invite(self._pools))
        self._report(invitation)
        while job := self._jobs.get():
            if isinstance(job, Opened):
                self.endpoint.connect(invitation, job)
                self._send_probe()
            else:
                self._send_piece(job, self._verify)

    def _send_probe(self) -> None:
        span = _probe_span(self._config.device, seed=1)
        self._send_piece(SendJob("probe", 0, PROBE_REGION, span, None), verify=True)

    def _send_piece(self, job: SendJob, verify: bool) -> None:
        pool = job.span.pool
        source = _location_of(job.span, job.region)
        if job.fence:
            job.fence.synchronize()

        if runs := self._in_place_runs(job.span, job.region, verify):
            self._report(self._describe_piece(job, source, None))
            with self._using_pool():
                self.endpoint.transfer_in_place(runs)
            return

        # The buffer is taken after the fence, so that it is not held while the model still computes.
        target = Location(self._acquire_staging()) if self.endpoint.needs_staging(pool) else None
        checksum = None
        if target or verify:
            with self._using_pool():
                self._copier.launch(job.region, pool.row_bytes // 4, source, target, verify)
                result = self._copier.finish()
            if verify:
                checksum = result.checksum
            if result.error:
                self._report(GatherRefused(job.key, result))  # the piece is still sent, and then dropped

        # A piece is announced only once it is gathered. The announcement makes the peer post an NCCL receive,
        # and while that waits, the peer cannot load a kernel.
        piece = self._describe_piece(job, target or source, checksum)
        if target:
            self._send_staged(piece, target.words)
        else:
            self._report(piece)

    def _send_staged(self, piece: Piece, staging: Tensor) -> None:
        if self.endpoint.reads_staging_until_landed:
            self._staged_numbers.append(piece.number)  # before the report, after which it can land
        self._report(piece)
        self.endpoint.send(staging, piece.nbytes)
        if not self.endpoint.reads_staging_until_landed:
            self._release_staging()

    def _describe_piece(self, job: SendJob, source: Location, checksum: int | None) -> Piece:
        return Piece(
            link=self.id,
            number=self._num_announced,
            key=job.key,
            round=job.round,
            region=job.region,
            row_bytes=job.span.pool.row_bytes,
            checksum=checksum,
            **self.endpoint.describe(source),
        )


class ReceiveLink(Link):
    """The receiver's side. It lands pieces in order: it waits for each one, and scatters it to its span."""

    endpoint: ReceiveEndpoint

    def __init__(
        self, invitation: Open, endpoint: ReceiveEndpoint, config: LinkConfig, on_event: OnLinkEvent
    ) -> None:
        super().__init__(invitation.link, invitation.transport, endpoint, config, on_event)
        self._invitation = invitation
        self._jobs: queue.SimpleQueue[ReceiveJob | None] = queue.SimpleQueue()
        # Each count has one writer, so they need no lock. While they are equal, the thread is idle.
        self._num_jobs_queued = 0
        self._num_jobs_done = 0

    def may_come_next(self, piece: Piece) -> bool:
        """Whether a piece is in order, and within the endpoint's limits."""
        if piece.number != self._num_announced:
            return False
        if piece.nbytes > self.endpoint.piece_bytes or len(self.in_flight) >= self.endpoint.window:
            return False
        if piece.number == PROBE_NUMBER:
            is_probe_shaped = piece.region == PROBE_REGION and piece.row_bytes == PROBE_ROW_BYTES
            return is_probe_shaped and piece.checksum is not None
        return True

    def receive(self, job: ReceiveJob) -> None:
        """Land a piece on this thread if it needs no wait, or else queue it for the link's thread.

        The thread that reads the mailbox calls this, without the engine's lock.
        """
        try:
            is_idle = self._num_jobs_queued == self._num_jobs_done
            is_ready = is_idle and (not job.fence or job.fence.query())
            # This thread also checks the deadlines. So it must never wait behind a stuck NCCL call, which
            # only a deadline would end.
            arrival = None
            if is_ready and not self._config.streams.has_served_nccl:
                arrival = self.endpoint.try_receive(job.piece)
            if arrival:
                self._land(job, arrival)
            else:
                self._num_jobs_queued += 1
                self._jobs.put(job)
        except Exception as error:
            self._fail(error)

    def _wake_thread(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        self._report(Opened(link=self.id, **self.endpoint.answer(self._invitation)))
        self.endpoint.connect(self._invitation)
        posted: deque[_PostedReceive] = deque()
        job: ReceiveJob | None = None  # the next one to begin
        while not self.is_closed:
            if posted and posted[0].arrival.is_ready():
                oldest = posted.popleft()
                self._land(oldest.job, oldest.arrival)
                if self._staging:
                    self._release_staging()
                self._num_jobs_done += 1
            elif job is None:
                with suppress(queue.Empty):
                    job = self._jobs.get(timeout=POLL_S if posted else None)
            elif self._try_to_begin(job, posted):
                job = None

    def _try_to_begin(self, job: ReceiveJob, posted: deque[_PostedReceive]) -> bool:
        """Land a piece in place, or post its receive. Returns False if there is no buffer for it yet."""
        piece = job.piece
        if not posted and (runs := self._in_place_runs(job.span, piece.region, piece.checksum is not None)):
            self._land_in_place(job, runs)
            self._num_jobs_done += 1
            return True

        staging = None
        if self._staging:
            # Only this thread frees the buffers of the posted receives, so it must not wait while it has any.
            staging = self._staging.acquire(self, POLL_S) if posted else self._acquire_staging()
            if staging is None:
                return False
        is_last = job.span is None or job.span.ends_with(piece.region)
        posted.append(_PostedReceive(job, self.endpoint.receive(piece, is_last, staging)))
        return True

    def _land_in_place(self, job: ReceiveJob, runs: list[memoryview]) -> None:
        if job.fence:
            job.fence.synchronize()
        with self._using_pool():
            self.endpoint.transfer_in_place(runs)
        self._report(PieceLanded(job.piece, CopyResult(violations=0, error=None, checksum=0)))

    def _land(self, job: ReceiveJob, arrival: Arrival) -> None:
        piece = job.piece
        span = _probe_span(self._config.device, seed=2) if piece.number == PROBE_NUMBER else job.span
        result = None
        if span:
            if job.fence:
                job.fence.synchronize()
            target = _location_of(span, piece.region)
            verify = piece.checksum is not None
            with self._using_pool():
                try:
                    self._copier.launch(piece.region, piece.row_bytes // 4, arrival.location, target, verify)
                    self.endpoint.after_copy(self._copier.stream_handle)
                finally:
                    result = self._copier.finish()
                self.endpoint.check_copy()
        self._report(PieceLanded(piece, result))
