"""Divides a worker's memory between KV blocks, state slots and snapshots."""

import logging
from dataclasses import replace
from typing import NamedTuple

import torch

from p2pkv.models.model import Model
from p2pkv.protocol.errors import SetupError
from p2pkv.runner.runner import Runner
from p2pkv.runner.startup import largest_step
from p2pkv.scheduling.limits import Limits

log = logging.getLogger(__name__)

GIB = 1 << 30
CPU_POOL_BYTES = GIB  # for KV, and as much again for states
# What torch's allocator does not count or has not met yet: the CUDA context, kernels, graphs, and
# the staging and NCCL buffers of a few links.
GPU_HEADROOM_BYTES = 5 * GIB // 2
STATE_SHARE = 2 / 3  # the most that a hybrid's states take of a GPU's room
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
    if not slot_bytes:
        asked = asked._replace(slots=0, snapshots=0)
    if not limits.prefix_caching:
        asked = asked._replace(snapshots=0)
    shared = model.device.type == "cuda" and None in asked  # the pools then divide one measured room
    room = _gpu_room(model, limits, gpu_share, block_bytes + slot_bytes) if shared else CPU_POOL_BYTES

    for_states = room
    if shared and block_bytes:
        for_states = int(room * STATE_SHARE) if asked.blocks is None else room - asked.blocks * block_bytes
    slots, snapshots = _state_counts(asked, for_states // (slot_bytes or 1), limits.max_num_seqs)
    limits = replace(limits, num_state_slots=slots, num_state_snapshots=snapshots)
    if 0 < slots < limits.max_num_seqs:
        log.warning("--max-num-seqs is lowered to the %d state slots; --num-state-slots sets those", slots)
        limits = replace(limits, max_num_seqs=slots)

    state_bytes = (slots + snapshots) * slot_bytes
    blocks = asked.blocks or _block_count(limits, room - state_bytes * shared, block_bytes)
    if shared:
        _check_free(blocks * block_bytes + state_bytes, gpu_share)
    return replace(limits, num_blocks=blocks)


def _state_counts(asked: Sizes, fit: int, seats: int) -> tuple[int, int]:
    """Slots and snapshots, of which `fit` have room."""
    _, slots, snapshots = asked
    if slots is None:
        spare = max(1, int(fit * SLOT_SHARE)) if snapshots is None else fit - snapshots
        if spare < 1 or fit < 1:
            raise SetupError(
                f"{max(0, fit)} recurrent states fit, which leaves none for a running sequence; "
                "see --num-state-snapshots, --num-state-slots and --num-blocks"
            )
        slots = min(seats, spare)
    return slots, max(0, min(MOST_SNAPSHOTS, fit - slots)) if snapshots is None else snapshots


def _block_count(limits: Limits, room: int, block_bytes: int) -> int:
    if room < 0:
        raise SetupError("--num-state-slots and --num-state-snapshots take more memory than there is")
    fit = room // block_bytes if block_bytes else MOST_EMPTY_BLOCKS
    return max(1, min(fit, limits.max_num_seqs * limits.blocks_for(limits.max_model_len)))


def _gpu_room(model: Model, limits: Limits, gpu_share: float, least: int) -> int:
    """The bytes that the pools may take. Ranks share block ids, so the one with the least decides."""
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


def _check_free(pool_bytes: int, gpu_share: float) -> None:
    if pool_bytes > (free := torch.cuda.mem_get_info()[0]):
        raise SetupError(
            f"--gpu-memory-utilization {gpu_share:g} asks for {pool_bytes / GIB:.1f} GiB of pools, "
            f"but only {free / GIB:.1f} GiB are free. Lower it if other processes share this GPU."
        )
