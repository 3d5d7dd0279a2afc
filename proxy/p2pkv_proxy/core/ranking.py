"""Orders the placements for one request by their cost."""

from collections.abc import Collection

from p2pkv.protocol.requests import Request
from p2pkv_proxy.core.fleet import Fleet, Topology
from p2pkv_proxy.core.lookup import Hit, PrefixLookup
from p2pkv_proxy.core.placement import Pair
from p2pkv_proxy.core.prefixes import RequestPrefix
from p2pkv_proxy.core.worker import Worker

# Costs are in prompt tokens to wait for. A full decode worker costs this many.
FULL_WORKER_TOKENS = 8192

_WorkerRank = tuple[bool, float, int]  # whether it is in doubt, its cost, and when it was last chosen
_PairRank = tuple[int, float, int, int]


class Ranking:
    """Compares pairs of workers, in this order:

    1. How many of the two workers are in doubt.
    2. With `by_load`, the prefill worker's cost plus the decode worker's.
    3. When the decode worker was last chosen, and then when the prefill worker was.

    A tie goes to a colocated worker, then to the prefill worker that registered first, and then to the
    decode worker with the lowest id.
    """

    def __init__(
        self,
        fleet: Fleet,
        request: Request,
        prefix: RequestPrefix,
        in_doubt: Collection[Worker],
        by_load: bool,
        looks_up: bool,
    ) -> None:
        self._prompt_len = prefix.prompt_len
        self._num_tokens = len(prefix.tokens)  # after a failover, the delivered tokens count too
        self._num_seqs = request.num_seqs
        self._in_doubt = in_doubt
        self._by_load = by_load

        def look_up(num_tokens: int) -> PrefixLookup:
            # The last token is always computed, because its logits are needed.
            return PrefixLookup(fleet, prefix, num_tokens - 1 if looks_up else 0, in_doubt)

        self._prompt_lookup = look_up(self._prompt_len)
        self._whole_lookup = self._prompt_lookup
        if self._num_tokens > self._prompt_len:
            self._whole_lookup = look_up(self._num_tokens)

    def hit(self, worker: Worker) -> Hit:
        """What a worker would reuse. A prefill worker computes only the prompt, even in a failover."""
        lookup = self._whole_lookup if worker.decodes else self._prompt_lookup
        return lookup.hit(worker)

    def rank(self, pair: Pair) -> _PairRank:
        return _combine(self._prefill_rank(pair.prefill), self._decode_rank(pair.decode))

    def best_alone(self, workers: list[Worker]) -> Pair:
        """The best of these workers for both the prompt and the decoding."""
        return min((Pair(worker, worker) for worker in workers), key=self.rank)

    def best_pairs(self, topology: Topology) -> tuple[Pair, Pair]:
        """The best pair with an open link, and the best of all. They are found without ranking every pair.

        A pair's rank is made of its two workers' ranks. So each prefill worker needs only the best decode
        worker that it is linked to. The search ends at a prefill worker that could not win even with the
        longest hit in the fleet and the best decode worker.
        """
        decode_ranks = {worker: self._decode_rank(worker) for worker in topology.eligible_decode}
        ranked_decode = sorted(decode_ranks, key=decode_ranks.__getitem__)
        best_decode = ranked_decode[0]
        bounds = self._prefill_bounds(topology.eligible_prefill)
        prefill_ranks = {}
        best: tuple[_PairRank, int, Pair] | None = None
        for prefill in sorted(bounds, key=bounds.__getitem__):
            if best and (_combine(bounds[prefill], decode_ranks[best_decode]), prefill.number) > best[:2]:
                break
            prefill_ranks[prefill] = self._prefill_rank(prefill)
            decode = next((worker for worker in ranked_decode if worker.id in prefill.linked_peers), None)
            if decode:
                rank = _combine(prefill_ranks[prefill], decode_ranks[decode])
                if best is None or (rank, prefill.number) < best[:2]:
                    best = rank, prefill.number, Pair(prefill, decode)
        assert best
        _, _, best_linked = best
        best_prefill = min(prefill_ranks, key=lambda worker: (prefill_ranks[worker], worker.number))
        return best_linked, Pair(best_prefill, best_decode)

    def _prefill_rank(self, worker: Worker) -> _WorkerRank:
        cost = 0
        if self._by_load:
            hit = self.hit(worker)
            cost = worker.queue_cost() + self._num_tokens - hit.num_tokens + hit.cost
        return worker in self._in_doubt, cost, worker.last_chosen

    # These two run over every worker for every request, so they make as few calls as they can.

    def _prefill_bounds(self, workers: list[Worker]) -> dict[Worker, _WorkerRank]:
        """The best rank that each prefill worker could have. This looks nothing up."""
        in_doubt = self._in_doubt
        if not self._by_load:
            return {worker: (worker in in_doubt, 0, worker.last_chosen) for worker in workers}
        least_cost = self._num_tokens - self._prompt_lookup.max_hit
        return {
            worker: (worker in in_doubt, worker.queue_cost() + least_cost, worker.last_chosen)
            for worker in workers
        }

    def _decode_rank(self, worker: Worker) -> _WorkerRank:
        cost = 0.0
        if self._by_load:
            num_new_tokens = self._num_tokens - self._whole_lookup.num_device_tokens(worker)
            cost = FULL_WORKER_TOKENS * worker.utilization_with(num_new_tokens, self._num_seqs)
        return worker in self._in_doubt, cost, worker.last_chosen


def _combine(prefill: _WorkerRank, decode: _WorkerRank) -> _PairRank:
    prefill_in_doubt, prefill_cost, prefill_last_chosen = prefill
    decode_in_doubt, decode_cost, decode_last_chosen = decode
    num_in_doubt = prefill_in_doubt + decode_in_doubt
    return num_in_doubt, prefill_cost + decode_cost, decode_last_chosen, prefill_last_chosen
