"""Connections to the servers that tickets and claims name. Nothing reports their deaths, so we watch."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import zmq

from p2pkv.integrations.vllm.metadata import Claim, ServerInfo
from p2pkv.net import sockets
from p2pkv.net.keys import Keys
from p2pkv.transfer import TransferEngine, TransferError

# This is long, because a live peer that is removed and added again looks restarted, and loses a transfer.
REMOVE_AFTER_S = 60
# For this long after we add a server, one at the same address that started earlier is its predecessor,
# whose tickets are stale. After that, it is taken for a successor whose clock was set back.
STALE_TICKETS_S = 300


@dataclass
class _Peer:
    server: ServerInfo
    probe_socket: sockets.Socket  # sends nothing, and is connected for as long as the peer's engine listens
    claim_socket: sockets.Socket | None = None
    disconnected_since: float | None = None
    added_at: float = field(default_factory=time.monotonic)


class PeerConnections:
    """Owns the transfer engine's peers and the sockets to them. Any thread may call it.

    Each address has at most one peer, so a server that restarts replaces its predecessor.
    """

    def __init__(self, engine: TransferEngine, keys: Keys | None) -> None:
        self._engine = engine
        self._keys = keys
        self._lock = threading.Lock()
        self._by_address: dict[str, _Peer] = {}

    def add(self, server: ServerInfo) -> None:
        with self._lock:
            self._get_or_add(server)

    def send_claim(self, claim: Claim) -> None:
        with self._lock:
            sender = claim.ticket.sender
            assert sender.claim_address
            peer = self._get_or_add(sender)
            if peer.claim_socket is None:
                with _as_transfer_error(sender):
                    peer.claim_socket = sockets.connect(zmq.PUSH, sender.claim_address, self._keys)
            sockets.send(peer.claim_socket, claim)

    def remove_dead(self, now: float) -> None:
        with self._lock:
            for peer in list(self._by_address.values()):
                if sockets.is_connected(peer.probe_socket):
                    peer.disconnected_since = None
                elif peer.disconnected_since is None:
                    peer.disconnected_since = now
                elif now - peer.disconnected_since > REMOVE_AFTER_S:
                    self._remove(peer)

    def close(self) -> None:
        with self._lock:
            for peer in list(self._by_address.values()):
                self._remove(peer)

    def _get_or_add(self, server: ServerInfo) -> _Peer:
        if known := self._by_address.get(server.address):
            if known.server.name == server.name:
                return known
            started_earlier = server.started_at < known.server.started_at
            if started_earlier and time.monotonic() - known.added_at < STALE_TICKETS_S:
                raise TransferError(f"the server at {server.address} was restarted")
            self._remove(known)
        with _as_transfer_error(server):
            identity = self._engine.name.encode()
            probe_socket = sockets.connect(zmq.PUSH, server.address, self._keys, identity=identity)
            # The engine comes last, because it greets the peer at once. If that greeting had to be undone,
            # it could arrive after a later one, and the peer would take it for a restart.
            try:
                self._engine.add_peer(server.name, server.address)
            except Exception:
                probe_socket.close()
                raise
        peer = _Peer(server, probe_socket)
        self._by_address[server.address] = peer
        return peer

    def _remove(self, peer: _Peer) -> None:
        del self._by_address[peer.server.address]
        self._engine.remove_peer(peer.server.name)
        peer.probe_socket.close()
        if peer.claim_socket:
            peer.claim_socket.close()


@contextmanager
def _as_transfer_error(server: ServerInfo) -> Iterator[None]:
    """A process that is out of descriptors gets no socket. That must fail one request, not vLLM's step."""
    try:
        yield
    except zmq.ZMQError as error:
        raise TransferError(f"cannot connect to the server at {server.address}: {error}") from error
