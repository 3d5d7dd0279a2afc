"""Serves peers' pulls from the prefix cache, on the device and on the host.

That takes no request, no sequence slot and no free block. So two full workers can pull from each other.
"""

from functools import partial

from p2pkv.protocol.prefixes import PullRequest, Tier, TokenRun
from p2pkv.scheduling.config import SchedulerConfig
from p2pkv.scheduling.kv_cache.manager import KVCacheManager
from p2pkv.scheduling.reuse.commands import HeldRun, ServePrefix
from p2pkv.scheduling.reuse.transfers import Outcome, PrefixTransfer, PrefixTransfers

MAX_SERVED_PULLS = 64  # at once; any further one is answered as a miss
# The puller decides when a pull is late, and it looks only between its steps. So the source waits longer.
PIN_TIMEOUTS = 2


class PrefixServer:
    """Owns no state, since each pull that it serves is a transfer. Only the step loop may call it."""

    def __init__(self, config: SchedulerConfig, kv_cache: KVCacheManager, transfers: PrefixTransfers) -> None:
        self._config = config
        self._kv_cache = kv_cache
        self._transfers = transfers

    def serve(self, peer: str, request: PullRequest) -> None:
        if request.transfer_id in self._transfers:
            return
        transfer = PrefixTransfer("serve", peer=peer, timeout_s=PIN_TIMEOUTS * request.timeout_s)
        stop = 0
        runs = []
        if self._can_serve(request):
            # The puller has the blocks before its first hash, so their names are never looked up.
            hashes = [b""] * request.first_block + request.hashes
            block_size = self._config.block_size
            starts = [start // block_size for start in request.starts]
            multiple_of = max(1, request.block_size // block_size)
            stop = self._kv_cache.longest_local_prefix(hashes, starts, multiple_of) * block_size
            for index, start in enumerate(request.starts):
                first_needed = self._config.cache_groups[index].spec.first_token_needed(
                    stop, request.block_size
                )
                if max(start, first_needed) < stop:
                    runs += self._pin_runs(transfer, hashes, TokenRun(index, max(start, first_needed), stop))
        command = ServePrefix(request.transfer_id, peer, stop, runs)
        self._transfers.begin(transfer, command, partial(self._on_served, request, stop))

    def yield_blocks(self) -> bool:
        """Cancel the pulls that keep device blocks from being free. Returns whether there were any.

        They all go at once. If their peer is frozen, a stream would otherwise wait for each in turn.
        """
        device_pools = [group.pool for group in self._kv_cache.groups]
        holders = [
            transfer
            for transfer in self._transfers.of_kind("serve")
            if transfer.cancelled_at is None
            and any(
                pool in device_pools and any(map(pool.is_only_pinned, blocks))
                for pool, blocks in transfer.pins
            )
        ]
        for transfer in holders:
            self._transfers.cancel(transfer, "the source needs its blocks")
        return bool(holders)

    def _can_serve(self, request: PullRequest) -> bool:
        return (
            len(request.starts) == len(self._kv_cache.groups)
            and request.first_block * self._config.block_size <= self._config.max_model_len
            and len(self._transfers.of_kind("serve")) < MAX_SERVED_PULLS
        )

    def _pin_runs(self, transfer: PrefixTransfer, hashes: list[bytes], wanted: TokenRun) -> list[HeldRun]:
        """Split one group's tokens by tier. A run goes on while its tier has the blocks, so there are few."""
        group = self._kv_cache.groups[wanted.group]
        block_size = self._config.block_size
        index = wanted.start // block_size
        stop_index = wanted.stop // block_size
        start = wanted.start
        runs = []
        while index < stop_index:
            tier: Tier = "device" if hashes[index] in group.cache else "host"
            pool = group.cache if tier == "device" else group.host
            blocks = pool.lookup(hashes[index:stop_index])
            transfer.pin(pool, blocks)
            index += len(blocks)
            runs.append(HeldRun(TokenRun(wanted.group, start, index * block_size), tier, blocks))
            start = index * block_size
        return runs

    def _on_served(self, request: PullRequest, stop: int, transfer: PrefixTransfer, outcome: Outcome) -> None:
        if request.gives_up_host_copy and not outcome.error:
            transfer.unpin_all()  # only a free block has a place in the order of eviction
            num_sent = max(0, stop // self._config.block_size - request.first_block)
            for group in self._kv_cache.groups:
                group.host.evict_first(request.hashes[:num_sent])
