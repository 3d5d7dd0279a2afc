"""Orders the placements for one request by their cost."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

from p2pkv.protocol.requests import Request
from p2pkv_proxy.core.fleet import Fleet, Topology
from p2pkv_proxy.core.lookup import Hit, PrefixLookup
from p2pkv_proxy.core.placement import Pair
from p2pkv_proxy.core.prefixes import RequestPrefix
from p2pkv_proxy.core.worker import Worker

# Costs are in prompt tokens to wait for. A full decode worker costs this many.
FULL_WORKER_TOKENS = 8192

# Whether it is in doubt, its cost, when it was last chosen, and what decides a tie.
_WorkerRank = tuple[bool, float, int, int | str]
_PairRank = tuple[int, float, int, int]
Rank = TypeVar("Rank", bound=tuple[Any, ...])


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

    def holders_of_history(self, workers: list[Worker], rival: Worker) -> list[Worker]:
        """Those whose devices have at least half of the prompt, and more of it than the rival's has."""
        lookup = self._prompt_lookup
        if 2 * lookup.max_hit < self._prompt_len:
            return []
        at_least = max(self._prompt_len / 2, lookup.num_device_tokens(rival) + 1)
        if lookup.max_hit < at_least:
            return []
        return [worker for worker in workers if lookup.num_device_tokens(worker) >= at_least]

    def is_in_doubt(self, pair: Pair) -> bool:
        return pair.prefill in self._in_doubt or pair.decode in self._in_doubt

    def rank(self, pair: Pair) -> _PairRank:
        return _combine(self._prefill_rank(pair.prefill), self._decode_rank(pair.decode))

    def best_alone(self, workers: list[Worker]) -> Pair:
        """The best of these workers for both the prompt and the decoding."""
        bounds = self._alone_bounds(workers)
        best, _ = _least(workers, bounds, lambda each: (*self.rank(Pair(each, each)), bounds[each][-1]))
        return Pair(best, best)

    def best_pairs(self, topology: Topology) -> tuple[Pair, Pair]:
        """The best pair with an open link, and the best of all. They are found without ranking every pair.

        A pair's rank is made of its two workers' ranks. So each prefill worker needs only the best decode
        worker that it is linked to. Workers are first compared by their bounds, which need no lookup.
        """
        prefill_bounds = self._prefill_bounds(topology.eligible_prefill)
        decode_bounds = self._decode_bounds(topology.eligible_decode)
        best_prefill, _ = _least(topology.eligible_prefill, prefill_bounds, self._prefill_rank)
        best_decode, best_decode_rank = _least(topology.eligible_decode, decode_bounds, self._decode_rank)
        best_of_all = Pair(best_prefill, best_decode)
        if best_decode.id in best_prefill.linked_peers:
            return best_of_all, best_of_all

        best: tuple[_PairRank, int, Pair] | None = None
        for prefill in sorted(topology.prefill, key=prefill_bounds.__getitem__):
            bound = prefill_bounds[prefill]
            if best and _combine(bound, best_decode_rank) > best[0]:
                break  # it could not win even with the best decode worker, and the rest are worse
            linked = topology.linked_decode(prefill)
            if best and _combine(bound, min(map(decode_bounds.__getitem__, linked))) > best[0]:
                continue
            decode, decode_rank = _least(linked, decode_bounds, self._decode_rank)
            rank = _combine(self._prefill_rank(prefill), decode_rank)
            if best is None or (rank, prefill.number) < best[:2]:
                best = rank, prefill.number, Pair(prefill, decode)
        assert best
        _, _, best_linked = best
        return best_linked, best_of_all

    def _prefill_rank(self, worker: Worker) -> _WorkerRank:
        cost = 0
        if self._by_load:
            hit = self.hit(worker)
            cost = worker.queue_cost + self._num_tokens - hit.num_tokens + hit.cost
        return worker in self._in_doubt, cost, worker.last_chosen, worker.number

    def _decode_rank(self, worker: Worker) -> _WorkerRank:
        cost = 0.0
        if self._by_load:
            num_new_tokens = self._num_tokens - self._whole_lookup.num_device_tokens(worker)
            cost = FULL_WORKER_TOKENS * worker.utilization_with(num_new_tokens, self._num_seqs)
        return worker in self._in_doubt, cost, worker.last_chosen, worker.id

    # A worker's bound is the rank that it would have if it held the longest hit in the fleet. These three run
    # over every worker for every request, so they make as few calls as they can.

    def _alone_bounds(self, workers: list[Worker]) -> dict[Worker, tuple[int, float, int, int, int]]:
        """Each ends with the worker's place, since a tie goes to the one that comes first."""
        if not self._by_load:
            return {worker: (*self.rank(Pair(worker, worker)), place) for place, worker in enumerate(workers)}
        in_doubt = self._in_doubt
        num_new_tokens = self._num_tokens - self._whole_lookup.max_hit
        num_seqs = self._num_seqs
        return {
            worker: (
                2 if worker in in_doubt else 0,
                worker.queue_cost
                + num_new_tokens
                + FULL_WORKER_TOKENS * worker.utilization_with(num_new_tokens, num_seqs),
                worker.last_chosen,
                worker.last_chosen,
                place,
            )
            for place, worker in enumerate(workers)
        }

    def _prefill_bounds(self, workers: list[Worker]) -> dict[Worker, _WorkerRank]:
        if not self._by_load:
            return {worker: self._prefill_rank(worker) for worker in workers}
        in_doubt = self._in_doubt
        num_new_tokens = self._num_tokens - self._prompt_lookup.max_hit
        return {
            worker: (
                worker in in_doubt,
                worker.queue_cost + num_new_tokens,
                worker.last_chosen,
                worker.number,
            )
            for worker in workers
        }

    def _decode_bounds(self, workers: list[Worker]) -> dict[Worker, _WorkerRank]:
        if not self._by_load:
            return {worker: self._decode_rank(worker) for worker in workers}
        in_doubt = self._in_doubt
        num_new_tokens = self._num_tokens - self._whole_lookup.max_hit
        num_seqs = self._num_seqs
        return {
            worker: (
                worker in in_doubt,
                FULL_WORKER_TOKENS * worker.utilization_with(num_new_tokens, num_seqs),
                worker.last_chosen,
                worker.id,
            )
            for worker in workers
        }


def _least(
    workers: list[Worker], bounds: dict[Worker, Rank], rank: Callable[[Worker], Rank]
) -> tuple[Worker, Rank]:
    """The worker with the lowest rank. Only those whose bounds give them a chance are ranked."""
    best = min(workers, key=bounds.__getitem__)
    best_rank = rank(best)
    if best_rank > bounds[best]:
        for worker in workers:
            if bounds[worker] < best_rank and (worker_rank := rank(worker)) < best_rank:
                best = worker
                best_rank = worker_rank
    return best, best_rank


def _combine(prefill: _WorkerRank, decode: _WorkerRank) -> _PairRank:
    prefill_in_doubt, prefill_cost, prefill_last_chosen, _ = prefill
    decode_in_doubt, decode_cost, decode_last_chosen, _ = decode
    num_in_doubt = prefill_in_doubt + decode_in_doubt
    return num_in_doubt, prefill_cost + decode_cost, decode_last_chosen, prefill_last_chosen
