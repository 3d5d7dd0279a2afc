"""All that an engine does with one other engine.

Every event comes here: a caller's request, the peer's message, a link's report or a tick. It is handled
under the engine's lock, mostly by a state machine. The machine's actions are then carried out on the links
and the channel.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from p2pkv.net.addresses import split_address
from p2pkv.protocol.control import LinkStatus
from p2pkv.protocol.peers import (
    Abandon,
    Accept,
    Close,
    Envelope,
    Landed,
    Offer,
    Open,
    Opened,
    PeerInfo,
    PeerMessage,
    Piece,
    Ping,
    Receipt,
    Reset,
    Seal,
)
from p2pkv.transfer.channel.peer_channel import Channel
from p2pkv.transfer.context import EngineContext
from p2pkv.transfer.copier import CopyResult
from p2pkv.transfer.cuda import Fence
from p2pkv.transfer.link import (
    PROBE_NUMBER,
    GatherRefused,
    Link,
    LinkEvent,
    LinkFailed,
    LinkStopped,
    PieceLanded,
    ReceiveJob,
    ReceiveLink,
    SendJob,
    SendLink,
)
from p2pkv.transfer.link_selector import LinkSelector
from p2pkv.transfer.pool import Span
from p2pkv.transfer.records import IncomingRecord, OutgoingRecord, TransferError, TransferRecord, new_future
from p2pkv.transfer.state.receiver import Offered, ReceivePiece, Receiver, Withdrawn
from p2pkv.transfer.state.sender import Sender, SendPiece
from p2pkv.transfer.state.table import Ended
from p2pkv.transfer.topology import NoTransport, candidates
from p2pkv.transfer.transports.endpoint import LinkError

log = logging.getLogger(__name__)

NO_PROGRESS = "the link made no progress within its deadline"

Callback = Callable[[], object]


class _LockScope:
    """Holds a lock for a `with` block, and runs a hook on each side of its release."""

    def __init__(
        self,
        lock: threading.Lock,
        before_release: Callable[[], list[Callback]],
        after_release: Callable[[list[Callback]], None],
    ) -> None:
        self._lock = lock
        self._before_release = before_release
        self._after_release = after_release

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        try:
            callbacks = self._before_release()
        finally:
            self._lock.release()
        self._after_release(callbacks)


class Peer:
    """Owns the transfers with one other engine, the channel to it, and at most one link in each direction.

    Any thread may call it. State changes only within `with self._locked`. At the end of such a block, the
    same thread carries out the actions, runs the callbacks without the lock, and sends the messages. No
    work is handed to another thread for that, because waking one costs more than a small copy.
    """

    def __init__(self, context: EngineContext, name: str, address: str) -> None:
        runtime = context.runtime
        self.name = name
        self.address = address
        self.channel = Channel(
            context.name, runtime.info, runtime.connect(address), self._on_envelope, runtime.now()
        )
        self._host, _ = split_address(address)
        self._context = context
        self._runtime = runtime
        self._stats = context.stats
        self._info: PeerInfo | None = None  # None until its first ping, and again while it is lost
        self._is_closed = False
        self._locked = _LockScope(context.lock, self._run_actions, self._run_callbacks_and_flush)
        self._callbacks: list[Callback] = []

        self._sender: Sender[Fence] = Sender(context.queue_timeout_s)
        self._outgoing: dict[str, OutgoingRecord] = {}
        self._send_link: SendLink | None = None
        self._link_selector = LinkSelector(name)

        self._receiver = Receiver(context.queue_timeout_s)
        self._incoming: dict[str, IncomingRecord] = {}
        self._receive_link: ReceiveLink | None = None
        self._next_invitation: Open | None = None  # it waits until the last receive link has stopped
        self._receive_link_error = ""

    @property
    def num_transfers(self) -> int:
        """How many transfers our own callers have begun that have not yet ended."""
        return len(self._outgoing) + len(self._incoming)

    # From the engine and the handles.

    def links(self) -> list[Link]:
        return [link for link in (self._send_link, self._receive_link) if link]

    def send_link_status(self) -> LinkStatus | None:
        return self._link_selector.status_with_totals()

    def request_send_link(self) -> None:
        with self._locked:
            self._request_send_link()

    def offer(self, key: str, spans: list[Span], label: bytes) -> OutgoingRecord:
        with self._locked:
            return self._offer(key, spans, label)

    def send(self, key: str, spans: list[Span], note: bytes, fence: Fence) -> OutgoingRecord:
        """An offer and its seal, which leave in one frame."""
        with self._locked:
            record = self._offer(key, spans, b"")
            self._sender.seal(key, note, fence)
        return record

    def advance(self, record: OutgoingRecord, span: int, stop: int, layers: int, fence: Fence) -> None:
        with self._locked:
            if not record.has_ended:
                self._sender.advance(record.key, span, stop, layers, fence)

    def seal(self, record: OutgoingRecord, note: bytes, fence: Fence) -> None:
        with self._locked:
            if not record.has_ended:
                self._sender.seal(record.key, note, fence)

    def expect(self, key: str) -> IncomingRecord:
        with self._locked:
            self._check_not_closed()
            self._receiver.expect(key, self._runtime.now())
            record = IncomingRecord(key, [])
            self._incoming[key] = record
            if self._receive_link:
                record.is_worth_polling = self._receive_link.endpoint.is_worth_polling
        return record

    def accept(self, record: IncomingRecord, spans: list[Span], fence: Fence) -> None:
        with self._locked:
            if not record.has_ended:
                self._receiver.accept(record.key, [span.segment() for span in spans])
                record.spans = spans
                record.fence = fence

    def withdraw(self, record: IncomingRecord) -> Future[bool]:
        withdrawn: Future[bool] = new_future()
        with self._locked:
            record.withdrawn = withdrawn
            if not record.has_ended:
                self._receiver.withdraw(record.key)
        return withdrawn

    def cancel(self, record: TransferRecord, reason: str) -> None:
        machine = self._sender if isinstance(record, OutgoingRecord) else self._receiver
        with self._locked:
            if not record.has_ended:
                machine.cancel(record.key, reason)

    def poll(self, record: TransferRecord, seconds: float) -> None:
        """Read messages on this thread until the transfer ends, for at most this long."""
        self._runtime.poll(lambda: not record.has_ended, seconds)

    def repeat_unexpected_offers(self) -> None:
        with self._locked:
            self._receiver.repeat_unexpected_offers()

    def tick(self, now: float) -> None:
        timeout_s = self._context.timeout_s
        with self._locked:
            self.channel.reconnect_if_unanswered(timeout_s, now)
            self.channel.ping()
            last_heard_at = self.channel.last_heard_at
            if last_heard_at is not None and now - last_heard_at > timeout_s:
                self._fail_everything(f"{self.name} has been silent for over {timeout_s:g} s")
            self._check_deadlines_and_open_links(now)

    def close(self, reason: str) -> None:
        with self._locked:
            self._is_closed = True
            self._fail_everything(reason)
        with self._locked:  # by now, the messages that end the transfers have been sent
            self.channel.close()

    def _offer(self, key: str, spans: list[Span], label: bytes) -> OutgoingRecord:
        self._check_not_closed()
        self._request_send_link()
        self._sender.offer(key, [span.segment() for span in spans], label, self._runtime.now())
        record = OutgoingRecord(key, spans)
        self._outgoing[key] = record
        if self._send_link:
            record.stream_bytes = self._send_link.endpoint.stream_bytes
            record.is_worth_polling = self._send_link.endpoint.is_worth_polling
        status = self._link_selector.status
        if status and status.state == "failed":
            self._sender.cancel(key, status.reason)
        return record

    def _check_not_closed(self) -> None:
        if self._is_closed:
            raise TransferError(f"{self.name!r} is no longer a peer of {self._context.name!r}")

    # From the channel.

    def _on_envelope(self, envelope: Envelope, now: float) -> None:
        try:
            with self._locked:
                if self._is_closed:
                    return
                if envelope.incarnation != self.channel.peer_incarnation:
                    self._on_new_incarnation(envelope.incarnation)
                if not self.channel.record_delivery(envelope, now):
                    self._reset(f"messages from {self.name} were lost")
                for message in envelope.messages:
                    self._on_message(message, now)
        except BaseException:  # a piece may have been announced that nobody will copy
            with self._locked:
                self._reset(f"the reading of a message from {self.name} was cut short")
            raise

    def _on_message(self, message: PeerMessage, now: float) -> None:
        if isinstance(message, (Offer, Seal, Abandon)):
            self._receiver.on_message(message, now)
        elif isinstance(message, (Accept, Receipt)):
            self._sender.on_message(message, now)
        elif isinstance(message, Piece):
            self._on_piece(message)
        elif isinstance(message, Landed):
            self._on_landed(message, now)
        elif isinstance(message, Ping):
            self._on_ping(message, now)
        elif isinstance(message, Open):
            self._break_receive_link("the sender opened another link")
            self._next_invitation = message
            self._open_receive_link()
        elif isinstance(message, Opened):
            if self._send_link and self._send_link.is_live_with_id(message.link):
                self._send_link.submit(message)
        elif isinstance(message, Close):
            if self._send_link and self._send_link.id == message.link:
                self._break_send_link(message.reason)
            if self._receive_link and self._receive_link.id == message.link:
                self._break_receive_link(message.reason)
        else:
            assert isinstance(message, Reset)
            self._fail_everything(f"messages to {self.name} were lost")

    def _on_ping(self, ping: Ping, now: float) -> None:
        if self._info is None:
            self._info = ping.info
            self.channel.on_peer_info(ping.info)
            self.channel.ping()  # the peer holds its messages back until we answer
            self._check_deadlines_and_open_links(now)

    def _on_new_incarnation(self, incarnation: str) -> None:
        if self.channel.peer_incarnation:
            self._fail_everything(f"{self.name} was restarted, or has added us anew")
            self._sender.forget_ended_keys()
            self._receiver.forget_ended_keys()
            # This puts all messages for the old process into the outbox, which the channel then drops.
            self._run_sender_actions()
            self._run_receiver_actions()
        self.channel.change_peer_incarnation(incarnation)

    # Deadlines and failures.

    def _check_deadlines_and_open_links(self, now: float) -> None:
        self._sender.tick(now)
        if self._send_link and self._send_link.is_overdue(now):
            self._break_send_link(NO_PROGRESS)
        if now >= self._link_selector.retry_at:
            self._open_send_link()

        self._receiver.tick(now)
        if self._receive_link and self._receive_link.is_overdue(now):
            self._break_receive_link(NO_PROGRESS)
        self._open_receive_link()

    def _reset(self, reason: str) -> None:
        """Fail everything on both sides."""
        self._fail_everything(reason)
        self.channel.outbox.append(Reset())

    def _fail_everything(self, reason: str) -> None:
        """Break both links and cancel all transfers. Links open again after the peer's next ping."""
        if self._info and not self._is_closed:
            log.warning("dropping a peer's links and transfers: %s", reason)
        self._info = None

        self._break_send_link(reason)
        self._sender.cancel_all(reason)
        self._link_selector.on_peer_lost(reason)

        self._next_invitation = None
        self._break_receive_link(reason)
        self._receiver.cancel_all(reason)

    # The send link.

    def _request_send_link(self) -> None:
        if self._link_selector.status is None:
            self._link_selector.request()
            self._open_send_link()

    def _open_send_link(self) -> None:
        if self._send_link or self._link_selector.status is None or self._info is None:
            return
        try:
            transport = self._link_selector.next_transport(self._runtime.info, self._info)
        except NoTransport as error:
            self._give_up_sending(str(error))
            return
        self._send_link = self._runtime.open_send_link(
            transport, self._host, self._info, list(self._context.pools), self._on_send_link_event
        )

    def _on_send_link_event(self, link: Link, event: LinkEvent) -> bool:
        with self._locked:
            if isinstance(event, LinkStopped):
                self._send_link = None
                self._sender.on_link_stopped()
                if self._link_selector.has_untried_transports:
                    self._open_send_link()
            elif link.is_closed:
                return False
            elif isinstance(event, Piece):
                self._announce(link, event)
            elif isinstance(event, Open):
                self.channel.outbox.append(event)
            elif isinstance(event, GatherRefused):
                self._stats.copy_violations += event.result.violations
                self._sender.cancel(event.key, f"the sender refused a copy: {event.result.error}")
            else:
                assert isinstance(event, LinkFailed)
                self._break_send_link(event.reason)
        return True

    def _announce(self, link: Link, piece: Piece) -> None:
        if not link.in_flight:
            self._link_selector.on_busy(self._runtime.now())
        link.add_in_flight(piece)
        self.channel.outbox.append(piece)

    def _on_landed(self, message: Landed, now: float) -> None:
        link = self._send_link
        if link is None or not link.is_live_with_id(message.link) or not link.in_flight:
            return
        is_probe = not link.is_open
        nbytes = link.pop_in_flight()
        if is_probe:
            self._link_selector.on_opened(link.transport)
            self._sender.on_link_opened(link.endpoint.piece_bytes, link.endpoint.window)
        else:
            self._stats.bytes_sent += nbytes
            self._link_selector.on_landed(nbytes, now)
            self._sender.on_landed()

    def _break_send_link(self, reason: str) -> None:
        link = self._send_link
        if link is None or link.is_closed:
            return
        was_open = link.is_open
        link.close()
        self.channel.outbox.append(Close(link=link.id, reason=reason))
        if was_open:
            self._stats.links_broken += 1
            self._sender.on_link_broken(reason)
            self._link_selector.on_broken(link.transport, reason)
        elif all_reasons := self._link_selector.on_failed_to_open(link.transport, reason):
            self._give_up_sending(all_reasons)

    def _give_up_sending(self, reason: str) -> None:
        self._link_selector.give_up(reason, self._runtime.now(), is_peer_lost=self._info is None)
        self._sender.cancel_all(reason)

    # The receive link.

    def _open_receive_link(self) -> None:
        invitation = self._next_invitation
        if self._receive_link or invitation is None or self._info is None:
            return
        self._next_invitation = None
        try:
            transports = [each.transport for each in candidates(self._info, self._runtime.info)]
            if invitation.transport not in transports:
                raise LinkError(f"the receiver does not take {invitation.transport} from this sender")
            self._receive_link = self._runtime.open_receive_link(
                invitation, self._host, self._info, self._on_receive_link_event
            )
        except (LinkError, NoTransport) as error:
            self.channel.outbox.append(Close(link=invitation.link, reason=str(error)))

    def _on_piece(self, piece: Piece) -> None:
        link = self._receive_link
        if link is None or not link.is_live_with_id(piece.link):
            return
        if not link.may_come_next(piece):
            self._break_receive_link(f"piece {piece.number} is out of order or too large")
            return
        link.add_in_flight(piece)
        if piece.number == PROBE_NUMBER:
            self._callbacks.append(partial(link.receive, ReceiveJob(piece, None, None)))
        else:
            self._receiver.on_piece(piece)

    def _on_receive_link_event(self, link: Link, event: LinkEvent) -> bool:
        with self._locked:
            if isinstance(event, LinkStopped):
                self._receive_link = None
                self._receiver.on_link_stopped(self._receive_link_error)
                self._open_receive_link()
            elif link.is_closed:
                return False
            elif isinstance(event, PieceLanded):
                self._acknowledge(link, event.piece, event.result)
            elif isinstance(event, Opened):
                self.channel.outbox.append(event)
            else:
                assert isinstance(event, LinkFailed)
                self._break_receive_link(event.reason)
        return True

    def _acknowledge(self, link: Link, piece: Piece, result: CopyResult | None) -> None:
        """Tell the sender and our state machine that a piece has landed. A dropped one has no result."""
        is_probe = piece.number == PROBE_NUMBER
        is_corrupt = result is not None and piece.checksum not in (None, result.checksum)
        if is_probe and is_corrupt:
            self._break_receive_link("the probe arrived damaged")
            return
        link.pop_in_flight()
        self.channel.outbox.append(Landed(link=piece.link))
        if is_probe:
            return
        if result and result.error:
            self._stats.copy_violations += result.violations
            self._receiver.on_landed(error=f"the receiver refused a copy: {result.error}")
            return
        if is_corrupt:
            self._stats.checksum_mismatches += 1
            log.warning("a piece from %s failed its checksum", self.name)
        elif result:
            self._stats.bytes_received += piece.nbytes
        self._receiver.on_landed(is_corrupt=is_corrupt)

    def _break_receive_link(self, reason: str) -> None:
        link = self._receive_link
        if link is None or link.is_closed:
            return
        if link.is_open:
            self._stats.links_broken += 1
        self._receive_link_error = reason
        link.close()
        self.channel.outbox.append(Close(link=link.id, reason=reason))

    # The end of each `with self._locked` block.

    def _run_actions(self) -> list[Callback]:
        """Returns the callbacks, which must run without the lock."""
        if self._sender.actions:
            self._run_sender_actions()
        if self._receiver.actions:
            self._run_receiver_actions()
        callbacks = self._callbacks
        self._callbacks = []
        return callbacks

    def _run_callbacks_and_flush(self, callbacks: list[Callback]) -> None:
        for callback in callbacks:
            try:
                callback()
            except Exception as error:
                self._runtime.on_callback_error(error)
        with self._context.lock:
            if self.channel.outbox:
                self.channel.flush()

    def _run_sender_actions(self) -> None:
        for action in self._sender.take_actions():
            if isinstance(action, SendPiece):
                link = self._send_link
                assert link
                span = self._outgoing[action.key].spans[action.region.segment]
                job = SendJob(action.key, action.round, action.region, span, action.fence)
                if ready_piece := link.send(job):
                    self._announce(link, ready_piece)
            elif isinstance(action, Ended):
                self._finish(self._outgoing.pop(action.key), action)
            else:
                self.channel.outbox.append(action)

    def _run_receiver_actions(self) -> None:
        for action in self._receiver.take_actions():
            if isinstance(action, ReceivePiece):
                self._receive_piece(action)
            elif isinstance(action, Offered):
                self._report_offer(action.offer)
            elif isinstance(action, Ended):
                record = self._incoming.pop(action.key)
                if not record.is_offered:
                    self._callbacks.append(partial(record.offered.set_exception, TransferError(action.error)))
                self._finish(record, action)
            elif isinstance(action, Withdrawn):
                withdrawn = self._incoming[action.key].withdrawn
                assert withdrawn
                self._callbacks.append(partial(withdrawn.set_result, True))
            else:
                self.channel.outbox.append(action)

    def _receive_piece(self, action: ReceivePiece) -> None:
        piece = action.piece
        if action.keep:
            record = self._incoming[piece.key]
            job = ReceiveJob(piece, record.spans[piece.region.segment], record.fence)
        else:
            job = ReceiveJob(piece, None, None)
        assert self._receive_link
        # The link may run the copy on this thread, so it is called without the lock.
        self._callbacks.append(partial(self._receive_link.receive, job))

    def _report_offer(self, offer: Offer) -> None:
        if record := self._incoming.get(offer.key):
            record.is_offered = True
            self._callbacks.append(partial(record.offered.set_result, offer.label))
        elif self._context.on_offer:
            self._callbacks.append(partial(self._context.on_offer, self.name, offer.key))

    def _finish(self, record: TransferRecord, ended: Ended) -> None:
        record.has_ended = True
        if ended.error is None:
            self._callbacks.append(partial(record.done.set_result, ended.note))
        else:
            self._callbacks.append(partial(record.done.set_exception, TransferError(ended.error)))
