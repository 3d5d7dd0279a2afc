"""One other engine: whether it is alive, and which direction each of its messages is for."""

import logging
from collections import deque

from p2pkv.protocol.lanes import Lanes
from p2pkv.protocol.peers import Accept, Close, Envelope, Landed, Opened, Ping, Receipt, Reset
from p2pkv.transfer.channel import Channel
from p2pkv.transfer.inbound import Inbound
from p2pkv.transfer.outbound import Outbound
from p2pkv.transfer.site import Site

log = logging.getLogger(__name__)

ALIVE_S = 1  # four pings


class Peer:
    def __init__(self, site: Site, name: str, address: str, now: float) -> None:
        self.channel = Channel(site, name, address)
        self.outbound, self.inbound = Outbound(self.channel), Inbound(self.channel)
        self._heard_at: float | None = None
        self._dialed_at = now  # or last answered
        self._due = 0  # the number of its next message
        self._lanes = Lanes()
        self._former = deque[str](maxlen=8)  # incarnations

    def hear(self, envelope: Envelope, by_shortcut: bool, now: float) -> None:
        if envelope.to not in (None, self.channel.own_incarnation):
            return
        if envelope.incarnation in self._former and now - (self._heard_at or 0) < ALIVE_S:
            return  # it came by another connection than its successor's, and may have waited there
        try:
            for each in (self._lanes.by_shortcut if by_shortcut else self._lanes.by_zmq)(envelope):
                self.deliver(each, now)
        except BaseException:  # a piece may now be announced and never copied
            with self.channel.turn():
                self._reset(f"the reading of a message from {self.channel.peer} was cut short")
            raise

    def deliver(self, envelope: Envelope, now: float) -> None:
        channel = self.channel
        with channel.turn():
            if channel.removed:
                return
            if channel.incarnation != envelope.incarnation:
                self._meet(envelope.incarnation)
            if envelope.to:
                if envelope.number != self._due:
                    self._reset(f"messages from {channel.peer} were lost")
                self._due = envelope.number + sum(type(each) is not Ping for each in envelope.messages)
                channel.answered, self._dialed_at = True, now
            self._heard_at = now
            for message in envelope.messages:
                if isinstance(message, Ping):
                    self._greet(message, now)
                elif isinstance(message, Reset):
                    self._lose(f"messages to {channel.peer} were lost")
                elif isinstance(message, Close):
                    self.outbound.handle(message, now)
                    self.inbound.handle(message, now)
                elif isinstance(message, (Accept, Receipt, Opened, Landed)):
                    self.outbound.handle(message, now)
                else:
                    self.inbound.handle(message, now)

    def tick(self, now: float) -> None:
        channel = self.channel
        with channel.turn():
            if now - self._dialed_at > channel.site.timeout_s:
                self._dialed_at = now
                channel.redial()
            channel.ping()
            if self._heard_at is not None and now - self._heard_at > channel.site.timeout_s:
                self._lose(f"{channel.peer} has been silent for over {channel.site.timeout_s:g} s")
            self.outbound.tick(now)
            self.inbound.tick(now)

    def remove(self, reason: str) -> None:
        with self.channel.turn():
            self.channel.removed = True
            self._lose(reason)
        with self.channel.turn():
            self.channel.close()

    def _meet(self, incarnation: str) -> None:
        channel = self.channel
        if channel.incarnation:
            self._lose(f"{channel.peer} was restarted, or has added us anew")
            self.outbound.sender.forget_peer()
            self.inbound.receiver.forget_peer()
            channel.act()
            channel.outbox.clear()  # farewells to a process that is gone; the new one may use their keys
            self._former.append(channel.incarnation)
        if incarnation in self._former:  # what seemed its successor has fallen silent
            self._former.remove(incarnation)
        channel.incarnation, channel.answered, channel.sent, self._due = incarnation, False, 0, 0

    def _greet(self, ping: Ping, now: float) -> None:
        if self.channel.card is None:
            self.channel.meet(ping.card)
            self.channel.ping()  # at once, since it holds back its messages until we answer
            self.outbound.tick(now)
            self.inbound.tick(now)

    def _reset(self, reason: str) -> None:
        self._lose(reason)
        self.channel.outbox.append(Reset())

    def _lose(self, reason: str) -> None:
        if self.channel.card and not self.channel.removed:
            log.warning("dropping a peer's links and transfers: %s", reason)
        self.channel.card = None  # links open again after its next ping
        self.outbound.lose_peer(reason)
        self.inbound.lose_peer(reason)
