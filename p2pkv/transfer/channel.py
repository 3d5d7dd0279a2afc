"""The control messages to one peer, and the turns in which they are made."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import zmq

from p2pkv.net import sockets
from p2pkv.net.addresses import split_address
from p2pkv.protocol.peers import Card, Envelope, PeerMessage, Ping
from p2pkv.transfer.site import Site
from p2pkv.transfer.wires.ends import Pair


class Channel:
    def __init__(self, site: Site, peer: str, address: str) -> None:
        self.site, self.peer, self.address = site, peer, address
        self.incarnation: str | None = None
        self.card: Card | None = None
        self.outbox: list[PeerMessage] = []
        self.callbacks: list[Callable[[], object]] = []
        self.actors: list[Callable[[], None]] = []  # carry out what their state machines have decided
        self._socket = sockets.connect(zmq.PUSH, address)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Any thread may take a turn: it changes state, sends one frame, and then runs the callbacks.

        The caller's own thread does the sending, because waking another costs more than a small copy.
        """
        with self.site.lock:
            yield
            for act in self.actors:
                act()
            # A peer drops messages until it has been told of us, and its first ping shows that it has.
            if self.outbox and self.incarnation:
                self._send(self.outbox)
                self.outbox = []
            callbacks, self.callbacks = self.callbacks, []
        for callback in callbacks:
            callback()

    def ping(self) -> None:
        self._send([Ping(card=self.site.card)])

    def pair(self) -> Pair:
        site, (peer_host, _) = self.site, split_address(self.address)
        assert self.card
        return Pair(site.device, site.streams, site.host, site.card, peer_host, self.card, site.timeout_s)

    def close(self) -> None:
        self._socket.close()

    def _send(self, messages: list[PeerMessage]) -> None:
        if not self._socket.closed:
            site = self.site
            envelope = Envelope(
                sender=site.name, incarnation=site.incarnation, to=self.incarnation, messages=messages
            )
            sockets.send(self._socket, envelope)
