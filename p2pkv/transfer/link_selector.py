"""Which transport to try next for sending to a peer, and the status that tells the operator why."""

import logging
from collections import deque
from typing import NamedTuple

from msgspec import structs

from p2pkv.protocol.control import LinkState, LinkStatus
from p2pkv.protocol.peers import PeerInfo, Transport
from p2pkv.transfer.topology import Candidate, candidates

log = logging.getLogger(__name__)

RETRY_S = 5  # after every transport has failed

# A burst is a run of pieces between which the link is never idle. A short one says nothing of the link's
# rate, because a receiver whose GPU is busy can take tens of milliseconds to land even the smallest piece.
MIN_RATED_BYTES = 256 << 20
MIN_RATED_S = 1
RATE_EXPIRY_S = 30


class _Rate(NamedTuple):
    """The rate of the link's best recent burst. A delay at either end can only make a burst look slower."""

    bytes_per_s: float = 0
    measured_at: float = 0

    def with_burst(self, bytes_per_s: float, now: float) -> "_Rate":
        is_old = now - self.measured_at > RATE_EXPIRY_S / 2
        return _Rate(bytes_per_s, now) if is_old or bytes_per_s > self.bytes_per_s else self

    def at(self, now: float) -> float:
        return self.bytes_per_s if now - self.measured_at <= RATE_EXPIRY_S else 0


class LinkSelector:
    """Owns the status and the totals of all the links that there have been to one peer.

    Every method but `status_with_totals` needs the engine's lock.
    """

    def __init__(self, peer: str) -> None:
        self.status: LinkStatus | None = None  # None while nobody wants a link
        self.retry_at = 0.0
        self._peer = peer
        self._untried: deque[Candidate] = deque()
        self._reasons: list[str] = []  # for each transport tried so far: why it failed, or why it was chosen
        self._sent_bytes = 0
        self._num_breaks = 0
        self._busy_s = 0.0
        self._busy_since = 0.0
        self._burst_bytes = 0
        self._burst_s = 0.0
        self._rate = _Rate()

    @property
    def has_untried_transports(self) -> bool:
        return bool(self._untried)

    def status_with_totals(self, now: float) -> LinkStatus | None:
        status = self.status
        if status is None:
            return None
        return structs.replace(
            status,
            sent_bytes=self._sent_bytes,
            busy_seconds=self._busy_s,
            breaks=self._num_breaks,
            bytes_per_s=self._rate.at(now),
        )

    def request(self) -> None:
        reason = "waiting for the peer to add us, with the same cluster key"
        self.status = LinkStatus(self._peer, "opening", reason)

    def next_transport(self, own_info: PeerInfo, peer_info: PeerInfo) -> Transport:
        """After the last transport it starts over with the best. Raises `NoTransport` if there is none."""
        if not self._untried:
            self._untried = deque(candidates(own_info, peer_info))
            self._reasons = []
        candidate = self._untried.popleft()
        self._reasons.append(candidate.reason)
        return candidate.transport

    def on_opened(self, transport: Transport) -> None:
        self._untried.clear()
        self._set_status("open", "; ".join(reversed(self._reasons)), logging.INFO, transport)

    def on_failed_to_open(self, transport: Transport, reason: str) -> str | None:
        """If that was the last transport, returns why each one failed."""
        self._reasons[-1] = f"{transport} failed: {reason}"
        return None if self._untried else "; ".join(self._reasons)

    def give_up(self, reason: str, now: float, is_peer_lost: bool) -> None:
        self.retry_at = now + RETRY_S
        level = logging.DEBUG if is_peer_lost else logging.ERROR  # the loss of a peer has its own log line
        self._set_status("failed", reason, level)

    def on_broken(self, transport: Transport, reason: str) -> None:
        self._num_breaks += 1
        self._set_status("opening", f"the {transport} link broke: {reason}", logging.DEBUG)

    def on_peer_lost(self, reason: str) -> None:
        self._untried.clear()
        self.retry_at = 0.0
        if self.status:
            self._set_status("opening", reason, logging.DEBUG)

    def on_idle(self) -> None:
        """Nobody wants the link any more. The totals stay, for the next one."""
        log.debug("link to %s: closed, because it was idle", self._peer)
        self._untried.clear()
        self.retry_at = 0.0
        self.status = None

    def on_busy(self, now: float) -> None:
        """The link had no piece in flight, and now it has one."""
        self._busy_since = now
        self._begin_burst()

    def on_landed(self, nbytes: int, now: float) -> None:
        seconds = max(0, now - self._busy_since)
        self._sent_bytes += nbytes
        self._busy_s += seconds
        self._busy_since = now
        self._burst_bytes += nbytes
        self._burst_s += seconds
        if self._burst_s and (self._burst_bytes >= MIN_RATED_BYTES or self._burst_s >= MIN_RATED_S):
            self._rate = self._rate.with_burst(self._burst_bytes / self._burst_s, now)
            self._begin_burst()

    def _begin_burst(self) -> None:
        self._burst_bytes = 0
        self._burst_s = 0.0

    def _set_status(
        self, state: LinkState, reason: str, level: int, transport: Transport | None = None
    ) -> None:
        status = LinkStatus(peer=self._peer, state=state, transport=transport, reason=reason)
        if status != self.status:
            log.log(level, "link to %s: %s (%s)", self._peer, transport or state, reason)
        self.status = status
