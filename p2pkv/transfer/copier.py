"""Runs one link's bounds-checked copies and checksums, on a stream of its own."""

from contextlib import AbstractContextManager, nullcontext

import torch
from msgspec import Struct
from torch import Tensor

from p2pkv.ops.backend import ops_for
from p2pkv.ops.driver import RepeatableCopy, synchronize
from p2pkv.ops.rows import FAULT_WORDS, Fp8View, Rows, describe_faults
from p2pkv.protocol.peers import Region
from p2pkv.transfer.upload import StridedCopy, launch_upload, plan_upload

INITIAL_TABLE_ROW_BYTES = 4096
SOURCE_ROW = 0  # of the block table
TARGET_ROW = 1


class Location(Struct, frozen=True):
    """The memory that holds a region: these blocks of a pool, or without blocks, a staging buffer."""

    words: Tensor
    blocks: bytes | None = None  # 32-bit ids
    fp8_view: Fp8View | None = None


class CopyResult(Struct, frozen=True):
    violations: int  # addresses that were out of bounds, and so were not copied
    error: str | None
    checksum: int


class Copier:
    """Owns the block table and the status words of one link's copies. One thread at a time may use it.

    Each `launch` must be followed by a `finish`. A call into torch costs as much as copying a hundred tokens,
    so a usual copy makes none.
    """

    def __init__(self, device: torch.device, stream: torch.cuda.Stream | None) -> None:
        self._device = device
        self._ops = ops_for(device)
        self._stream = stream
        self.stream_handle: int = stream.cuda_stream if stream else 0
        self._status, host_status = self._zeros_on_device_and_host((FAULT_WORDS + 1,), torch.int64)
        self._faults = self._status[:FAULT_WORDS]
        self._checksum = self._status[FAULT_WORDS:]
        self._status_download = RepeatableCopy(host_status, self._status)
        self._host_status = host_status.numpy().data
        self._allocate_table(INITIAL_TABLE_ROW_BYTES)

    def launch(
        self, region: Region, row_words: int, source: Location, target: Location | None, checksum: bool
    ) -> None:
        """Copy a region if there is a target. A checksum is taken on the side that is our own pool."""
        source_blocks = source.blocks or b""
        self._upload_table([source_blocks, target.blocks or b""] if target else [source_blocks])
        source_rows = _rows(source, SOURCE_ROW, region, row_words)
        own_rows = source_rows
        if target and (copies := _copy_engine_plan(region, source, target)):
            launch_upload(copies, self.stream_handle)
        elif target:
            target_rows = _rows(target, TARGET_ROW, region, row_words)
            self._ops.copy_rows(source_rows, target_rows, self._table, self._faults, self.stream_handle)
            if target.blocks is not None:
                own_rows = target_rows
        if checksum:
            with self._on_stream():
                self._ops.checksum_rows(own_rows, self._table, self._faults, self._checksum)

    def finish(self) -> CopyResult:
        """Wait for the launched work. This waits for no other stream."""
        if self._stream:
            self._status_download.launch(self.stream_handle)
            synchronize(self.stream_handle)
        *faults, checksum = self._host_status.tolist()
        num_violations = faults[0]
        if num_violations or checksum:
            with self._on_stream():
                self._status.zero_()
        error = describe_faults(faults) if num_violations else None
        return CopyResult(num_violations, error, checksum)

    def _upload_table(self, rows: list[bytes]) -> None:
        longest = max(map(len, rows))
        if longest > self._table_row_bytes:
            self._allocate_table(4 * longest)
        for index, blocks in enumerate(rows):
            # The rest of the row is filled with -1, which is no block.
            self._host_table_rows[index][:] = blocks.ljust(self._table_row_bytes, b"\xff")
        if self._stream:
            self._table_upload.launch(self.stream_handle)

    def _allocate_table(self, row_bytes: int) -> None:
        self._table, host_table = self._zeros_on_device_and_host((2, row_bytes // 4), torch.int32)
        self._table_row_bytes = row_bytes
        self._table_upload = RepeatableCopy(self._table, host_table)
        self._host_table_rows = [row.data.cast("B") for row in host_table.numpy()]

    def _on_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def _zeros_on_device_and_host(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Without a GPU, the two are one tensor."""
        with self._on_stream():
            on_device = torch.zeros(shape, dtype=dtype, device=self._device)
        if not self._stream:
            return on_device, on_device
        return on_device, torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=True)


def _copy_engine_plan(region: Region, source: Location, target: Location) -> list[StridedCopy] | None:
    """Only a gather from a pool in host memory to a staging buffer on the device can have one."""
    if target.blocks is not None or source.blocks is None or source.words.is_cuda or not target.words.is_cuda:
        return None
    if source.fp8_view:  # the copy engine cannot convert
        return None
    return plan_upload(region, source.words, source.blocks, target.words)


def _rows(location: Location, table_row: int, region: Region, row_words: int) -> Rows:
    if location.blocks is None:
        return Rows.packed(location.words, region.layers, region.tokens, row_words)
    block_size = location.words.shape[2]
    start = region.start % block_size  # the blocks begin with the one that holds the region's first token
    return Rows(
        location.words, table_row, region.first_layer, region.layers, start, region.tokens, location.fp8_view
    )
