"""Divides a worker's memory between KV blocks, state slots and snapshots."""

import logging
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from p2pkv.models.model import Model
from p2pkv.protocol.errors import SetupError
from p2pkv.runner.runner import Runner
from p2pkv.runner.startup import largest_step
from p2pkv.scheduling.limits import Limits

log = logging.getLogger(__name__)

GIB = 1 << 30
CPU_POOL_BYTES = GIB
# What torch's allocator does not count or has not met yet: the CUDA context, kernels, graphs, and
# the staging and NCCL buffers of a few links.
GPU_HEADROOM_BYTES = 5 * GIB // 2
STATE_SHARE = 2 / 3  # the most that a hybrid's states take of the room
SLOT_SHARE = 4 / 5  # and that its sequences take of that, if it keeps snapshots
MOST_SNAPSHOTS = 256
MOST_EMPTY_BLOCKS = 1 << 18  # without attention a block only counts tokens, but its books take memory


class Sizes(NamedTuple):
    """As the operator gave them. What is None takes what fits."""

    blocks: int | None
    slots: int | None
    snapshots: int | None


def size_pools(model: Model, limits: Limits, asked: Sizes, gpu_share: float) -> Limits:
    block_bytes, slot_bytes = model.new_cache(1, limits.block_size).nbytes, model.new_states(1).nbytes
    measure = cache(lambda: _room(model, limits, gpu_share, block_bytes + slot_bytes))
    blocks, slots, snapshots = asked
    if not limits.prefix_caching or not slot_bytes:
        snapshots = 0
    if slot_bytes and (slots is None or snapshots is None):
        fit = int(measure() * (STATE_SHARE if block_bytes else 1)) // slot_bytes
        for_slots = int(fit * SLOT_SHARE) if snapshots is None else fit - snapshots
        slots = slots or max(1, min(limits.max_num_seqs, for_slots))
        snapshots = max(0, min(MOST_SNAPSHOTS, fit - slots)) if snapshots is None else snapshots
    slots, snapshots = slots or 0, snapshots or 0
    state_bytes, seats = (
        (slots + snapshots) * slot_bytes,
        min(limits.max_num_seqs, slots or limits.max_num_seqs),
    )
    if seats < limits.max_num_seqs:
        log.warning("only %d sequences can run at once; --num-state-slots sets that", seats)
    if blocks is None:
        # On a CPU the room is only a default, which the operator's states do not use up.
        taken = state_bytes if model.device.type == "cuda" else 0
        fit = (measure() - taken) // block_bytes if block_bytes else MOST_EMPTY_BLOCKS
        if fit < 1 and taken:
            raise SetupError(
                f"{slots} state slots and {snapshots} snapshots take {state_bytes / GIB:.1f} GiB, "
                "which leaves no room for KV"
            )
        blocks = max(1, min(seats * limits.blocks_for(limits.max_model_len), fit))
        _check_free(model, blocks * block_bytes + state_bytes, gpu_share)
    return replace(
        limits, num_blocks=blocks, max_num_seqs=seats, num_state_slots=slots, num_state_snapshots=snapshots
    )


def _room(model: Model, limits: Limits, gpu_share: float, least: int) -> int:
    """The bytes that the pools may take. Ranks share block ids, so the one with the least decides."""
    if model.device.type == "cpu":
        return CPU_POOL_BYTES
    torch.cuda.empty_cache()
    largest_step(Runner(model, replace(limits, num_blocks=1, num_state_slots=int(bool(model.config.mamba)))))
    needed = torch.cuda.memory_reserved() + GPU_HEADROOM_BYTES
    torch.cuda.empty_cache()
    allowed = int(torch.cuda.mem_get_info()[1] * gpu_share)
    if allowed - needed < least:
        raise SetupError(
            f"the model needs {needed / GIB:.1f} GiB before any KV, and --gpu-memory-utilization "
            f"{gpu_share:g} allows {allowed / GIB:.1f} GiB"
        )
    return -int(model.group.max(torch.tensor([needed - allowed], device=model.device)))


def _check_free(model: Model, pool_bytes: int, gpu_share: float) -> None:
    if model.device.type == "cuda" and pool_bytes > (free := torch.cuda.mem_get_info()[0]):
        raise SetupError(
            f"--gpu-memory-utilization {gpu_share:g} asks for {pool_bytes / GIB:.1f} GiB of pools, "
            f"but only {free / GIB:.1f} GiB are free. Lower it if other processes share this GPU."
        )
