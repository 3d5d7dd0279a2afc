"""The way into the proxy's decisions. Workers' messages and the time go in, and actions come out."""

import logging
import math
from collections import Counter, deque

from msgspec import structs

from p2pkv.protocol.control import Command, Drain, FleetStatus, Heartbeat, PeerList, Rejection, Report, Unpin
from p2pkv_proxy.core.attempts import Fault
from p2pkv_proxy.core.balancing.balancer import Balancer
from p2pkv_proxy.core.cache_control import CacheControl
from p2pkv_proxy.core.fleet import Fleet
from p2pkv_proxy.core.links import LinkPlanner
from p2pkv_proxy.core.outbox import Action, Outbox
from p2pkv_proxy.core.policy import Policy
from p2pkv_proxy.core.routing import Router
from p2pkv_proxy.core.tracker import RequestTracker
from p2pkv_proxy.core.worker import Worker

log = logging.getLogger(__name__)


class ControlPlane:
    """Owns the fleet, its links, the router, the request tracker and the balancer.

    Only the event loop calls it. It decides when a worker joins and when it is lost. After any call to it,
    to its tracker or to its `caches`, the caller must carry out what `take_actions` gives.
    """

    def __init__(self, proxy_id: str, identity: dict[str, str], policy: Policy) -> None:
        self._outbox = Outbox()
        self.fleet = Fleet(proxy_id, identity, policy)
        self._links = LinkPlanner(self.fleet)
        self.router = Router(self.fleet, self._links, policy)
        self.caches = CacheControl(proxy_id, self.fleet, self._outbox)
        self.tracker = RequestTracker(proxy_id, self.router, self.caches, policy, self._outbox)
        self.balancer = None
        if policy.targets:
            self.balancer = Balancer(
                proxy_id, self.fleet, policy.targets, policy.demand_window_s, self._outbox
            )
        self._policy = policy
        self._was_in_role_fallback = False
        self._num_workers_lost = 0
        self._drained_ids = deque[str](maxlen=256)  # `p2pkv drain` waits to see its worker among these

    def take_actions(self) -> list[Action]:
        """Call this until it gives none, because a failed send leads to further actions."""
        if senders := self._links.take_changed_senders():  # a wanted link does not wait for the next tick
            self._send_peer_lists_to(senders)
        actions = self._outbox.take()
        if not actions:
            self.tracker.on_all_orders_sent()
        return actions

    def counts(self) -> Counter[str]:
        """How often each event has happened, by the name of its metric."""
        own_counts = Counter(workers_lost=self._num_workers_lost)
        return self.tracker.counts + self.router.counts + self.caches.counts + own_counts

    def statuses(self) -> list[Heartbeat]:
        """Each worker's last heartbeat, with what only the proxy knows filled in."""
        return [
            structs.replace(
                worker.heartbeat,
                indexed_blocks=worker.index.num_blocks("device") + worker.index.num_blocks("host"),
                standing_links=self._links.standing_receivers(worker),
            )
            for worker in self.fleet.workers.values()
        ]

    # Messages.

    def heartbeat(self, heartbeat: Heartbeat, now: float) -> None:
        """A heartbeat from an unknown worker registers it, or raises `WorkerRefused`."""
        worker = self.fleet.workers.get(heartbeat.info.id)
        if worker is None:
            self._register(heartbeat, now)
            return
        # Where the worker and we disagree about its requests, both forget them and it registers afresh.
        if heartbeat.ended_registration == worker.registration:
            if heartbeat.lost_orders:
                self.lose_worker(worker, "missed some of our orders", now, Fault.LOST_MESSAGES)
            else:
                self.lose_worker(worker, "dropped our requests", now, Fault.UNRELATED)
            self._register(heartbeat, now)
        elif heartbeat.reports != worker.num_reports:
            self.lose_worker(worker, "sent reports that were lost", now, Fault.LOST_MESSAGES)
            self._register(heartbeat, now)
        else:
            role_changes = heartbeat.info.role != worker.info.role
            if role_changes:
                log.info(
                    "%r changed its role from %s to %s", worker.id, worker.info.role, heartbeat.info.role
                )
            peers_change = role_changes or heartbeat.drain != worker.heartbeat.drain
            self.fleet.update(worker, heartbeat, now)
            if peers_change:
                self._send_peer_lists(now)

    def report(self, report: Report, now: float) -> None:
        worker = self.fleet.workers.get(report.worker)
        if worker is None:
            return
        if report.number == worker.num_reports:
            worker.count_report()
            # The index comes first, so that a failover in this report is routed by what it says.
            for update in report.cache_updates:
                worker.index.apply(update)
            self.tracker.on_report(worker, report, now)
            for reset_id in report.finished_resets:
                self.caches.on_reset_finished(worker, reset_id)
        else:
            self.lose_worker(worker, "sent reports that were lost", now, Fault.LOST_MESSAGES)

    def command(self, command: Command) -> FleetStatus | Rejection:
        """Carry out an operator's command, and return the answer to it."""
        workers = self.fleet.workers
        if command.worker:
            if command.worker not in workers:
                known = ", ".join(workers) or "none"
                return Rejection(f"the proxy has no worker {command.worker!r}; it has {known}")
            order = Unpin() if command.role == "auto" else Drain(command.role)
            self._outbox.send_order(workers[command.worker], order)
        return self.status()

    def status(self) -> FleetStatus:
        return FleetStatus(
            self.statuses(),
            list(self._drained_ids),
            has_role_fallback=self._policy.role_fallback,
            in_role_fallback=self.fleet.in_role_fallback,
            num_workers_needed=self.balancer.num_workers_needed if self.balancer else None,
        )

    # Time.

    def tick(self, now: float) -> None:
        """Call this at every heartbeat interval. The peer lists that it sends are the proxy's heartbeat."""
        for worker in self.fleet.silent_workers(now):
            self.lose_worker(worker, "stopped answering", now)
        self.tracker.tick(now)
        self.caches.tick(now)
        if self.balancer:
            self.balancer.tick(now)
        self._log_role_fallback()
        self._send_peer_lists(now)

    def _log_role_fallback(self) -> None:
        if self.fleet.in_role_fallback and not self._was_in_role_fallback:
            log.warning("no prefill worker can reach a decode worker, so each worker does both phases")
        elif self._was_in_role_fallback and not self.fleet.in_role_fallback and self.fleet.topology():
            log.info("the workers keep to their roles again")
        self._was_in_role_fallback = self.fleet.in_role_fallback

    def discount_pause(self, paused_s: float, now: float) -> None:
        """The proxy did not run for this long. It could hear nobody, so no timeout counts that time."""
        for worker in self.fleet.workers.values():
            worker.discount_pause(paused_s, now)
        self.tracker.discount_pause(paused_s, now)
        self.caches.discount_pause(paused_s)

    # Workers that leave and join.

    def on_send_failed(self, worker: Worker, now: float) -> None:
        if worker.is_draining and worker in self.fleet:
            self._drained_ids.append(worker.id)
        self.lose_worker(worker, "disconnected", now)

    def lose_worker(self, worker: Worker, reason: str, now: float, fault: Fault = Fault.SUSPECT) -> None:
        """End a worker's registration, and fail its requests over."""
        if worker not in self.fleet:
            return
        self.fleet.remove(worker)
        if worker.is_draining and not worker.num_attempts:
            log.info("%r has left", worker.id)
        else:
            log.warning("%r %s", worker.id, reason)
            self._num_workers_lost += 1
        self.tracker.on_worker_lost(worker, reason, now, fault)
        self.caches.on_worker_lost(worker, reason)

    def _register(self, heartbeat: Heartbeat, now: float) -> None:
        self.fleet.register(heartbeat, now)
        info = heartbeat.info
        log.info("%r joined for %s on %r", info.id, info.role, info.device)
        if any(worker.info.has_fp8_kv != info.has_fp8_kv for worker in self.fleet.workers.values()):
            log.info("some workers keep KV in fp8, and the others will cache nothing that comes from those")
        self._send_peer_lists(now)

    def _send_peer_lists(self, now: float) -> None:
        self._links.refresh(now)
        self._send_peer_lists_to(list(self.fleet.workers.values()))

    def _send_peer_lists_to(self, workers: list[Worker]) -> None:
        fp8_peers = [each.id for each in self.fleet.workers.values() if each.info.has_fp8_kv]
        targets = self._policy.targets
        for worker in workers:
            peer_list = PeerList(
                worker.registration,
                worker.num_orders,
                peers=self.fleet.kv_addresses,
                receivers=self._links.receivers(worker),
                timeout_s=self._policy.heartbeat_timeout_s,
                released_drain=0 if worker.num_attempts else worker.heartbeat.drain,
                fp8_peers=fp8_peers,
                fleet_was_ready=self.fleet.was_ready,
                balances=targets is not None,
                target_tpot_s=targets.tpot_s if targets else math.inf,
                target_itl_s=targets.itl_s if targets else math.inf,
            )
            self._outbox.send_peer_list(worker, peer_list)
