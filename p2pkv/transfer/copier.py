"""Runs one link's bounded copies and checksums, on a stream of its own."""

from dataclasses import dataclass

import torch
from torch import Tensor

from p2pkv.ops.backend import ops_for
from p2pkv.ops.rows import FAULT_WORDS, Rows, describe_faults
from p2pkv.protocol.peers import Region


@dataclass(frozen=True, slots=True)
class Place:
    """Where a region lies: in these blocks of a pool, or with no blocks, packed in a staging buffer."""

    words: Tensor
    blocks: list[int] | None = None


@dataclass(frozen=True, slots=True)
class Outcome:
    violations: int
    error: str | None
    checksum: int


class Copier:
    """Launches on the calling thread's current stream. `finish` waits for that stream alone."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._ops = device, ops_for(device)
        self._pinned = device.type == "cuda"
        self._status = torch.zeros(FAULT_WORDS + 1, dtype=torch.int64, device=device)
        self._faults, self._checksum = self._status[:FAULT_WORDS], self._status[FAULT_WORDS:]
        self._host_status = torch.zeros(FAULT_WORDS + 1, dtype=torch.int64, pin_memory=self._pinned)
        self._make_table(16384)

    def launch(self, region: Region, words: int, source: Place, target: Place | None, checksum: bool) -> None:
        """Copy a region if there is a target, and checksum it on the side that is our own pool."""
        places = [source, target] if target else [source]
        table = self._upload([place.blocks or [] for place in places])
        rows = [_rows(place, row, region, words) for row, place in enumerate(places)]
        if target:
            self._ops.copy_rows(rows[0], rows[1], table, self._faults)
        if checksum:
            paged = [each for each in rows if each.row is not None]
            self._ops.checksum_rows(paged[-1], table, self._faults, self._checksum)

    def finish(self) -> Outcome:
        self._host_status.copy_(self._status)  # a blocking copy waits for the current stream
        *faults, checksum = self._host_status.tolist()
        if faults[0] or checksum:
            self._status.zero_()
        return Outcome(faults[0], describe_faults(faults) if faults[0] else None, checksum)

    def _upload(self, rows: list[list[int]]) -> Tensor:
        columns = max(map(len, rows))
        size = len(rows) * columns
        if size > len(self._host_array):
            self._make_table(2 * size)
        for row, blocks in zip(self._host_array[:size].reshape(len(rows), columns), rows, strict=True):
            row[: len(blocks)] = blocks
            row[len(blocks) :] = -1
        return self._table[:size].copy_(self._host_table[:size], non_blocking=True).view(len(rows), columns)

    def _make_table(self, size: int) -> None:
        self._table = torch.empty(size, dtype=torch.int32, device=self._device)
        self._host_table = torch.empty(size, dtype=torch.int32, pin_memory=self._pinned)
        self._host_array = self._host_table.numpy()


def _rows(place: Place, row: int, region: Region, words: int) -> Rows:
    if place.blocks is None:
        return Rows.packed(place.words, region.layers, region.tokens, words)
    start = region.start % place.words.shape[2]
    return Rows(place.words, row, region.first_layer, region.layers, start, region.tokens)
