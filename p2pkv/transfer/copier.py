"""Runs one link's bounded copies and checksums, on a stream of its own."""

from array import array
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
    """Launches on the calling thread's current stream. `finish` waits for that stream alone.

    A call into torch costs as much as copying a hundred tokens, so all views are made in advance.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._ops = device, ops_for(device)
        self._pinned = device.type == "cuda"
        self._status = torch.zeros(FAULT_WORDS + 1, dtype=torch.int64, device=device)
        self._faults, self._checksum = self._status[:FAULT_WORDS], self._status[FAULT_WORDS:]
        self._host_status = torch.zeros(FAULT_WORDS + 1, dtype=torch.int64, pin_memory=self._pinned)
        self._status_words = self._host_status.numpy().data
        self._make_table(2048)

    def launch(self, region: Region, words: int, source: Place, target: Place | None, checksum: bool) -> None:
        """Copy a region if there is a target, and checksum it on the side that is our own pool."""
        places = [source, target] if target else [source]
        self._upload([place.blocks or [] for place in places])
        rows = [_rows(place, row, region, words) for row, place in enumerate(places)]
        if target:
            self._ops.copy_rows(rows[0], rows[1], self._table, self._faults)
        if checksum:
            paged = [each for each in rows if each.row is not None]
            self._ops.checksum_rows(paged[-1], self._table, self._faults, self._checksum)

    def finish(self) -> Outcome:
        self._host_status.copy_(self._status)  # a blocking copy waits for the current stream
        *faults, checksum = self._status_words.tolist()
        if faults[0] or checksum:
            self._status.zero_()
        return Outcome(faults[0], describe_faults(faults) if faults[0] else None, checksum)

    def _upload(self, rows: list[list[int]]) -> None:
        if (longest := max(map(len, rows))) > self._columns:
            self._make_table(2 * longest)
        self._table_words[:] = self._no_blocks
        for row, blocks in enumerate(rows):
            self._table_words[row * self._columns : row * self._columns + len(blocks)] = array("i", blocks)
        self._table.copy_(self._host_table, non_blocking=True)

    def _make_table(self, columns: int) -> None:
        self._columns, self._no_blocks = columns, array("i", [-1]) * (2 * columns)
        self._table = torch.empty(2, columns, dtype=torch.int32, device=self._device)
        self._host_table = torch.empty(2, columns, dtype=torch.int32, pin_memory=self._pinned)
        self._table_words = self._host_table.numpy().data.cast("B").cast("i")


def _rows(place: Place, row: int, region: Region, words: int) -> Rows:
    if place.blocks is None:
        return Rows.packed(place.words, region.layers, region.tokens, words)
    start = region.start % place.words.shape[2]
    return Rows(place.words, row, region.first_layer, region.layers, start, region.tokens)
