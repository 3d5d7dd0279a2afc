"""What the KV cache manager asks of each cache group. There is one subclass for each kind of cache spec."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from p2pkv.scheduling.config import SchedulerConfig
from p2pkv.scheduling.kv_cache.block_pool import BlockPool
from p2pkv.scheduling.request import WorkerRequest
from p2pkv.scheduling.runner_io import BlockTable, ChunkBlocks
from p2pkv.scheduling.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Demand:
    """What a request needs in order to be admitted."""

    num_tokens: int  # its first sequence gets blocks for this many
    max_cached_tokens: int  # the longest prefix hit that it can use
    is_received: bool  # whether a transfer fills the blocks; a recurrent group then needs no snapshot
    # Room must also be left for these. Without it the request would be preempted at its next step.
    fork_lengths: list[int]  # the tokens that each of its other sequences is about to have
    num_spare_blocks: int  # one for each sequence of other requests, which may soon need a block


@dataclass(frozen=True, slots=True)
class PrefixHit:
    num_blocks: int  # the prefix from which every group can resume
    num_known_blocks: int  # the longest prefix that any group has, which may be longer


class GroupManager(ABC):
    """Owns one cache group's pools, and each sequence's block table for that group."""

    pool: BlockPool  # the blocks that block tables name
    cache: BlockPool  # the blocks that the prefix cache names on the device; it may be the same pool
    max_blocks_to_resume: int  # no prefix takes more cached blocks than this

    def __init__(self, config: SchedulerConfig, index: int) -> None:
        self._config = config
        self._spec = config.cache_groups[index].spec
        self._block_size = config.block_size
        self._index = index  # of this group's table in a sequence's `block_tables`
        self.host = BlockPool(config.num_host_blocks[index] if config.num_host_blocks else 0)

    @abstractmethod
    def usage(self) -> dict[str, int]:
        """This group's figures, by their names in `WorkerStats`. Any thread may ask."""

    # Prefixes, in any tier and on any worker. Their lengths are in blocks. If they are for a peer whose
    # blocks are larger, `multiple_of` says by how much.

    def blocks_to_resume(self, num_blocks: int, multiple_of: int = 1) -> range:
        """The indexes of the cached blocks that it takes to resume from a prefix of this length."""
        block_size = self._block_size
        first_token = self._spec.first_token_needed(num_blocks * block_size, multiple_of * block_size)
        return range(first_token // block_size, num_blocks)

    @abstractmethod
    def longest_prefix(
        self, is_held: Callable[[int], bool], start: int, max_blocks: int, multiple_of: int = 1
    ) -> int:
        """The longest prefix that the held blocks can resume, given that one of `start` blocks can be."""

    def longest_local_prefix(
        self, hashes: list[bytes], start: int, max_blocks: int, multiple_of: int = 1
    ) -> int:
        """`longest_prefix`, for the blocks that are on the device or on the host."""

        def is_held(index: int) -> bool:
            return hashes[index] in self.cache or hashes[index] in self.host

        return self.longest_prefix(is_held, start, max_blocks, multiple_of)

    def blocks_worth_keeping(self, request: WorkerRequest) -> Iterable[int]:
        """The indexes of the request's blocks that belong in the host tier, if they are cached."""
        return range(len(request.known_block_hashes()))

    def _branch_blocks(self, request: WorkerRequest, hit: PrefixHit) -> list[int]:
        """The lengths of the prefixes that later prompts are likely to share with this one.

        The proxy names some for a chat. And where this prompt parts from an earlier one, later ones may too.
        """
        last_token = len(request.params.prompt) - 1  # it is always computed, for its logits
        points = [min(point, last_token) for point in request.params.branch_points or []]
        # Any worker may want to pull them, whatever the size of its blocks.
        named = [(point - point % request.fleet_block_size) // self._block_size for point in points]
        return sorted({*named, hit.num_blocks, hit.num_known_blocks} - {0})

    # Admission.

    def longest_hit(self, request: WorkerRequest, demand: Demand, max_blocks: int) -> int:
        """The longest prefix of at most `max_blocks` blocks that this group can resume on the device."""
        is_cached = self.cache.contains_each(request.block_hashes(max_blocks))
        return self.longest_prefix(is_cached.__getitem__, 0, max_blocks)

    @abstractmethod
    def can_admit(self, request: WorkerRequest, demand: Demand, hit: PrefixHit) -> bool: ...

    @abstractmethod
    def admit(self, request: WorkerRequest, demand: Demand, hit: PrefixHit) -> list[int]:
        """Returns the block table of the request's first sequence."""

    # Forks. Each returns a block table for the new sequence.

    @abstractmethod
    def fork_prompt(self, request: WorkerRequest) -> list[int]:
        """Share the first sequence's prompt, which has been computed or received."""

    @abstractmethod
    def fork_to_receive(self, request: WorkerRequest, num_tokens: int) -> list[int]:
        """Share the prompt's full blocks, and allocate the rest for a transfer to fill."""

    @abstractmethod
    def replace_tables(self, old_tables: list[BlockTable], new_tables: list[BlockTable]) -> None:
        """Move the references from a search's old beams to its new ones, which copy old tables."""

    # Steps.

    def max_chunk_stop(self, request: WorkerRequest, sequence: Sequence, stop: int) -> int:
        """Where a chunk that could run to `stop` must end."""
        return stop

    @abstractmethod
    def can_extend(self, request: WorkerRequest, sequence: Sequence, stop: int) -> bool: ...

    @abstractmethod
    def extend(self, request: WorkerRequest, sequence: Sequence, stop: int) -> None:
        """Give a sequence blocks of its own for its tokens up to `stop`."""

    @abstractmethod
    def start_chunk(self, request: WorkerRequest, sequence: Sequence, stop: int) -> ChunkBlocks:
        """What the runner needs for a chunk that ends at `stop`. The step's blocks are all allocated."""

    @abstractmethod
    def finish_chunk(
        self, request: WorkerRequest, blocks: ChunkBlocks, stop: int, is_cacheable: bool
    ) -> None:
        """A chunk has been read back. If it `is_cacheable`, enter what it completed into the prefix cache."""

    # Transfers.

    def table_to_transfer(self, block_table: BlockTable, stop: int) -> BlockTable:
        """A copy of the table, with the blocks that a transfer of the tokens before `stop` must pin."""
        return block_table[:]

    # Freeing.

    @abstractmethod
    def free_table(self, block_table: BlockTable) -> None: ...

    @abstractmethod
    def free_request(self, request: WorkerRequest) -> None:
        """Forget a request, after `free_table` for each of its sequences. It may never have been admitted."""
