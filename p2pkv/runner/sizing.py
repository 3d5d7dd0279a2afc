"""Divides a worker's memory between KV blocks, state slots and state snapshots, and its host tier."""

import logging
from dataclasses import replace
from typing import NamedTuple

import torch

from p2pkv.models.model import Model
from p2pkv.protocol.cache_specs import FullAttentionSpec, RecurrentStateSpec
from p2pkv.protocol.errors import SetupError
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
MAX_EMPTY_BLOCKS = 1 << 18  # without attention a block only counts tokens, but its bookkeeping takes memory


class PoolSizes(NamedTuple):
    """The sizes that the operator gave. One that is None takes what fits."""

    num_blocks: int | None
    num_state_slots: int | None
    num_state_snapshots: int | None


def size_pools(
    model: Model, config: SchedulerConfig, given: PoolSizes, gpu_memory_utilization: float
) -> SchedulerConfig:
    """Returns the config with its pool sizes filled in."""
    block_bytes = model.bytes_per_block(FullAttentionSpec, config.block_size)
    state_bytes = model.bytes_per_block(RecurrentStateSpec, config.block_size)
    if not state_bytes:
        given = given._replace(num_state_slots=0, num_state_snapshots=0)
    if not config.enable_prefix_caching:
        given = given._replace(num_state_snapshots=0)

    # On a GPU the pools share one measured budget. On a CPU each has a fixed one.
    shares_budget = model.device.type == "cuda" and None in given
    budget = CPU_POOL_BYTES
    if shares_budget:
        budget = _gpu_budget(model, config, gpu_memory_utilization, min_bytes=block_bytes + state_bytes)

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
    num_blocks = given.num_blocks or _block_count(config, block_budget, block_bytes)
    if shares_budget:
        _check_free_memory(num_blocks * block_bytes + state_pool_bytes, gpu_memory_utilization)
    return replace(config, num_blocks=num_blocks)


def size_host_tier(model: Model, config: SchedulerConfig, size_gib: float) -> SchedulerConfig:
    """Returns the config with a host tier of this size, over all ranks.

    A hybrid model's KV and its snapshots get half each.
    """
    block_bytes = [
        model.bytes_per_block(type(group.spec), config.block_size) for group in config.cache_groups
    ]
    num_shares = model.tp_group.size * sum(map(bool, block_bytes))
    share = int(size_gib * GIB) // num_shares
    if share < max(block_bytes):
        needed_gib = max(block_bytes) * num_shares / GIB
        raise SetupError(
            f"--kv-offloading-size {size_gib:g} holds no block, which takes {needed_gib:.2g} GiB"
        )
    counts = [share // each if each else MAX_EMPTY_BLOCKS for each in block_bytes]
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


def _block_count(config: SchedulerConfig, budget: int, block_bytes: int) -> int:
    if budget < 0:
        raise SetupError("--num-state-slots and --num-state-snapshots take more memory than there is")
    num_that_fit = budget // block_bytes if block_bytes else MAX_EMPTY_BLOCKS
    max_useful = config.max_num_seqs * config.blocks_for(config.max_model_len)
    return max(1, min(num_that_fit, max_useful))


def _gpu_budget(model: Model, config: SchedulerConfig, gpu_memory_utilization: float, min_bytes: int) -> int:
    """The bytes that are left for the pools after the weights and the largest step."""
    torch.cuda.empty_cache()
    run_largest_step(ModelRunner(model, replace(config, num_blocks=1, num_state_slots=1)))
    needed = torch.cuda.memory_reserved() + GPU_HEADROOM_BYTES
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
            f"--gpu-memory-utilization {gpu_memory_utilization:g} asks for {pool_bytes / GIB:.1f} GiB of "
            f"pools, but only {free / GIB:.1f} GiB are free. Lower it if other processes share this GPU."
        )
