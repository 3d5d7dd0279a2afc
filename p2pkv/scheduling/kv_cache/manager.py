"""The one owner of a worker's blocks. It loops over the cache groups, and never asks which kind one is."""

from collections.abc import Callable, Collection
from functools import partial

from p2pkv.protocol.cache_specs import CacheKind
from p2pkv.protocol.prefixes import CacheUpdate, Tier
from p2pkv.scheduling.config import SchedulerConfig
from p2pkv.scheduling.kv_cache.block_pool import BlockPool
from p2pkv.scheduling.kv_cache.full_attention import FullAttentionManager
from p2pkv.scheduling.kv_cache.group import Demand, GroupManager, PrefixHit
from p2pkv.scheduling.kv_cache.recurrent import RecurrentStateManager
from p2pkv.scheduling.kv_cache.sliding_window import SlidingWindowManager
from p2pkv.scheduling.request import WorkerRequest
from p2pkv.scheduling.runner_io import BlockTable, Chunk, ChunkBlocks, new_block_table
from p2pkv.scheduling.sequence import Sequence

GROUP_MANAGERS: dict[CacheKind, type[GroupManager]] = {
    "full": FullAttentionManager,
    "window": SlidingWindowManager,
    "state": RecurrentStateManager,
}


class KVCacheManager:
    """Owns allocation, reference counts, the prefix cache and every sequence's `block_tables`.

    Sequences and transfers each hold references to blocks, and a block is free once all are dropped.
    Launched steps hold none, so the scheduler frees a request only after its last step is read back.
    Only the step loop may call it, except for `usage`.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self.groups = [
            GROUP_MANAGERS[group.spec.kind](config, index) for index, group in enumerate(config.cache_groups)
        ]
        self._tiers: list[tuple[int, Tier, BlockPool]] = []
        for index, group in enumerate(self.groups):
            self._tiers += (index, "device", group.cache), (index, "host", group.host)

    def usage(self) -> dict[str, int]:
        """The pools' figures, by their names in `WorkerStats`."""
        return {name: count for group in self.groups for name, count in group.usage().items()}

    def num_free_blocks(self) -> list[int]:
        return [group.pool.num_free for group in self.groups]

    # The prefix cache as a whole.

    def has_block(self, block_hash: bytes) -> bool:
        """Whether the device has it for full attention."""
        return block_hash in self.groups[0].cache

    def take_updates(self) -> list[CacheUpdate]:
        """What has entered and left the prefix cache since the last call."""
        updates = []
        for index, tier, pool in self._tiers:
            if changes := pool.take_changes():
                stored = [block_hash for block_hash, is_cached in changes.items() if is_cached]
                evicted = [block_hash for block_hash, is_cached in changes.items() if not is_cached]
                updates.append(CacheUpdate(index, tier, stored, evicted))
        return updates

    def describe_contents(self) -> list[CacheUpdate]:
        """All that the prefix cache holds. It replaces every earlier update."""
        updates = []
        for index, tier, pool in self._tiers:
            pool.take_changes()
            updates.append(CacheUpdate(index, tier, pool.cached_hashes(), [], starts_over=True))
        return updates

    def drop(self, hashes: list[bytes] | None) -> None:
        """Take these blocks out of every tier, or with None, all blocks."""
        for _, _, pool in self._tiers:
            pool.drop(pool.cached_hashes() if hashes is None else hashes)

    def longest_local_prefix(self, hashes: list[bytes], starts: list[int], multiple_of: int = 1) -> int:
        """The most of these blocks that the device and the host can resume together, in every group.

        For each group, `starts` gives the length of a prefix that the caller has already.
        """
        lookups = [
            partial(group.longest_local_prefix, hashes, start, multiple_of=multiple_of)
            for group, start in zip(self.groups, starts, strict=True)
        ]
        return _longest_resumable_prefix(lookups, len(hashes), multiple_of)

    # Admission.

    def max_hit_blocks(self, request: WorkerRequest, demand: Demand) -> int:
        if not (self._config.enable_prefix_caching and request.reuse.enabled):
            return 0
        return min(demand.max_cached_tokens, request.num_cacheable_tokens) // self._config.block_size

    def can_admit(self, request: WorkerRequest, demand: Demand, hit: PrefixHit) -> bool:
        return all(group.can_admit(request, demand, hit) for group in self.groups)

    def admit(self, request: WorkerRequest, demand: Demand, hit: PrefixHit) -> None:
        """Give a request's first sequence its blocks. Its hit counts as computed."""
        sequence = request.sequences[0]
        sequence.block_tables = [new_block_table(group.admit(request, demand, hit)) for group in self.groups]
        sequence.num_computed_tokens = hit.num_blocks * self._config.block_size

    def find_prefix_hit(self, request: WorkerRequest, demand: Demand) -> PrefixHit:
        """What the device can resume. Full attention is asked once, since any shorter prefix suits it too."""
        first_group, *other_groups = self.groups
        num_known_blocks = first_group.longest_hit(request, demand, self.max_hit_blocks(request, demand))
        lookups = [partial(group.longest_hit, request, demand) for group in other_groups]
        return PrefixHit(_longest_resumable_prefix(lookups, num_known_blocks), num_known_blocks)

    # Forks. A fork takes over its parent's count of computed tokens along with its blocks.

    def fork_prompt(self, request: WorkerRequest) -> None:
        """Let each sequence that has no blocks share the first sequence's prompt, which is complete."""
        for sequence in request.sequences[1:]:
            if not sequence.block_tables:
                sequence.block_tables = [new_block_table(group.fork_prompt(request)) for group in self.groups]
                sequence.num_computed_tokens = len(sequence.prompt)

    def fork_to_receive(self, request: WorkerRequest, sequence: Sequence, num_tokens: int) -> int:
        """Give a migrating sequence its blocks, from the room that `admit` left for the request's forks.

        Returns how many tokens it shares with the first sequence. The transfer need not send those twice.
        """
        sequence.block_tables = [
            new_block_table(group.fork_to_receive(request, num_tokens)) for group in self.groups
        ]
        block_size = self._config.block_size
        return len(sequence.prompt) // block_size * block_size

    def fork_beams(self, old_beams: list[Sequence], new_beams: list[Sequence], parents: list[int]) -> None:
        """Let each new beam share the blocks of its parent, and free the old beams."""
        for beam, parent_index in zip(new_beams, parents, strict=True):
            parent = old_beams[parent_index]
            beam.block_tables = [table[:] for table in parent.block_tables]
            beam.num_computed_tokens = parent.num_computed_tokens
            beam.recompute_stop = parent.recompute_stop
            beam.stream_start = parent.stream_start
        for index, group in enumerate(self.groups):
            old_tables = [beam.block_tables[index] for beam in old_beams]
            new_tables = [beam.block_tables[index] for beam in new_beams]
            group.replace_tables(old_tables, new_tables)

    # Steps.

    def max_chunk_stop(self, request: WorkerRequest, sequence: Sequence, stop: int) -> int:
        """Where a chunk that could run to `stop` must end."""
        if request.has_waiting_forks:  # they need the window or the state as it is at the prompt's end
            stop = min(stop, len(sequence.prompt))
        for group in self.groups:
            stop = group.max_chunk_stop(request, sequence, stop)
        return stop

    def extend(self, request: WorkerRequest, sequence: Sequence, stop: int) -> bool:
        """Give a sequence blocks of its own for its tokens up to `stop`. Returns whether there was room."""
        for group in self.groups:
            if not group.can_extend(request, sequence, stop):
                return False
        for group in self.groups:
            group.extend(request, sequence, stop)
        return True

    def start_chunk(self, request: WorkerRequest, sequence: Sequence, stop: int) -> list[ChunkBlocks]:
        return [group.start_chunk(request, sequence, stop) for group in self.groups]

    def finish_chunk(self, request: WorkerRequest, chunk: Chunk, is_valid: bool) -> None:
        """A chunk has been read back. This is the only way for new KV into a prefix cache."""
        is_cacheable = is_valid and self._config.enable_prefix_caching and not request.has_widened_kv
        stop = chunk.stop
        for group, blocks in zip(self.groups, chunk.blocks, strict=True):
            group.finish_chunk(request, blocks, stop, is_cacheable)

    # Transfers.

    def tables_to_transfer(self, block_tables: list[BlockTable], stop: int) -> list[BlockTable]:
        """Copies for a transfer to keep, because a sequence's own tables change as it runs."""
        return [
            group.table_to_transfer(table, stop)
            for group, table in zip(self.groups, block_tables, strict=True)
        ]

    def pin(self, block_tables: list[BlockTable]) -> None:
        for group, block_table in zip(self.groups, block_tables, strict=True):
            group.pool.pin(block_table)

    def unpin(self, block_tables: list[BlockTable]) -> None:
        for group, block_table in zip(self.groups, block_tables, strict=True):
            group.pool.unpin(block_table)

    # Freeing.

    def free_sequence(self, sequence: Sequence) -> None:
        for group, block_table in zip(self.groups, sequence.block_tables, strict=False):
            group.free_table(block_table)
        sequence.block_tables = []

    def free(self, request: WorkerRequest) -> None:
        """Drop all of a request's references. Blocks that a transfer has pinned stay in use."""
        for sequence in request.sequences:
            self.free_sequence(sequence)
        for group in self.groups:
            group.free_request(request)


def _longest_resumable_prefix(
    lookups: Collection[Callable[[int], int]], max_blocks: int, multiple_of: int = 1
) -> int:
    """The longest prefix that several groups can all resume. Its length in blocks divides by `multiple_of`.

    Each lookup takes a limit, and returns the longest prefix within it that its group can resume. One round
    may not be enough, because a group that was asked earlier may have no snapshot or window at the result.
    """
    while True:
        max_blocks -= max_blocks % multiple_of
        lengths = set()
        for lookup in lookups:
            # Each answer limits the next group, which would otherwise search all of a prompt that misses.
            max_blocks = lookup(max_blocks)
            lengths.add(max_blocks)
        if len(lengths) <= 1 and max_blocks % multiple_of == 0:
            return max_blocks
