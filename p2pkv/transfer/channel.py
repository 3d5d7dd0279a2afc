"""The control messages to one peer, and the turns in which they are made."""

import logging
import uuid
from collections.abc import Callable
from contextlib import suppress

import zmq

from p2pkv.net import sockets
from p2pkv.net.addresses import split_address
from p2pkv.net.shortcuts import MAX_FRAME_BYTES, Shortcut
from p2pkv.protocol.codec import encode
from p2pkv.protocol.peers import Card, Envelope, Offer, PeerMessage, Ping, Seal
from p2pkv.transfer.handles import MAX_NOTE_BYTES, TransferError
from p2pkv.transfer.site import Site
from p2pkv.transfer.transports.ends import Pair

log = logging.getLogger(__name__)


class Channel:
    def __init__(self, site: Site, peer: str, address: str) -> None:
        self.site, self.peer, self.address = site, peer, address
        self.own_incarnation = uuid.uuid4().hex
        self.incarnation: str | None = None
        self.answered = False  # until the peer shows that it hears us, it may be dropping our messages
        self.card: Card | None = None
        self.removed = False
        self.outbox: list[PeerMessage] = []
        self.callbacks: list[Callable[[], object]] = []
        self.actors: list[Callable[[], None]] = []  # carry out what their state machines have decided
        self._socket = sockets.connect(zmq.PUSH, address, site.keys)
        self.sent = 0  # messages, without the pings
        self._posted = 0  # envelopes, by ZMQ
        self._shortcut: Shortcut | None = None

    def turn(self) -> "Channel":
        """Any thread may take a turn: it changes state, runs the callbacks, and sends one frame.

        The caller's own thread does the sending, because waking another costs more than a small copy.
        """
        return self

    def __enter__(self) -> None:
        self.site.lock.acquire()

    def __exit__(self, *_: object) -> None:
        try:
            self.act()
            callbacks, self.callbacks = self.callbacks, []
        finally:
            self.site.lock.release()
        for callback in callbacks:
            try:
                callback()
            except Exception:  # it may be the user's, and this thread may serve other transfers
                log.exception("a transfer callback failed")
        with self.site.lock:
            if self.outbox and self.answered:
                self._flush()

    def require_open(self) -> None:
        if self.removed:
            raise TransferError(f"{self.peer!r} is no longer a peer of {self.site.name!r}")

    def act(self) -> None:
        for act in self.actors:
            act()

    def redial(self) -> None:
        if not self._socket.closed:
            sockets.redial(self._socket, self.address)

    def meet(self, card: Card) -> None:
        self.card, ours = card, self.site.card
        name = card.shortcut if ours.shortcut and card.machine == ours.machine else None
        if name != (self._shortcut and self._shortcut.name):  # frames on a second one could pass the first's
            self._close_shortcut()
            self._shortcut = None
            with suppress(OSError):  # without a descriptor for it, ZMQ carries everything
                self._shortcut = Shortcut(name) if name else None

    def ping(self) -> None:
        """Always by ZMQ, so that silence shows when that fails."""
        self._post([Ping(card=self.site.card)])

    def pair(self) -> Pair:
        site, (peer_host, _) = self.site, split_address(self.address)
        assert self.card
        return Pair(site.device, site.streams, site.host, site.card, peer_host, self.card, site.timeout_s)

    def close(self) -> None:
        self._socket.close()
        self._close_shortcut()

    def _close_shortcut(self) -> None:
        if self._shortcut:
            self._shortcut.close()

    def _flush(self) -> None:
        """One frame, unless notes and labels have piled up to more than a frame may hold."""
        messages, self.outbox, size = self.outbox, [], 0
        frame: list[PeerMessage] = []
        for message in messages:
            if size > MAX_NOTE_BYTES:
                self._send(frame, size)
                frame, size = [], 0
            frame.append(message)
            if isinstance(message, (Seal, Offer)):
                size += len(message.note if isinstance(message, Seal) else message.label)
        self._send(frame, size)

    def _send(self, messages: list[PeerMessage], size: int) -> None:
        shortcut = self._shortcut if size < MAX_FRAME_BYTES else None
        if not (shortcut and shortcut.send(encode(self._envelope(messages)))):
            self._post(messages)
        self.sent += len(messages)

    def _post(self, messages: list[PeerMessage]) -> None:
        if not self._socket.closed:
            self._posted += 1
            sockets.send(self._socket, self._envelope(messages))

    def _envelope(self, messages: list[PeerMessage]) -> Envelope:
        return Envelope(
            self.site.name, self.own_incarnation, self.sent, messages, self.incarnation, self._posted
        )
