"""All that comes from one peer: joins the `Receiver` to whichever link the peer opens."""

import logging
import time
from functools import partial

from p2pkv.protocol.peers import Abandon, Close, Landed, Offer, Open, PeerMessage, Piece, Seal
from p2pkv.protocol.receiver import Land, Offered, Receiver, Withdrawn
from p2pkv.protocol.transfers import Ended
from p2pkv.transfer.channel import Channel
from p2pkv.transfer.copier import Outcome
from p2pkv.transfer.handles import Incoming, TransferError, conclude
from p2pkv.transfer.link import PROBE, PROBE_ROW_BYTES, ReceiveJob, ReceiveLink
from p2pkv.transfer.topology import NoTransport, candidates
from p2pkv.transfer.transports.ends import LinkError, Pair, ReceiveEnd
from p2pkv.transfer.transports.ipc import IpcReceive
from p2pkv.transfer.transports.nccl import NcclReceive
from p2pkv.transfer.transports.tcp import TcpReceive

log = logging.getLogger(__name__)


class Inbound:
    """Every method runs within a turn of the channel."""

    def __init__(self, channel: Channel) -> None:
        self.receiver = Receiver(channel.site.queue_timeout_s)
        self.link: ReceiveLink | None = None
        self._channel, self._stats = channel, channel.site.stats
        self._handles: dict[str, Incoming] = {}
        self._next: Open | None = None  # waits until the last link has let go
        self._why_broken = ""
        self.turn = channel.turn
        channel.actors.append(self._act)

    def expect(self, key: str) -> Incoming:
        self._channel.require_open()
        self.receiver.expect(key, time.monotonic())
        handle = self._handles[key] = Incoming(key, self.receiver, self.turn, self._channel.site.device)
        if self.link and self.link.end.worth_polling:
            handle._poll = self._channel.site.mailbox.poll
        return handle

    def handle(self, message: Offer | Seal | Abandon | Open | Piece | Close, now: float) -> None:
        link = self.link
        if isinstance(message, (Offer, Seal, Abandon)):
            self.receiver.handle(message, now)
        elif isinstance(message, Open):
            self.break_link("the sender opened another link")
            self._next = message
            self._open()
        elif link is None or link.closed or link.id != message.link:
            return
        elif isinstance(message, Close):
            self.break_link(message.reason)
        else:
            self._announce(link, message)

    def tick(self, now: float) -> None:
        self.receiver.tick(now)
        if self.link and self.link.deadline and now > self.link.deadline:
            self.break_link("the link made no progress within its deadline")
        self._open()

    def lose_peer(self, reason: str) -> None:
        self._next = None
        self.break_link(reason)
        self.receiver.cancel_all(reason)

    def break_link(self, reason: str) -> None:
        if self.link and not self.link.closed:
            self._stats.links_broken += self.link.is_open
            self._why_broken = reason
            self.link.close()
            self.post(Close(link=self.link.id, reason=reason))

    # From the link.

    def post(self, message: PeerMessage) -> None:
        self._channel.outbox.append(message)

    def landed(self, piece: Piece, outcome: Outcome | None) -> None:
        assert self.link
        corrupt = outcome is not None and piece.checksum not in (None, outcome.checksum)
        if piece.number == 0 and corrupt:
            self.break_link("the probe arrived damaged")
            return
        self.link.progressed()
        self.post(Landed(link=piece.link))
        if piece.number == 0:
            return
        if outcome and outcome.error:
            self._stats.copy_violations += outcome.violations
            self.receiver.landed(error=f"the receiver refused a copy: {outcome.error}")
            return
        if corrupt:
            self._stats.checksum_mismatches += 1
            log.warning("a piece from %s failed its checksum", self._channel.peer)
        elif outcome:
            self._stats.bytes_received += piece.nbytes
        self.receiver.landed(corrupt=corrupt)

    def stopped(self) -> None:
        self.link = None
        self.receiver.link_stopped(self._why_broken)
        self._open()

    # Our own.

    def _open(self) -> None:
        if self.link or self._next is None or self._channel.card is None:
            return
        invitation, self._next, pair = self._next, None, self._channel.pair()
        try:
            self.link = ReceiveLink(invitation, self._end(invitation, pair), pair, self)
        except (LinkError, NoTransport) as error:
            self.post(Close(link=invitation.link, reason=str(error)))

    def _end(self, invitation: Open, pair: Pair) -> ReceiveEnd:
        if invitation.transport not in dict(candidates(pair.peer_card, pair.card)):
            raise LinkError(f"the receiver does not take {invitation.transport} from this sender")
        if invitation.transport == "tcp":
            return TcpReceive(pair, self._channel.site.data_port, invitation.link)
        return NcclReceive(pair) if invitation.transport == "nccl" else IpcReceive(pair)

    def _announce(self, link: ReceiveLink, piece: Piece) -> None:
        fits = piece.nbytes <= link.end.piece_bytes and len(link.under_way) < link.end.window
        is_probe = (piece.region, piece.row_bytes) == (PROBE, PROBE_ROW_BYTES) and piece.checksum is not None
        if piece.number != link.pieces or not fits or not (piece.number or is_probe):
            self.break_link(f"piece {piece.number} is out of order or too large")
            return
        link.announced(piece)
        if piece.number == 0:
            self._channel.callbacks.append(partial(link.take, ReceiveJob(piece, None, None)))
        else:
            self.receiver.announce(piece)

    def _act(self) -> None:
        channel = self._channel
        actions, self.receiver.actions = self.receiver.actions, []
        for action in actions:
            match action:
                case Land(piece, keep):
                    assert self.link
                    handle = self._handles[piece.key] if keep else None
                    span = handle._spans[piece.region.segment] if handle else None
                    job = ReceiveJob(piece, span, handle._free if handle else None)
                    channel.callbacks.append(partial(self.link.take, job))
                case Offered(offer) if handle := self._handles.get(offer.key):
                    handle._offer_seen = True
                    channel.callbacks.append(partial(handle.offered.set_result, offer.label))
                case Offered(offer):
                    if channel.site.on_offer:
                        channel.callbacks.append(partial(channel.site.on_offer, channel.peer, offer.key))
                case Withdrawn(key):
                    channel.callbacks.append(partial(self._handles[key]._withdrawn.set_result, True))
                case Ended(key, error):
                    handle = self._handles.pop(key)
                    handle._current = False
                    if not handle._offer_seen:
                        channel.callbacks.append(partial(handle.offered.set_exception, TransferError(error)))
                    channel.callbacks.append(partial(conclude, handle, action))
                case _:
                    self.post(action)
