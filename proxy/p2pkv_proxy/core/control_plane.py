"""The way into the proxy's decisions. Workers' messages and the time go in, and actions come out."""

import logging
from collections import Counter, deque

from p2pkv.protocol.control import Command, Drain, FleetStatus, Heartbeat, Rejection, Report
from p2pkv_proxy.core.fleet import Fleet
from p2pkv_proxy.core.outbox import Action, Outbox
from p2pkv_proxy.core.policy import Policy
from p2pkv_proxy.core.routing import Router
from p2pkv_proxy.core.tracker import Fault, RequestTracker
from p2pkv_proxy.core.worker import Worker

log = logging.getLogger(__name__)


class ControlPlane:
    """Owns the fleet, the router and the request tracker. Only the event loop calls it.

    It decides when a worker joins and when it is lost. After any call to it or to its tracker, the caller
    must carry out what `take_actions` gives.
    """

    def __init__(self, proxy_id: str, identity: dict[str, str], policy: Policy) -> None:
        self._outbox = Outbox()
        self.fleet = Fleet(proxy_id, identity, policy.heartbeat_timeout_s)
        self.router = Router(self.fleet, policy)
        self.tracker = RequestTracker(proxy_id, self.router, policy, self._outbox)
        self._num_workers_lost = 0
        self._drained_ids = deque[str](maxlen=256)  # `p2pkv drain` waits to see its worker among these

    def take_actions(self) -> list[Action]:
        """Call this until it gives none, because a failed send leads to further actions."""
        actions = self._outbox.take()
        if not actions:
            self.tracker.on_all_orders_sent()
        return actions

    def counts(self) -> Counter[str]:
        """How often each event has happened, by the name of its metric."""
        return self.tracker.counts + Counter(workers_lost=self._num_workers_lost)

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
            peers_change = (
                heartbeat.drain != worker.heartbeat.drain or heartbeat.info.role != worker.info.role
            )
            self.fleet.update(worker, heartbeat, now)
            if peers_change:
                self._send_peer_lists()

    def report(self, report: Report, now: float) -> None:
        worker = self.fleet.workers.get(report.worker)
        if worker is None:
            return
        if report.number == worker.num_reports:
            worker.count_report()
            self.tracker.on_report(worker, report, now)
        else:
            self.lose_worker(worker, "sent reports that were lost", now, Fault.LOST_MESSAGES)

    def command(self, command: Command) -> FleetStatus | Rejection:
        """Carry out an operator's command, and return the answer to it."""
        workers = self.fleet.workers
        if command.worker:
            if command.worker not in workers:
                known = ", ".join(workers) or "none"
                return Rejection(f"the proxy has no worker {command.worker!r}; it has {known}")
            self._outbox.send_order(workers[command.worker], Drain(command.role))
        return FleetStatus([worker.heartbeat for worker in workers.values()], list(self._drained_ids))

    # Time.

    def tick(self, now: float) -> None:
        """Call this at every heartbeat interval. The peer lists that it sends are the proxy's heartbeat."""
        for worker in self.fleet.silent_workers(now):
            self.lose_worker(worker, "stopped answering", now)
        self.tracker.tick(now)
        self._send_peer_lists()

    def discount_pause(self, paused_s: float, now: float) -> None:
        """The proxy did not run for this long. It could hear nobody, so no timeout counts that time."""
        for worker in self.fleet.workers.values():
            worker.discount_pause(paused_s, now)
        self.tracker.discount_pause(paused_s, now)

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

    def _register(self, heartbeat: Heartbeat, now: float) -> None:
        self.fleet.register(heartbeat, now)
        info = heartbeat.info
        log.info("%r joined for %s on %r", info.id, info.role, info.device)
        self._send_peer_lists()

    def _send_peer_lists(self) -> None:
        for worker in self.fleet.workers.values():
            self._outbox.send_peer_list(worker, self.fleet.peer_list(worker))
