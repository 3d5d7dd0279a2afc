"""The state slots of recurrent layers, and the snapshots that make prefix hits possible for them.

KV can be cut back to any token. A recurrent state cannot, because it stands for exactly the tokens that it
has taken in. So a prefix hit needs a snapshot from the very end of the hit, and a sequence can only be
forked at the position where it stands.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from p2pkv.scheduling.config import SchedulerConfig
from p2pkv.scheduling.kv_cache.block_pool import BlockPool
from p2pkv.scheduling.kv_cache.group import Demand, GroupManager, PrefixHit
from p2pkv.scheduling.request import WorkerRequest
from p2pkv.scheduling.runner_io import BlockTable, ChunkBlocks
from p2pkv.scheduling.sequence import Sequence

# The share of all snapshots that the ends of one prompt's chunks may take from other prompts.
MAX_CHUNK_SHARE = 1 / 8


@dataclass(slots=True)
class _RequestSlots:
    slots: list[int]
    initial_snapshot: int | None = None  # the hit that its first chunk starts from
    snapshot_positions: list[int] = field(default_factory=list)  # where in the prompt a chunk should end
    valued_blocks: set[int] = field(default_factory=set)  # the lengths of its prefixes that are worth keeping
    chunk_blocks: list[int] = field(default_factory=list)  # of those, the ones where a chunk merely ended
    answer_snapshot: bytes | None = None  # the hash of the latest one that it has taken after its prompt


class RecurrentStateManager(GroupManager):
    """A sequence's block table has one entry, its state slot.

    A request gets a slot for each of its sequences when it is admitted, so no fork ever waits for one.
    Forks share a slot until one of them is scheduled, and that one then gets a copy.
    """

    def __init__(self, config: SchedulerConfig, index: int) -> None:
        super().__init__(config, index)
        self.pool = BlockPool(config.num_state_slots)
        # The cached blocks are the snapshots. On the device, they follow the slots in one tensor.
        self.cache = BlockPool(config.num_state_snapshots, first_block=config.num_state_slots)
        self.max_blocks_to_resume = 1
        self._requests: dict[WorkerRequest, _RequestSlots] = {}

    def usage(self) -> dict[str, int]:
        return {"state_slots_in_use": self.pool.num_in_use + self.cache.num_in_use}

    def longest_prefix(
        self, is_held: Callable[[int], bool], start: int, max_blocks: int, multiple_of: int = 1
    ) -> int:
        for num_blocks in range(max_blocks, start, -1):
            if is_held(num_blocks - 1):
                return num_blocks
        return min(start, max_blocks)

    def blocks_worth_keeping(self, request: WorkerRequest) -> list[int]:
        """The snapshots of a conversation's earlier turns are left to age, unless they are at a branch."""
        record = self._requests.get(request)
        num_known = len(request.known_block_hashes())
        return [each - 1 for each in sorted(record.valued_blocks) if each <= num_known] if record else []

    def longest_hit(self, request: WorkerRequest, demand: Demand, max_blocks: int) -> int:
        if demand.is_received:
            return max_blocks  # the transfer brings the whole state, so no snapshot is needed
        return super().longest_hit(request, demand, max_blocks)

    def can_admit(self, request: WorkerRequest, demand: Demand, hit: PrefixHit) -> bool:
        return _num_slots_needed(request) <= self.pool.num_free

    def admit(self, request: WorkerRequest, demand: Demand, hit: PrefixHit) -> list[int]:
        record = _RequestSlots(self.pool.allocate(_num_slots_needed(request)))
        self._requests[request] = record
        if not demand.is_received:
            branches = self._branch_blocks(request, hit)
            # A long run of tool calls must not push out the snapshot from before it.
            self.cache.touch(request.block_hash(num_blocks - 1) for num_blocks in branches)
            # The whole prompt may also come again, or be continued. Its last token is always computed.
            lengths = [*branches, (len(request.params.prompt) - 1) // self._block_size]
            record.snapshot_positions = [num_blocks * self._block_size for num_blocks in lengths]
            record.valued_blocks = set(lengths) - {0}
            if hit.num_blocks:
                snapshot = self.cache[request.block_hash(hit.num_blocks - 1)]
                self.cache.acquire([snapshot])  # until the first chunk has been read back
                record.initial_snapshot = snapshot
        return [record.slots[0]]

    def fork_prompt(self, request: WorkerRequest) -> list[int]:
        return request.sequences[0].block_tables[self._index].tolist()

    def fork_to_receive(self, request: WorkerRequest, num_tokens: int) -> list[int]:
        return [self._unused_slot(request)]

    def replace_tables(self, old_tables: list[BlockTable], new_tables: list[BlockTable]) -> None:
        """The request holds the slots, so it does not matter which of its beams use them."""

    def max_chunk_stop(self, request: WorkerRequest, sequence: Sequence, stop: int) -> int:
        start = sequence.num_computed_tokens
        num_prompt_tokens = len(sequence.prompt)
        if start >= num_prompt_tokens or not self.cache.num_blocks:
            return stop
        for position in self._requests[request].snapshot_positions:
            if position > start:
                stop = min(stop, position)
        # A snapshot can only be taken at a block boundary, so a chunk inside the prompt ends at one.
        boundary = stop - stop % self._block_size
        if stop < num_prompt_tokens and boundary > start:
            return boundary
        return stop

    def can_extend(self, request: WorkerRequest, sequence: Sequence, stop: int) -> bool:
        return True

    def extend(self, request: WorkerRequest, sequence: Sequence, stop: int) -> None:
        """A state does not grow."""

    def start_chunk(self, request: WorkerRequest, sequence: Sequence, stop: int) -> ChunkBlocks:
        record = self._requests[request]
        block_table = sequence.block_tables[self._index]
        source = record.initial_snapshot
        record.initial_snapshot = None
        if request.num_seqs > 1 and self._slots_in_tables(request).count(block_table[0]) > 1:
            source = block_table[0]
            block_table[0] = self._unused_slot(request)
        (slot,) = block_table

        blocks = ChunkBlocks(block_table[:])
        if source is not None:
            blocks.copy_before = source, slot
        if self._wants_snapshot(request, stop):
            (snapshot,) = self.cache.allocate(1)
            blocks.copy_after = slot, snapshot
        return blocks

    def finish_chunk(
        self, request: WorkerRequest, blocks: ChunkBlocks, stop: int, is_cacheable: bool
    ) -> None:
        if blocks.copy_before:
            source, _ = blocks.copy_before
            if source not in self._requests[request].slots:
                self.cache.release([source])
        if blocks.copy_after:
            _, snapshot = blocks.copy_after
            if is_cacheable:
                self._cache_snapshot(request, snapshot, stop)
            self.cache.release([snapshot])

    def free_table(self, block_table: BlockTable) -> None:
        """The request holds the slots, until `free_request`."""

    def free_request(self, request: WorkerRequest) -> None:
        if record := self._requests.pop(request, None):
            self.pool.release(record.slots)

    def _slots_in_tables(self, request: WorkerRequest) -> list[int]:
        return [
            sequence.block_tables[self._index][0] for sequence in request.sequences if sequence.block_tables
        ]

    def _unused_slot(self, request: WorkerRequest) -> int:
        return min(set(self._requests[request].slots).difference(self._slots_in_tables(request)))

    def _wants_snapshot(self, request: WorkerRequest, position: int) -> bool:
        if position % self._block_size or not self.cache.num_free:
            return False
        if position <= len(request.params.prompt):
            return request.block_hash(position // self._block_size - 1) not in self.cache
        # The next turn of a conversation continues the answer. Any boundary may turn out to be its last.
        return position <= request.num_cacheable_tokens and not position % request.fleet_block_size

    def _cache_snapshot(self, request: WorkerRequest, snapshot: int, position: int) -> None:
        """A long prompt or answer takes many snapshots, which must not push out those at branches."""
        num_blocks = position // self._block_size
        block_hash = request.block_hash(num_blocks - 1)
        is_new = self.cache.cache_block(snapshot, block_hash)
        record = self._requests[request]
        record.valued_blocks.add(num_blocks)
        if position > len(request.params.prompt):
            if record.answer_snapshot:
                self.cache.drop([record.answer_snapshot])
            record.answer_snapshot = block_hash if is_new else None
        elif is_new and position < len(request.params.prompt) and position not in record.snapshot_positions:
            record.chunk_blocks.append(num_blocks)
            if len(record.chunk_blocks) > math.ceil(MAX_CHUNK_SHARE * self.cache.num_blocks):
                earliest = record.chunk_blocks.pop(0)
                self.cache.evict_first([request.block_hash(earliest - 1)])
                record.valued_blocks.discard(earliest)


def _num_slots_needed(request: WorkerRequest) -> int:
    """A prefill worker never forks, because all samples take their first token from the same logits."""
    return 1 if request.decode_worker else request.num_seqs
