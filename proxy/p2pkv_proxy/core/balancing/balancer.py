"""Decides when the fleet takes another layout, and orders the changes of role."""

import logging
import math
from collections import Counter, deque

from p2pkv.protocol.control import ChangeRole, Role
from p2pkv.protocol.costs import StepShape
from p2pkv_proxy.core.balancing.decision import Cause, Decision, decide
from p2pkv_proxy.core.balancing.demand import DemandMeter, FleetDemand
from p2pkv_proxy.core.balancing.headroom import LoadModel, TypicalWorker
from p2pkv_proxy.core.balancing.roles import Member, changes_for
from p2pkv_proxy.core.fleet import Fleet
from p2pkv_proxy.core.outbox import Outbox
from p2pkv_proxy.core.policy import Targets
from p2pkv_proxy.core.worker import Worker

log = logging.getLogger(__name__)

DECISIONS_PER_WINDOW = 6
NUM_AGREEING = 3  # this many decisions in a row must want a change in the same direction


class Balancer:
    """Owns the measured demand and the last few decisions. Only the event loop calls it.

    Every proxy with targets decides, and so knows how many workers are needed. Only the one that holds most
    workers' leases gives orders. It waits for none of them: an order that is lost or refused leaves a fleet
    from which the next decision starts afresh.
    """

    def __init__(
        self, proxy_id: str, fleet: Fleet, targets: Targets, window_s: float, outbox: Outbox
    ) -> None:
        self.role_changes = Counter[tuple[Role, Cause]]()
        self.holds_lease = False
        self._proxy_id = proxy_id
        self._fleet = fleet
        self._targets = targets
        self._outbox = outbox
        self._window_s = window_s
        self._meter = DemandMeter(window_s)
        self._recent_causes = deque[Cause](maxlen=NUM_AGREEING)
        self._num_workers_needed: int | None = None
        self._decided_at = -math.inf
        self._ordered_at = -math.inf

    @property
    def num_workers_needed(self) -> int:
        """While the load is unknown, this never asks for fewer workers than there are."""
        return self._num_workers_needed or max(1, len(self._fleet.ready_workers()))

    def tick(self, now: float) -> None:
        if now - self._decided_at < self._window_s / DECISIONS_PER_WINDOW:
            return
        self._decided_at = now
        everyone = self._fleet.workers.values()
        workers = self._fleet.ready_workers()
        self.holds_lease = 2 * sum(map(self._has_lease_of, workers)) > len(workers)
        members = [self._member(worker) for worker in workers]
        measurement = self._meter.read(everyone, now)
        # Counters that have stopped coming would look like a worker with nothing to do.
        is_known = all(not worker.is_quiet(now) and worker.heartbeat.costs for worker in everyone)
        decision = None
        if measurement and workers and is_known and self._fleet.was_ready:
            decision = decide(members, self._load_model(measurement.demand, workers))
        if measurement is None or decision is None:
            self._recent_causes.clear()
            if (self._num_workers_needed or 0) < len(workers):
                self._num_workers_needed = None
            return

        self._num_workers_needed = decision.num_workers_needed
        self._recent_causes.append(decision.cause)
        role_age_s = min(worker.heartbeat.role_state.age_s for worker in workers)
        # The next change must rest on a load that was measured wholly after the last.
        unchanged_s = min(role_age_s, now - self._ordered_at)
        if decision.cause == "mixed_roles":
            is_settled = unchanged_s >= self._window_s  # the load has no part in this change
        else:
            is_settled = measurement.is_sure and unchanged_s >= measurement.window_s
        if self.holds_lease and is_settled and self._recent_causes.count(decision.cause) == NUM_AGREEING:
            self._order(decision, members, now)

    def _order(self, decision: Decision, members: list[Member], now: float) -> None:
        for worker_id, role in changes_for(decision.layout, members).items():
            worker = self._fleet.workers[worker_id]
            log.info(
                "%r is to go from %s to %s, because %s", worker_id, worker.info.role, role, decision.reason
            )
            num_changes = worker.heartbeat.role_state.num_changes
            self._outbox.send_order(worker, ChangeRole(role, num_changes, decision.reason))
            self.role_changes[role, decision.cause] += 1
            self._ordered_at = now

    def _has_lease_of(self, worker: Worker) -> bool:
        return worker.heartbeat.role_state.lease_holder == self._proxy_id

    def _member(self, worker: Worker) -> Member:
        # Without the lease it only advises, and then it assumes that the holder could change every worker.
        is_free = not worker.heartbeat.role_state.is_pinned and (
            self._has_lease_of(worker) or not self.holds_lease
        )
        load = worker.streams.num_context_tokens if worker.decodes else worker.queue_cost
        return Member(worker.id, worker.info.role, is_free, load)

    def _load_model(self, demand: FleetDemand, workers: list[Worker]) -> LoadModel:
        """Each side's costs come from a worker that has that role, since it has measured such steps."""
        prefill_workers = [worker for worker in workers if not worker.decodes]
        prefill = _typical(prefill_workers or workers)
        decode = _typical([worker for worker in workers if worker.decodes] or workers)
        best_link_rate = max(
            (rate for each in prefill_workers for rate in each.link_rates.values()), default=0
        )
        link_tokens_per_s = math.inf
        if best_link_rate and prefill.info.kv_bytes_per_token:
            link_tokens_per_s = best_link_rate / prefill.info.kv_bytes_per_token
        return LoadModel(demand, self._targets, prefill, decode, link_tokens_per_s)


def _typical(workers: list[Worker]) -> TypicalWorker:
    """The one of middling speed."""
    known = [TypicalWorker(each.info, each.heartbeat.costs) for each in workers if each.heartbeat.costs]
    known.sort(key=lambda each: each.costs.step_s(StepShape(256, 1)))
    return known[len(known) // 2]
