"""The blocks of full attention layers, which hold KV for every token."""

from collections.abc import Callable
from itertools import filterfalse

from p2pkv.scheduling.config import SchedulerConfig
from p2pkv.scheduling.kv_cache.block_pool import NULL_BLOCK, BlockPool
from p2pkv.scheduling.kv_cache.group import Demand, GroupManager, PrefixHit
from p2pkv.scheduling.request import WorkerRequest
from p2pkv.scheduling.runner_io import BlockCopy, BlockTable, ChunkBlocks
from p2pkv.scheduling.sequence import Sequence


class FullAttentionManager(GroupManager):
    """Any prefix of full blocks can be resumed. Forks share blocks, and copy one before they write to it."""

    def __init__(self, config: SchedulerConfig, index: int) -> None:
        super().__init__(config, index)
        self.pool = BlockPool(config.num_cache_blocks(config.cache_groups[index]))
        self.cache = self.pool
        self.max_blocks_to_resume = config.blocks_for(config.max_model_len)
        # How many of each request's first blocks were hits, or have since been entered in the prefix cache.
        self._num_cached_blocks: dict[WorkerRequest, int] = {}
        self._pending_copies: dict[Sequence, BlockCopy] = {}  # from `extend` until `start_chunk`

    def usage(self) -> dict[str, int]:
        return {
            "blocks_in_use": self.pool.num_in_use,
            "blocks_cached": self.pool.num_cached,
            "host_blocks_in_use": self.host.num_in_use,
            "host_blocks_cached": self.host.num_cached,
        }

    def longest_prefix(
        self, is_held: Callable[[int], bool], start: int, max_blocks: int, multiple_of: int = 1
    ) -> int:
        return next(filterfalse(is_held, range(start, max_blocks)), max_blocks)

    def can_admit(self, request: WorkerRequest, demand: Demand, hit: PrefixHit) -> bool:
        num_needed = self._config.blocks_for(demand.num_tokens) - hit.num_blocks
        num_needed += self.pool.count_free(self._lookup(request, hit.num_blocks))
        for length in demand.fork_lengths:
            num_needed += self._config.blocks_for_fork(len(request.params.prompt), length)
        return num_needed + demand.num_spare_blocks <= self.pool.num_free

    def admit(self, request: WorkerRequest, demand: Demand, hit: PrefixHit) -> list[int]:
        cached_blocks = self._lookup(request, hit.num_blocks)
        self.pool.acquire(cached_blocks)
        self._num_cached_blocks[request] = hit.num_blocks
        return cached_blocks + self.pool.allocate(self._config.blocks_for(demand.num_tokens) - hit.num_blocks)

    def fork_prompt(self, request: WorkerRequest) -> list[int]:
        return self._share(request, self._config.blocks_for(len(request.params.prompt)))

    def fork_to_receive(self, request: WorkerRequest, num_tokens: int) -> list[int]:
        shared_blocks = self._share(request, len(request.params.prompt) // self._block_size)
        return shared_blocks + self.pool.allocate(self._config.blocks_for(num_tokens) - len(shared_blocks))

    def replace_tables(self, old_tables: list[BlockTable], new_tables: list[BlockTable]) -> None:
        # Beams share all but their last few blocks. While the number of beams stays the same, so do the
        # reference counts of the blocks that all of them share, and those can be skipped.
        first_table = old_tables[0]
        num_common = len(first_table) if len(old_tables) == len(new_tables) else 0
        while num_common and any(
            table[num_common - 1] != first_table[num_common - 1] for table in old_tables
        ):
            num_common -= 1
        for table in new_tables:
            self.pool.acquire(table[num_common:])
        for table in old_tables:
            self.pool.release(table[num_common:])

    def can_extend(self, request: WorkerRequest, sequence: Sequence, stop: int) -> bool:
        return self._num_blocks_to_extend(request, sequence, stop) <= self.pool.num_free

    def extend(self, request: WorkerRequest, sequence: Sequence, stop: int) -> None:
        block_table = sequence.block_tables[self._index]
        if request.num_seqs > 1 and self._writes_to_shared_block(sequence):
            column = sequence.num_computed_tokens // self._block_size
            source = block_table[column]
            (target,) = self.pool.allocate(1)
            block_table[column] = target
            self.pool.release([source])  # another sequence of this request keeps it alive for the copy
            self._pending_copies[sequence] = source, target
        if num_missing := self._num_missing_blocks(sequence, stop):
            block_table.extend(self.pool.allocate(num_missing))

    def start_chunk(self, request: WorkerRequest, sequence: Sequence, stop: int) -> ChunkBlocks:
        return ChunkBlocks(sequence.block_tables[self._index], self._pending_copies.pop(sequence, None))

    def finish_chunk(
        self, request: WorkerRequest, blocks: ChunkBlocks, stop: int, is_cacheable: bool
    ) -> None:
        num_cached_blocks = self._num_cached_blocks[request]
        if not is_cacheable or stop // self._block_size <= num_cached_blocks:
            return
        num_full_blocks = min(stop, request.num_cacheable_tokens) // self._block_size
        for index in range(num_cached_blocks, num_full_blocks):
            if (block := blocks.block_table[index]) != NULL_BLOCK:
                self.pool.cache_block(block, request.block_hash(index))
        self._num_cached_blocks[request] = max(num_cached_blocks, num_full_blocks)

    def free_table(self, block_table: BlockTable) -> None:
        self.pool.release(block_table)

    def free_request(self, request: WorkerRequest) -> None:
        self._num_cached_blocks.pop(request, None)

    def _num_blocks_to_extend(self, request: WorkerRequest, sequence: Sequence, stop: int) -> int:
        needs_copy = request.num_seqs > 1 and self._writes_to_shared_block(sequence)
        return self._num_missing_blocks(sequence, stop) + needs_copy

    def _lookup(self, request: WorkerRequest, max_blocks: int) -> list[int]:
        return self.pool.lookup(request.block_hashes(max_blocks))

    def _share(self, request: WorkerRequest, num_blocks: int) -> list[int]:
        blocks = request.sequences[0].block_tables[self._index][:num_blocks].tolist()
        self.pool.acquire(blocks)
        return blocks

    def _num_missing_blocks(self, sequence: Sequence, stop: int) -> int:
        num_blocks = len(sequence.block_tables[self._index])
        if stop <= num_blocks * self._block_size:
            return 0
        return self._config.blocks_for(stop) - num_blocks

    def _writes_to_shared_block(self, sequence: Sequence) -> bool:
        block_table = sequence.block_tables[self._index]
        column = sequence.num_computed_tokens // self._block_size
        block = block_table[column] if column < len(block_table) else NULL_BLOCK
        return block != NULL_BLOCK and self.pool.is_shared(block)
