"""A worker's standing with its proxies: whose requests it holds, who its peers are, and its drains."""

import logging
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec import structs

from p2pkv.protocol.control import (
    Cancel,
    Drain,
    Heartbeat,
    Migrate,
    PeerList,
    Rejection,
    Report,
    Reserve,
    Role,
    Submit,
    ToWorker,
    owner_of,
)
from p2pkv.protocol.requests import Failure, Migrated, Output

log = logging.getLogger(__name__)

SETTLE_S = 2  # in which all live proxies and workers have heard of each other


@dataclass(frozen=True)
class Orphaned:
    """A proxy is gone, or one of us has given up on the other. Only these still wait for their requests."""

    owners: frozenset[str]


@dataclass(frozen=True)
class Peers:
    addresses: dict[str, list[str]] = field(default_factory=dict)
    receivers: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Stop:
    error: str | None = None


ControlEvent = Submit | Reserve | Migrate | Cancel | Orphaned | Peers | Stop


@dataclass
class _Session:
    address: str
    peer_list: PeerList | None = None  # while we are registered
    renounced: str | None = None
    lost_orders: bool = False  # whether that was the reason
    rejection: str | None = None
    heard_at: float = 0
    orders: int = 0
    reports: int = 0


class Membership:
    """Proxies are named by their addresses. What the step loop must know collects in `events`."""

    def __init__(self, worker: str, role: Role, proxies: list[str], drain_timeout_s: float) -> None:
        self.worker, self.role, self.proxies = worker, role, proxies
        self.events: list[ControlEvent] = []
        self._drain_timeout_s = drain_timeout_s
        self._sessions = {address: _Session(address) for address in proxies}
        self._peers = Peers()
        self._registered_at: float | None = None  # the last time
        self._refused_at: float | None = None  # the first time
        self._drains = 0
        self._goal: Drain | None = None
        self._deadline = 0.0

    @property
    def ready(self) -> bool:
        return not self._goal and bool(self._rosters())

    def hear(self, proxy: str, message: ToWorker, now: float) -> None:
        session = self._sessions[proxy]
        session.heard_at = now
        if isinstance(message, PeerList):
            self._on_peer_list(session, message, now)
        elif isinstance(message, Rejection):
            self._on_rejection(session, message.reason, now)
        elif session.peer_list:
            session.orders += 1
            if isinstance(message, Drain):
                self.drain(message, now)
            else:
                self.events.append(message)

    def drain(self, goal: Drain, now: float) -> None:
        if self._goal is None and goal.role != self.role:
            log.info("draining, to %s", f"become a {goal.role} worker" if goal.role else "exit")
            self._goal, self._deadline = goal, now + self._drain_timeout_s
            self._drains += 1
        elif self._goal and self._goal.role:  # an exit is final
            self._goal = goal

    def tick(self, now: float, idle: bool) -> None:
        for session in self._sessions.values():
            if session.peer_list and now - session.heard_at > session.peer_list.timeout_s:
                self._renounce(session, "it is silent")
        if self._goal is None:
            return
        # A proxy releases us once it has had our last output, and after its last order.
        if not (idle and all(peer_list.released == self._drains for peer_list in self._rosters())):
            if now < self._deadline:
                return
            for session in self._sessions.values():
                self._renounce(session, f"the drain has taken {self._drain_timeout_s:g} s")
        if self._goal.role:
            self.role, self._goal = self._goal.role, None
            log.info("now a %s worker", self.role)
        else:
            self.events.append(Stop())

    def heartbeats(self, beat: Heartbeat) -> list[tuple[str, Heartbeat]]:
        """This heartbeat, completed for each proxy."""
        info = structs.replace(beat.info, role=self.role)
        beat = structs.replace(beat, info=info, drain=self._drains if self._goal else 0)
        heartbeats = []
        for proxy, session in self._sessions.items():
            completed = structs.replace(
                beat, reports=session.reports, renounced=session.renounced, lost_orders=session.lost_orders
            )
            heartbeats.append((proxy, completed))
        return heartbeats

    def reports(
        self, outputs: list[Output], failures: list[Failure], migrated: list[Migrated]
    ) -> list[tuple[str, Report]]:
        """One message for each proxy that has news. Another begins after a prompt's or a beam's log-probs."""
        batches = defaultdict[str, list[list[Output]]](lambda: [[]])
        for output in outputs:
            (ours := batches[owner_of(output.request)])[-1].append(output)
            if output.prompt_logprobs or (output.logprobs and len(output.logprobs) > 1):
                ours.append([])
        reports = []
        for proxy, session in self._sessions.items():
            owner = owner_of(session.peer_list.registration) if session.peer_list else ""
            *early, last = batches[owner]
            failed = [each for each in failures if owner_of(each.request) == owner]
            gone = [each for each in migrated if owner_of(each.request) == owner]
            for news in *((batch, [], []) for batch in early), (last, failed, gone):
                if any(news):
                    reports.append((proxy, Report(self.worker, session.reports, *news)))
                    session.reports += 1
        return reports

    def _rosters(self) -> list[PeerList]:
        return [session.peer_list for session in self._sessions.values() if session.peer_list]

    def _on_peer_list(self, session: _Session, peer_list: PeerList, now: float) -> None:
        if peer_list.registration == session.renounced:
            return
        if session.peer_list is None or session.peer_list.registration != peer_list.registration:
            self._renounce(session, "it has registered us anew")
            log.info("registered with the proxy at %s", session.address)
            session.orders, session.rejection, self._registered_at = 0, None, now
        session.peer_list = peer_list
        if peer_list.orders != session.orders:
            self._renounce(session, "some of its orders were lost", lost_orders=True)
        self._gather_peers(now)

    def _on_rejection(self, session: _Session, reason: str, now: float) -> None:
        """Only a newcomer exits. One wrong proxy, or one that has met a wrong worker first, ends no fleet."""
        self._renounce(session, "it refuses us")
        news, session.rejection = reason != session.rejection, reason
        self._refused_at = now if self._refused_at is None else self._refused_at
        all_refuse = all(each.rejection for each in self._sessions.values())
        hopeless = all_refuse or now - self._refused_at > SETTLE_S
        if hopeless and self._registered_at is None:
            self.events.append(Stop(f"the proxy at {session.address} refused this worker: {reason}"))
        elif news:
            log.error("the proxy at %s refuses this worker: %s", session.address, reason)

    def _renounce(self, session: _Session, why: str, lost_orders: bool = False) -> None:
        if session.peer_list:
            log.warning("dropping any requests of the proxy at %s: %s", session.address, why)
            session.renounced, session.peer_list = session.peer_list.registration, None
            session.lost_orders = lost_orders
            self.events.append(Orphaned(frozenset(owner_of(each.registration) for each in self._rosters())))

    def _gather_peers(self, now: float) -> None:
        """A peer stays while any proxy lists it, and while a new proxy may not know it yet."""
        settling = self._registered_at is not None and now - self._registered_at < SETTLE_S
        addresses, receivers = dict(self._peers.addresses) if settling else {}, set[str]()
        for peer_list in self._rosters():
            addresses |= peer_list.peers
            receivers.update(peer_list.receivers)
        if self._rosters() and (peers := Peers(addresses, frozenset(receivers))) != self._peers:
            self._peers = peers
            self.events.append(peers)
