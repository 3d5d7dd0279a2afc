"""What one worker's caches hold, according to its reports."""

from bisect import bisect_left
from math import lcm

from p2pkv.protocol.control import WorkerInfo
from p2pkv.protocol.prefixes import CacheUpdate, PrefixHashes, Tier

# A decode worker's host tier has gaps, because it keeps answers without their prompts. A binary search alone
# would jump them, so a search first tries this many evenly spaced blocks in order.
NUM_GAP_PROBES = 32
# How many blocks back from the end of a hit a snapshot or a window is looked for.
MAX_END_PROBES = 1024
NUM_WINDOW_PROBES = 8  # a window counts as held if about this many evenly spaced blocks of it are


class PrefixIndex:
    """Owns the names of the blocks in each tier of each of a worker's cache groups.

    It is only a hint: it lags behind the worker, and its searches can miss a short gap in a run of blocks.
    The worker checks for itself. Only the event loop calls it.

    Positions count tokens. A query returns `start` if the worker has nothing from there on, and never
    returns more than `limit`.
    """

    def __init__(self, info: WorkerInfo) -> None:
        self.block_size = info.block_size
        self._info = info
        # These sets are never replaced, so a caller may keep those that `block_sets` gives.
        self._groups: list[dict[Tier, set[bytes]]] = [
            {"device": set(), "host": set()} for _ in range(1 + len(info.other_groups))
        ]
        self._device = self._groups[0]["device"]
        self._host = self._groups[0]["host"]

    def apply(self, update: CacheUpdate) -> None:
        """Whatever a faulty worker reports, the index never outgrows the pools that it has stated."""
        if update.group >= len(self._groups):
            return
        names = self._groups[update.group][update.tier]
        if update.starts_over:
            names.clear()
        names.difference_update(update.evicted)
        names.update(update.stored)
        for _ in range(len(names) - self._capacity(update.group, update.tier)):
            names.pop()

    def num_blocks(self, tier: Tier) -> int:
        return len(self._groups[0][tier])

    def block_sets(self) -> list[set[bytes]]:
        """The names of the first group's blocks, for each tier that the worker has. Do not change them."""
        return [names for tier, names in self._groups[0].items() if self._capacity(0, tier)]

    def device_stop(self, hashes: PrefixHashes, start: int, limit: int) -> int:
        """Where the first group's blocks end on the device, going on from `start`."""
        # A device evicts a prefix from its end. So its last block is tried early, which settles the search
        # for a prefix that many workers share.
        size = self.block_size
        first_stop = start - start % size + size
        if first_stop > limit or hashes.at(first_stop) not in self._device:
            return start
        last_stop = limit - limit % size
        if hashes.at(last_stop) in self._device:
            return last_stop
        return self._search(hashes, first_stop, last_stop, [self._device])

    def host_stop(self, hashes: PrefixHashes, limit: int) -> int:
        """Where the first group's blocks end in the host tier alone."""
        return self._search(hashes, 0, limit, [self._host])

    def resumable_stop(self, hashes: PrefixHashes, start: int, limit: int, alignment: int = 1) -> int:
        """How far the worker's tiers can take a sequence that is computed up to `start`.

        The result is a multiple of `alignment`, at which each of the other groups has its snapshot or window.
        """
        stop = self.device_stop(hashes, start, limit)
        if self._host:
            stop = self._search(hashes, stop, limit, [self._device, self._host])
        step = lcm(self.block_size, alignment)
        for end in range(stop - stop % step, start, -step)[:MAX_END_PROBES]:
            if self._other_groups_can_resume(hashes, start, end):
                return end
        return start

    def _search(self, hashes: PrefixHashes, start: int, limit: int, tiers: list[set[bytes]]) -> int:
        def is_missing(block_stop: int) -> bool:
            name = hashes.at(block_stop)
            return not any(name in names for names in tiers)

        size = self.block_size
        block_stops = range(start - start % size + size, limit + 1, size)
        if not block_stops or is_missing(block_stops[0]):
            return start
        end = len(block_stops)
        if any(names is self._host for names in tiers):
            probes = range(0, end, -(-end // NUM_GAP_PROBES))
            end = next((index for index in probes if is_missing(block_stops[index])), end)
        return block_stops[bisect_left(block_stops, True, lo=1, hi=end, key=is_missing) - 1]

    def _other_groups_can_resume(self, hashes: PrefixHashes, start: int, stop: int) -> bool:
        for info, tiers in zip(self._info.other_groups, self._groups[1:], strict=True):
            block_stops = range(stop, max(start, stop - info.num_tokens_to_resume), -self.block_size)
            spacing = max(1, len(block_stops) // NUM_WINDOW_PROBES)
            for block_stop in *block_stops[::spacing], *block_stops[-1:]:
                name = hashes.at(block_stop)
                if name not in tiers["device"] and name not in tiers["host"]:
                    return False
        return True

    def _capacity(self, group: int, tier: Tier) -> int:
        sizes = self._info.other_groups[group - 1] if group else self._info
        return sizes.host_blocks_total if tier == "host" else sizes.blocks_total
