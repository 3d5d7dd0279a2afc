"""Decides which of a prefix's blocks to load from the host tier, and which to pull. It changes nothing."""

from bisect import bisect_left
from dataclasses import dataclass

from p2pkv.protocol.prefixes import PrefixSource
from p2pkv.scheduling.kv_cache.group import GroupManager, PrefixHit
from p2pkv.scheduling.kv_cache.manager import KVCacheManager


@dataclass(frozen=True, slots=True)
class GroupPlan:
    num_held_blocks: int  # the longest prefix that this group can resume without the peer
    held: list[bytes]  # the blocks that this takes; each is on the device, or is loaded from the host
    num_to_pull: int


@dataclass(frozen=True, slots=True)
class FetchPlan:
    hashes: list[bytes]  # of the whole prefix that the fetch is after
    num_on_device: int  # the blocks of it that can be resumed already
    num_with_host: int  # and those that can be with the host tier's help
    groups: list[GroupPlan]


def plan_fetch(
    kv_cache: KVCacheManager,
    block_size: int,
    hashes: list[bytes],
    hit: PrefixHit,
    source: PrefixSource | None,
) -> FetchPlan | None:
    """Returns None if nothing would lengthen the hit, or if some group has no room for what would."""
    num_with_host = kv_cache.longest_local_prefix(hashes, starts=[0] * len(kv_cache.groups))
    num_blocks = num_with_host
    if source:
        stop = min(source.num_tokens, len(hashes) * block_size)
        stop -= stop % max(block_size, source.block_size)  # both workers name only whole blocks
        num_blocks = max(num_with_host, stop // block_size)
    if num_blocks <= hit.num_blocks:
        return None
    hashes = hashes[:num_blocks]
    groups = [_plan_group(group, hashes) for group in kv_cache.groups]
    if not all(map(_has_room, kv_cache.groups, groups)):
        return None
    return FetchPlan(hashes, hit.num_blocks, num_with_host, groups)


def would_lengthen_hit(
    kv_cache: KVCacheManager, plan: FetchPlan, hashes: list[bytes], hit: PrefixHit
) -> bool:
    """Whether a plan for another request brings what this one could resume from, in every group."""
    max_blocks = min(len(hashes), len(plan.hashes))
    # Equal names mean equal prefixes, so the two lists agree up to some point and differ from there on.
    num_blocks = bisect_left(range(max_blocks), True, key=lambda index: hashes[index] != plan.hashes[index])
    for group in kv_cache.groups:
        brought = group.blocks_to_resume(len(plan.hashes))
        num_blocks = group.longest_prefix(brought.__contains__, hit.num_blocks, num_blocks)
    return num_blocks > hit.num_blocks


def _plan_group(group: GroupManager, hashes: list[bytes]) -> GroupPlan:
    num_held_blocks = group.longest_local_prefix(hashes, 0, len(hashes))
    held = [hashes[index] for index in group.blocks_to_resume(num_held_blocks)]
    # The peer may have only a shorter prefix, and that may take more blocks than the whole one would.
    num_to_pull = min(len(hashes) - num_held_blocks, group.max_blocks_to_resume)
    return GroupPlan(num_held_blocks, held, num_to_pull)


def _has_room(group: GroupManager, plan: GroupPlan) -> bool:
    on_device = [group.cache[each] for each in plan.held if each in group.cache]
    num_to_allocate = len(plan.held) - len(on_device) + plan.num_to_pull
    return num_to_allocate + group.cache.count_free(on_device) <= group.cache.num_free
