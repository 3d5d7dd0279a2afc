"""Copies whole blocks between a rank's device and its host tier, beside the model's steps.

The device keeps a layer's blocks together, and the host keeps a block's layers together. So a kernel
gathers or scatters the blocks in a staging buffer on the device, and DMA moves them across. A kernel that
reached host memory itself would keep the GPU's cores waiting for PCIe.
"""

import logging
import queue
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from p2pkv.ops.backend import ops_for
from p2pkv.ops.rows import FAULT_WORDS, Rows, describe_faults, view_by_layer
from p2pkv.protocol.prefixes import Tier
from p2pkv.runner.host import upload
from p2pkv.runner.sizing import HOST_STAGING_BYTES
from p2pkv.scheduling.reuse.commands import BlockPairs, CopyBlocks
from p2pkv.transfer.cuda import Fence, StreamPool, record_fence, spawn

log = logging.getLogger(__name__)

# A step's inputs and results cross the same bus, and may have to wait for one whole DMA.
MAX_DMA_BYTES = 8 << 20
CPU_STAGING_BYTES = 4 << 20  # a CPU worker runs the same copies, through a buffer that fits in its cache
_STAGING_ROW = 0  # of the block table
_DEVICE_ROW = 1

OnDone = Callable[[str | None], None]  # takes the error, if there is one


class GroupMemory(NamedTuple):
    """One cache group's memory in both tiers, as 32-bit words."""

    device: Tensor  # [layers, blocks, rows, words]
    host: Tensor  # [blocks, layers, rows, words]


class _Job(NamedTuple):
    groups: list[BlockPairs]
    fence: Fence
    on_done: OnDone


class HostCopier:
    """Owns a thread, a stream and a staging buffer for each direction, so no load waits for a write-back.

    The thread that launches steps calls it. `on_done` is called on the copier's threads.
    """

    def __init__(self, device: torch.device, memory: dict[int, GroupMemory], follows_rank_0: bool) -> None:
        """`memory` has each cache group that has layers, by its index."""
        self._device = device
        self._follows_rank_0 = follows_rank_0
        targets: tuple[Tier, ...] = "device", "host"
        self._directions = {target: _Direction(device, memory, target) for target in targets}

    def submit(self, command: CopyBlocks, on_done: OnDone) -> None:
        # The scheduler names only blocks whose last writer it has read back, so rank 0 need not wait for the
        # step that is running. Another rank may not have finished that earlier step yet.
        fence = record_fence(self._device) if self._follows_rank_0 else None
        self._directions[command.target].jobs.put(_Job(command.groups, fence, on_done))


class _Direction:
    """Runs the copies to one tier, in order."""

    def __init__(self, device: torch.device, memory: dict[int, GroupMemory], target: Tier) -> None:
        self.jobs = queue.SimpleQueue[_Job]()
        self._device = device
        self._ops = ops_for(device)
        self._memory = memory
        self._target = target
        self._stream = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device, priority=StreamPool.COPY_PRIORITY)
        largest_block_bytes = max(each.host[0].nbytes for each in memory.values())
        staging_words = (
            max(HOST_STAGING_BYTES if self._stream else CPU_STAGING_BYTES, largest_block_bytes) // 4
        )

        # One copy now loads the kernels, which must not happen once an NCCL receive may be pending.
        if self._stream:
            torch.cuda.synchronize(device)
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            self._staging = torch.empty(staging_words, dtype=torch.int32, device=device)
            self._copy([BlockPairs([0], [0])] * (max(memory) + 1))
        spawn(self._run, device, f"p2pkv-copy-to-{target}")

    def _run(self) -> None:
        if self._stream:
            torch.cuda.set_stream(self._stream)
        while True:
            job = self.jobs.get()
            if job.fence:
                job.fence.synchronize()
            if error := self._copy(job.groups):
                log.error("a copy to the %s was refused: %s", self._target, error)
            job.on_done(error)

    def _copy(self, groups: list[BlockPairs]) -> str | None:
        """Returns once nothing touches the blocks any more, with the error if an address was refused."""
        faults = torch.zeros(FAULT_WORDS, dtype=torch.int64, device=self._device)
        for index, memory in self._memory.items():
            if groups[index].device_blocks:
                self._copy_group(memory, groups[index], faults)
        record = faults.tolist()  # this waits for the stream
        return describe_faults(record) if record[0] else None

    def _copy_group(self, memory: GroupMemory, pairs: BlockPairs, faults: Tensor) -> None:
        _, num_layers, rows_per_block, _ = memory.host.shape
        block_words = memory.host[0].numel()
        batch_size = len(self._staging) // block_words
        staging = self._staging[: batch_size * block_words].view(batch_size, *memory.host.shape[1:])
        staging_pool = view_by_layer(staging)
        # In the order of the host's addresses, neighbouring blocks can share a DMA.
        host_blocks, device_blocks = np.array(
            sorted(zip(pairs.host_blocks, pairs.device_blocks, strict=True))
        ).T
        staging_ids = np.arange(len(host_blocks)) % batch_size * num_layers
        table = upload(np.array([staging_ids, device_blocks], np.int32), self._device)

        batch_before = None
        for first in range(0, len(host_blocks), batch_size):
            batch = host_blocks[first : first + batch_size].tolist()
            extent = 0, num_layers, first * rows_per_block, len(batch) * rows_per_block
            staged_rows = Rows(staging_pool, _STAGING_ROW, *extent)
            device_rows = Rows(memory.device, _DEVICE_ROW, *extent)
            if self._target == "host":
                self._ops.copy_rows(device_rows, staged_rows, table, faults)
                for staged, on_host in _dmas(staging, memory.host, batch):
                    on_host.copy_(staged, non_blocking=True)
            else:
                for staged, on_host in _dmas(staging, memory.host, batch):
                    staged.copy_(on_host, non_blocking=True)
                self._ops.copy_rows(staged_rows, device_rows, table, faults)
            # One batch is queued behind the running one. A longer queue could block the step loop's launches.
            this_batch = record_fence(self._device)
            if batch_before:
                batch_before.synchronize()
            batch_before = this_batch


def _dmas(staging: Tensor, host: Tensor, host_blocks: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair the start of the staging buffer with these host blocks, in as few parts as is allowed."""
    first = 0
    for stop in range(1, len(host_blocks) + 1):
        if stop < len(host_blocks) and host_blocks[stop] == host_blocks[stop - 1] + 1:
            continue
        staged = staging[first:stop].view(-1)
        on_host = host[host_blocks[first] : host_blocks[stop - 1] + 1].view(-1)
        yield from zip(staged.split(MAX_DMA_BYTES // 4), on_host.split(MAX_DMA_BYTES // 4), strict=True)
        first = stop
