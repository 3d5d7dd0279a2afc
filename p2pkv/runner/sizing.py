"""Divides a worker's memory between its cache groups' pools, on the device and in the host tier."""

import logging
from bisect import bisect_right
from dataclasses import replace
from typing import NamedTuple

import torch

from p2pkv.models.model import Model
from p2pkv.protocol.cache_specs import SlidingWindowSpec
from p2pkv.protocol.errors import SetupError
from p2pkv.runner.graphs import MAX_GRAPH_TOKENS
from p2pkv.runner.runner import ModelRunner
from p2pkv.runner.warm_up import run_largest_step
from p2pkv.scheduling.config import SchedulerConfig
from p2pkv.transfer.staging import MAX_STAGING_BYTES

log = logging.getLogger(__name__)

GIB = 1 << 30
CPU_POOL_BYTES = GIB  # for KV, and as much again for recurrent states
# What torch's allocator does not count, or has not met yet: 1 GiB for the CUDA context, kernels and graphs,
# and the staging memory that all of the worker's links share.
GPU_HEADROOM_BYTES = GIB + MAX_STAGING_BYTES
HOST_STAGING_BYTES = 64 << 20  # for each direction of the copies to and from a host tier
MAX_STATE_SHARE = 2 / 3  # of a hybrid model's GPU budget, for recurrent states
MAX_RUNNING_STATE_SHARE = 4 / 5  # of the states, for running sequences, so that some are left for snapshots
MAX_SNAPSHOTS = 256
MAX_CACHED_WINDOWS = 1024  # the pool of the windows has room for these beside the running sequences'
MAX_WINDOW_SHARE = 1 / 2  # of the full-attention layers' number of blocks, in either tier
MAX_EMPTY_BLOCKS = 1 << 18  # without full attention a block only counts tokens, but that takes memory too


class PoolSizes(NamedTuple):
    """The sizes that the operator gave. One that is None takes what fits."""

    num_blocks: int | None
    num_state_slots: int | None
    num_state_snapshots: int | None
    num_window_blocks: int | None = None


def size_pools(
    model: Model, config: SchedulerConfig, given: PoolSizes, gpu_memory_utilization: float
) -> SchedulerConfig:
    """Returns the config with its pool sizes filled in."""
    block_bytes = model.bytes_per_block("full", config.block_size)
    state_bytes = model.bytes_per_block("state", config.block_size)
    window_bytes = model.bytes_per_block("window", config.block_size)
    if not window_bytes:
        given = given._replace(num_window_blocks=0)
    if not state_bytes:
        given = given._replace(num_state_slots=0, num_state_snapshots=0)
    if not config.enable_prefix_caching:
        given = given._replace(num_state_snapshots=0)

    # On a GPU the pools share one measured budget. On a CPU each has a fixed one.
    shares_budget = model.device.type == "cuda" and None in given
    budget = CPU_POOL_BYTES
    if shares_budget:
        budget = _gpu_budget(
            model, config, gpu_memory_utilization, min_bytes=block_bytes + window_bytes + state_bytes
        )

    state_budget = budget
    if shares_budget and block_bytes and given.num_blocks is None:
        state_budget = int(budget * MAX_STATE_SHARE)
    elif shares_budget and given.num_blocks is not None:
        state_budget = budget - given.num_blocks * block_bytes
    num_slots, num_snapshots = _state_counts(given, state_budget // (state_bytes or 1), config.max_num_seqs)
    config = replace(config, num_state_slots=num_slots, num_state_snapshots=num_snapshots)
    if 0 < num_slots < config.max_num_seqs:
        log.warning(
            "--max-num-seqs is lowered to the %d state slots; --num-state-slots sets those", num_slots
        )
        config = replace(config, max_num_seqs=num_slots)

    state_pool_bytes = (num_slots + num_snapshots) * state_bytes
    block_budget = budget - state_pool_bytes if shares_budget else budget
    num_blocks, num_window_blocks = _block_counts(config, given, block_budget, block_bytes, window_bytes)
    if shares_budget:
        kv_pool_bytes = num_blocks * block_bytes + num_window_blocks * window_bytes
        _check_free_memory(kv_pool_bytes + state_pool_bytes, gpu_memory_utilization)
    return replace(config, num_blocks=num_blocks, num_window_blocks=num_window_blocks)


def size_host_tier(config: SchedulerConfig, block_bytes: list[int], size_gib: float) -> SchedulerConfig:
    """Returns the config with a host tier of this size. `block_bytes` is for each group, over all ranks.

    A hybrid model's KV and its snapshots get half each. A model with both kinds of attention gets fewer
    blocks for its windows, since the tier keeps only a few windows of each prompt.
    """
    weights = [1.0 if each else 0 for each in block_bytes]  # of the groups' shares of the memory
    for index, group in enumerate(config.cache_groups):
        if isinstance(group.spec, SlidingWindowSpec) and block_bytes[0]:
            window_share = _window_share(block_bytes[0], block_bytes[index])
            weights[index] = window_share * block_bytes[index] / block_bytes[0]
    gib_per_block = [
        each * sum(weights) / weight / GIB if each else 0
        for each, weight in zip(block_bytes, weights, strict=True)
    ]
    if size_gib < max(gib_per_block):
        raise SetupError(
            f"--kv-offloading-size {size_gib:g} holds no block, which takes {max(gib_per_block):.2g} GiB"
        )
    counts = [int(size_gib / each) if each else MAX_EMPTY_BLOCKS for each in gib_per_block]
    return replace(config, num_host_blocks=tuple(counts))


def _state_counts(given: PoolSizes, num_that_fit: int, max_num_seqs: int) -> tuple[int, int]:
    """The number of slots and the number of snapshots."""
    num_slots = given.num_state_slots
    num_snapshots = given.num_state_snapshots
    if num_slots is None:
        if num_snapshots is None:
            available = max(1, int(num_that_fit * MAX_RUNNING_STATE_SHARE))
        else:
            available = num_that_fit - num_snapshots
        if available < 1 or num_that_fit < 1:
            raise SetupError(
                f"{max(0, num_that_fit)} recurrent states fit, which leaves none for a running sequence; "
                "see --num-state-snapshots, --num-state-slots and --num-blocks"
            )
        num_slots = min(max_num_seqs, available)
    if num_snapshots is None:
        num_snapshots = max(0, min(MAX_SNAPSHOTS, num_that_fit - num_slots))
    return num_slots, num_snapshots


def _window_share(block_bytes: int, window_bytes: int) -> float:
    """Window blocks for each block of full attention. They never take more memory than that block does."""
    return min(MAX_WINDOW_SHARE, block_bytes / window_bytes)


def _block_counts(
    config: SchedulerConfig, given: PoolSizes, budget: int, block_bytes: int, window_bytes: int
) -> tuple[int, int]:
    """The number of blocks for the full-attention layers, and for the sliding-window layers."""

    def window_count(num_blocks: int) -> int:
        if given.num_window_blocks is not None:
            return given.num_window_blocks
        if not block_bytes:  # the windows are all the KV that there is
            return given.num_blocks or max(1, min(num_blocks, budget // window_bytes))
        num_for_windows = (config.max_num_seqs + MAX_CACHED_WINDOWS) * config.blocks_per_window
        share = int(num_blocks * _window_share(block_bytes, window_bytes))
        return min(num_blocks, config.window_blocks_for_one_request + min(num_for_windows, share))

    def num_bytes(num_blocks: int) -> int:
        return num_blocks * block_bytes + window_count(num_blocks) * window_bytes

    if given.num_blocks:
        return given.num_blocks, window_count(given.num_blocks)
    if budget < 0:
        raise SetupError("--num-state-slots and --num-state-snapshots take more memory than there is")
    max_useful = config.max_num_seqs * config.blocks_for(config.max_model_len)
    counts = range(1, (max_useful if block_bytes else min(max_useful, MAX_EMPTY_BLOCKS)) + 1)
    num_blocks = max(1, bisect_right(counts, budget, key=num_bytes))
    if num_blocks < min(given.num_window_blocks or 0, len(counts)):
        raise SetupError(
            f"--num-window-blocks {given.num_window_blocks} leaves too little memory for the other layers; "
            "lower it, or give --num-blocks too"
        )
    return num_blocks, window_count(num_blocks)


def _gpu_budget(model: Model, config: SchedulerConfig, gpu_memory_utilization: float, min_bytes: int) -> int:
    """The bytes that are left for the pools after the weights and the largest step."""
    torch.cuda.empty_cache()
    weight_bytes = torch.cuda.memory_reserved()
    run_largest_step(
        ModelRunner(model, replace(config, num_blocks=1, num_window_blocks=1, num_state_slots=1))
    )
    step_bytes = torch.cuda.memory_reserved() - weight_bytes
    # The graphs keep their activations apart from those of the other steps.
    graph_bytes = int(step_bytes * min(1, MAX_GRAPH_TOKENS / config.max_num_batched_tokens))
    needed = weight_bytes + step_bytes + graph_bytes + GPU_HEADROOM_BYTES
    if config.num_host_blocks:
        needed += 2 * HOST_STAGING_BYTES
    torch.cuda.empty_cache()
    _, total = torch.cuda.mem_get_info()
    allowed = int(total * gpu_memory_utilization)
    if allowed - needed < min_bytes:
        raise SetupError(
            f"the model needs {needed / GIB:.1f} GiB before any KV, and --gpu-memory-utilization "
            f"{gpu_memory_utilization:g} allows {allowed / GIB:.1f} GiB"
        )
    # All ranks use the same block ids, so the rank with the least room decides.
    largest_shortfall = model.tp_group.all_reduce_max(torch.tensor([needed - allowed], device=model.device))
    return -int(largest_shortfall)


def _check_free_memory(pool_bytes: int, gpu_memory_utilization: float) -> None:
    free, _ = torch.cuda.mem_get_info()
    if pool_bytes > free:
        raise SetupError(
            f"the pools take {pool_bytes / GIB:.1f} GiB, but only {free / GIB:.1f} GiB are free. Lower any "
            f"size that you gave, or --gpu-memory-utilization {gpu_memory_utilization:g} on a shared GPU."
        )
