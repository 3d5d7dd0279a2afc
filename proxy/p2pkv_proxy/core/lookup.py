"""Where in the fleet a request's prefix is, and how much of it each worker could avoid computing."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection
from itertools import compress, repeat
from operator import attrgetter, contains
from typing import NamedTuple

from p2pkv_proxy.core.fleet import Fleet
from p2pkv_proxy.core.prefixes import RequestPrefix
from p2pkv_proxy.core.pulls import Pull, can_cache_kv_of, plan_pull
from p2pkv_proxy.core.worker import Worker

# Loading this many tokens from a host tier costs as much as computing one.
HOST_TOKENS_PER_COST = 10


class Hit(NamedTuple):
    """What one worker would reuse: its own tiers first, and then a pull."""

    num_tokens: int = 0
    cost: int = 0  # of the loads and the pull, in computed tokens
    pull: Pull | None = None
    unlinked_source: Worker | None = None  # it would have given more, but has no open link to this worker
    skipped_slower: bool = False  # whether a source was passed over because computing is quicker


MISS = Hit()


class _Sources(NamedTuple):
    """The workers that can continue a prefix equally far. The one that was named longest ago is first."""

    stop: int
    workers: list[Worker]


class PrefixLookup:
    """Looks up a request's first `limit` tokens, for one choice of the router.

    It changes no worker. It remembers its answers, so it must not outlive that choice.
    """

    def __init__(self, fleet: Fleet, prefix: RequestPrefix, limit: int, in_doubt: Collection[Worker]) -> None:
        self._fleet = fleet
        self._prefix = prefix
        self._in_doubt = in_doubt
        self._hits: dict[Worker, Hit] = {}
        self._sources: dict[tuple[int, int], list[_Sources]] = {}  # by the puller's own hit and block size
        # No worker's hit goes beyond this. For a fresh prompt it is 0, and nothing more is looked up.
        self.max_hit = self._find_max_hit(limit)

    def num_device_tokens(self, worker: Worker) -> int:
        """The tokens that a decode worker would not have to receive in a handoff."""
        return worker.index.device_stop(self._hashes, 0, self.max_hit) if self.max_hit else 0

    def hit(self, worker: Worker) -> Hit:
        if not self.max_hit or not worker.info.prefix_caching:
            return MISS
        if worker not in self._hits:
            self._hits[worker] = self._find_hit(worker)
        return self._hits[worker]

    def _find_max_hit(self, limit: int) -> int:
        """Finds a token that is in no worker's blocks.

        Only a miss has to ask every worker. So this follows one holder to its end before it asks the rest.
        """
        block_sets = self._fleet.block_sets
        if not block_sets or limit < min(block_sets):
            return 0
        self._hashes = self._prefix.hashes
        position = 0
        while (stop := self._follow_a_holder(position, limit)) > position:
            position = stop
        return position

    def _follow_a_holder(self, position: int, limit: int) -> int:
        """Where the blocks end in some tier that has this token, or `position` if none has it."""
        hashes = self._hashes
        for block_size, sets in self._fleet.block_sets.items():
            stops = range(position - position % block_size + block_size, limit + 1, block_size)
            if not stops:
                continue
            if names := next(compress(sets, map(contains, sets, repeat(hashes.at(stops[0])))), None):
                num_held = bisect_left(stops, True, lo=1, key=lambda stop: hashes.at(stop) not in names)
                return stops[num_held - 1]
        return position

    def _find_hit(self, puller: Worker) -> Hit:
        own_stop = puller.index.resumable_stop(self._hashes, 0, self.max_hit)
        load_cost = 0
        if puller.info.host_blocks_total:
            load_cost = max(0, own_stop - self.num_device_tokens(puller)) // HOST_TOKENS_PER_COST
        unlinked_source = None
        skipped_slower = False
        for stop, sources in self._sources_from(own_stop, puller.info.block_size):
            # A popular prefix has hundreds of sources, of which few have a link to this worker.
            for source in [each for each in sources if puller.id in each.linked_peers]:
                if not can_cache_kv_of(puller, source):
                    continue
                if pull := plan_pull(source, puller, own_stop, stop):
                    return Hit(stop, load_cost + pull.cost, pull, unlinked_source, skipped_slower)
                skipped_slower = True
            if unlinked_source is None:
                unlinked = (
                    each for each in sources if each is not puller and puller.id not in each.linked_peers
                )
                unlinked_source = next((each for each in unlinked if can_cache_kv_of(puller, each)), None)
        return Hit(own_stop, load_cost, None, unlinked_source, skipped_slower)

    def _sources_from(self, start: int, block_size: int) -> list[_Sources]:
        """The workers that can add at least one block of this size after `start`, the furthest first."""
        if start + block_size > self.max_hit:
            return []
        if (start, block_size) not in self._sources:
            by_stop = defaultdict[int, list[Worker]](list)
            for worker in self._fleet.workers.values():
                stop = worker.index.resumable_stop(self._hashes, start, self.max_hit, block_size)
                if stop > start and worker not in self._in_doubt:
                    by_stop[stop].append(worker)
            self._sources[start, block_size] = [
                _Sources(stop, sorted(by_stop[stop], key=attrgetter("last_named_source")))
                for stop in sorted(by_stop, reverse=True)
            ]
        return self._sources[start, block_size]
