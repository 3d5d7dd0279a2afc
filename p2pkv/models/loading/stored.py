"""Where each tensor lies in a checkpoint's files, and a reader that streams parts of them to a device.

Memory-mapped files would be read a page fault at a time, and would reach a GPU through pageable memory.
Several threads that read into small pinned buffers keep both the disk and the bus busy.
"""

import json
import math
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from p2pkv.protocol.errors import SetupError

PIECE_BYTES = 16 << 20
NUM_READERS = 8
FLOAT_TYPES = "BF16", "F16", "F32", "F64"
_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
}


class StoredTensor(NamedTuple):
    name: str
    path: Path
    offset: int  # of its first byte in the file
    element_type: str  # as safetensors names it
    shape: list[int]

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.element_type]

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def check(self, shape: list[int], element_types: tuple[str, ...] = FLOAT_TYPES) -> None:
        """Call this before using it. The type comes first, since packed values also change the shape."""
        if self.element_type not in element_types:
            raise SetupError(
                f"{self.name} is stored as {self.element_type}, which is not supported; "
                f"p2pkv reads that tensor as {', '.join(element_types)}"
            )
        if self.shape != shape:
            raise SetupError(f"{self.name} has shape {self.shape}, but the config says {shape}")

    def read_scales(self) -> Tensor:
        """The whole tensor in float32, on the CPU."""
        self.check(self.shape)
        raw = torch.empty(self.num_bytes, dtype=torch.uint8)
        _read_exactly(self, raw)
        scales = raw.view(self.dtype).view(self.shape).float()
        if not (scales.numel() and 0 <= scales.min() <= scales.max() < math.inf):
            raise SetupError(f"the scales in {self.name} must be finite, and not negative")
        return scales

    def select(self, index: int) -> "StoredTensor":
        """As `tensor[index]`."""
        return self.rows(index, index + 1)._replace(shape=self.shape[1:])

    def rows(self, start: int, stop: int) -> "StoredTensor":
        """As `tensor[start:stop]`."""
        row_bytes = self.num_bytes // self.shape[0]
        return self._replace(offset=self.offset + start * row_bytes, shape=[stop - start, *self.shape[1:]])


StoredTensors = dict[str, StoredTensor]  # by their usual names


class Piece(NamedTuple):
    """One read from a file. Only some columns of its rows may be wanted."""

    source: StoredTensor
    columns: tuple[slice, ...]
    target: Tensor


def list_tensors(path: Path) -> list[StoredTensor]:
    """A file begins with its header's length in 8 bytes, and then the header in JSON."""
    try:
        with safe_open(path, framework="pt"), path.open("rb") as file:  # opening it validates the header
            header_bytes = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_bytes))
    except (OSError, SafetensorError) as error:
        raise SetupError(f"cannot read the weights in {path}: {error}") from error
    header.pop("__metadata__", None)
    return [
        StoredTensor(name, path, 8 + header_bytes + entry["data_offsets"][0], entry["dtype"], entry["shape"])
        for name, entry in header.items()
    ]


def cut_into_pieces(source: StoredTensor, slices: tuple[slice, ...], target: Tensor) -> Iterator[Piece]:
    """The reads that copy `source[slices]` to `target`. Rows that are not wanted are not read."""
    rows, *columns = slices
    if len(columns) > 1 and source.num_bytes > PIECE_BYTES:
        for index in range(rows.start, rows.stop):
            yield from cut_into_pieces(source.select(index), tuple(columns), target[index - rows.start])
        return
    rows_per_piece = max(1, PIECE_BYTES // source.select(0).num_bytes)
    for start in range(rows.start, rows.stop, rows_per_piece):
        stop = min(start + rows_per_piece, rows.stop)
        yield Piece(source.rows(start, stop), tuple(columns), target[start - rows.start : stop - rows.start])


def read_pieces(pieces: Iterable[Piece]) -> None:
    """Fill each piece's target."""
    in_file_order = sorted(pieces, key=lambda piece: (piece.source.path, piece.source.offset))
    buffer_bytes = max(piece.source.num_bytes for piece in in_file_order)
    is_cuda = in_file_order[0].target.is_cuda
    local = threading.local()

    def read(piece: Piece) -> None:
        if not hasattr(local, "buffer"):
            if is_cuda:
                torch.cuda.set_device(piece.target.device)
            local.buffer = torch.empty(buffer_bytes, dtype=torch.uint8, pin_memory=is_cuda)
        source = piece.source
        raw = local.buffer[: source.num_bytes]
        _read_exactly(source, raw)
        # This waits until the buffer has been copied. The device then picks the columns and converts them.
        values = raw.to(piece.target.device).view(source.dtype).view(source.shape)
        piece.target.copy_(values[:, *piece.columns])

    with ThreadPoolExecutor(NUM_READERS, "p2pkv-load") as pool:
        list(pool.map(read, in_file_order))


def _read_exactly(source: StoredTensor, buffer: Tensor) -> None:
    try:
        with source.path.open("rb") as file:
            file.seek(source.offset)
            num_read = file.readinto(buffer.numpy().data)
    except OSError as error:
        raise SetupError(f"cannot read the weights in {source.path}: {error}") from error
    if num_read < len(buffer):
        raise SetupError(f"{source.path} ends in the middle of {source.name}")
