"""The blocks of sliding-window layers, which hold KV only for a sequence's latest tokens.

A block table has an entry for every position, as with full attention. But the blocks that have left the
window are freed, and those in the middle of a long prompt are allocated only chunk by chunk. An entry
without a block is null.
"""

from collections.abc import Callable
from dataclasses import dataclass

from p2pkv.protocol.cache_specs import SlidingWindowSpec
from p2pkv.scheduling.config import WINDOW_SLACK_BLOCKS, SchedulerConfig
from p2pkv.scheduling.kv_cache.block_pool import NULL_BLOCK
from p2pkv.scheduling.kv_cache.full_attention import FullAttentionManager
from p2pkv.scheduling.kv_cache.group import Demand, PrefixHit
from p2pkv.scheduling.request import WorkerRequest
from p2pkv.scheduling.runner_io import BlockTable, ChunkBlocks, new_block_table
from p2pkv.scheduling.sequence import Sequence


@dataclass(frozen=True, slots=True)
class _Promise:
    """Free blocks that admission leaves for a request, until it has computed its way to its last window."""

    num_blocks: int
    stop: int  # where that window's blocks begin


class SlidingWindowManager(FullAttentionManager):
    """A prefix can be resumed if the whole window before its end is cached.

    Every full block is cached. Those in a window that a later prompt is likely to need age out as usual, and
    the others are the first to be evicted. So one long prompt cannot flush the windows of all the others.

    A request gets its last window when it is admitted, so its transfer knows every block from the start.
    """

    def __init__(self, config: SchedulerConfig, index: int) -> None:
        super().__init__(config, index)
        assert isinstance(self._spec, SlidingWindowSpec)
        self.max_blocks_to_resume = config.blocks_per_window
        self._promises: dict[WorkerRequest, _Promise] = {}
        self._valued_windows: dict[WorkerRequest, list[range]] = {}  # as ranges of block indexes

    def usage(self) -> dict[str, int]:
        return {"window_blocks_in_use": self.pool.num_in_use}

    def longest_prefix(
        self, is_held: Callable[[int], bool], start: int, max_blocks: int, multiple_of: int = 1
    ) -> int:
        num_blocks = max_blocks
        while num_blocks > start:
            first = max(start, self.blocks_to_resume(num_blocks, multiple_of).start)
            gap = next((index for index in reversed(range(first, num_blocks)) if not is_held(index)), None)
            if gap is None:
                return num_blocks
            num_blocks = gap
        return min(start, max_blocks)

    def blocks_worth_keeping(self, request: WorkerRequest) -> list[int]:
        if request not in self._valued_windows:
            return []
        latest = self._window_with_slack(self._num_cached_blocks[request] * self._block_size)
        indexes = {index for window in (*self._valued_windows[request], latest) for index in window}
        return sorted(indexes.intersection(range(len(request.known_block_hashes()))))

    # Admission.

    def longest_hit(self, request: WorkerRequest, demand: Demand, max_blocks: int) -> int:
        if not demand.is_received:
            return super().longest_hit(request, demand, max_blocks)
        # Whatever lies before the window that is about to arrive need not be cached.
        first = self._first_block_of_last_window(demand)
        return min(first + len(self.pool.lookup(request.block_hashes(max_blocks)[first:])), max_blocks)

    def can_admit(self, request: WorkerRequest, demand: Demand, hit: PrefixHit) -> bool:
        """A prefill worker's requests cannot be preempted, so each must be sure to reach its last window."""
        if demand.is_received and not self._has_all_that_forks_share(request, demand):
            return False
        first_new = max(hit.num_blocks, self._first_block_of_last_window(demand))
        num_needed = self._config.blocks_for(demand.num_tokens) - first_new
        num_needed += self.pool.count_free(self._hit_blocks(request, demand, hit))
        num_needed += self._promise(demand, hit).num_blocks
        for length in demand.fork_lengths:
            num_own_blocks = self._config.blocks_for_fork(len(request.params.prompt), length)
            num_needed += min(num_own_blocks, self._config.blocks_per_window)
        num_promised = sum(promise.num_blocks for promise in self._promises.values())
        return num_needed + num_promised + demand.num_spare_blocks <= self.pool.num_free

    def admit(self, request: WorkerRequest, demand: Demand, hit: PrefixHit) -> list[int]:
        hit_blocks = self._hit_blocks(request, demand, hit)
        self.pool.acquire(hit_blocks)
        first_new = max(hit.num_blocks, self._first_block_of_last_window(demand))
        block_table = [NULL_BLOCK] * (hit.num_blocks - len(hit_blocks)) + hit_blocks
        block_table += [NULL_BLOCK] * (first_new - hit.num_blocks)
        block_table += self.pool.allocate(self._config.blocks_for(demand.num_tokens) - first_new)

        promise = self._promise(demand, hit)
        if promise.num_blocks:
            self._promises[request] = promise
        self._num_cached_blocks[request] = hit.num_blocks
        if demand.is_received:  # a block that arrives only in part must not be cached
            first_token = self._spec.first_token_needed(demand.num_tokens - 1)
            self._num_cached_blocks[request] = max(hit.num_blocks, self._config.blocks_for(first_token))
        at_branches = [self.blocks_to_resume(num_blocks) for num_blocks in self._branch_blocks(request, hit)]
        self.cache.touch(request.block_hash(index) for window in at_branches for index in window)
        # The whole prompt may also come again, or be continued.
        self._valued_windows[request] = [*at_branches, self._window_with_slack(len(request.params.prompt))]
        return block_table

    def fork_to_receive(self, request: WorkerRequest, num_tokens: int) -> list[int]:
        first = self._first_block_needed(num_tokens - 1)
        num_shared = len(request.params.prompt) // self._block_size
        shared_blocks = request.sequences[0].block_tables[self._index][first:num_shared].tolist()
        self.pool.acquire(shared_blocks)
        own_blocks = self.pool.allocate(self._config.blocks_for(num_tokens) - max(first, num_shared))
        return [NULL_BLOCK] * first + shared_blocks + own_blocks

    # Steps.

    def extend(self, request: WorkerRequest, sequence: Sequence, stop: int) -> None:
        block_table = sequence.block_tables[self._index]
        for index in self._null_entries(sequence, stop):
            (block_table[index],) = self.pool.allocate(1)
        super().extend(request, sequence, stop)
        if request in self._promises and stop >= self._promises[request].stop:
            del self._promises[request]

    def finish_chunk(
        self, request: WorkerRequest, blocks: ChunkBlocks, stop: int, is_cacheable: bool
    ) -> None:
        """Only now may the window move on. A later step that is already launched starts at `stop`."""
        super().finish_chunk(request, blocks, stop, is_cacheable)
        block_table = blocks.block_table
        for index in reversed(range(self._window_with_slack(stop).start)):
            if block_table[index] == NULL_BLOCK:
                break
            is_valued = any(index in window for window in self._valued_windows[request])
            self.pool.release([block_table[index]], evict_first=not is_valued)
            block_table[index] = NULL_BLOCK

    def table_to_transfer(self, block_table: BlockTable, stop: int) -> BlockTable:
        first = self._first_block_needed(stop)
        return new_block_table([NULL_BLOCK]) * first + block_table[first:]

    def free_request(self, request: WorkerRequest) -> None:
        super().free_request(request)
        self._promises.pop(request, None)
        self._valued_windows.pop(request, None)

    def _num_blocks_to_extend(self, request: WorkerRequest, sequence: Sequence, stop: int) -> int:
        return super()._num_blocks_to_extend(request, sequence, stop) + len(
            self._null_entries(sequence, stop)
        )

    def _null_entries(self, sequence: Sequence, stop: int) -> list[int]:
        """Those that a chunk would write to."""
        block_table = sequence.block_tables[self._index]
        first = sequence.num_computed_tokens // self._block_size
        indexes = range(first, min(len(block_table), self._config.blocks_for(stop)))
        return [index for index in indexes if block_table[index] == NULL_BLOCK]

    def _first_block_needed(self, num_tokens: int) -> int:
        return self._spec.first_token_needed(num_tokens) // self._block_size

    def _window_with_slack(self, num_tokens: int) -> range:
        """The full blocks that resume these tokens, even if the last few turn out to differ."""
        num_blocks = num_tokens // self._block_size
        return range(self.blocks_to_resume(max(0, num_blocks - WINDOW_SLACK_BLOCKS)).start, num_blocks)

    def _first_block_of_last_window(self, demand: Demand) -> int:
        """A receiver's demand includes the row of its next token, which is not sent."""
        return self._first_block_needed(demand.num_tokens - 1 if demand.is_received else demand.num_tokens)

    def _hit_blocks(self, request: WorkerRequest, demand: Demand, hit: PrefixHit) -> list[int]:
        first = self.blocks_to_resume(hit.num_blocks).start
        if demand.is_received:
            first = self._first_block_of_last_window(demand)
        return self.pool.lookup(request.block_hashes(hit.num_blocks)[first:])

    def _promise(self, demand: Demand, hit: PrefixHit) -> _Promise:
        first = self._first_block_of_last_window(demand)
        num_between = 0 if demand.is_received else max(0, first - hit.num_blocks)
        return _Promise(min(num_between, self._config.window_blocks_to_prefill), first * self._block_size)

    def _has_all_that_forks_share(self, request: WorkerRequest, demand: Demand) -> bool:
        """A migrating sample that lags behind the first may need prompt tokens that the first has dropped."""
        num_shared_tokens = len(request.params.prompt) // self._block_size * self._block_size
        first_held = min(num_shared_tokens, self._spec.first_token_needed(demand.num_tokens - 1))
        return not request.is_migrating_in or all(
            self._spec.first_token_needed(length - 1) >= first_held for length in demand.fork_lengths
        )
