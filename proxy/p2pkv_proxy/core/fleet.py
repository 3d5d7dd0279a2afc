"""The registry of live workers."""

from dataclasses import dataclass, field

from p2pkv.protocol.control import Heartbeat, LinkStatus, Roster, WorkerInfo, WorkerStats

_PARTNER = {"prefill": "decode", "decode": "prefill"}


class Mismatch(Exception):
    """A worker would give other answers than the fleet."""


@dataclass(eq=False)
class Worker:
    info: WorkerInfo
    registration: str
    heard_at: float
    stats: WorkerStats = field(default_factory=WorkerStats)
    links: list[LinkStatus] = field(default_factory=list)
    reaches: frozenset[str] = frozenset()  # the peers whose link has passed its probe

    # Counted by the proxy itself, since heartbeats lag behind a burst.
    queued_prompt_tokens: int = 0
    generating: int = 0
    last_chosen: int = 0

    @property
    def pool_tokens(self) -> int:
        return self.info.blocks_total * self.info.block_size

    @property
    def context(self) -> int:
        """The longest prompt plus output that this worker can see through to its end."""
        return min(self.info.max_model_len, self.pool_tokens)


class Fleet:
    def __init__(self, proxy_id: str, identity: dict[str, str], timeout_s: float) -> None:
        self.workers: dict[str, Worker] = {}
        self._proxy_id, self._identity, self._timeout_s = proxy_id, identity, timeout_s
        self._registrations = 0

    def heartbeat(self, beat: Heartbeat, now: float) -> bool:
        """Note a worker's state. True if it is new, or back after we gave up on it."""
        worker = self.workers.get(beat.info.id)
        joined = worker is None
        if worker is None:
            self._compare(beat.info)
            self._registrations += 1
            worker = Worker(beat.info, f"{self._proxy_id}-{self._registrations}", now)
            self.workers[beat.info.id] = worker
        worker.heard_at, worker.stats, worker.links = now, beat.stats, beat.links
        worker.reaches = frozenset(link.peer for link in beat.links if link.state == "open")
        return joined

    def silent(self, now: float) -> list[Worker]:
        return [worker for worker in self.workers.values() if now - worker.heard_at > self._timeout_s]

    def roster(self, worker: Worker) -> Roster:
        peers = {
            other.info.id: other.info.kv_address
            for other in self.workers.values()
            if other.info.role == _PARTNER.get(worker.info.role) and other.info.kv_address
        }
        return Roster(registration=worker.registration, peers=peers, timeout_s=self._timeout_s)

    def _compare(self, info: WorkerInfo) -> None:
        identity = dict(self._identity)
        for worker in self.workers.values():
            identity |= worker.info.identity
        for name, value in info.identity.items():
            if identity.get(name, value) != value:
                raise Mismatch(f"{name} differs: {value} on the worker, {identity[name]} in the fleet")
