"""The block pool's bookkeeping, which is also the prefix cache. `states` counts its slots with it too."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable


def block_hash(parent: bytes, tokens: list[int]) -> bytes:
    """Names a full block by every token up to its end, since its KV depends on all of them."""
    return hashlib.sha256(parent + array("i", tokens).tobytes()).digest()


def root_hash(salt: str) -> bytes:
    return hashlib.blake2s(salt.encode()).digest()


class BlockPool:
    """Counts the holders of each block. A free block keeps its contents until it is handed out again."""

    def __init__(self, size: int, first: int = 0) -> None:
        self.size = size
        self._holders = [0] * (first + size)
        self._free = OrderedDict.fromkeys(range(first, first + size))  # in the order of eviction
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def in_use(self) -> int:
        return self.size - self.free

    @property
    def cached(self) -> int:
        return len(self._by_hash)

    def lookup(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached blocks of the longest prefix."""
        blocks = []
        for digest in hashes:
            if digest not in self._by_hash:
                break
            blocks.append(self._by_hash[digest])
        return blocks

    def take(self, cached: list[int], fresh: int, spare: int = 0) -> list[int] | None:
        """Hold the cached blocks and `fresh` more, or none if that would leave fewer than `spare`."""
        if fresh + spare + sum(not self._holders[block] for block in cached) > self.free:
            return None
        for block in cached:
            self._free.pop(block, None)
        blocks = cached + [self._evict() for _ in range(fresh)]
        self.hold(blocks)
        return blocks

    def hold(self, blocks: list[int]) -> None:
        """Add a holder to blocks that are not free."""
        for block in blocks:
            self._holders[block] += 1

    def is_shared(self, block: int) -> bool:
        return self._holders[block] > 1

    def exchange(self, old: list[list[int]], new: list[list[int]]) -> None:
        """Replace tables of one length by copies of some of them.

        Beams share all but their last few blocks, and the count of those that all share does not change.
        """
        common = len(old[0]) if len(old) == len(new) else 0
        while common and any(table[common - 1] != old[0][common - 1] for table in old):
            common -= 1
        for table in new:
            self.hold(table[common:])
        for table in old:
            self.release(table[common:])

    def release(self, blocks: list[int]) -> None:
        # Last block first: a prefix is worth more than its continuation, so it is evicted later.
        for block in reversed(blocks):
            assert self._holders[block] > 0
            self._holders[block] -= 1
            if not self._holders[block]:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._hash_of)

    def publish(self, block: int, digest: bytes) -> None:
        """Enter a complete block into the cache. Nobody writes to it from now on."""
        if digest not in self._by_hash:
            self._by_hash[digest] = block
            self._hash_of[block] = digest

    def _evict(self) -> int:
        block, _ = self._free.popitem(last=False)
        if block in self._hash_of:
            del self._by_hash[self._hash_of.pop(block)]
        return block
