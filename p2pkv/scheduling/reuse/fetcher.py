"""Brings a waiting request's prefix into the device's prefix cache, from the host tier and from a peer.

A fetch is only ever a shortcut. However it ends, the request waits to be admitted again, and computes
whatever is still missing then.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from p2pkv.protocol.prefixes import PrefixSource, PullRequest
from p2pkv.scheduling.config import SchedulerConfig
from p2pkv.scheduling.kv_cache.group import Demand, PrefixHit
from p2pkv.scheduling.kv_cache.manager import KVCacheManager
from p2pkv.scheduling.request import WorkerRequest
from p2pkv.scheduling.reuse.commands import PullPrefix
from p2pkv.scheduling.reuse.host_tier import HostTier
from p2pkv.scheduling.reuse.plan import FetchPlan, plan_fetch, would_lengthen_hit
from p2pkv.scheduling.reuse.transfers import Outcome, PrefixTransfer, PrefixTransfers
from p2pkv.scheduling.stats import Counters

# For one admission. A request may pull the start of its prefix, load the rest, and load again what was
# evicted meanwhile. It may also wait for other requests' fetches, as many times.
MAX_FETCHES = 3


@dataclass(slots=True)
class _FetchRecord:
    """A request's fetches since it last ran."""

    source: PrefixSource | None  # None once it has been asked
    num_fetches: int = 0
    num_followed: int = 0
    origins: dict[int, Literal["host", "peer"]] = field(default_factory=dict)  # by the index of the block


@dataclass(slots=True, eq=False)
class _Fetch:
    request: WorkerRequest
    plan: FetchPlan
    blocks: list[list[int]]  # for each cache group, all that it has a reference to
    transfers: list[PrefixTransfer] = field(default_factory=list)  # those that it still waits for
    followers: list[WorkerRequest] = field(default_factory=list)  # other requests that need the same blocks
    source: PrefixSource | None = None


class PrefixFetcher:
    """Owns the fetches that are under way. Only the step loop may call it.

    A fetch holds as many blocks as its request will need, so the request has room when it comes back. It
    gives them up at once if it is ended early, except for those that a transfer still pins.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        kv_cache: KVCacheManager,
        transfers: PrefixTransfers,
        host_tier: HostTier,
        counters: Counters,
    ) -> None:
        self._config = config
        self._kv_cache = kv_cache
        self._transfers = transfers
        self._host_tier = host_tier
        self._counters = counters
        self._records: dict[WorkerRequest, _FetchRecord] = {}
        self._fetches: dict[WorkerRequest, _Fetch] = {}  # the oldest comes first
        self._num_pulls = 0
        # The requests whose fetches have ended, each with whether its pull had a bad checksum.
        self._ended: dict[WorkerRequest, bool] = {}

    def take_ended(self) -> dict[WorkerRequest, bool]:
        ended = self._ended
        self._ended = {}
        return ended

    def start(self, request: WorkerRequest, demand: Demand, hit: PrefixHit) -> bool:
        """Begin to fetch, if that can lengthen the hit. The pool must have room to admit the request."""
        max_blocks = self._kv_cache.max_hit_blocks(request, demand)
        has_any_source = request.reuse.source or self._host_tier.exists or self._fetches
        if hit.num_blocks == max_blocks or not has_any_source:
            return False
        record = self._records.setdefault(request, _FetchRecord(request.reuse.source))
        hashes = request.block_hashes(max_blocks)
        if record.num_followed < MAX_FETCHES:
            for fetch in self._fetches.values():
                if would_lengthen_hit(self._kv_cache, fetch.plan, hashes, hit):
                    record.num_followed += 1
                    fetch.followers.append(request)
                    return True
        if record.num_fetches == MAX_FETCHES:
            return False
        plan = plan_fetch(self._kv_cache, self._config.block_size, hashes, hit, record.source)
        if plan:
            record.num_fetches += 1
            self._begin(request, demand, plan, record)
        return plan is not None

    def on_admitted(self, request: WorkerRequest, hit: PrefixHit) -> None:
        """Count the hit's tokens by their origin. Fetched blocks that it does not use count for nothing."""
        origins = self._records.pop(request, _FetchRecord(None)).origins
        if request.is_resuming:
            return
        fetched = Counter(origin for index, origin in origins.items() if index < hit.num_blocks)
        block_size = self._config.block_size
        self._counters.device_tokens += (hit.num_blocks - fetched.total()) * block_size
        self._counters.host_tokens += fetched["host"] * block_size
        self._counters.peer_tokens += fetched["peer"] * block_size

    def forget(self, request: WorkerRequest) -> None:
        """The request has finished."""
        if fetch := self._fetches.get(request):
            self._end(fetch)
        for fetch in self._fetches.values():
            if request in fetch.followers:
                fetch.followers.remove(request)
        self._records.pop(request, None)
        self._ended.pop(request, None)

    def yield_blocks(self) -> bool:
        """End the newest fetch. Returns whether there was one."""
        if not self._fetches:
            return False
        self._end(next(reversed(self._fetches.values())))
        return True

    def on_late(self, pull: PrefixTransfer) -> None:
        self._counters.pulls_late += 1
        self._transfers.cancel(pull, "the pull is late")
        fetch = next(fetch for fetch in self._fetches.values() if pull in fetch.transfers)
        assert fetch.source
        for follower in fetch.followers:  # or each would wait for the same frozen peer in turn
            record = self._records[follower]
            if record.source and record.source.worker == fetch.source.worker:
                record.source = None
        self._stop_waiting(fetch, pull)

    def _begin(self, request: WorkerRequest, demand: Demand, plan: FetchPlan, record: _FetchRecord) -> None:
        fetch = _Fetch(request, plan, blocks=[])
        self._fetches[request] = fetch
        to_load = []
        to_pull = []
        for group, part in zip(self._kv_cache.groups, plan.groups, strict=True):
            blocks = {each: group.cache[each] for each in part.held if each in group.cache}
            group.cache.acquire(list(blocks.values()))
            missing = [each for each in part.held if each not in blocks]
            to_load.append(dict(zip(missing, group.cache.allocate(len(missing)), strict=True)))
            to_pull.append(group.cache.allocate(part.num_to_pull))
            blocks |= to_load[-1]
            fetch.blocks.append([blocks[each] for each in part.held] + to_pull[-1])
        num_to_compute = self._config.blocks_for(demand.num_tokens) - len(plan.hashes)
        fetch.blocks[0] += self._kv_cache.groups[0].cache.allocate(num_to_compute)

        if any(to_load):
            fetch.transfers.append(self._host_tier.load(to_load, partial(self._on_loaded, fetch, record)))
        if any(to_pull):
            fetch.source = record.source
            record.source = None
            fetch.transfers.append(self._pull(fetch, record, to_pull))

    def _pull(self, fetch: _Fetch, record: _FetchRecord, blocks: list[list[int]]) -> PrefixTransfer:
        source = fetch.source
        assert source
        request = fetch.request
        block_size = self._config.block_size
        starts = [part.num_held_blocks * block_size for part in fetch.plan.groups]
        stop = len(fetch.plan.hashes) * block_size
        first_block = min(starts) // source.block_size
        # Both of a request's workers may pull from one source, where the ids must differ.
        self._num_pulls += 1
        role = "prefill" if request.decode_worker else "decode"
        pull_request = PullRequest(
            transfer_id=f"{request.id} {role} pull {self._num_pulls}",
            starts=starts,
            first_block=first_block,
            hashes=request.prefix_hashes.of_blocks(source.block_size, first_block, stop),
            block_size=block_size,
            timeout_s=source.timeout_s,
            gives_up_host_copy=source.gives_up_host_copy,
        )
        transfer = PrefixTransfer(
            "pull", fetch.plan.hashes[min(starts) // block_size :], source.worker, source.timeout_s
        )
        for group, group_blocks in zip(self._kv_cache.groups, blocks, strict=True):
            transfer.pin(group.cache, group_blocks)
        command = PullPrefix(pull_request.transfer_id, source.worker, pull_request, stop, blocks)
        self._transfers.begin(transfer, command, partial(self._on_pulled, fetch, record, blocks))
        return transfer

    def _on_loaded(self, fetch: _Fetch, record: _FetchRecord, load: PrefixTransfer, is_loaded: bool) -> None:
        if is_loaded:
            record.origins |= dict.fromkeys(range(fetch.plan.num_on_device, fetch.plan.num_with_host), "host")
        self._stop_waiting(fetch, load)

    def _on_pulled(
        self,
        fetch: _Fetch,
        record: _FetchRecord,
        blocks: list[list[int]],
        pull: PrefixTransfer,
        outcome: Outcome,
    ) -> None:
        if pull.cancelled_at is not None:
            return  # it has been counted, and its request has moved on
        plan = fetch.plan
        num_blocks = outcome.stop // self._config.block_size
        has_failed = outcome.error or pull.is_void
        if has_failed:
            self._counters.pulls_failed += 1
        elif num_blocks < len(plan.hashes):
            self._counters.pulls_short += 1
        else:
            self._counters.pulls_complete += 1
        if not has_failed:
            for group, part, group_blocks in zip(self._kv_cache.groups, plan.groups, blocks, strict=True):
                indexes = [
                    each for each in group.blocks_to_resume(num_blocks) if each >= part.num_held_blocks
                ]
                for index, block in zip(indexes, group_blocks, strict=False):
                    group.cache.cache_block(block, plan.hashes[index])
            record.origins |= dict.fromkeys(range(plan.num_with_host, num_blocks), "peer")
        if outcome.is_corrupt:
            fetch.transfers.clear()  # a load that is still under way is no longer worth the wait
            self._end(fetch)
            self._ended[fetch.request] = True
        else:
            self._stop_waiting(fetch, pull)

    def _stop_waiting(self, fetch: _Fetch, transfer: PrefixTransfer) -> None:
        if transfer in fetch.transfers:
            fetch.transfers.remove(transfer)
            if not fetch.transfers:
                self._end(fetch)

    def _end(self, fetch: _Fetch) -> None:
        """A load that is under way runs to its end, and its blocks are cached all the same."""
        del self._fetches[fetch.request]
        for transfer in fetch.transfers:
            if transfer.kind == "pull":
                self._counters.pulls_cancelled += 1
                self._transfers.cancel(transfer, "the puller no longer waits")
        fetch.transfers.clear()
        for group, blocks in zip(self._kv_cache.groups, fetch.blocks, strict=True):
            group.cache.release(blocks)
        self._ended |= dict.fromkeys([fetch.request, *fetch.followers], False)
