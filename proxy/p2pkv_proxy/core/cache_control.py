"""Orders about the caches of all workers: drop a damaged prefix, or empty every tier."""

from collections import Counter
from dataclasses import dataclass

from p2pkv.protocol.control import DropPrefix, ResetPrefixCache
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.core.fleet import Fleet
from p2pkv_proxy.core.outbox import Outbox
from p2pkv_proxy.core.prefixes import RequestPrefix
from p2pkv_proxy.core.worker import Worker

# A worker whose step is stuck still sends heartbeats, so a reset needs a limit of its own.
RESET_TIMEOUT_S = 30


@dataclass(slots=True)
class _Reset:
    waiting_for: list[Worker]
    deadline: float


class CacheControl:
    """Owns the resets that are under way. Each ends once, in the outbox. Only the event loop calls it."""

    def __init__(self, proxy_id: str, fleet: Fleet, outbox: Outbox) -> None:
        self.counts = Counter[str]()  # by the name of the metric
        self._proxy_id = proxy_id
        self._fleet = fleet
        self._outbox = outbox
        self._resets: dict[str, _Reset] = {}
        self._num_resets = 0

    def drop_prefix(self, prefix: RequestPrefix) -> None:
        """Every worker is told, because any of them may have pulled the damaged KV."""
        self.counts["prefixes_dropped"] += 1
        order = DropPrefix(prefix.tokens, prefix.cache_salt)
        for worker in self._fleet.workers.values():
            self._outbox.send_order(worker, order)

    def begin_reset(self, now: float) -> str:
        """Returns the reset's id. Raises a 503 if there is no worker, as just after the proxy's start."""
        workers = list(self._fleet.workers.values())
        if not workers:
            raise ApiError(503, "no worker has joined, so no cache was reset", code="no_workers")
        self._num_resets += 1
        reset_id = f"{self._proxy_id}/reset-{self._num_resets}"
        self._resets[reset_id] = _Reset(workers, now + RESET_TIMEOUT_S)
        for worker in workers:
            self._outbox.send_order(worker, ResetPrefixCache(reset_id))
        return reset_id

    def on_reset_finished(self, worker: Worker, reset_id: str) -> None:
        reset = self._resets.get(reset_id)
        if reset and worker in reset.waiting_for:
            reset.waiting_for.remove(worker)
            if not reset.waiting_for:
                del self._resets[reset_id]
                self._outbox.end_reset(reset_id, None)

    def on_worker_lost(self, worker: Worker, reason: str) -> None:
        for reset_id, reset in list(self._resets.items()):
            if worker in reset.waiting_for:
                self._fail_reset(reset_id, f"{worker.id} {reason} before it confirmed the reset")

    def tick(self, now: float) -> None:
        for reset_id, reset in list(self._resets.items()):
            if now >= reset.deadline:
                names = ", ".join(worker.id for worker in reset.waiting_for)
                self._fail_reset(reset_id, f"{names} did not confirm the reset within {RESET_TIMEOUT_S} s")

    def discount_pause(self, paused_s: float) -> None:
        for reset in self._resets.values():
            reset.deadline += paused_s

    def _fail_reset(self, reset_id: str, cause: str) -> None:
        del self._resets[reset_id]
        error = ApiError(503, f"{cause}, so prefixes may still be cached", code="reset_incomplete")
        self._outbox.end_reset(reset_id, error)
