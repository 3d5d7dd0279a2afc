"""Copies of cached blocks to the host tier, and back.

The tier is write-through. A block is copied while it is still in the device's prefix cache, so evicting it
there takes no copy and no wait.
"""

import itertools
from collections.abc import Callable
from functools import partial

from p2pkv.scheduling.kv_cache.manager import KVCacheManager
from p2pkv.scheduling.reuse.commands import BlockPairs, CopyBlocks
from p2pkv.scheduling.reuse.transfers import Outcome, PrefixTransfer, PrefixTransfers
from p2pkv.scheduling.stats import Counters

BlocksByHash = dict[bytes, int]


class HostTier:
    """Owns the set of blocks that are on their way to the host. Only the step loop may call it.

    This is rank 0's bookkeeping for all ranks, so they always hold and evict the same blocks. A copy that
    fails on one rank counts on none.
    """

    def __init__(self, kv_cache: KVCacheManager, transfers: PrefixTransfers, counters: Counters) -> None:
        self._groups = kv_cache.groups
        self._transfers = transfers
        self._counters = counters
        self._copy_numbers = itertools.count()
        self._being_written: list[BlocksByHash] = [{} for _ in self._groups]
        self.exists = any(group.host.num_blocks for group in self._groups)

    def write_back(self, hashes_by_group: list[list[bytes]]) -> None:
        """Keep those of a sequence's blocks that are cached on the device, as far as there is room."""
        transfer = PrefixTransfer("write-back")
        new_blocks: list[BlocksByHash] = []
        pairs = []
        for group, hashes, being_written in zip(
            self._groups, hashes_by_group, self._being_written, strict=True
        ):
            # The copy pins the whole sequence in both tiers. Then the new blocks cannot evict its start, and
            # releasing all of them together puts it in the right order for eviction.
            kept = {each: group.host[each] for each in hashes if each in group.host}
            kept_blocks = list(kept.values())
            group.host.acquire(kept_blocks)
            on_device = {each: group.cache[each] for each in hashes if each in group.cache}
            missing = [each for each in on_device if each not in kept and each not in being_written]
            del missing[group.host.num_free :]
            host_blocks = sorted(group.host.allocate(len(missing)))  # neighbours can share a DMA
            new = dict(zip(missing, host_blocks, strict=True))
            being_written |= new
            held = [kept.get(each, being_written.get(each)) for each in hashes]
            transfer.pin(group.host, [block for block in held if block is not None])
            group.host.release(kept_blocks + host_blocks)
            transfer.pin(group.cache, list(on_device.values()))
            new_blocks.append(new)
            pairs.append(BlockPairs([on_device[each] for each in missing], host_blocks))
        transfer.brings = [block_hash for blocks in new_blocks for block_hash in blocks]
        if not transfer.brings:
            transfer.unpin_all()
            return
        command = CopyBlocks(self._new_id(), "host", pairs)
        self._transfers.begin(transfer, command, partial(self._on_written, new_blocks))

    def load(
        self, targets: list[BlocksByHash], on_ended: Callable[[PrefixTransfer, bool], None]
    ) -> PrefixTransfer:
        """Fill these device blocks of each group, and cache them. `on_ended` hears whether that worked."""

        def on_loaded(transfer: PrefixTransfer, outcome: Outcome) -> None:
            is_loaded = not (outcome.error or transfer.is_void)
            self._counters.host_copies_failed += bool(outcome.error)
            for group, blocks in zip(self._groups, targets, strict=True):
                if outcome.error:
                    group.host.drop(blocks)  # or the request would try the same copy again
                elif is_loaded:
                    for block_hash, block in blocks.items():
                        group.cache.cache_block(block, block_hash)
            on_ended(transfer, is_loaded)

        transfer = PrefixTransfer("load", brings=[block_hash for blocks in targets for block_hash in blocks])
        pairs = []
        for group, blocks in zip(self._groups, targets, strict=True):
            pair = BlockPairs(list(blocks.values()), [group.host[block_hash] for block_hash in blocks])
            transfer.pin(group.cache, pair.device_blocks)
            transfer.pin(group.host, pair.host_blocks)
            pairs.append(pair)
        self._transfers.begin(transfer, CopyBlocks(self._new_id(), "device", pairs), on_loaded)
        return transfer

    def _on_written(self, new_blocks: list[BlocksByHash], transfer: PrefixTransfer, outcome: Outcome) -> None:
        self._counters.host_copies_failed += bool(outcome.error)
        is_written = not (outcome.error or transfer.is_void)
        for group, being_written, blocks in zip(self._groups, self._being_written, new_blocks, strict=True):
            for block_hash, block in blocks.items():
                del being_written[block_hash]
                if is_written:
                    group.host.cache_block(block, block_hash)

    def _new_id(self) -> str:
        return f"host copy {next(self._copy_numbers)}"
