"""Reference counts, the free lists and the prefix cache of one pool of blocks."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import repeat, takewhile

# A block table's entry for tokens that have no block. Taking or dropping a reference to it does nothing.
NULL_BLOCK = -1


class BlockPool:
    """Tracks `num_blocks` blocks, whose ids start at `first_block`. Only the step loop may change it.

    A block is free when its reference count is 0. A free block keeps its contents and its place in the
    prefix cache until it is allocated again, which evicts it.
    """

    def __init__(self, num_blocks: int, first_block: int = 0) -> None:
        self.num_blocks = num_blocks
        self._ref_counts = [0] * (first_block + num_blocks)
        self._pin_counts = [0] * (first_block + num_blocks)  # how many of the references are transfers'
        # The free blocks. Those that hold nothing are allocated first, from the end of their list.
        self._empty = list(reversed(range(first_block, first_block + num_blocks)))
        self._evictable = OrderedDict[int, None]()  # in eviction order
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] = {}  # whether each hash that has come or gone is cached now

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._block_by_hash

    def __getitem__(self, block_hash: bytes) -> int:
        return self._block_by_hash[block_hash]

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def num_in_use(self) -> int:
        return self.num_blocks - self.num_free

    @property
    def num_cached(self) -> int:
        return len(self._block_by_hash)

    def cached_blocks(self) -> list[int]:
        return list(self._hash_by_block)

    def cached_hashes(self) -> list[bytes]:
        return list(self._block_by_hash)

    def take_changes(self) -> dict[bytes, bool]:
        """The hashes that have come or gone since the last call, each with whether it is cached now."""
        changes = self._changes
        self._changes = {}
        return changes

    # A long prompt has thousands of blocks, and its first token waits for these three. So they loop in C.

    def contains_each(self, hashes: list[bytes]) -> list[bool]:
        return list(map(self._block_by_hash.__contains__, hashes))

    def lookup(self, hashes: list[bytes]) -> list[int]:
        """The cached blocks for these hashes, up to the first miss."""
        return list(takewhile(NULL_BLOCK.__ne__, map(self._block_by_hash.get, hashes, repeat(NULL_BLOCK))))

    def count_free(self, blocks: list[int]) -> int:
        """How many of these blocks `acquire` would take off the free list."""
        return list(map(self._ref_counts.__getitem__, blocks)).count(0)

    def is_shared(self, block: int) -> bool:
        """Whether more than one sequence uses the block."""
        return self._ref_counts[block] - self._pin_counts[block] > 1

    def is_only_pinned(self, block: int) -> bool:
        """Whether the block would be free if no transfer had pinned it."""
        return self._ref_counts[block] == self._pin_counts[block]

    def allocate(self, count: int) -> list[int]:
        """Take blocks off the free lists, each with one reference. The caller checks `num_free` first."""
        blocks = []
        for _ in range(count):
            if self._empty:
                block = self._empty.pop()
            else:
                block, _ = self._evictable.popitem(last=False)
                self._forget(block)
            self._ref_counts[block] = 1
            blocks.append(block)
        return blocks

    def acquire(self, blocks: Sequence[int]) -> None:
        """Add a reference to blocks that are in use or cached."""
        ref_counts = self._ref_counts
        for block in _without_nulls(blocks):
            ref_count = ref_counts[block]
            ref_counts[block] = ref_count + 1
            if not ref_count:
                del self._evictable[block]

    def release(self, blocks: Sequence[int], evict_first: bool = False) -> None:
        """Drop a reference to each block. This is the only place where a block becomes free."""
        ref_counts = self._ref_counts
        # The last block goes first, so that a prefix is evicted after the blocks that continue it.
        for block in reversed(_without_nulls(blocks)):
            ref_count = ref_counts[block] - 1
            assert ref_count >= self._pin_counts[block]
            ref_counts[block] = ref_count
            if ref_count:
                continue
            if block in self._hash_by_block:
                self._evictable[block] = None
                if evict_first:
                    self._evictable.move_to_end(block, last=False)
            else:
                self._empty.append(block)

    def pin(self, blocks: Sequence[int]) -> None:
        """Add a transfer's reference. Unlike a sequence's, it does not make a block count as shared."""
        self.acquire(blocks)
        for block in _without_nulls(blocks):
            self._pin_counts[block] += 1

    def unpin(self, blocks: Sequence[int]) -> None:
        for block in _without_nulls(blocks):
            self._pin_counts[block] -= 1
        self.release(blocks)

    def cache_block(self, block: int, block_hash: bytes) -> bool:
        """Enter a full block into the prefix cache. Nobody may write to it from now on.

        Returns False if another block has that hash already.
        """
        if block_hash in self._block_by_hash:
            return False
        self._block_by_hash[block_hash] = block
        self._hash_by_block[block] = block_hash
        self._changes[block_hash] = True
        return True

    def drop(self, hashes: Iterable[bytes]) -> None:
        """Take any of these out of the prefix cache. Whoever is using such a block keeps it."""
        for block_hash in hashes:
            if (block := self._block_by_hash.get(block_hash)) is not None:
                self._forget(block)
                if not self._ref_counts[block]:
                    del self._evictable[block]
                    self._empty.append(block)

    def touch(self, hashes: Iterable[bytes]) -> None:
        """Make any of these the last to be evicted."""
        blocks = [self._block_by_hash[each] for each in hashes if each in self._block_by_hash]
        self.acquire(blocks)
        self.release(blocks)

    def evict_first(self, hashes: Iterable[bytes]) -> None:
        """Make any of these the next to be evicted, beginning with the last."""
        for block_hash in hashes:
            block = self._block_by_hash.get(block_hash)
            if block is not None and not self._ref_counts[block]:
                self._evictable.move_to_end(block, last=False)

    def _forget(self, block: int) -> None:
        block_hash = self._hash_by_block.pop(block)
        del self._block_by_hash[block_hash]
        self._changes[block_hash] = False


def _without_nulls(blocks: Sequence[int]) -> Sequence[int]:
    return [block for block in blocks if block != NULL_BLOCK] if NULL_BLOCK in blocks else blocks
