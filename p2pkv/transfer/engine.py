"""The transfer engine: one per process and device, with any number of peers."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Self, get_args

import torch
from msgspec import structs
from torch import Tensor

from p2pkv.net.addresses import join_address
from p2pkv.net.keys import derive
from p2pkv.protocol.control import LinkStatus
from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.peers import Envelope, TransportChoice
from p2pkv.transfer.cuda import Streams, fence, spawn
from p2pkv.transfer.handles import Incoming, Outgoing, TransferError, check_size, check_spans
from p2pkv.transfer.link import ReceiveLink, SendLink
from p2pkv.transfer.mailbox import Mailbox
from p2pkv.transfer.peer import Peer
from p2pkv.transfer.pool import PagedPool, Span
from p2pkv.transfer.site import Site
from p2pkv.transfer.stats import TransferStats
from p2pkv.transfer.topology import own_card
from p2pkv.transfer.transports.tcp import DataPort

log = logging.getLogger(__name__)

TICK_S = 0.25
FAULT_PAUSE_S = 0.01
CLOSE_TIMEOUT_S = 3


class TransferEngine:
    """Listens at once. Two engines talk after each has named the other with `add_peer`.

    `timeout` bounds a peer's silence and a link's lack of progress. `queue_timeout` bounds a whole
    transfer, waiting included. With a `cluster_key`, only engines that share it can connect.
    All methods are thread-safe.
    """

    def __init__(
        self,
        name: str,
        *,
        device: str | torch.device = "cpu",
        host: str = "127.0.0.1",
        advertise_host: str | None = None,
        port: int = 0,
        data_port: int = 0,
        transport: TransportChoice = "auto",
        verify: bool = False,
        timeout: float = 10,
        queue_timeout: float = 600,
        cluster_key: str | None = None,
    ) -> None:
        if transport not in get_args(TransportChoice):
            raise SetupError(f"the transport must be one of {get_args(TransportChoice)}, not {transport!r}")
        if timeout < 4 * TICK_S:
            raise SetupError(f"the transfer timeout must be at least {4 * TICK_S:g} s")
        _check_name("an engine's name", name)
        self.name = name
        try:
            self.device = torch.empty(0, device=device).device  # with its index, if it has one
        except (AssertionError, RuntimeError) as error:  # a torch without CUDA asserts
            raise SetupError(f"cannot use the device {str(device)!r}: {error}") from error
        card, keys = own_card(self.device, transport, verify), derive(cluster_key)
        mailbox = Mailbox(host, port, keys, self.device, self._deliver)
        self.port = mailbox.port
        self.address = join_address(advertise_host or host, self.port)
        try:
            data = DataPort(host, data_port)
        except SetupError:
            mailbox.close()
            raise
        card = structs.replace(card, data_port=data.port, shortcut=mailbox.shortcut)
        self._site = Site(
            name,
            advertise_host or host,
            keys,
            self.device,
            card,
            mailbox,
            data,
            Streams(self.device),
            timeout,
            queue_timeout,
        )
        self._peers: dict[str, Peer] = {}
        self._closed = False
        self._faults = 0
        self._thread = spawn(self._run, self.device, "p2pkv-engine")

    def register(self, tensor: Tensor) -> PagedPool:
        """A pool over [layers, blocks, block_size, ...] memory. Links that open later map it in advance."""
        pool = PagedPool(tensor)
        check_spans([Span(pool, [], 0, 0)], self.device)
        self._site.pools.append(pool)
        return pool

    def add_peer(self, name: str, address: str) -> None:
        """Accept messages from the engine of this name, and reach it at `HOST:PORT`."""
        _check_name("a peer's name", name)
        if name in self._peers and self._peers[name].channel.address != address:
            self.remove_peer(name)
        with self._site.lock:
            if self._closed:
                raise TransferError("the engine is closed")
            if name not in self._peers:
                self._peers = self._peers | {name: Peer(self._site, name, address, time.monotonic())}
                self._peers[name].channel.ping()  # only now, since it says that we take the peer's messages

    def remove_peer(self, name: str) -> None:
        """Fail the transfers with this peer and close its links."""
        with self._site.lock:
            peer = self._peers.get(name)
            self._peers = {other: each for other, each in self._peers.items() if other != name}
        if peer:
            peer.remove(f"{self.name} has dropped its peer {name}")

    def peers(self) -> list[str]:
        return list(self._peers)

    def open_link(self, peer: str) -> None:
        """Start opening the link for sending to a peer, so that the first transfer need not wait for it."""
        known = self._peer(peer)
        with known.channel.turn():
            known.outbound.want_link()

    def links(self) -> list[LinkStatus]:
        """For each peer that we send to: the transport and its totals, and why that one or why none."""
        senders = (peer.outbound for peer in self._peers.values())
        return [each.totals(status) for each in senders if (status := each.status)]

    def stats(self) -> TransferStats:
        with self._site.lock:
            staged = sum(sum(link.under_way) for link in self._all_links() if link.transport != "cuda-ipc")
            return replace(self._site.stats, staging_bytes=staged, bad_frames=self._site.mailbox.bad_frames)

    def offer(self, peer: str, key: str, spans: Sequence[Span], label: bytes = b"") -> Outgoing:
        """Begin a transfer of memory that is still being written. A key is used once per peer."""
        _check_name("a key", key)
        check_size("label", label)
        known, spans = self._peer(peer), check_spans(spans, self.device)
        with known.channel.turn():
            return known.outbound.offer(key, spans, label)

    def send(self, peer: str, key: str, spans: Sequence[Span], note: bytes = b"") -> Outgoing:
        """`offer` and `seal` at once."""
        _check_name("a key", key)
        check_size("note", note)
        known, spans, written = self._peer(peer), check_spans(spans, self.device), fence(self.device)
        with known.channel.turn():
            handle = known.outbound.offer(key, spans, b"")
            known.outbound.sender.seal(key, note, written)
        return handle

    def expect(self, peer: str, key: str) -> Incoming:
        """Follow a transfer that has no memory yet."""
        _check_name("a key", key)
        known = self._peer(peer)
        with known.channel.turn():
            return known.inbound.expect(key)

    def receive(self, peer: str, key: str, spans: Sequence[Span]) -> Incoming:
        """`expect` and `accept` at once."""
        spans = check_spans(spans, self.device)
        handle = self.expect(peer, key)
        handle.accept(spans)
        return handle

    def on_offer(self, callback: Callable[[str, str], None]) -> None:
        """Call `callback(peer, key)` for each unexpected offer, past ones too. It must not block."""
        if self._site.on_offer:
            raise ValueError("this engine already has an offer callback")
        self._site.on_offer = callback
        for peer in self._peers.values():
            with peer.channel.turn():
                peer.inbound.receiver.repeat_unexpected()

    def close(self) -> None:
        """Fail what is unfinished and release links and ports. A link whose abort hangs is left behind."""
        with self._site.lock:
            self._closed = True
        links = self._all_links()
        for name in self._peers:
            self.remove_peer(name)
        self._site.data_port.close()
        deadline = time.monotonic() + CLOSE_TIMEOUT_S
        for thread in self._thread, *(link.thread for link in links):
            thread.join(max(0, deadline - time.monotonic()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _peer(self, name: str) -> Peer:
        if peer := self._peers.get(name):
            return peer
        raise TransferError(f"{name!r} is not a peer of {self.name!r}")

    def _all_links(self) -> list[SendLink | ReceiveLink]:
        peers = self._peers.values()
        return [link for peer in peers for link in (peer.outbound.link, peer.inbound.link) if link]

    def _run(self) -> None:
        next_tick = 0.0
        while not self._closed:
            # Before judging silence, since it may be we who were frozen; but our pings must not be late.
            with self._surviving_faults():
                self._site.mailbox.read(wait_s=next_tick - time.monotonic(), most_s=TICK_S)
            if (now := time.monotonic()) >= next_tick:
                next_tick = now + TICK_S
                for peer in self._peers.values():
                    with self._surviving_faults():
                        peer.tick(now)
        self._site.mailbox.close()

    @contextmanager
    def _surviving_faults(self) -> Iterator[None]:
        """Every deadline depends on the engine's thread. A fault that lasts must neither stop nor spin it."""
        try:
            yield
        except Exception:
            self._faults += 1
            if self._faults.bit_count() == 1:  # nor fill the log
                log.exception("the transfer engine met fault number %d", self._faults)
            time.sleep(FAULT_PAUSE_S)

    def _deliver(self, envelope: Envelope, by_shortcut: bool) -> None:
        if peer := self._peers.get(envelope.sender):
            peer.hear(envelope, by_shortcut, time.monotonic())


def _check_name(what: str, name: str) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= 256 or not name.isprintable():
        raise ValueError(f"{what} must be a string of 1 to 256 printable characters")
