"""The servers that tickets and claims have named. No registry reports their deaths, so we watch for them."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import zmq

from p2pkv.integrations.vllm.tickets import Claim, Endpoint
from p2pkv.net import sockets
from p2pkv.net.keys import Keys
from p2pkv.transfer import TransferEngine, TransferError

# A live peer that is dropped and added again looks restarted, and loses a transfer. So we are slow to drop.
FORGET_AFTER_S = 60
# An earlier start's tickets stop soon after we meet the next. After that, a clock was set back.
STRAGGLERS_S = 300


@dataclass
class _Peer:
    endpoint: Endpoint
    probe: sockets.Socket  # sends nothing; it is connected while the peer's engine listens
    claims: sockets.Socket | None = None
    missing_since: float | None = None
    met_at: float = field(default_factory=time.monotonic)


@contextmanager
def _reaching(endpoint: Endpoint) -> Iterator[None]:
    """A process out of descriptors gets no new socket. That must fail one request, and not vLLM's step."""
    try:
        yield
    except zmq.ZMQError as error:
        raise TransferError(f"cannot connect to the server at {endpoint.address}: {error}") from error


class Peers:
    """Thread-safe."""

    def __init__(self, engine: TransferEngine, keys: Keys | None) -> None:
        self._engine, self._keys = engine, keys
        self._lock = threading.Lock()
        self._by_address: dict[str, _Peer] = {}

    def meet(self, endpoint: Endpoint) -> None:
        with self._lock:
            self._meet(endpoint)

    def send(self, claim: Claim) -> None:
        with self._lock:
            holder = claim.ticket.holder
            assert holder.claims
            peer = self._meet(holder)
            with _reaching(holder):
                peer.claims = peer.claims or sockets.connect(zmq.PUSH, holder.claims, self._keys)
            sockets.send(peer.claims, claim)

    def sweep(self, now: float) -> None:
        with self._lock:
            for peer in list(self._by_address.values()):
                if sockets.is_connected(peer.probe):
                    peer.missing_since = None
                elif peer.missing_since is None:
                    peer.missing_since = now
                elif now - peer.missing_since > FORGET_AFTER_S:
                    self._drop(peer)

    def close(self) -> None:
        with self._lock:
            for peer in list(self._by_address.values()):
                self._drop(peer)

    def _meet(self, endpoint: Endpoint) -> _Peer:
        if known := self._by_address.get(endpoint.address):
            if known.endpoint.name == endpoint.name:
                return known
            if (
                known.endpoint.started_at > endpoint.started_at
                and time.monotonic() - known.met_at < STRAGGLERS_S
            ):
                raise TransferError(f"the server at {endpoint.address} was restarted")
            self._drop(known)
        with _reaching(endpoint):
            self._engine.add_peer(endpoint.name, endpoint.address)
            try:
                identity = self._engine.name.encode()
                probe = sockets.connect(zmq.PUSH, endpoint.address, self._keys, identity=identity)
            except zmq.ZMQError:
                self._engine.remove_peer(endpoint.name)  # without a probe, nothing would ever drop it
                raise
        peer = self._by_address[endpoint.address] = _Peer(endpoint, probe)
        return peer

    def _drop(self, peer: _Peer) -> None:
        del self._by_address[peer.endpoint.address]
        self._engine.remove_peer(peer.endpoint.name)
        peer.probe.close()
        if peer.claims:
            peer.claims.close()
