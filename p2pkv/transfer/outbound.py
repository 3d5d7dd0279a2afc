"""All that goes to one peer: joins the `Sender` to a link, and opens the best link that works."""

import logging
import time
from functools import partial

from msgspec import structs

from p2pkv.protocol.control import LinkState, LinkStatus
from p2pkv.protocol.peers import Accept, Close, Landed, Opened, PeerMessage, Piece, Receipt, Transport
from p2pkv.protocol.sender import Sender, Transmit
from p2pkv.protocol.transfers import Ended
from p2pkv.transfer.channel import Channel
from p2pkv.transfer.copier import Outcome
from p2pkv.transfer.cuda import Fence
from p2pkv.transfer.handles import Outgoing, conclude
from p2pkv.transfer.link import SendJob, SendLink
from p2pkv.transfer.pool import Span
from p2pkv.transfer.topology import NoTransport, candidates
from p2pkv.transfer.transports.ipc import IpcSend
from p2pkv.transfer.transports.nccl import NcclSend
from p2pkv.transfer.transports.tcp import TcpSend

log = logging.getLogger(__name__)

ENDS: dict[Transport, type[IpcSend | NcclSend | TcpSend]] = {
    "cuda-ipc": IpcSend,
    "nccl": NcclSend,
    "tcp": TcpSend,
}
RETRY_S = 5  # after every transport has failed


class Outbound:
    """Every method runs within a turn of the channel."""

    def __init__(self, channel: Channel) -> None:
        self.sender: Sender[Fence] = Sender(channel.site.queue_timeout_s)
        self.link: SendLink | None = None
        self.status: LinkStatus | None = None  # None until a link is wanted
        self._channel, self._stats = channel, channel.site.stats
        self._handles: dict[str, Outgoing] = {}
        self._untried: list[tuple[Transport, str]] = []
        self._notes: list[str] = []  # why this transport, and what the ones before it said
        self._retry_at = 0.0
        self._sent_bytes = self._breaks = 0
        self._busy_s = self._busy_since = 0.0
        self.turn = channel.turn
        channel.actors.append(self._act)

    def totals(self, status: LinkStatus) -> LinkStatus:
        """This alone needs no turn."""
        return structs.replace(
            status, sent_bytes=self._sent_bytes, busy_seconds=self._busy_s, breaks=self._breaks
        )

    def want_link(self) -> None:
        if self.status is None:
            self._report("opening", None, "waiting for the peer to add us, with the same cluster key")
            self._open()

    def offer(self, key: str, spans: list[Span], label: bytes) -> Outgoing:
        self._channel.require_open()
        self.want_link()
        self.sender.offer(key, [span.segment() for span in spans], label, time.monotonic())
        handle = self._handles[key] = Outgoing(key, self.sender, self.turn, self._channel.site.device)
        handle._spans = spans
        if self.link:
            handle._stream_bytes = self.link.end.stream_bytes
            handle._poll = self._channel.site.mailbox.poll if self.link.end.worth_polling else None
        if self.status and self.status.state == "failed":
            self.sender.cancel(key, self.status.reason)
        return handle

    def handle(self, message: Accept | Receipt | Opened | Landed | Close, now: float) -> None:
        link = self.link
        if isinstance(message, (Accept, Receipt)):
            self.sender.handle(message, now)
        elif link is None or link.closed or link.id != message.link:
            return
        elif isinstance(message, Close):
            self.break_link(message.reason)
        elif isinstance(message, Opened):
            link.submit(message)
        elif link.under_way and link.is_open:
            nbytes = link.progressed()
            self._stats.bytes_sent += nbytes
            self._sent_bytes += nbytes
            self._busy_s, self._busy_since = self._busy_s + max(0, now - self._busy_since), now
            self.sender.landed()
        elif link.under_way:
            link.progressed()
            self._untried = []
            self._report("open", link.transport, "; ".join(self._notes))
            self.sender.link_opened(link.end.piece_bytes, link.end.window)

    def tick(self, now: float) -> None:
        self.sender.tick(now)
        if self.link and self.link.deadline and now > self.link.deadline:
            self.break_link("the link made no progress within its deadline")
        if now >= self._retry_at:
            self._open()

    def break_link(self, reason: str) -> None:
        link = self.link
        if link is None or link.closed:
            return
        was_open = link.is_open
        link.close()
        self._channel.outbox.append(Close(link=link.id, reason=reason))
        if was_open:
            self._stats.links_broken += 1
            self._breaks += 1
            self.sender.link_broke(reason)
            self._report("opening", None, f"the {link.transport} link broke: {reason}")
            return
        self._notes[0] = f"{link.transport} failed: {reason}"
        if not self._untried:
            self._give_up("; ".join(reversed(self._notes)))

    def lose_peer(self, reason: str) -> None:
        self.break_link(reason)
        self.sender.cancel_all(reason)
        self._untried, self._retry_at = [], 0.0
        if self.status:
            self._report("opening", None, reason)

    # From the link.

    def post(self, message: PeerMessage) -> None:
        assert self.link
        if isinstance(message, Piece):
            if not self.link.under_way:
                self._busy_since = time.monotonic()
            self.link.announced(message)
        self._channel.outbox.append(message)

    def gather_failed(self, key: str, outcome: Outcome) -> None:
        self._stats.copy_violations += outcome.violations
        self.sender.cancel(key, f"the sender refused a copy: {outcome.error}")

    def stopped(self) -> None:
        self.link = None
        self.sender.link_stopped()
        if self._untried:
            self._open()

    # Our own.

    def _open(self) -> None:
        channel = self._channel
        if self.link or self.status is None or channel.card is None:
            return
        if not self._untried:
            try:
                self._untried, self._notes = candidates(channel.site.card, channel.card), []
            except NoTransport as error:
                self._give_up(str(error))
                return
        transport, why = self._untried.pop(0)
        self._notes.insert(0, why)
        pair = channel.pair()
        self.link = SendLink(transport, ENDS[transport](pair), pair, list(channel.site.pools), self)

    def _give_up(self, reason: str) -> None:
        self._retry_at = time.monotonic() + RETRY_S
        self._report("failed", None, reason)
        self.sender.cancel_all(reason)

    def _report(self, state: LinkState, transport: Transport | None, reason: str) -> None:
        status = LinkStatus(peer=self._channel.peer, state=state, transport=transport, reason=reason)
        if self.status and status != self.status:
            level = {"open": logging.INFO, "opening": logging.DEBUG, "failed": logging.ERROR}[state]
            level = level if self._channel.card else logging.DEBUG  # the loss of the peer says it all
            log.log(level, "link to %s: %s (%s)", status.peer, transport or state, reason)
        self.status = status

    def _act(self) -> None:
        actions, self.sender.actions = self.sender.actions, []
        for action in actions:
            if isinstance(action, Transmit):
                assert self.link
                span = self._handles[action.key]._spans[action.region.segment]
                self.link.send(SendJob(action.key, action.round, action.region, span, action.fence))
            elif isinstance(action, Ended):
                handle = self._handles.pop(action.key)
                handle._current = False
                self._channel.callbacks.append(partial(conclude, handle, action))
            else:
                self._channel.outbox.append(action)
