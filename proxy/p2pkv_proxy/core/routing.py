"""Chooses the workers that a request goes to, and tells them what to reuse.

Choosing is a query that changes nothing. Recording the choice is a second step, which the request tracker
takes when it sends the request.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from math import lcm

from p2pkv.protocol.prefixes import Reuse
from p2pkv.protocol.requests import Request
from p2pkv_proxy.core.fleet import Fleet, Topology
from p2pkv_proxy.core.forecast import strain
from p2pkv_proxy.core.keeper import assign_keeper
from p2pkv_proxy.core.links import LinkPlanner
from p2pkv_proxy.core.no_fit import explain_no_fit
from p2pkv_proxy.core.placement import Pair, Placement
from p2pkv_proxy.core.policy import Policy, Targets
from p2pkv_proxy.core.prefixes import RequestPrefix
from p2pkv_proxy.core.pulls import Pull, can_cache_kv_of, plan_pull
from p2pkv_proxy.core.ranking import Ranking
from p2pkv_proxy.core.worker import Worker


class Router:
    """Owns only the counts of what it has recorded. Only the event loop calls it."""

    def __init__(self, fleet: Fleet, links: LinkPlanner, policy: Policy) -> None:
        self.counts = Counter[str]()  # by the name of the metric
        self._fleet = fleet
        self._links = links
        self._policy = policy
        self._num_placements = 0

    # Choosing.

    def choose(
        self,
        request: Request,
        now: float,
        suspects: Collection[Worker] = (),
        prefix: RequestPrefix | None = None,
    ) -> Placement:
        """The best placement that can hold the request. It uses only open links.

        In a failover, `suspects` are the workers that have just failed the request, and `prefix` is that of
        its first placement. Raises a 503 if the fleet has no placement, and a 400 if none can hold it.
        """
        topology = self._fleet.require_topology()
        fitting = topology.where(
            lambda capacity: capacity.can_prefill(request),
            lambda capacity: capacity.can_decode(request),
        )
        if not fitting:
            raise explain_no_fit(topology, request)

        prefix = prefix or RequestPrefix(request)
        in_doubt = self._fleet.quiet_workers(now).union(suspects)
        may_reuse = not (request.score_prompt or prefix.is_tainted)
        by_load = self._policy.routing == "load"
        # A lone worker has no rival and no source, so the prompt is not even hashed.
        looks_up = may_reuse and len(self._fleet.workers) > 1
        ranking = Ranking(self._fleet, request, prefix, in_doubt, by_load, looks_up)

        unlinked_pair = None
        if holders := self._holders_of_output(request, prefix, ranking, in_doubt):
            pair = ranking.best_alone(holders)
        elif len(request.prompt) <= self._policy.local_prefill_tokens:
            pair = ranking.best_alone([*fitting.colocated, *fitting.decode_in_link_order()])
        else:
            pair, unlinked_pair = _best_placement(fitting, ranking)
            if targets := self._policy.targets:
                choices = _by_cost(pair, request, fitting, ranking)
                pair = _cheapest_on_target(choices, request, ranking, targets)
        hit = ranking.hit(pair.prefill)
        return Placement(pair.prefill, pair.decode, prefix, hit, may_reuse, unlinked_pair, now)

    def _holders_of_output(
        self, request: Request, prefix: RequestPrefix, ranking: Ranking, in_doubt: Collection[Worker]
    ) -> list[Worker]:
        """The workers that could resume a failover beyond its prompt. A handoff carries only the prompt."""
        if len(prefix.tokens) == prefix.prompt_len:
            return []
        return [
            worker
            for worker in self._fleet.ready_workers()
            if worker.decodes
            and worker not in in_doubt
            and worker.capacity.can_decode(request)
            and ranking.hit(worker).num_tokens > prefix.prompt_len
        ]

    def sheds_streams(self, worker: Worker) -> bool:
        """Without targets to pace them, prompts would stall the streams that a fallback left on prefill."""
        if worker.is_draining:
            return True
        return not (worker.decodes or self._policy.targets or self._fleet.in_role_fallback)

    def choose_migration_target(self, source: Worker, request: Request, num_tokens: int) -> Worker | None:
        """The least used peer of the source, if it has room now for a request of this many tokens."""
        peers = filter(None, map(self._fleet.workers.get, source.linked_peers))
        utilizations = {
            peer: peer.utilization_with(num_tokens, request.num_seqs)
            for peer in peers
            if self._fleet.is_migration_target(peer) and peer.capacity.can_decode(request)
        }
        with_room = [peer for peer, utilization in utilizations.items() if utilization <= 1]
        return min(with_room, key=lambda peer: (utilizations[peer], peer.id), default=None)

    def reuse_for_migration(self, prefix: RequestPrefix, source_reuse: Reuse) -> Reuse:
        """What to tell a migration target. If the draining worker was the keeper, the target takes over."""
        return Reuse(
            enabled=not prefix.is_tainted,
            offloads_prompt=source_reuse.offloads_prompt,
            fleet_block_size=self._fleet.max_block_size,
        )

    # Recording.

    def record(self, placement: Placement, hands_off: bool) -> tuple[Reuse, Reuse]:
        """Note that a request goes there, and return what to tell its prefill and its decode worker.

        Both move to the back of the rotation, even if the request will not be handed off.
        """
        prefill = placement.prefill
        decode = placement.decode
        self._num_placements += 1
        prefill.record_placement(self._num_placements)
        decode.record_placement(self._num_placements)
        self._record_pull(placement)
        if prefill is decode and prefill.info.role != "colocated" and not placement.reuses_output:
            self.counts["fallback_requests" if self._fleet.in_role_fallback else "local_prefills"] += 1
        if hands_off:
            self._want_both_links(Pair(prefill, decode), placement.chosen_at)
        if placement.unlinked_pair:
            self._want_both_links(placement.unlinked_pair, placement.chosen_at)
        keeper = assign_keeper(self._fleet, [prefill, decode] if hands_off else [prefill], placement.prefix)

        def reuse(worker: Worker, pull: Pull | None, num_expected_tokens: int) -> Reuse:
            return Reuse(
                enabled=not placement.prefix.is_tainted,
                source=pull.as_message(keeper) if pull else None,
                num_expected_tokens=num_expected_tokens,
                offloads_prompt=keeper is None or keeper is worker,
                fleet_block_size=self._fleet.max_block_size,
            )

        num_reused_tokens = min(placement.hit.num_tokens, placement.prefix.prompt_len)
        prefill_reuse = reuse(prefill, placement.hit.pull, num_reused_tokens)
        if not hands_off:
            return prefill_reuse, prefill_reuse
        return prefill_reuse, reuse(decode, _pull_after_preemption(placement), 0)

    def _record_pull(self, placement: Placement) -> None:
        hit = placement.hit
        if hit.pull:
            self.counts["pulls_named"] += 1
            hit.pull.source.record_source(self._num_placements)
            self._links.want(hit.pull.source, placement.prefill, placement.chosen_at)
        if hit.unlinked_source:
            self.counts["pulls_skipped_no_link"] += 1
            self._links.want(hit.unlinked_source, placement.prefill, placement.chosen_at)
        if hit.skipped_slower:
            self.counts["pulls_skipped_slower"] += 1

    def _want_both_links(self, pair: Pair, now: float) -> None:
        """The next turn of a conversation will pull the answer back."""
        self._links.want(pair.prefill, pair.decode, now)
        self._links.want(pair.decode, pair.prefill, now)


def _best_placement(topology: Topology, ranking: Ranking) -> tuple[Pair, Pair | None]:
    """The best choice, and the pair that would have beaten it if its link were open."""
    if not topology.prefill:
        return ranking.best_alone(topology.colocated), None
    best, best_unlinked = ranking.best_pairs(topology)
    if topology.colocated:
        best = min(ranking.best_alone(topology.colocated), best, key=ranking.rank)
    if best_unlinked != best and ranking.rank(best_unlinked) < ranking.rank(best):
        return best, best_unlinked
    return best, None


def _by_cost(usual: Pair, request: Request, topology: Topology, ranking: Ranking) -> Iterator[Pair]:
    """The choices that targets allow, beginning with the one that takes the least of the workers' time."""
    if holders := ranking.holders_of_history(topology.decode, rival=usual.prefill):
        yield ranking.best_alone(holders)  # its history then needs neither a pull nor a handoff
    yield usual
    if topology.prefill and usual.prefill is usual.decode:
        best_split, _ = ranking.best_pairs(topology)
        yield best_split
    if topology.decode:
        yield ranking.best_alone(topology.colocated + topology.decode)
    if able := [worker for worker in topology.prefill if worker.capacity.can_decode(request)]:
        yield ranking.best_alone(able)


def _cheapest_on_target(pairs: Iterator[Pair], request: Request, ranking: Ranking, targets: Targets) -> Pair:
    """If none would meet the targets, it is the one that misses them by the least."""
    misses = {}
    for pair in pairs:
        miss = strain(pair, ranking.hit(pair.prefill), len(request.prompt), request.num_seqs, targets)
        is_in_doubt = ranking.is_in_doubt(pair)
        if miss <= 1 and not is_in_doubt:
            return pair
        misses[pair] = is_in_doubt, miss
    return min(misses, key=misses.__getitem__)


def _pull_after_preemption(placement: Placement) -> Pull | None:
    """The prefill worker will hold the whole prompt, so a preempted request can get it back from there."""
    prefill = placement.prefill
    decode = placement.decode
    step = lcm(prefill.info.block_size, decode.info.block_size)
    stop = placement.prefix.prompt_len // step * step
    both_cache = prefill.info.prefix_caching and decode.info.prefix_caching
    if stop and placement.may_reuse and both_cache and can_cache_kv_of(decode, prefill):
        return plan_pull(prefill, decode, 0, stop)
    return None
