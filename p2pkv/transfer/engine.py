"""The transfer engine: one for each process and device, with any number of peers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self, get_args

import torch
from torch import Tensor

from p2pkv.net.addresses import join_address
from p2pkv.net.keys import derive
from p2pkv.protocol.control import LinkStatus
from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.peers import TransportChoice
from p2pkv.transfer.channel.peer_channel import Channel
from p2pkv.transfer.context import EngineContext
from p2pkv.transfer.cuda import record_fence
from p2pkv.transfer.handles import Incoming, Outgoing, check_size, check_spans
from p2pkv.transfer.link import Link
from p2pkv.transfer.peer import Peer
from p2pkv.transfer.pool import PagedPool, Span
from p2pkv.transfer.records import TransferError
from p2pkv.transfer.runtime import TICK_S, Runtime, RuntimeConfig, SystemRuntime
from p2pkv.transfer.stats import TransferStats
from p2pkv.transfer.topology import describe_engine

MIN_TIMEOUT_S = 4 * TICK_S


class TransferEngine:
    """Owns a process's peers and its links to them. It listens from the start. Any thread may call it.

    Two engines talk once each has named the other with `add_peer`. With a `cluster_key`, only engines that
    share the key can connect. `timeout` bounds a peer's silence and a link's lack of progress.
    `queue_timeout` bounds a whole transfer, including its waiting.
    """

    _idle_link_s: float | None = None  # the library's links stay open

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
        if timeout < MIN_TIMEOUT_S:
            raise SetupError(f"the transfer timeout must be at least {MIN_TIMEOUT_S:g} s")
        _check_name("an engine's name", name)
        self.name = name
        try:
            self.device = torch.empty(0, device=device).device  # this adds the index of a GPU
        except (AssertionError, RuntimeError) as error:  # a torch without CUDA raises AssertionError
            raise SetupError(f"cannot use the device {str(device)!r}: {error}") from error

        # This dictionary is replaced and never changed, so that it can be read without the lock.
        self._peers: dict[str, Peer] = {}
        self._is_closed = False
        config = RuntimeConfig(
            device=self.device,
            host=host,
            advertised_host=advertise_host or host,
            port=port,
            data_port=data_port,
            info=describe_engine(self.device, transport, verify),
            keys=derive(cluster_key),
            timeout_s=timeout,
            find_channel=self._find_channel,
            tick=self._tick,
        )
        self._runtime = self._create_runtime(config)
        self._context = EngineContext(
            name, self._runtime, timeout, queue_timeout, idle_link_s=self._idle_link_s
        )
        self.port = self._runtime.port
        self.address = join_address(config.advertised_host, self.port)
        self._runtime.start()

    def register(self, tensor: Tensor) -> PagedPool:
        """Make a pool of a [layers, blocks, block_size, ...] tensor. Later links map it when they open."""
        pool = PagedPool(tensor)
        check_spans([Span(pool, [], 0, 0)], self.device)
        self._context.pools.append(pool)
        return pool

    def add_peer(self, name: str, address: str) -> None:
        """Accept messages from the engine of this name, and reach it at `HOST:PORT`."""
        _check_name("a peer's name", name)
        known = self._peers.get(name)
        if known and known.address != address:
            self.remove_peer(name)
        with self._context.lock:
            if self._is_closed:
                raise TransferError("the engine is closed")
            if name not in self._peers:
                peer = Peer(self._context, name, address)
                self._peers = self._peers | {name: peer}
                peer.channel.ping()  # the peer may answer at once, so it must be in `_peers` by now

    def remove_peer(self, name: str) -> None:
        """Fail the transfers with this peer, and close its links."""
        with self._context.lock:
            peers = dict(self._peers)
            removed = peers.pop(name, None)
            self._peers = peers
        if removed:
            removed.close(f"{self.name} has dropped its peer {name}")

    def peers(self) -> list[str]:
        return list(self._peers)

    def open_link(self, peer: str) -> None:
        """Start to open the link for sending to a peer, so that the first transfer need not wait for it."""
        self._peer(peer).request_send_link()

    def links(self) -> list[LinkStatus]:
        """For each peer that we send to: the transport, its totals, and why it was chosen or none works."""
        statuses = [peer.send_link_status() for peer in self._peers.values()]
        return [status for status in statuses if status]

    def stats(self) -> TransferStats:
        with self._context.lock:
            staging_links = [link for link in self._all_links() if link.transport != "cuda-ipc"]
            staging_bytes = sum(sum(link.in_flight) for link in staging_links)
            return replace(
                self._context.stats, staging_bytes=staging_bytes, bad_frames=self._runtime.bad_frames
            )

    def offer(self, peer: str, key: str, spans: Sequence[Span], label: bytes = b"") -> Outgoing:
        """Begin to send memory that is still being written. A key is used once for each peer."""
        _check_name("a key", key)
        check_size("label", label)
        receiver = self._peer(peer)
        record = receiver.offer(key, check_spans(spans, self.device), label)
        return Outgoing(receiver, record, self.device)

    def send(self, peer: str, key: str, spans: Sequence[Span], note: bytes = b"") -> Outgoing:
        """`offer` and `seal` at once."""
        _check_name("a key", key)
        check_size("note", note)
        receiver = self._peer(peer)
        spans = check_spans(spans, self.device)
        record = receiver.send(key, spans, note, record_fence(self.device))
        return Outgoing(receiver, record, self.device)

    def expect(self, peer: str, key: str) -> Incoming:
        """Begin to receive a transfer. Its memory is named later, with `accept`."""
        _check_name("a key", key)
        sender = self._peer(peer)
        return Incoming(sender, sender.expect(key), self.device)

    def receive(self, peer: str, key: str, spans: Sequence[Span]) -> Incoming:
        """`expect` and `accept` at once."""
        spans = check_spans(spans, self.device)
        incoming = self.expect(peer, key)
        incoming.accept(spans)
        return incoming

    def on_offer(self, callback: Callable[[str, str], None]) -> None:
        """Call `callback(peer, key)` for each unexpected offer, including earlier ones. It must not block."""
        if self._context.on_offer:
            raise ValueError("this engine already has an offer callback")
        self._context.on_offer = callback
        for peer in self._peers.values():
            peer.repeat_unexpected_offers()

    def close(self) -> None:
        """Fail what is unfinished, and release links and ports. A link whose abort hangs is left behind."""
        with self._context.lock:
            self._is_closed = True
        links = self._all_links()
        for name in self._peers:
            self.remove_peer(name)
        self._runtime.close(links)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _create_runtime(self, config: RuntimeConfig) -> Runtime:
        """The simulator overrides this, and nothing else."""
        return SystemRuntime(config)

    def _peer(self, name: str) -> Peer:
        if peer := self._peers.get(name):
            return peer
        raise TransferError(f"{name!r} is not a peer of {self.name!r}")

    def _all_links(self) -> list[Link]:
        return [link for peer in self._peers.values() for link in peer.links()]

    # The runtime calls these.

    def _find_channel(self, name: str) -> Channel | None:
        peer = self._peers.get(name)
        return peer.channel if peer else None

    def _tick(self, now: float) -> None:
        for peer in self._peers.values():
            try:
                peer.tick(now)
            except Exception as error:  # the other peers' deadlines must still be checked
                self._runtime.on_tick_error(error)


def _check_name(what: str, name: str) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= 256 or not name.isprintable():
        raise ValueError(f"{what} must be a string of 1 to 256 printable characters")
