"""The transfers from one peer, and the link that carries them."""

import logging
from concurrent.futures import Future
from functools import partial

from p2pkv.protocol.peers import Abandon, Close, Landed, Offer, Open, Opened, PeerInfo, Piece, Seal, Waiting
from p2pkv.transfer.channel.peer_channel import Channel
from p2pkv.transfer.context import EngineContext
from p2pkv.transfer.copier import CopyResult
from p2pkv.transfer.cuda import Fence
from p2pkv.transfer.link import (
    NO_PROGRESS,
    PROBE_NUMBER,
    Link,
    LinkEvent,
    LinkFailed,
    LinkStopped,
    OnLinkEvent,
    PieceLanded,
    ReceiveJob,
    ReceiveLink,
)
from p2pkv.transfer.pool import Span
from p2pkv.transfer.records import Callback, IncomingRecord, TransferError, new_future
from p2pkv.transfer.state.receiver import Offered, ReceivePiece, Receiver, Withdrawn
from p2pkv.transfer.state.table import Ended
from p2pkv.transfer.topology import NoTransport, candidates
from p2pkv.transfer.transports.endpoint import LinkError

log = logging.getLogger(__name__)


class ReceivingSide:
    """Owns the receiver's state machine, its records, and at most one receive link.

    Every method needs the engine's lock. The `Peer` takes it, also for `on_link_event`. What must run
    without the lock is added to a list of callbacks.
    """

    def __init__(
        self, context: EngineContext, peer: str, peer_host: str, channel: Channel, on_link_event: OnLinkEvent
    ) -> None:
        self.machine = Receiver(context.queue_timeout_s)
        self.records: dict[str, IncomingRecord] = {}
        self.link: ReceiveLink | None = None
        self._context = context
        self._runtime = context.runtime
        self._stats = context.stats
        self._peer = peer
        self._peer_host = peer_host
        self._peer_info: PeerInfo | None = None  # None while the peer is lost
        self._channel = channel
        self._on_link_event = on_link_event
        self._next_invitation: Open | None = None  # it waits until the last link has stopped
        self._link_error = ""

    # From our own caller.

    def expect(self, key: str) -> IncomingRecord:
        self.machine.expect(key, self._runtime.now())
        record = IncomingRecord(key, [])
        self.records[key] = record
        if self.link:
            record.is_worth_polling = self.link.endpoint.is_worth_polling
        return record

    def accept(self, record: IncomingRecord, spans: list[Span], fence: Fence) -> None:
        if not record.has_ended:
            self.machine.accept(record.key, [span.segment() for span in spans])
            record.spans = spans
            record.fence = fence

    def withdraw(self, record: IncomingRecord) -> Future[bool]:
        """A call during a withdrawal gets that withdrawal's future."""
        if record.withdrawn is None:
            record.withdrawn = new_future()
            if not record.has_ended:
                self.machine.withdraw(record.key)
        return record.withdrawn

    # From the peer, and from the clock.

    def on_peer_found(self, info: PeerInfo) -> None:
        self._peer_info = info

    def on_peer_lost(self, reason: str) -> None:
        self._peer_info = None
        self._next_invitation = None
        self._break_link(reason)
        self.machine.cancel_all(reason)

    def on_message(
        self, message: Offer | Seal | Abandon | Piece | Open | Close, now: float, callbacks: list[Callback]
    ) -> None:
        if isinstance(message, (Offer, Seal, Abandon)):
            self.machine.on_message(message, now)
        elif isinstance(message, Open):
            self._break_link("the sender opened another link")
            self._next_invitation = message
            self._open_link()
        elif self.link is None or not self.link.is_live_with_id(message.link):
            return
        elif isinstance(message, Piece):
            self._on_piece(self.link, message, callbacks)
        elif message.is_idle:
            self._close_link(self.link, message.reason)
        else:
            self._break_link(message.reason)

    def tick(self, now: float) -> None:
        self.machine.tick(now)
        if self.link and self.link.is_starved():
            self.link.postpone_deadline()
            self._channel.outbox.append(Waiting(link=self.link.id))
        if self.link and self.link.is_overdue(now):
            self._break_link(NO_PROGRESS)
        self._open_link()

    # From the link.

    def on_link_event(self, link: Link, event: LinkEvent) -> bool:
        if isinstance(event, LinkStopped):
            self.link = None
            self.machine.on_link_stopped(self._link_error)
            self._open_link()
        elif link.is_closed:
            return False
        elif isinstance(event, PieceLanded):
            self._acknowledge(link, event.piece, event.result)
        elif isinstance(event, Opened):
            self._channel.outbox.append(event)
        else:
            assert isinstance(event, LinkFailed)
            self._break_link(event.reason)
        return True

    # Before the lock is released.

    def run_actions(self, callbacks: list[Callback]) -> None:
        for action in self.machine.take_actions():
            if isinstance(action, ReceivePiece):
                assert self.link
                # The link may run the copy on this thread, so it is called without the lock.
                callbacks.append(partial(self.link.receive, self._job_for(action)))
            elif isinstance(action, Offered):
                self._report_offer(action.offer, callbacks)
            elif isinstance(action, Ended):
                record = self.records.pop(action.key)
                if not record.is_offered:
                    callbacks.append(partial(record.offered.set_exception, TransferError(action.error)))
                callbacks.append(record.end(action.error, action.note))
            elif isinstance(action, Withdrawn):
                record = self.records[action.key]
                assert record.withdrawn
                callbacks.append(partial(record.withdrawn.set_result, True))
                record.withdrawn = None
            else:
                self._channel.outbox.append(action)

    def _job_for(self, action: ReceivePiece) -> ReceiveJob:
        piece = action.piece
        if not action.keep:
            return ReceiveJob(piece, None, None)
        record = self.records[piece.key]
        return ReceiveJob(piece, record.spans[piece.region.segment], record.fence)

    def _report_offer(self, offer: Offer, callbacks: list[Callback]) -> None:
        if record := self.records.get(offer.key):
            record.is_offered = True
            callbacks.append(partial(record.offered.set_result, offer.label))
        elif self._context.on_offer:
            callbacks.append(partial(self._context.on_offer, self._peer, offer.key))

    def _open_link(self) -> None:
        invitation = self._next_invitation
        if self.link or invitation is None or self._peer_info is None:
            return
        self._next_invitation = None
        try:
            transports = [each.transport for each in candidates(self._peer_info, self._runtime.info)]
            if invitation.transport not in transports:
                raise LinkError(f"the receiver does not take {invitation.transport} from this sender")
            self.link = self._runtime.open_receive_link(
                invitation, self._peer_host, self._peer_info, self._on_link_event
            )
        except (LinkError, NoTransport) as error:
            self._channel.outbox.append(Close(link=invitation.link, reason=str(error)))

    def _on_piece(self, link: ReceiveLink, piece: Piece, callbacks: list[Callback]) -> None:
        if not link.may_come_next(piece):
            self._break_link(f"piece {piece.number} is out of order or too large")
            return
        link.add_in_flight(piece)
        if piece.number == PROBE_NUMBER:
            callbacks.append(partial(link.receive, ReceiveJob(piece, None, None)))
        else:
            self.machine.on_piece(piece)

    def _acknowledge(self, link: Link, piece: Piece, result: CopyResult | None) -> None:
        """Tell the sender and our state machine that a piece has landed. A dropped one has no result."""
        is_probe = piece.number == PROBE_NUMBER
        is_corrupt = result is not None and piece.checksum not in (None, result.checksum)
        if is_probe and is_corrupt:
            self._break_link("the probe arrived damaged")
            return
        link.pop_in_flight()
        self._channel.outbox.append(Landed(link=piece.link))
        if is_probe:
            return
        if result and result.error:
            self._stats.copy_violations += result.violations
            self.machine.on_landed(error=f"the receiver refused a copy: {result.error}")
            return
        if is_corrupt:
            self._stats.checksum_mismatches += 1
            log.warning("a piece from %s failed its checksum", self._peer)
        elif result:
            self._stats.bytes_received += piece.nbytes
        self.machine.on_landed(is_corrupt=is_corrupt)

    def _break_link(self, reason: str) -> None:
        link = self.link
        if link is None or link.is_closed:
            return
        if link.is_open:
            self._stats.links_broken += 1
        self._close_link(link, reason)
        self._channel.outbox.append(Close(link=link.id, reason=reason))

    def _close_link(self, link: Link, reason: str) -> None:
        self._link_error = reason
        link.close()
