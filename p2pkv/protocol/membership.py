"""A worker's registrations with its proxies, the peers that those list, its role and its drains."""

import logging
import math
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec import structs

from p2pkv.protocol.control import (
    Cancel,
    ChangeRole,
    Drain,
    DropPrefix,
    Heartbeat,
    Migrate,
    PeerList,
    Rejection,
    Report,
    Reserve,
    ResetPrefixCache,
    Role,
    RoleState,
    Submit,
    ToWorker,
    Unpin,
    owner_of,
)
from p2pkv.protocol.prefixes import CacheUpdate
from p2pkv.protocol.requests import Failure, Migrated, Output

log = logging.getLogger(__name__)

DISCOVERY_S = 2  # within this time, all live proxies and workers have heard of each other
MAX_HASHES_PER_REPORT = 1 << 15  # a whole host tier's would exceed a frame, and hold the proxy up


@dataclass(slots=True)
class Results:
    """What the step loop has to tell its proxies."""

    outputs: list[Output] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    migrated: list[Migrated] = field(default_factory=list)
    cache_updates: list[CacheUpdate] = field(default_factory=list)
    finished_resets: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(
            self.outputs or self.failures or self.migrated or self.cache_updates or self.finished_resets
        )


@dataclass(frozen=True)
class Registered:
    """A proxy has registered the worker, and knows nothing of its caches yet."""


@dataclass(frozen=True)
class RegistrationEnded:
    """A registration has ended. Drop every request that does not belong to one of these proxies."""

    live_proxies: frozenset[str]


@dataclass(frozen=True)
class Peers:
    """The worker's peers have changed."""

    addresses: dict[str, list[str]] = field(default_factory=dict)  # the KV addresses of each peer's ranks
    receivers: frozenset[str] = frozenset()  # the peers to keep a link open to
    fp8_peers: frozenset[str] = frozenset()  # those that keep their KV in fp8


@dataclass(frozen=True)
class StreamTargets:
    """The targets for the worker's streams have changed. One that no proxy states is infinite."""

    tpot_s: float = math.inf
    itl_s: float = math.inf


@dataclass(frozen=True)
class Stop:
    """The worker must exit."""

    error: str | None = None


_StepLoopOrder = Submit | Reserve | Migrate | Cancel | DropPrefix | ResetPrefixCache
ControlEvent = _StepLoopOrder | Registered | RegistrationEnded | Peers | StreamTargets | Stop


@dataclass
class _ProxyState:
    address: str
    peer_list: PeerList | None = None  # the latest one, or None while the worker is not registered
    ended_registration: str | None = None  # the latest that the worker has ended
    lost_orders: bool = False  # whether lost orders were the reason for that
    rejection: str | None = None
    last_heard_at: float = 0
    num_orders_received: int = 0  # in the present registration
    num_reports_sent: int = 0


class Membership:
    """Owns a worker's role, its drain and its state with each proxy, which it knows by address.

    It does no I/O and has no lock, so its caller must make one call at a time. Any thread may read `ready`
    and `role`. Events for the step loop collect in `events`, which the caller empties.

    Whenever a registration ends, the step loop is told to drop that proxy's requests. The worker never
    takes that registration up again.

    Of the proxies that balance, the one with the lowest id holds the worker's lease. So all workers choose
    alike, and a lease expires with its registration.
    """

    def __init__(self, worker: str, role: Role, proxies: list[str], drain_timeout_s: float) -> None:
        self.worker_id = worker
        self.role = role
        self.proxies = proxies
        self.events: list[ControlEvent] = []
        self._drain_timeout_s = drain_timeout_s
        self._proxy_states = {address: _ProxyState(address) for address in proxies}
        self._peers = Peers()
        self._last_registered_at: float | None = None
        self._first_rejected_at: float | None = None
        self._num_drains = 0
        self._drain: Drain | None = None  # the one that is under way
        self._drain_deadline = 0.0
        self._role_state = RoleState()
        self._role_changed_at = -math.inf
        self._targets = StreamTargets()
        self._was_in_ready_fleet = False

    @property
    def ready(self) -> bool:
        return not self._drain and bool(self._peer_lists())

    def on_message(self, proxy: str, message: ToWorker, now: float) -> None:
        """Handle a message from the proxy at this address. Orders are ignored without a registration."""
        state = self._proxy_states[proxy]
        state.last_heard_at = now
        if isinstance(message, PeerList):
            self._on_peer_list(state, message, now)
        elif isinstance(message, Rejection):
            self._on_rejection(state, message.reason, now)
        elif state.peer_list:
            state.num_orders_received += 1
            if isinstance(message, Drain):
                self.drain(message, now)
            elif isinstance(message, ChangeRole):
                self._on_change_role(owner_of(state.peer_list.registration), message, now)
            elif isinstance(message, Unpin):
                self._role_state = structs.replace(self._role_state, is_pinned=False)
            else:
                self.events.append(message)

    def drain(self, order: Drain, now: float) -> None:
        """Begin a drain, or change what follows the present one. A drain that ends in an exit is final."""
        if order.role:
            self._role_state = structs.replace(self._role_state, is_pinned=True)
        if self._drain is None and order.role != self.role:
            log.info("draining, to %s", f"become a {order.role} worker" if order.role else "exit")
            self._drain = order
            self._drain_deadline = now + self._drain_timeout_s
            self._num_drains += 1
        elif self._drain and self._drain.role:
            self._drain = order

    def tick(self, now: float, idle: bool) -> None:
        """Give up on silent proxies, and end a drain that is complete or overdue."""
        for state in self._proxy_states.values():
            if state.peer_list and now - state.last_heard_at > state.peer_list.timeout_s:
                self._end_registration(state, "it is silent")
        self._role_state = structs.replace(
            self._role_state, age_s=max(0, now - self._role_changed_at), lease_holder=self._lease_holder()
        )
        if self._drain is None:
            return
        # A proxy releases the worker after it has received the last output and sent its last order.
        is_released = all(peer_list.released_drain == self._num_drains for peer_list in self._peer_lists())
        if idle and is_released:
            self._finish_drain(self._drain.role, now)
        elif now >= self._drain_deadline:
            for state in self._proxy_states.values():
                self._end_registration(state, f"the drain has taken {self._drain_timeout_s:g} s")
            self._finish_drain(self._drain.role, now)

    def heartbeats(self, heartbeat: Heartbeat) -> list[tuple[str, Heartbeat]]:
        """Return each proxy's address, and a copy of the heartbeat that is filled in for that proxy."""
        info = structs.replace(heartbeat.info, role=self.role)
        drain_number = self._num_drains if self._drain else 0
        heartbeats = []
        for address, state in self._proxy_states.items():
            filled_in = structs.replace(
                heartbeat,
                info=info,
                drain=drain_number,
                reports=state.num_reports_sent,
                ended_registration=state.ended_registration,
                lost_orders=state.lost_orders,
                role_state=self._role_state,
                was_in_ready_fleet=self._was_in_ready_fleet,
            )
            heartbeats.append((address, filled_in))
        return heartbeats

    def reports(self, results: Results) -> list[tuple[str, Report]]:
        """Sort one step's results into numbered reports, each with the address of the proxy that gets it."""
        outputs_by_owner = _batch_outputs(results.outputs)
        *full_update_batches, last_updates = _batch_updates(results.cache_updates)
        reports = []
        for address, state in self._proxy_states.items():
            if state.peer_list is None:
                continue
            owner = owner_of(state.peer_list.registration)
            *full_output_batches, last_outputs = outputs_by_owner[owner]
            batches = [Results(cache_updates=updates) for updates in full_update_batches]
            batches += [Results(outputs) for outputs in full_output_batches]
            # Failures and migrations go in the last report, because they must follow their requests' outputs.
            last_batch = Results(
                last_outputs,
                [failure for failure in results.failures if owner_of(failure.request_id) == owner],
                [migrated for migrated in results.migrated if owner_of(migrated.request_id) == owner],
                last_updates,
                [reset_id for reset_id in results.finished_resets if owner_of(reset_id) == owner],
            )
            reports += [(address, self._next_report(state, each)) for each in (*batches, last_batch) if each]
        return reports

    def _next_report(self, state: _ProxyState, results: Results) -> Report:
        report = Report(
            self.worker_id,
            state.num_reports_sent,
            results.outputs,
            results.failures,
            results.migrated,
            results.cache_updates,
            results.finished_resets,
        )
        state.num_reports_sent += 1
        return report

    def _peer_lists(self) -> list[PeerList]:
        """One from each proxy with which the worker is registered."""
        return [state.peer_list for state in self._proxy_states.values() if state.peer_list]

    def _lease_holder(self) -> str | None:
        return min(
            (owner_of(each.registration) for each in self._peer_lists() if each.balances), default=None
        )

    def _on_change_role(self, proxy_id: str, order: ChangeRole, now: float) -> None:
        if self._drain or self._role_state.is_pinned:
            log.info("refusing to become a %s worker, since an operator has decided otherwise", order.role)
        elif proxy_id != self._lease_holder() or order.num_earlier_changes != self._role_state.num_changes:
            log.info("refusing to become a %s worker, since that decision is out of date", order.role)
        else:
            self._take_role(order.role, order.reason, now)

    def _take_role(self, role: Role, reason: str, now: float) -> None:
        self.role = role
        self._role_changed_at = now
        self._role_state = structs.replace(
            self._role_state, num_changes=self._role_state.num_changes + 1, age_s=0, reason=reason
        )
        log.info("now a %s worker, because %s", role, reason)

    def _finish_drain(self, new_role: Role | None, now: float) -> None:
        if new_role:
            self._drain = None
            self._take_role(new_role, "an operator asked for it", now)
        else:
            self.events.append(Stop())

    def _on_peer_list(self, state: _ProxyState, peer_list: PeerList, now: float) -> None:
        if peer_list.registration == state.ended_registration:
            return
        if state.peer_list is None or state.peer_list.registration != peer_list.registration:
            self._end_registration(state, "it has registered us anew")
            log.info("registered with the proxy at %s", state.address)
            state.num_orders_received = 0
            state.rejection = None
            self._last_registered_at = now
            self.events.append(Registered())
        state.peer_list = peer_list
        if peer_list.orders != state.num_orders_received:
            self._end_registration(state, "some of its orders were lost", lost_orders=True)
        self._was_in_ready_fleet |= peer_list.fleet_was_ready
        self._update_peers(now)
        self._update_target()

    def _update_target(self) -> None:
        peer_lists = self._peer_lists()
        strictest = StreamTargets(
            tpot_s=min((each.target_tpot_s for each in peer_lists), default=math.inf),
            itl_s=min((each.target_itl_s for each in peer_lists), default=math.inf),
        )
        if strictest != self._targets:
            self._targets = strictest
            self.events.append(strictest)

    def _on_rejection(self, state: _ProxyState, reason: str, now: float) -> None:
        """Only a worker that has never been registered exits.

        Otherwise one misconfigured proxy, or one that met a misconfigured worker first, would stop a fleet.
        """
        self._end_registration(state, "it refuses us")
        is_new_reason = reason != state.rejection
        state.rejection = reason
        if self._first_rejected_at is None:
            self._first_rejected_at = now
        all_have_rejected = all(other.rejection for other in self._proxy_states.values())
        others_had_time = now - self._first_rejected_at > DISCOVERY_S
        if self._last_registered_at is None and (all_have_rejected or others_had_time):
            self.events.append(Stop(f"the proxy at {state.address} refused this worker: {reason}"))
        elif is_new_reason:
            log.error("the proxy at %s refuses this worker: %s", state.address, reason)

    def _end_registration(self, state: _ProxyState, reason: str, lost_orders: bool = False) -> None:
        if state.peer_list is None:
            return
        log.warning("dropping any requests of the proxy at %s: %s", state.address, reason)
        state.ended_registration = state.peer_list.registration
        state.lost_orders = lost_orders
        state.peer_list = None
        live_owners = frozenset(owner_of(peer_list.registration) for peer_list in self._peer_lists())
        self.events.append(RegistrationEnded(live_owners))

    def _update_peers(self, now: float) -> None:
        """A peer stays while any proxy lists it. It also stays while a new proxy may not know it yet."""
        peer_lists = self._peer_lists()
        if not peer_lists:
            return
        addresses: dict[str, list[str]] = {}
        if self._last_registered_at is not None and now - self._last_registered_at < DISCOVERY_S:
            addresses |= self._peers.addresses
        receivers: set[str] = set()
        fp8_peers = set(self._peers.fp8_peers)
        for peer_list in peer_lists:
            addresses |= peer_list.peers
            receivers.update(peer_list.receivers)
            fp8_peers.update(peer_list.fp8_peers)
        addresses.pop(self.worker_id, None)
        peers = Peers(addresses, frozenset(receivers), frozenset(fp8_peers & addresses.keys()))
        if peers != self._peers:
            self._peers = peers
            self.events.append(peers)


def _batch_outputs(outputs: list[Output]) -> defaultdict[str, list[list[Output]]]:
    """Group outputs by the proxy that owns them. Each proxy has at least one batch, which may be empty.

    A batch ends after the log-probs of a whole prompt or beam, because several of those could exceed a frame.
    """
    batches_by_owner = defaultdict[str, list[list[Output]]](lambda: [[]])
    for output in outputs:
        batches = batches_by_owner[owner_of(output.request_id)]
        batches[-1].append(output)
        if output.prompt_logprobs or (output.logprobs and len(output.logprobs) > 1):
            batches.append([])
    return batches_by_owner


def _batch_updates(updates: list[CacheUpdate]) -> list[list[CacheUpdate]]:
    """Split any update that is too large for a report. There is at least one batch, which may be empty."""
    size = MAX_HASHES_PER_REPORT
    batches: list[list[CacheUpdate]] = [[]]
    for update in updates:
        for start in range(0, max(1, len(update.stored), len(update.evicted)), size):
            if start:
                batches.append([])
            part = structs.replace(
                update,
                stored=update.stored[start : start + size],
                evicted=update.evicted[start : start + size],
                starts_over=update.starts_over and not start,
            )
            batches[-1].append(part)
    return batches
