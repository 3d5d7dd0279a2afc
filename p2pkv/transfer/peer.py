"""All that an engine does with one other engine.

Every event comes here: a caller's request, the peer's message, a link's report or a tick. It is handled
under the engine's lock, mostly by the side that sends or the side that receives. Each side has a state
machine, whose actions it then carries out on its link and on the channel.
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
    Notice,
    Offer,
    Open,
    Opened,
    PeerMessage,
    Piece,
    Ping,
    Receipt,
    Reset,
    Seal,
    Waiting,
)
from p2pkv.transfer.channel.peer_channel import Channel
from p2pkv.transfer.context import EngineContext
from p2pkv.transfer.cuda import Fence
from p2pkv.transfer.link import Link, LinkEvent
from p2pkv.transfer.pool import Span
from p2pkv.transfer.receiving import ReceivingSide
from p2pkv.transfer.records import Callback, IncomingRecord, OutgoingRecord, TransferError, TransferRecord
from p2pkv.transfer.sending import SendingSide

log = logging.getLogger(__name__)

MAX_HELD_MESSAGES = 1024  # for a peer that has not answered yet; a notice beyond these is dropped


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
        self._context = context
        self._runtime = runtime
        self._is_heard = False  # from its first ping until it is lost
        self._is_closed = False
        self._locked = _LockScope(context.lock, self._run_actions, self._run_callbacks_and_flush)
        self._callbacks: list[Callback] = []
        host, _ = split_address(address)
        self._sending = SendingSide(context, name, host, self.channel, self._on_send_link_event)
        self._receiving = ReceivingSide(context, name, host, self.channel, self._on_receive_link_event)

    @property
    def num_transfers(self) -> int:
        """How many transfers our own callers have begun that have not yet ended."""
        return len(self._sending.records) + len(self._receiving.records)

    # From the engine and the handles.

    def links(self) -> list[Link]:
        return [link for link in (self._sending.link, self._receiving.link) if link]

    def send_link_status(self) -> LinkStatus | None:
        return self._sending.link_status()

    def request_send_link(self) -> None:
        with self._locked:
            self._sending.request_link()

    def notify(self, payload: bytes) -> None:
        with self._locked:
            self._check_not_closed()
            if self.channel.is_answered or len(self.channel.outbox) < MAX_HELD_MESSAGES:
                self.channel.outbox.append(Notice(payload))

    def offer(self, key: str, spans: list[Span], label: bytes) -> OutgoingRecord:
        with self._locked:
            self._check_not_closed()
            return self._sending.offer(key, spans, label)

    def send(self, key: str, spans: list[Span], note: bytes, fence: Fence) -> OutgoingRecord:
        """An offer and its seal, which leave in one frame."""
        with self._locked:
            self._check_not_closed()
            record = self._sending.offer(key, spans, b"")
            self._sending.machine.seal(key, note, fence)
        return record

    def advance(self, record: OutgoingRecord, span: int, stop: int, layers: int, fence: Fence) -> None:
        with self._locked:
            if not record.has_ended:
                self._sending.machine.advance(record.key, span, stop, layers, fence)

    def seal(self, record: OutgoingRecord, note: bytes, fence: Fence) -> None:
        with self._locked:
            if not record.has_ended:
                self._sending.machine.seal(record.key, note, fence)

    def expect(self, key: str) -> IncomingRecord:
        with self._locked:
            self._check_not_closed()
            return self._receiving.expect(key)

    def accept(self, record: IncomingRecord, spans: list[Span], fence: Fence) -> None:
        with self._locked:
            self._receiving.accept(record, spans, fence)

    def withdraw(self, record: IncomingRecord) -> Future[bool]:
        with self._locked:
            return self._receiving.withdraw(record)

    def cancel(self, record: TransferRecord, reason: str) -> None:
        machine = self._sending.machine if isinstance(record, OutgoingRecord) else self._receiving.machine
        with self._locked:
            if not record.has_ended:
                machine.cancel(record.key, reason)

    def poll(self, record: TransferRecord, seconds: float) -> None:
        """Read messages on this thread until the transfer ends, for at most this long."""
        self._runtime.poll(lambda: not record.has_ended, seconds)

    def repeat_unexpected_offers(self) -> None:
        with self._locked:
            self._receiving.machine.repeat_unexpected_offers()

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
        if isinstance(message, (Offer, Seal, Abandon, Piece, Open)):
            self._receiving.on_message(message, now, self._callbacks)
        elif isinstance(message, (Accept, Receipt, Landed, Waiting, Opened)):
            self._sending.on_message(message, now)
        elif isinstance(message, Close):  # the link's id tells which side it is for
            self._sending.on_message(message, now)
            self._receiving.on_message(message, now, self._callbacks)
        elif isinstance(message, Ping):
            self._on_ping(message, now)
        elif isinstance(message, Notice):
            if self._context.on_notice:
                self._callbacks.append(partial(self._context.on_notice, self.name, message.payload))
        else:
            assert isinstance(message, Reset)
            self._fail_everything(f"messages to {self.name} were lost")

    def _on_ping(self, ping: Ping, now: float) -> None:
        if not self._is_heard:
            self._is_heard = True
            self._sending.on_peer_found(ping.info)
            self._receiving.on_peer_found(ping.info)
            self.channel.on_peer_info(ping.info)
            self.channel.ping()  # the peer holds its messages back until we answer
            self._check_deadlines_and_open_links(now)

    def _on_new_incarnation(self, incarnation: str) -> None:
        if self.channel.peer_incarnation:
            self._fail_everything(f"{self.name} was restarted, or has added us anew")
            self._sending.machine.forget_ended_keys()
            self._receiving.machine.forget_ended_keys()
            # This puts all messages for the old process into the outbox, which the channel then drops.
            self._sending.run_actions(self._callbacks)
            self._receiving.run_actions(self._callbacks)
        self.channel.change_peer_incarnation(incarnation)

    # From the links.

    def _on_send_link_event(self, link: Link, event: LinkEvent) -> bool:
        with self._locked:
            return self._sending.on_link_event(link, event)

    def _on_receive_link_event(self, link: Link, event: LinkEvent) -> bool:
        with self._locked:
            return self._receiving.on_link_event(link, event)

    # Deadlines and failures.

    def _check_deadlines_and_open_links(self, now: float) -> None:
        self._sending.tick(now)
        self._receiving.tick(now)

    def _reset(self, reason: str) -> None:
        """Fail everything on both sides."""
        self._fail_everything(reason)
        self.channel.outbox.append(Reset())

    def _fail_everything(self, reason: str) -> None:
        """Break both links and cancel all transfers. Links open again after the peer's next ping."""
        if self._is_heard and not self._is_closed:
            log.warning("dropping a peer's links and transfers: %s", reason)
        self._is_heard = False
        self._sending.on_peer_lost(reason)
        self._receiving.on_peer_lost(reason)

    # The end of each `with self._locked` block.

    def _run_actions(self) -> list[Callback]:
        """Returns the callbacks, which must run without the lock."""
        callbacks = self._callbacks
        if self._sending.machine.actions:
            self._sending.run_actions(callbacks)
        if self._receiving.machine.actions:
            self._receiving.run_actions(callbacks)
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
