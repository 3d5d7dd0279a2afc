"""The registered workers, and the placements that their links allow."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import takewhile

from p2pkv.protocol.control import Heartbeat, WorkerInfo
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.core.policy import Policy
from p2pkv_proxy.core.worker import Capacity, Worker


class WorkerRefused(Exception):
    """A worker cannot join this fleet. The message says why."""


class Topology:
    """A set of placements: each colocated worker, and each prefill and decode worker with an open link.

    It lists the workers and not the pairs, of which there may be P x D. Every worker in `prefill` and
    `decode` is part of at least one placement. It never changes, and holds only until the fleet does.
    """

    def __init__(
        self,
        colocated: list[Worker],
        prefill: list[Worker],
        decode: list[Worker],
        is_role_fallback: bool = False,
    ) -> None:
        self.is_role_fallback = is_role_fallback  # whether workers of other roles count as colocated
        decode_ids = {worker.id for worker in decode}
        # These also have the workers that lack only a link to one another.
        self.eligible_prefill = prefill
        self.eligible_decode = decode
        self.colocated = colocated
        self.prefill = [worker for worker in prefill if not worker.linked_peers.isdisjoint(decode_ids)]
        unlinked_ids = decode_ids
        for worker in self.prefill:
            if unlinked_ids:
                unlinked_ids = unlinked_ids - worker.linked_peers
        self.decode = [worker for worker in decode if worker.id not in unlinked_ids]
        self._linked_decode: dict[Worker, list[Worker]] = {}

    def __bool__(self) -> bool:
        return bool(self.colocated or self.prefill)

    @cached_property
    def prefill_capacities(self) -> set[Capacity]:
        """The distinct capacities of the workers that can compute a prompt. Most fleets have only one."""
        return {worker.capacity for worker in self.colocated + self.prefill}

    @cached_property
    def decode_capacities(self) -> set[Capacity]:
        return {worker.capacity for worker in self.colocated + self.decode}

    @cached_property
    def context_len(self) -> int:
        return max(capacity.context_len for capacity in self.decode_capacities)

    @property
    def vocab_size(self) -> int:
        workers = self.colocated or self.prefill
        return workers[0].info.vocab_size

    def count_placements(self, stop_at: int | None = None) -> int:
        """With `stop_at`, counting ends once there are at least that many."""
        count = len(self.colocated)
        for worker in self.prefill:
            if stop_at is not None and count >= stop_at:
                break
            count += len(worker.linked_peers & self._decode_by_id.keys())
        return count

    def linked_decode(self, prefill: Worker) -> list[Worker]:
        """The decode workers to which this prefill worker has an open link."""
        if prefill not in self._linked_decode:
            linked_ids = prefill.linked_peers & self._decode_by_id.keys()
            self._linked_decode[prefill] = [self._decode_by_id[peer_id] for peer_id in linked_ids]
        return self._linked_decode[prefill]

    def decode_in_link_order(self) -> Iterator[Worker]:
        """Each decode worker once: the first prefill worker's peers by id, then the next one's, and so on."""
        remaining_ids = set(self._decode_by_id)
        for worker in self.prefill:
            for peer_id in sorted(remaining_ids & worker.linked_peers):
                remaining_ids.remove(peer_id)
                yield self._decode_by_id[peer_id]

    def where(
        self, suits_prefill: Callable[[Capacity], bool], suits_decode: Callable[[Capacity], bool]
    ) -> "Topology":
        """The placements whose workers pass these tests. A colocated worker must pass both."""
        for_prefill = set(filter(suits_prefill, self.prefill_capacities))
        for_decode = set(filter(suits_decode, self.decode_capacities))
        if for_prefill == self.prefill_capacities and for_decode == self.decode_capacities:
            return self
        for_both = for_prefill & for_decode
        return Topology(
            colocated=[worker for worker in self.colocated if worker.capacity in for_both],
            prefill=[worker for worker in self.prefill if worker.capacity in for_prefill],
            decode=[worker for worker in self.decode if worker.capacity in for_decode],
            is_role_fallback=self.is_role_fallback,
        )

    @cached_property
    def _decode_by_id(self) -> dict[str, Worker]:
        return {worker.id: worker for worker in self.decode}


class Fleet:
    """Owns the registered workers, which all serve the same model. Only the event loop calls it.

    The topology is built when it is first needed after a change. An ordinary heartbeat changes only a
    worker's load, and so keeps it.

    A fleet that has been ready is never down for want of a role. While no prefill worker can reach a decode
    worker, all of those count as colocated. That is the role fallback.
    """

    def __init__(self, proxy_id: str, identity: dict[str, str], policy: Policy) -> None:
        self.workers: dict[str, Worker] = {}  # in the order of registration
        # The names of the blocks in each tier of each worker, by block size.
        self.block_sets: dict[int, list[set[bytes]]] = {}
        self.max_block_size = 0
        self.kv_addresses: dict[str, list[str]] = {}  # all peer lists share this, so it is never changed
        self.was_ready = False  # whether it has had a placement, under this proxy or an earlier one
        self._proxy_id = proxy_id
        self._identity = identity
        self._policy = policy
        self._num_registrations = 0
        self._topology: Topology | None = None
        self._by_silence = OrderedDict[str, Worker]()  # the one that was heard longest ago is first

    def __contains__(self, worker: Worker) -> bool:
        """False for an earlier registration of a worker that has joined again."""
        return self.workers.get(worker.id) is worker

    def register(self, heartbeat: Heartbeat, now: float) -> None:
        """Raises `WorkerRefused` if the worker would give other answers than the fleet."""
        self._check_identity(heartbeat.info)
        self._num_registrations += 1
        worker = Worker(self._proxy_id, self._num_registrations, heartbeat, now)
        self.workers[worker.id] = worker
        self._by_silence[worker.id] = worker
        self.was_ready |= heartbeat.was_in_ready_fleet
        self._on_workers_changed()

    def update(self, worker: Worker, heartbeat: Heartbeat, now: float) -> None:
        before = (worker.info, worker.is_draining, worker.linked_peers, self.was_ready)
        worker.update(heartbeat, now)
        self._by_silence.move_to_end(worker.id)
        self.was_ready |= heartbeat.was_in_ready_fleet
        if (worker.info, worker.is_draining, worker.linked_peers, self.was_ready) != before:
            self._topology = None

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.id]
        del self._by_silence[worker.id]
        self._on_workers_changed()

    def ready_workers(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if not worker.is_draining]

    def quiet_workers(self, now: float) -> set[Worker]:
        return set(takewhile(lambda worker: worker.is_quiet(now), self._by_silence.values()))

    def silent_workers(self, now: float) -> list[Worker]:
        timeout_s = self._policy.heartbeat_timeout_s
        return [worker for worker in self.workers.values() if now - worker.heard_at > timeout_s]

    def topology(self) -> Topology:
        """The placements that a new request may get. Draining workers are in none."""
        if self._topology is None:
            ready = self.ready_workers()
            decode = [worker for worker in ready if worker.info.role == "decode"]
            everyone = Topology(
                colocated=[worker for worker in ready if worker.info.role == "colocated"],
                prefill=[worker for worker in ready if worker.info.role == "prefill"],
                decode=sorted(decode, key=lambda worker: worker.id),
            )
            # A worker with no open link at all is not even eligible. It is idle, so the router would always
            # wish for its links, and for no others.
            self._topology = Topology(everyone.colocated, everyone.prefill, everyone.decode)
            self.was_ready |= bool(self._topology)
            if self.was_ready and self._policy.role_fallback and not everyone.prefill:
                has_other_roles = len(ready) > len(everyone.colocated)
                self._topology = Topology(ready, prefill=[], decode=[], is_role_fallback=has_other_roles)
        return self._topology

    @property
    def in_role_fallback(self) -> bool:
        return self.topology().is_role_fallback

    def is_migration_target(self, worker: Worker) -> bool:
        """Whether it decodes, in the role fallback or by its role, even if no link leads to it."""
        return not worker.is_draining and (worker.decodes or self.in_role_fallback)

    def require_topology(self) -> Topology:
        """Raises a 503 that says what is missing if there is no placement."""
        if topology := self.topology():
            return topology
        ready = self.ready_workers()
        roles = {worker.info.role for worker in ready}
        missing_roles = [role for role in ("prefill", "decode") if role not in roles]
        if missing_roles:
            raise ApiError(503, f"no {' or '.join(missing_roles)} worker is available", code="no_workers")
        prefill = [worker for worker in ready if worker.info.role == "prefill"]
        links = [link for worker in prefill for link in worker.heartbeat.links]
        reasons = sorted({link.reason for link in links if link.state != "open"})
        message = "; ".join(["no link from prefill to decode is open", *reasons])
        raise ApiError(503, message, code="no_workers")

    def _on_workers_changed(self) -> None:
        self._topology = None
        self.max_block_size = max((worker.info.block_size for worker in self.workers.values()), default=0)
        self.kv_addresses = {worker.id: worker.info.kv_addresses for worker in self.workers.values()}
        self.block_sets = defaultdict(list)
        for worker in self.workers.values():
            if worker.info.prefix_caching:
                self.block_sets[worker.info.block_size] += worker.index.block_sets()

    def _check_identity(self, info: WorkerInfo) -> None:
        identity = dict(self._identity)
        for worker in self.workers.values():
            identity |= worker.info.identity
        for name, value in info.identity.items():
            if name in identity and identity[name] != value:
                raise WorkerRefused(f"{name} differs: {value} on the worker, {identity[name]} in the fleet")
