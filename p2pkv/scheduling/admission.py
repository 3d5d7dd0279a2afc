"""Gives waiting requests their first blocks, to compute their prompts here or to receive their KV."""

from p2pkv.scheduling import policy
from p2pkv.scheduling.batch import Batch
from p2pkv.scheduling.config import SchedulerConfig
from p2pkv.scheduling.kv_cache.group import Demand, PrefixHit
from p2pkv.scheduling.kv_cache.manager import KVCacheManager
from p2pkv.scheduling.queues import RequestQueues
from p2pkv.scheduling.request import WorkerRequest
from p2pkv.scheduling.reuse.fetcher import PrefixFetcher
from p2pkv.scheduling.stats import Counters
from p2pkv.scheduling.status import Status
from p2pkv.scheduling.transfers import KVTransfers, SequenceKV


class Admission:
    """Owns no state. It never preempts a running request, and never ends one. It runs on the step loop."""

    def __init__(
        self,
        config: SchedulerConfig,
        queues: RequestQueues,
        kv_cache: KVCacheManager,
        transfers: KVTransfers,
        fetcher: PrefixFetcher,
        counters: Counters,
    ) -> None:
        self._config = config
        self._queues = queues
        self._kv_cache = kv_cache
        self._transfers = transfers
        self._fetcher = fetcher
        self._counters = counters

    # Requests that are computed here.

    def admit_waiting(self, batch: Batch) -> None:
        """Admit them in their order. A fetch takes no tokens, so it can start beside a batch that is full."""
        while (request := policy.next_to_admit(self._queues)) and request.status is Status.WAITING:
            demand, hit = self.find_room_to_compute(request)
            if hit is None:
                self._displace_a_reservation_for(request)
                return
            if self.start_fetch(request, demand, hit):
                continue
            request.num_likely_cached_tokens = hit.num_blocks * self._config.block_size
            if not batch.token_budget:
                return
            self.start_computing(request, demand, hit, batch)

    def find_room_to_compute(self, request: WorkerRequest) -> tuple[Demand, PrefixHit | None]:
        num_other_seqs = policy.num_admitted_seqs(self._queues)
        demand = policy.demand_to_compute(request, num_other_seqs)
        return demand, self._find_room(request, demand, num_other_seqs)

    def start_fetch(self, request: WorkerRequest, demand: Demand, hit: PrefixHit) -> bool:
        """Returns whether the host tier or a peer has more of the request's prefix."""
        is_fetching = self._fetcher.start(request, demand, hit)
        if is_fetching:
            self._queues.set_status(request, Status.FETCHING)
        return is_fetching

    def start_computing(self, request: WorkerRequest, demand: Demand, hit: PrefixHit, batch: Batch) -> None:
        """On a prefill worker, the request's transfer starts now too."""
        self._kv_cache.admit(request, demand, hit)
        self._fetcher.on_admitted(request, hit)
        self._counters.prompts_started += 1
        request.num_free_blocks_that_failed = None
        self._queues.set_status(request, Status.RUNNING)
        sequence = request.sequences[0]
        start = sequence.num_computed_tokens
        if not request.is_resuming:
            request.generation.num_cached_tokens = start
            self._counters.cached_tokens += start
        if request.decode_worker:
            prompt_kv = SequenceKV(sequence.block_tables, 0, sequence.num_tokens)
            self._transfers.offer(request.transfer_id, request.decode_worker, [prompt_kv], start)
        has_blocks = batch.add(request, sequence)
        assert has_blocks, "admission leaves room for the first chunk"

    # Requests whose KV comes from another worker.

    def admit_incoming(self) -> None:
        """Admit the requests whose prompts come from a prefill worker."""
        while not policy.is_reclaiming_blocks(self._queues):
            request = policy.next_to_admit(self._queues)
            if request is None or request.status is Status.WAITING:
                return
            lengths = [len(request.params.prompt)]
            if not self._allocate_to_receive(request, lengths):
                return
            is_offered = request.status is Status.WAITING_FOR_BLOCKS
            self._queues.set_status(request, Status.RECEIVING if is_offered else Status.RESERVED)

    def admit_migration(self, request: WorkerRequest, lengths: list[int]) -> str | None:
        """Admit a migrating request now or say why not, because its stream is paused until it runs again."""
        shortest = len(request.params.prompt)
        too_long = shortest + request.params.max_tokens - 1
        if not 0 < len(lengths) <= request.num_seqs or not all(shortest <= n < too_long for n in lengths):
            return "the offer is not for the request that was reserved"
        if not (policy.may_accept_migration(self._queues) and self._allocate_to_receive(request, lengths)):
            return "there is no room for the request"
        self._queues.set_status(request, Status.RECEIVING)
        return None

    def withdraw(self, reservation: WorkerRequest) -> None:
        """Its blocks are free only once the transfer has confirmed that."""
        self._queues.set_status(reservation, Status.WITHDRAWING)
        self._transfers.withdraw(reservation.transfer_id)

    def _allocate_to_receive(self, request: WorkerRequest, lengths: list[int]) -> bool:
        """Allocate blocks for sequences of these lengths, and accept the tokens that are not cached here."""
        num_other_seqs = policy.num_admitted_seqs(self._queues)
        demand = policy.demand_to_receive(request, num_other_seqs, lengths)
        hit = self._find_room(request, demand, num_other_seqs)
        if hit is None:
            self._displace_a_reservation_for(request)
            return False
        self._kv_cache.admit(request, demand, hit)
        first = request.sequences[0]
        accepted = [SequenceKV(first.block_tables, first.num_computed_tokens, lengths[0])]
        if request.is_migrating_in:
            request.sequences = [first]
        for length in lengths[1:]:
            fork = request.new_sequence(first.choice)
            request.sequences.append(fork)
            num_shared_tokens = self._kv_cache.fork_to_receive(request, fork, length + 1)
            accepted.append(SequenceKV(fork.block_tables, num_shared_tokens, length))
        self._transfers.accept(request.transfer_id, accepted)
        return True

    # Room.

    def _find_room(self, request: WorkerRequest, demand: Demand, num_other_seqs: int) -> PrefixHit | None:
        """The request's prefix hit, if there is room to admit it."""
        if num_other_seqs + request.num_seqs > self._config.max_num_seqs:
            return None
        hit = self._kv_cache.find_prefix_hit(request, demand)
        return hit if self._kv_cache.can_admit(request, demand, hit) else None

    def _displace_a_reservation_for(self, request: WorkerRequest) -> None:
        """A reservation must give way to a request that can start, whatever their priorities.

        Otherwise two workers that meet the same requests in opposite orders would each hold room for the one
        that the other cannot start.
        """
        if request.status is Status.WAITING_FOR_PREFILL:
            return
        if reservation := policy.choose_victim(self._queues, (Status.RESERVED,)):
            self.withdraw(reservation)
