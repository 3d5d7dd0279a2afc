"""The transfers to one peer, and the link that carries them."""

from p2pkv.protocol.control import LinkStatus
from p2pkv.protocol.peers import Accept, Close, Landed, Open, Opened, PeerInfo, Piece, Receipt, Waiting
from p2pkv.transfer.channel.peer_channel import Channel
from p2pkv.transfer.context import EngineContext
from p2pkv.transfer.cuda import Fence
from p2pkv.transfer.link import (
    NO_PROGRESS,
    GatherRefused,
    Link,
    LinkEvent,
    LinkFailed,
    LinkStopped,
    OnLinkEvent,
    SendJob,
    SendLink,
)
from p2pkv.transfer.link_selector import LinkSelector
from p2pkv.transfer.pool import Span, fp8_view_of
from p2pkv.transfer.records import Callback, OutgoingRecord
from p2pkv.transfer.staging import DEVICE_BUFFER_BYTES
from p2pkv.transfer.state.sender import Sender, SendPiece
from p2pkv.transfer.state.table import Ended
from p2pkv.transfer.topology import NoTransport


class SendingSide:
    """Owns the sender's state machine, its records, and at most one send link.

    Every method but `link_status` needs the engine's lock. The `Peer` takes it, also for `on_link_event`.
    """

    def __init__(
        self, context: EngineContext, peer: str, peer_host: str, channel: Channel, on_link_event: OnLinkEvent
    ) -> None:
        self.machine: Sender[Fence] = Sender(context.queue_timeout_s)
        self.records: dict[str, OutgoingRecord] = {}
        self.link: SendLink | None = None
        self._context = context
        self._runtime = context.runtime
        self._stats = context.stats
        self._peer = peer
        self._peer_host = peer_host
        self._peer_info: PeerInfo | None = None  # None while the peer is lost
        self._channel = channel
        self._on_link_event = on_link_event
        self._link_selector = LinkSelector(peer)
        self._last_wanted_at = 0.0
        self._is_closing_idle_link = False

    # From our own caller.

    def link_status(self) -> LinkStatus | None:
        return self._link_selector.status_with_totals(self._runtime.now())

    def request_link(self) -> None:
        self._last_wanted_at = self._runtime.now()
        if self._link_selector.status is None:
            self._link_selector.request()
            self._open_link()

    def offer(self, key: str, spans: list[Span], label: bytes) -> OutgoingRecord:
        self.request_link()
        segments = [span.segment() for span in spans]
        self.machine.offer(key, segments, label, self._runtime.now(), self._staged_piece_bytes(spans))
        record = OutgoingRecord(key, spans)
        self.records[key] = record
        if self.link:
            record.stream_bytes = self.link.endpoint.stream_bytes
            record.is_worth_polling = self.link.endpoint.is_worth_polling
        status = self._link_selector.status
        if status and status.state == "failed":
            self.machine.cancel(key, status.reason)
        return record

    # From the peer, and from the clock.

    def on_peer_found(self, info: PeerInfo) -> None:
        self._peer_info = info

    def on_peer_lost(self, reason: str) -> None:
        self._peer_info = None
        self._break_link(reason)
        self.machine.cancel_all(reason)
        self._link_selector.on_peer_lost(reason)

    def on_message(self, message: Accept | Receipt | Landed | Waiting | Opened | Close, now: float) -> None:
        if isinstance(message, (Accept, Receipt)):
            self.machine.on_message(message, now)
        elif self.link is None or not self.link.is_live_with_id(message.link):
            return
        elif isinstance(message, Landed):
            self._on_landed(self.link, now)
        elif isinstance(message, Waiting):
            self.link.postpone_deadline()
        elif isinstance(message, Opened):
            self.link.submit(message)
        else:
            self._break_link(message.reason)

    def tick(self, now: float) -> None:
        self.machine.tick(now)
        if self.link and self.link.is_overdue(now):
            self._break_link(NO_PROGRESS)
        self._close_link_if_idle(now)
        if now >= self._link_selector.retry_at:
            self._open_link()

    # From the link.

    def on_link_event(self, link: Link, event: LinkEvent) -> bool:
        if isinstance(event, LinkStopped):
            self._on_link_stopped()
        elif link.is_closed:
            return False
        elif isinstance(event, Piece):
            self._announce(link, event)
        elif isinstance(event, Open):
            self._channel.outbox.append(event)
        elif isinstance(event, GatherRefused):
            self._stats.copy_violations += event.result.violations
            self.machine.cancel(event.key, f"the sender refused a copy: {event.result.error}")
        else:
            assert isinstance(event, LinkFailed)
            self._break_link(event.reason)
        return True

    # Before the lock is released.

    def run_actions(self, callbacks: list[Callback]) -> None:
        """Carry out the state machine's actions. What must run without the lock is added to `callbacks`."""
        for action in self.machine.take_actions():
            if isinstance(action, SendPiece):
                link = self.link
                assert link
                span = self.records[action.key].spans[action.region.segment]
                job = SendJob(action.key, action.round, action.region, span, action.fence)
                if ready_piece := link.send(job):
                    self._announce(link, ready_piece)
            elif isinstance(action, Ended):
                callbacks.append(self.records.pop(action.key).end(action.error, action.note))
            else:
                self._channel.outbox.append(action)

    def _staged_piece_bytes(self, spans: list[Span]) -> dict[int, int]:
        """A piece from a GPU's host memory, or a converted one, is staged even over CUDA IPC."""
        if self._runtime.info.gpu is None:
            return {}
        return {
            index: DEVICE_BUFFER_BYTES
            for index, span in enumerate(spans)
            if not span.pool.words.is_cuda or fp8_view_of(span.pool)
        }

    def _open_link(self) -> None:
        if self.link or self._link_selector.status is None or self._peer_info is None:
            return
        try:
            transport = self._link_selector.next_transport(self._runtime.info, self._peer_info)
        except NoTransport as error:
            self._give_up(str(error))
            return
        self.link = self._runtime.open_send_link(
            transport, self._peer_host, self._peer_info, list(self._context.pools), self._on_link_event
        )

    def _announce(self, link: Link, piece: Piece) -> None:
        if not link.in_flight:
            self._link_selector.on_busy(self._runtime.now())
        link.add_in_flight(piece)
        self._channel.outbox.append(piece)

    def _on_landed(self, link: SendLink, now: float) -> None:
        if not link.in_flight:
            return
        is_probe = not link.is_open
        nbytes = link.pop_in_flight()
        self._last_wanted_at = now
        if is_probe:
            self._link_selector.on_opened(link.transport)
            self.machine.on_link_opened(link.endpoint.piece_bytes, link.endpoint.window)
        else:
            self._stats.bytes_sent += nbytes
            self._link_selector.on_landed(nbytes, now)
            self.machine.on_landed()

    def _close_link_if_idle(self, now: float) -> None:
        """A link that nobody wants is not tried again either, if it has failed."""
        idle_link_s = self._context.idle_link_s
        if idle_link_s is None or self._link_selector.status is None:
            return
        if self.records or self._peer in self._context.kept_links:
            self._last_wanted_at = now
        if now - self._last_wanted_at < idle_link_s:
            return
        link = self.link
        if link and not link.is_closed:
            if not link.is_open:
                return  # opening may take longer than the transfer waited, and the next one would start over
            link.close()
            self._channel.outbox.append(Close(link=link.id, reason="the link was idle", is_idle=True))
            self.machine.on_link_closed()
            self._is_closing_idle_link = True
        self._link_selector.on_idle()

    def _break_link(self, reason: str) -> None:
        link = self.link
        if link is None or link.is_closed:
            return
        was_open = link.is_open
        link.close()
        self._channel.outbox.append(Close(link=link.id, reason=reason))
        if was_open:
            self._stats.links_broken += 1
            self.machine.on_link_broken(reason)
            self._link_selector.on_broken(link.transport, reason)
        elif all_reasons := self._link_selector.on_failed_to_open(link.transport, reason):
            self._give_up(all_reasons)

    def _on_link_stopped(self) -> None:
        """A link that broke opens again at a tick, so that one which keeps breaking does not spin."""
        may_open_at_once = self._is_closing_idle_link or self._link_selector.has_untried_transports
        self.link = None
        self._is_closing_idle_link = False
        self.machine.on_link_stopped()
        if may_open_at_once:
            self._open_link()

    def _give_up(self, reason: str) -> None:
        self._link_selector.give_up(reason, self._runtime.now(), is_peer_lost=self._peer_info is None)
        self.machine.cancel_all(reason)
