"""Chooses the keeper: the one of a request's workers whose host tier keeps the prompt.

If both kept it, two tiers would hold no more history than one.
"""

from statistics import fmean

from p2pkv_proxy.core.fleet import Fleet
from p2pkv_proxy.core.prefixes import RequestPrefix
from p2pkv_proxy.core.worker import Worker


def assign_keeper(fleet: Fleet, workers: list[Worker], prefix: RequestPrefix) -> Worker | None:
    """Returns None if none of these workers has a host tier. Otherwise it advances the keeper's clock.

    A worker's clock is the number of times that its tier would have been filled by the tokens given to it.
    Choosing the lowest clock rotates new prompts in proportion to the tiers' sizes.
    """
    candidates = [worker for worker in workers if worker.info.host_blocks_total]
    if not candidates:
        return None
    if candidates[0].info.other_groups or candidates[0].info.has_fp8_kv != candidates[-1].info.has_fp8_kv:
        # Only the worker that computes a prompt has the snapshots and the windows within it, and the rest of
        # its KV is of no use without those. Where the formats differ, the decode worker's copy would be
        # fp8 that prefill cannot take back, or would not be cached at all.
        del candidates[1:]
    held = {worker: _num_held_tokens(fleet, worker, prefix) for worker in candidates}
    clocks = {worker: _clock(fleet, worker) for worker in candidates}
    keeper = max(candidates, key=held.__getitem__)
    advantage = held[keeper] - min(held.values())
    # A conversation stays with its history. A shared system prompt is too little to decide, or else it
    # would draw every conversation to the tier that first had it.
    if not advantage or advantage < prefix.prompt_len - held[keeper]:
        keeper = min(candidates, key=clocks.__getitem__)
    capacity = keeper.info.host_blocks_total * keeper.info.block_size
    clocks[keeper] += (prefix.prompt_len - held[keeper]) / capacity
    for worker, clock in clocks.items():
        worker.set_keeper_clock(clock)
    return keeper


def _num_held_tokens(fleet: Fleet, worker: Worker, prefix: RequestPrefix) -> int:
    if len(fleet.workers) == 1:  # there is nothing to decide, so the prompt is not hashed
        return 0
    return worker.index.host_stop(prefix.hashes, prefix.prompt_len)


def _clock(fleet: Fleet, worker: Worker) -> float:
    """A newcomer starts level with the others. From 0, it would get every new prompt until it caught up."""
    if worker.keeper_clock is not None:
        return worker.keeper_clock
    clocks = [other.keeper_clock for other in fleet.workers.values() if other.keeper_clock is not None]
    return fmean(clocks) if clocks else 0
