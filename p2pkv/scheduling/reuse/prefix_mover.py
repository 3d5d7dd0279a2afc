"""Puts the parts of this package together, and gives them the time."""

from p2pkv.scheduling.config import SchedulerConfig
from p2pkv.scheduling.kv_cache.manager import KVCacheManager
from p2pkv.scheduling.request import WorkerRequest
from p2pkv.scheduling.reuse.fetcher import PrefixFetcher
from p2pkv.scheduling.reuse.host_tier import HostTier
from p2pkv.scheduling.reuse.server import PrefixServer
from p2pkv.scheduling.reuse.transfers import PrefixTransfers
from p2pkv.scheduling.stats import Counters


class PrefixMover:
    """Owns the host tier, the fetcher and the server, and their transfers. Only the step loop may call it."""

    def __init__(self, config: SchedulerConfig, kv_cache: KVCacheManager, counters: Counters) -> None:
        self._block_size = config.block_size
        self._kv_cache = kv_cache
        self.transfers = PrefixTransfers()
        self._host_tier = HostTier(kv_cache, self.transfers, counters)
        self.fetcher = PrefixFetcher(config, kv_cache, self.transfers, self._host_tier, counters)
        self.server = PrefixServer(config, kv_cache, self.transfers)

    def set_time(self, now: float) -> None:
        """New deadlines count from this time."""
        self.transfers.now = now

    def expire(self) -> None:
        for transfer in self.transfers.overdue():
            if transfer.kind == "pull":
                self.fetcher.on_late(transfer)
            else:
                self.transfers.cancel(transfer, "the source's pins have expired")

    def drop(self, hashes: list[bytes] | None) -> None:
        """Take these blocks out of every tier, or with None, all blocks. That includes any on their way."""
        self._kv_cache.drop(hashes)
        self.transfers.on_dropped(hashes)

    def write_back(self, request: WorkerRequest, is_preempted: bool = False) -> None:
        """Keep a request's cached blocks in the host tier.

        If another worker's tier keeps the prompt, only the answer is kept here. A preempted request is kept
        whole, because it is about to need its blocks on this worker.
        """
        if not self._host_tier.exists:
            return
        first_block = 0
        if not (request.reuse.offloads_prompt or is_preempted):
            # The other tier's blocks may be larger, and so end earlier.
            prompt_len = len(request.params.prompt)
            first_block = (prompt_len - prompt_len % request.fleet_block_size) // self._block_size
        hashes = request.known_block_hashes()
        hashes_by_group = [
            [hashes[index] for index in group.blocks_worth_keeping(request) if index >= first_block]
            for group in self._kv_cache.groups
        ]
        self._host_tier.write_back(hashes_by_group)

    def yield_blocks(self) -> bool:
        """A running stream needs a block. Returns whether any are on their way, so that it should wait."""
        return self.transfers.will_unpin_soon() or self.server.yield_blocks() or self.fetcher.yield_blocks()
