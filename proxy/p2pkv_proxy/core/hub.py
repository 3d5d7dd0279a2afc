"""All of a proxy's decisions. Workers' messages and the time go in, and the ledger's actions come out."""

import logging
from collections import deque

from p2pkv.protocol.control import Command, Drain, Heartbeat, Rejection, Report, Survey
from p2pkv_proxy.core.fleet import Fleet, Worker
from p2pkv_proxy.core.policy import Policy
from p2pkv_proxy.core.routing import Router
from p2pkv_proxy.core.tracker import Fault, RequestTracker, Send

log = logging.getLogger(__name__)


class Hub:
    def __init__(self, proxy_id: str, identity: dict[str, str], policy: Policy) -> None:
        self.fleet = Fleet(proxy_id, identity, policy.heartbeat_timeout_s)
        self.router = Router(self.fleet, policy)
        self.tracker = RequestTracker(proxy_id, self.router, policy)
        self._drained = deque[str](maxlen=256)

    def heartbeat(self, beat: Heartbeat, now: float) -> None:
        """Raises `Mismatch` for a worker that does not belong."""
        worker = self.fleet.workers.get(beat.info.id)
        if worker and beat.renounced == worker.registration and beat.lost_orders:
            self.lose(worker, "missed some of our orders", now, Fault.LOST_MESSAGES)
        elif worker and beat.renounced == worker.registration:
            self.lose(worker, "dropped our requests", now, Fault.UNRELATED)
        elif worker and beat.reports != worker.reports:
            self.lose(worker, "sent reports that were lost", now, Fault.LOST_MESSAGES)
        elif worker:
            news = (beat.drain, beat.info.role) != (worker.beat.drain, worker.info.role)
            worker.hear(beat, now)
            if news:
                self._send_rosters()
            return
        self.fleet.register(beat, now)
        log.info("%r joined for %s on %r", beat.info.id, beat.info.role, beat.info.device)
        self._send_rosters()

    def report(self, report: Report, now: float) -> None:
        worker = self.fleet.workers.get(report.worker)
        if worker and report.number == worker.reports:
            worker.reports += 1
            self.tracker.report(worker, report, now)
        elif worker:
            self.lose(worker, "sent reports that were lost", now, Fault.LOST_MESSAGES)

    def command(self, command: Command) -> Survey | Rejection:
        if command.worker:
            if command.worker not in self.fleet.workers:
                known = ", ".join(self.fleet.workers) or "none"
                return Rejection(f"the proxy has no worker {command.worker!r}; it has {known}")
            self.tracker.order(self.fleet.workers[command.worker], Drain(command.role))
        return Survey([worker.beat for worker in self.fleet.workers.values()], list(self._drained))

    def tick(self, now: float) -> None:
        for worker in self.fleet.silent(now):
            self.lose(worker, "stopped answering", now)
        self.tracker.tick(now)
        self._send_rosters()

    def discount(self, paused_s: float, now: float) -> None:
        """The proxy did not run for this long. It could hear nobody, so no timeout counts that time."""
        for worker in self.fleet.workers.values():
            worker.heard_at = min(worker.heard_at + paused_s, now)
        self.tracker.discount(paused_s, now)

    def disconnected(self, worker: Worker, now: float) -> None:
        """A message to it could not be sent."""
        if worker.draining and self.fleet.workers.get(worker.id) is worker:
            self._drained.append(worker.id)
        self.lose(worker, "disconnected", now)

    def lose(self, worker: Worker, why: str, now: float, fault: Fault = Fault.SUSPECT) -> None:
        if self.fleet.workers.get(worker.id) is worker:
            del self.fleet.workers[worker.id]
            if worker.draining and not worker.attempts:
                log.info("%r has left", worker.id)
            else:
                log.warning("%r %s", worker.id, why)
                self.tracker.counts["workers_lost"] += 1
            self.tracker.lose(worker, why, now, fault)

    def _send_rosters(self) -> None:
        self.tracker.actions += [
            Send(each, self.fleet.peer_list(each)) for each in self.fleet.workers.values()
        ]
