"""A step's copies within its own pools. What a kernel refused comes back with the step's results."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from p2pkv.ops.backend import Ops
from p2pkv.ops.batch import OWN, SOURCE
from p2pkv.ops.rows import FAULT_WORDS, Rows, describe_faults
from p2pkv.runner.host import upload
from p2pkv.scheduling.plan import Plan
from p2pkv.transfer import PagedPool


class Launch(NamedTuple):
    chunks: list[int]  # whose each copy is, by place in the plan
    faults: Tensor
    block_size: int = 0  # of a KV copy, which counts tokens and does not mark each copy

    def refusals(self, faults: NDArray[np.int32]) -> tuple[int, dict[int, str]]:
        """From `faults` as read back: how many addresses were refused, and the chunks that this spoils."""
        record = faults.view(np.int64).tolist()
        count, _, column, _, *marks = record
        if self.block_size:  # the record names one copy; if there were more, any may be among them
            marks = [count > self.block_size * (at != column) for at in range(len(self.chunks))]
        chunks = [chunk for chunk, marked in zip(self.chunks, marks, strict=True) if marked]
        return count, dict.fromkeys(chunks, describe_faults(record))


class Copies:
    def __init__(self, ops: Ops, cache: Tensor, states: Tensor, state_table: Tensor) -> None:
        self._ops, self._state_table = ops, state_table
        self._cache = PagedPool(cache).words if len(cache) else None
        self._states = states.flatten(2).view(torch.int32) if len(states) else None

    def before(self, plan: Plan) -> list[Launch]:
        """Forks, beams that have changed places, and snapshots to begin from."""
        return self._copy_blocks(plan) + self._copy_states(plan, offset=0)

    def after(self, plan: Plan) -> list[Launch]:
        """Snapshots to keep."""
        return self._copy_states(plan, offset=1)

    def _copy_blocks(self, plan: Plan) -> list[Launch]:
        """The table's first row lists the sources, and its second the targets."""
        pool, pairs = self._cache, [pair for chunk in plan for pair in chunk.copies]
        if pool is None or not pairs:
            return []
        table, tokens = upload(np.array(pairs, np.int32).T, pool.device), len(pairs) * pool.shape[2]
        faults = torch.zeros(FAULT_WORDS, dtype=torch.int64, device=pool.device)
        source, target = (Rows(pool, row, 0, len(pool), 0, tokens) for row in (0, 1))
        self._ops.copy_rows(source, target, table, faults)
        return [Launch([at for at, chunk in enumerate(plan) for _ in chunk.copies], faults, pool.shape[2])]

    def _copy_states(self, plan: Plan, offset: int) -> list[Launch]:
        """From one column of the state table to the next: the first two, moved along by `offset`."""
        if (pool := self._states) is None:
            return []
        table = [tuple(chunk.slots or ()) for chunk in plan]
        rows = [row for row, slots in enumerate(table) if None not in slots[offset : offset + 2]]
        if not rows:
            return []
        copies = upload(np.array([(row, SOURCE, OWN) for row in rows], np.int32), pool.device)
        faults = torch.zeros(FAULT_WORDS + len(rows), dtype=torch.int64, device=pool.device)
        self._ops.copy_states(pool, self._state_table, copies, offset, faults)
        return [Launch(rows, faults)]
