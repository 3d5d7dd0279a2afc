"""The control messages to and from one peer: their framing, their numbering and their order."""

import uuid
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import zmq

from p2pkv.net import sockets, unix_sockets
from p2pkv.net.keys import Keys
from p2pkv.protocol.codec import encode
from p2pkv.protocol.peers import Envelope, Notice, Offer, PeerInfo, PeerMessage, Ping, Seal
from p2pkv.transfer.channel.reorder_buffer import ReorderBuffer

MAX_NOTE_BYTES = 16 << 20  # of a note, a label or a notice
ALIVE_S = 1  # an incarnation that was heard this recently is alive; a live one pings every 0.25 s


class Connection(Protocol):
    """Sends envelopes to one address, in order. It never waits, and it may lose them."""

    def send(self, envelope: Envelope) -> None: ...

    def reconnect(self) -> None: ...

    def close(self) -> None: ...


class ZmqConnection:
    def __init__(self, address: str, keys: Keys | None) -> None:
        self._address = address
        self._socket = sockets.connect(zmq.PUSH, address, keys)

    def send(self, envelope: Envelope) -> None:
        sockets.send(self._socket, envelope)

    def reconnect(self) -> None:
        sockets.redial(self._socket, self._address)

    def close(self) -> None:
        self._socket.close()


class Channel:
    """Owns the sockets to one peer, the count of messages in each direction, and both incarnations.

    The thread that reads the mailbox calls `receive`, without the engine's lock. Every other method needs
    that lock.
    """

    def __init__(
        self,
        own_name: str,
        own_info: PeerInfo,
        connection: Connection,
        deliver: Callable[[Envelope, float], None],
        now: float,
    ) -> None:
        """`deliver` is given each of the peer's envelopes, in the order of their sending, and the time."""
        self.own_incarnation = uuid.uuid4().hex
        self.peer_incarnation: str | None = None
        self.is_answered = False  # whether the peer has shown that it hears us; it drops strangers' messages
        self.last_heard_at: float | None = None
        self.outbox: list[PeerMessage] = []  # callers append to it, and `flush` sends it
        self._own_name = own_name
        self._own_info = own_info
        self._connection = connection
        self._unix_sender: unix_sockets.UnixSender | None = None
        self._deliver = deliver
        self._reorder_buffer = ReorderBuffer()
        self._former_incarnations = deque[str](maxlen=8)
        self._num_sent = 0  # messages, without the pings
        self._num_received = 0
        self._num_zmq_frames = 0
        self._unanswered_since = now
        self._is_closed = False

    # Receiving.

    def receive(self, envelope: Envelope, from_unix_socket: bool, now: float) -> None:
        if envelope.to not in (None, self.own_incarnation):
            return
        if envelope.incarnation in self._former_incarnations and now - (self.last_heard_at or 0) < ALIVE_S:
            return  # it was delayed on an old connection, and its sender's successor is alive
        if from_unix_socket:
            in_order = self._reorder_buffer.add_from_unix_socket(envelope)
        else:
            in_order = self._reorder_buffer.add_from_zmq(envelope)
        for each in in_order:
            self._deliver(each, now)

    def record_delivery(self, envelope: Envelope, now: float) -> bool:
        """Count a delivered envelope's messages. Returns False if some before them were lost."""
        self.last_heard_at = now
        if not envelope.to:
            return True
        is_next = envelope.number == self._num_received
        self._num_received = envelope.number + sum(type(each) is not Ping for each in envelope.messages)
        self.is_answered = True
        self._unanswered_since = now
        return is_next

    def change_peer_incarnation(self, incarnation: str) -> None:
        """Start over with a new process, or with one that has added us anew."""
        if self.peer_incarnation:
            self.outbox.clear()  # these were for the old process, and the new one may use the same keys
            self._former_incarnations.append(self.peer_incarnation)
        if incarnation in self._former_incarnations:  # what seemed to be its successor has fallen silent
            self._former_incarnations.remove(incarnation)
        self.peer_incarnation = incarnation
        self.is_answered = False
        self._num_sent = 0
        self._num_received = 0

    # Sending.

    def on_peer_info(self, info: PeerInfo) -> None:
        """Connect to the peer's Unix socket, if the peer is on this machine."""
        is_local = self._own_info.unix_socket and info.machine == self._own_info.machine
        name = info.unix_socket if is_local else None
        if self._unix_sender:
            if self._unix_sender.name == name:
                return  # frames on a second connection could overtake those on the first
            self._unix_sender.close()
            self._unix_sender = None
        if name:
            with suppress(OSError):  # the process is out of descriptors, so ZMQ carries everything
                self._unix_sender = unix_sockets.UnixSender(name)

    def ping(self) -> None:
        """A ping always takes ZMQ, so that the peer notices the silence if ZMQ fails."""
        self._send_by_zmq([Ping(self._own_info)])

    def reconnect_if_unanswered(self, timeout_s: float, now: float) -> None:
        if now - self._unanswered_since > timeout_s:
            self._unanswered_since = now
            if not self._is_closed:
                self._connection.reconnect()

    def flush(self) -> None:
        """Send the outbox, if the peer hears us. That takes one frame, unless the notes are too large."""
        if not self.outbox or not self.is_answered:
            return
        messages = self.outbox
        self.outbox = []
        frame: list[PeerMessage] = []
        note_bytes = 0
        for message in messages:
            if note_bytes > MAX_NOTE_BYTES:
                self._send(frame, note_bytes)
                frame = []
                note_bytes = 0
            frame.append(message)
            if isinstance(message, Seal):
                note_bytes += len(message.note)
            elif isinstance(message, Offer):
                note_bytes += len(message.label)
            elif isinstance(message, Notice):
                note_bytes += len(message.payload)
        self._send(frame, note_bytes)

    def close(self) -> None:
        self._is_closed = True
        self._connection.close()
        if self._unix_sender:
            self._unix_sender.close()

    def _send(self, messages: list[PeerMessage], note_bytes: int) -> None:
        was_sent = False
        if self._unix_sender and note_bytes < unix_sockets.MAX_FRAME_BYTES:
            was_sent = self._unix_sender.send(encode(self._envelope(messages)))
        if not was_sent:
            self._send_by_zmq(messages)
        self._num_sent += len(messages)

    def _send_by_zmq(self, messages: list[PeerMessage]) -> None:
        if not self._is_closed:
            self._num_zmq_frames += 1
            self._connection.send(self._envelope(messages))

    def _envelope(self, messages: list[PeerMessage]) -> Envelope:
        return Envelope(
            self._own_name,
            self.own_incarnation,
            self._num_sent,
            messages,
            self.peer_incarnation,
            self._num_zmq_frames,
        )
