"""Reference counts, the free list and the prefix cache of one pool of blocks."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """Tracks `num_blocks` blocks, whose ids start at `first_block`. Only the step loop may change it.

    A block is free when its reference count is 0. A free block keeps its contents and its place in the
    prefix cache until it is allocated again, which evicts it.
    """

    def __init__(self, num_blocks: int, first_block: int = 0) -> None:
        self.num_blocks = num_blocks
        self._ref_counts = [0] * (first_block + num_blocks)
        self._pin_counts = [0] * (first_block + num_blocks)  # how many of the references are transfers'
        self._free = OrderedDict.fromkeys(range(first_block, first_block + num_blocks))  # in eviction order
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_in_use(self) -> int:
        return self.num_blocks - len(self._free)

    @property
    def num_cached(self) -> int:
        return len(self._block_by_hash)

    def cached_blocks(self) -> list[int]:
        return list(self._hash_by_block)

    def lookup(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached blocks for these hashes, up to the first miss."""
        blocks = []
        for block_hash in hashes:
            if block_hash not in self._block_by_hash:
                break
            blocks.append(self._block_by_hash[block_hash])
        return blocks

    def count_free(self, blocks: list[int]) -> int:
        """How many of these blocks `acquire` would take off the free list."""
        return sum(not self._ref_counts[block] for block in blocks)

    def is_shared(self, block: int) -> bool:
        """Whether more than one sequence uses the block."""
        return self._ref_counts[block] - self._pin_counts[block] > 1

    def allocate(self, count: int) -> list[int]:
        """Take blocks off the free list, each with one reference. The caller checks `num_free` first."""
        blocks = []
        for _ in range(count):
            block, _ = self._free.popitem(last=False)
            if block in self._hash_by_block:
                del self._block_by_hash[self._hash_by_block.pop(block)]
            self._ref_counts[block] = 1
            blocks.append(block)
        return blocks

    def acquire(self, blocks: list[int]) -> None:
        """Add a reference to blocks that are in use or cached."""
        for block in blocks:
            if not self._ref_counts[block]:
                del self._free[block]
            self._ref_counts[block] += 1

    def release(self, blocks: list[int]) -> None:
        """Drop a reference to each block. This is the only place where a block becomes free."""
        # The last block goes first, so that a prefix is evicted after the blocks that continue it.
        for block in reversed(blocks):
            assert self._ref_counts[block] > self._pin_counts[block]
            self._ref_counts[block] -= 1
            if not self._ref_counts[block]:
                self._free[block] = None
                is_cached = block in self._hash_by_block
                self._free.move_to_end(block, last=is_cached)  # uncached blocks are reused first

    def pin(self, blocks: list[int]) -> None:
        """Add a transfer's reference. Unlike a sequence's, it does not make a block count as shared."""
        self.acquire(blocks)
        for block in blocks:
            self._pin_counts[block] += 1

    def unpin(self, blocks: list[int]) -> None:
        for block in blocks:
            self._pin_counts[block] -= 1
        self.release(blocks)

    def cache_block(self, block: int, block_hash: bytes) -> None:
        """Enter a full block into the prefix cache. Nobody may write to it from now on."""
        if block_hash not in self._block_by_hash:
            self._block_by_hash[block_hash] = block
            self._hash_by_block[block] = block_hash
