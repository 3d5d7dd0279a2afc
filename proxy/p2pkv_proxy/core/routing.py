"""Chooses the workers that a request goes to.

Choosing is a query that changes nothing. Recording the choice is a second step, which the request tracker
takes when it sends the request.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from p2pkv.protocol.requests import Request
from p2pkv_proxy.core.errors import ApiError, context_exceeded
from p2pkv_proxy.core.fleet import Fleet, Topology
from p2pkv_proxy.core.policy import Policy
from p2pkv_proxy.core.prefixes import hash_prefixes
from p2pkv_proxy.core.worker import Capacity, Worker

# Costs are in prompt tokens to wait for. A full decode worker costs this many.
FULL_WORKER_TOKENS = 8192
# A worker whose last heartbeat is older than this may be frozen, so it is the last choice.
QUIET_S = 1


class Placement(NamedTuple):
    """Where a request's prompt is computed, and where it is decoded. One worker may do both."""

    prefill: Worker
    decode: Worker
    prefix_hashes: Sequence[int] = ()  # kept for `Router.record`, so that the prompt is hashed only once

    def max_output_tokens(self, request: Request) -> int:
        """How many tokens can follow the prompt in each of the request's sequences."""
        if len(request.prompt) > self.prefill.capacity.context_len:
            return 0
        return self.decode.capacity.max_output_tokens(request)


class Router:
    """Owns only the count of recorded placements. Only the event loop calls it."""

    def __init__(self, fleet: Fleet, policy: Policy) -> None:
        self._fleet = fleet
        self._policy = policy
        self._num_placements = 0

    def choose(self, request: Request, now: float, suspects: Collection[Worker] = ()) -> Placement:
        """The best placement that can hold the request. `suspects` are workers that have just failed it.

        Raises a 503 if the fleet has no placement, and a 400 if none can hold the request.
        """
        topology = self._fleet.require_topology()
        fitting = topology.where(
            lambda capacity: capacity.can_prefill(request),
            lambda capacity: capacity.can_decode(request),
        )
        if not fitting:
            raise _explain_no_fit(topology, request)

        # With only one placement there is nothing to weigh, so the prompt is not even hashed.
        by_load = self._policy.routing == "load" and fitting.count_placements(stop_at=2) > 1
        ranking = _Ranking(request, now, suspects, by_load)
        if len(request.prompt) <= self._policy.local_prefill_tokens:
            return ranking.best_alone([*fitting.colocated, *fitting.decode_in_link_order()])
        candidates = []
        if fitting.colocated:
            candidates.append(ranking.best_alone(fitting.colocated))
        if fitting.prefill:
            candidates.append(ranking.best_pair(fitting))
        return ranking.best_of(candidates)

    def record(self, placement: Placement) -> None:
        """Note that a request goes there. That moves its workers to the back of the rotation."""
        self._num_placements += 1
        placement.prefill.record_placement(self._num_placements, placement.prefix_hashes)
        placement.decode.record_placement(self._num_placements, placement.prefix_hashes)

    def choose_migration_target(self, source: Worker, request: Request, num_tokens: int) -> Worker | None:
        """The least used peer of a draining worker, if it has room now for a request of this many tokens."""
        workers = self._fleet.workers
        peers = [workers[peer_id] for peer_id in sorted(source.linked_peers) if peer_id in workers]
        utilizations = {
            peer: peer.utilization_with(num_tokens, request.num_seqs)
            for peer in peers
            if peer.decodes and not peer.is_draining and peer.capacity.can_decode(request)
        }
        with_room = [peer for peer, utilization in utilizations.items() if utilization <= 1]
        return min(with_room, key=utilizations.__getitem__, default=None)


class _Ranking:
    """Orders the placements for one request. It compares, in this order:

    1. How many of the two workers are suspect or quiet.
    2. With `by_load`, the prefill worker's cost plus the decode worker's.
    3. When the decode worker was last chosen, and then when the prefill worker was.

    A tie goes to a colocated worker, then to the prefill worker that registered first, and then to the
    decode worker with the lowest id.
    """

    def __init__(self, request: Request, now: float, suspects: Collection[Worker], by_load: bool) -> None:
        self._prompt_len = len(request.prompt)
        self._num_seqs = request.num_seqs
        self._prefix_hashes = hash_prefixes(request) if by_load else []
        self._now = now
        self._suspects = suspects
        self._by_load = by_load

    def best_of(self, placements: list[Placement]) -> Placement:
        if len(placements) == 1:
            return placements[0]
        return min(placements, key=lambda placement: self._rank(placement.prefill, placement.decode))

    def best_alone(self, workers: list[Worker]) -> Placement:
        """The best of these workers for both the prompt and the decoding."""
        best = min(workers, key=lambda worker: self._rank(worker, worker))
        return Placement(best, best, self._prefix_hashes)

    def best_pair(self, topology: Topology) -> Placement:
        """The best linked pair, found without ranking every pair.

        A pair's rank is made of its two workers' ranks. So each prefill worker needs only the best decode
        worker that it is linked to. Once one is linked to the best of all, no worse prefill worker can win.
        In a full mesh, that is true of the first.
        """
        ranked_decode = sorted(topology.decode, key=self._decode_rank)
        candidates = []
        for prefill in sorted(topology.prefill, key=self._prefill_rank):
            decode = next(worker for worker in ranked_decode if worker.id in prefill.linked_peers)
            candidates.append(Placement(prefill, decode, self._prefix_hashes))
            if decode is ranked_decode[0]:
                break
        candidates.sort(key=lambda placement: placement.prefill.number)
        return self.best_of(candidates)

    def _rank(self, prefill: Worker, decode: Worker) -> tuple[int, float, int, int]:
        prefill_in_doubt, prefill_cost, prefill_last_chosen = self._prefill_rank(prefill)
        decode_in_doubt, decode_cost, decode_last_chosen = self._decode_rank(decode)
        num_in_doubt = prefill_in_doubt + decode_in_doubt
        return num_in_doubt, prefill_cost + decode_cost, decode_last_chosen, prefill_last_chosen

    # These two run for every worker on every request, so they make as few calls as they can.

    def _prefill_rank(self, worker: Worker) -> tuple[bool, int, int]:
        in_doubt = self._now - worker.heard_at > QUIET_S or worker in self._suspects
        cost = 0
        if self._by_load:
            num_new_tokens = self._prompt_len - worker.prefix_cache.num_cached_tokens(self._prefix_hashes)
            cost = worker.num_queued_prompt_tokens() + num_new_tokens
        return in_doubt, cost, worker.last_chosen

    def _decode_rank(self, worker: Worker) -> tuple[bool, float, int]:
        in_doubt = self._now - worker.heard_at > QUIET_S or worker in self._suspects
        cost = 0.0
        if self._by_load:
            num_new_tokens = self._prompt_len - worker.prefix_cache.num_cached_tokens(self._prefix_hashes)
            cost = FULL_WORKER_TOKENS * worker.utilization_with(num_new_tokens, self._num_seqs)
        return in_doubt, cost, worker.last_chosen


def _explain_no_fit(topology: Topology, request: Request) -> ApiError:
    """The 400 for a request that no placement can hold."""
    num_seqs = request.num_seqs
    max_num_seqs = _max_num_seqs(topology)
    if num_seqs > max_num_seqs:
        message = f"{num_seqs} samples or beams exceed the workers' --max-num-seqs, {max_num_seqs}"
        if any(worker.info.state_slots_total for worker in topology.colocated + topology.decode):
            message += ", which is at most their --num-state-slots"
        return ApiError(400, message, "n")

    def supports(capacity: Capacity) -> bool:
        return capacity.supports(request)

    supporting = topology.where(supports, supports)
    if not supporting:
        return ApiError(400, "stop and structured output need workers that have a tokenizer; see --tokenizer")

    reason = f"your prompt has {len(request.prompt)} tokens and you asked for {request.max_tokens} more"
    if num_seqs > 1:
        holding_prompt = supporting.where(lambda capacity: capacity.can_prefill(request), supports)
        room = max((each.max_output_tokens(request) for each in holding_prompt.decode_capacities), default=0)
        reason += f" in each of {num_seqs} sequences, and there is room for {room} in each"
    max_prompt_len = max(capacity.context_len for capacity in supporting.prefill_capacities)
    return context_exceeded(supporting.context_len, reason, max_prompt_len)


def _max_num_seqs(topology: Topology) -> int:
    """The most sequences that both workers of some placement can run."""

    def is_possible(num_seqs: int) -> bool:
        def has_slots(capacity: Capacity) -> bool:
            return capacity.max_num_seqs >= num_seqs

        return bool(topology.where(has_slots, has_slots))

    limits = {each.max_num_seqs for each in topology.prefill_capacities | topology.decode_capacities}
    return next(filter(is_possible, sorted(limits, reverse=True)))
