"""Runs one link's bounded copies and checksums, on a stream of its own."""

from contextlib import AbstractContextManager, nullcontext

import torch
from msgspec import Struct
from torch import Tensor

from p2pkv.ops.backend import ops_for
from p2pkv.ops.driver import Mirror, synchronize
from p2pkv.ops.rows import FAULT_WORDS, Rows, describe_faults
from p2pkv.protocol.peers import Region


class Place(Struct, frozen=True):
    """Where a region lies: in these blocks of a pool, or with no blocks, packed in a staging buffer."""

    words: Tensor
    blocks: bytes | None = None  # 32-bit ids


class Outcome(Struct, frozen=True):
    violations: int
    error: str | None
    checksum: int


class Copier:
    """One thread at a time may use it. `finish` waits for its stream alone.

    A call into torch costs as much as copying a hundred tokens, so a usual copy makes none.
    """

    def __init__(self, device: torch.device, stream: torch.cuda.Stream | None) -> None:
        self._device, self._ops, self._stream = device, ops_for(device), stream
        self.stream: int = stream.cuda_stream if stream else 0  # its handle
        self._status, host_status = self._twins((FAULT_WORDS + 1,), torch.int64)
        self._faults, self._checksum = self._status[:FAULT_WORDS], self._status[FAULT_WORDS:]
        self._download, self._status_words = Mirror(host_status, self._status), host_status.numpy().data
        self._make_table(4096)

    def launch(self, region: Region, words: int, source: Place, target: Place | None, checksum: bool) -> None:
        """Copy a region if there is a target, and checksum it on the side that is our own pool."""
        places = [source, target] if target else [source]
        self._fill_table([place.blocks or b"" for place in places])
        rows = [_rows(place, row, region, words) for row, place in enumerate(places)]
        if target:
            self._ops.copy_rows(rows[0], rows[1], self._table, self._faults, self.stream)
        if checksum:
            paged = [each for each in rows if each.row is not None]
            with self._current():
                self._ops.checksum_rows(paged[-1], self._table, self._faults, self._checksum)

    def finish(self) -> Outcome:
        if self._stream:
            self._download.launch(self.stream)
            synchronize(self.stream)
        *faults, checksum = self._status_words.tolist()
        if faults[0] or checksum:
            with self._current():
                self._status.zero_()
        return Outcome(faults[0], describe_faults(faults) if faults[0] else None, checksum)

    def _fill_table(self, rows: list[bytes]) -> None:
        if (longest := max(map(len, rows))) > self._row_bytes:
            self._make_table(4 * longest)
        for at, blocks in enumerate(rows):
            # The rest of the row is -1, which is no block.
            self._host_rows[at][:] = blocks.ljust(self._row_bytes, b"\xff")
        if self._stream:
            self._upload.launch(self.stream)

    def _make_table(self, row_bytes: int) -> None:
        self._table, host_table = self._twins((2, row_bytes // 4), torch.int32)
        self._row_bytes, self._upload = row_bytes, Mirror(self._table, host_table)
        self._host_rows = [row.data.cast("B") for row in host_table.numpy()]

    def _current(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def _twins(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Zeros on the device, and on the host. Without a GPU they are one tensor."""
        with self._current():
            tensor = torch.zeros(shape, dtype=dtype, device=self._device)
        return tensor, torch.zeros(
            shape, dtype=dtype, device="cpu", pin_memory=True
        ) if self._stream else tensor


def _rows(place: Place, row: int, region: Region, words: int) -> Rows:
    if place.blocks is None:
        return Rows.packed(place.words, region.layers, region.tokens, words)
    start = region.start % place.words.shape[2]
    return Rows(place.words, row, region.first_layer, region.layers, start, region.tokens)
