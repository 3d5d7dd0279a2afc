"""Bounded copies between paged pools. Either pool may be another process's, or pinned host memory.

Each kernel compiles once for all pools, so the probe that opens a link warms what its transfers use.
"""

from contextlib import nullcontext

import torch
import triton
import triton.language as tl
from torch import Tensor

from p2pkv.ops.driver import Launcher
from p2pkv.ops.kernels.guards import look_up, record_faults
from p2pkv.ops.rows import Rows

TOKENS = tl.constexpr(16)
WORDS = tl.constexpr(256)


@triton.jit
def _tile(tokens, quads):
    """This program's tokens and words, and which of them exist. Rows count in 16-byte quads of words."""
    tiles_per_row = tl.cdiv(quads * 4, WORDS)
    index = tl.program_id(0) // tiles_per_row * TOKENS + tl.arange(0, TOKENS)
    words = tl.program_id(0) % tiles_per_row * WORDS + tl.arange(0, WORDS)
    counts_faults = (tl.program_id(0) % tiles_per_row == 0) & (tl.program_id(1) == 0)
    return index, index < tokens, words[None, :], (words // 4 < quads)[None, :], counts_faults


@triton.jit
def _slots(
    index, live, table, table_rows, table_columns, faults, counts_faults,
    paged, row, first_layer, start, num_blocks, block_shift,
):  # fmt: skip
    """Each token's slot in this program's layer, and whether it has one. No address precedes its check."""
    position = index.to(tl.int64) + start
    column = position >> block_shift
    block, _ = look_up(table, table_rows, table_columns, row, column, paged != 0, live)
    block = tl.where(paged != 0, block, column)
    valid = live & (block >= 0) & (block < num_blocks)
    if counts_faults:
        record_faults(faults, live & ~valid, row, column, block)
    block = tl.where(valid, block, 0) + (first_layer.to(tl.int64) + tl.program_id(1)) * num_blocks
    return (block << block_shift) + (position - (column << block_shift)), valid


_SHAPE = ["table_rows", "table_columns", "tokens", "quads"]
_SIDE = ["paged", "row", "first_layer", "start", "num_blocks", "block_shift"]


@triton.jit(do_not_specialize=_SHAPE + _SIDE + [f"to_{name}" for name in _SIDE])
def _copy(
    table, faults, pool, to_pool, table_rows, table_columns, tokens, quads,
    paged, row, first_layer, start, num_blocks, block_shift,
    to_paged, to_row, to_first_layer, to_start, to_num_blocks, to_block_shift,
):  # fmt: skip
    index, live, words, in_row, counts_faults = _tile(tokens, quads)
    read, readable = _slots(
        index, live, table, table_rows, table_columns, faults, counts_faults,
        paged, row, first_layer, start, num_blocks, block_shift,
    )  # fmt: skip
    write, writable = _slots(
        index, live, table, table_rows, table_columns, faults, counts_faults,
        to_paged, to_row, to_first_layer, to_start, to_num_blocks, to_block_shift,
    )  # fmt: skip
    mask = (readable & writable)[:, None] & in_row
    data = tl.load(pool + (read * quads * 4)[:, None] + words, mask)
    tl.store(to_pool + (write * quads * 4)[:, None] + words, data, mask)


@triton.jit(do_not_specialize=_SHAPE + _SIDE)
def _checksum(
    table, faults, pool, total, table_rows, table_columns, tokens, quads,
    paged, row, first_layer, start, num_blocks, block_shift,
):  # fmt: skip
    index, live, words, in_row, counts_faults = _tile(tokens, quads)
    read, readable = _slots(
        index, live, table, table_rows, table_columns, faults, counts_faults,
        paged, row, first_layer, start, num_blocks, block_shift,
    )  # fmt: skip
    data = tl.load(pool + (read * quads * 4)[:, None] + words, readable[:, None] & in_row, 0)
    places = ((tl.program_id(1).to(tl.int64) * tokens + index) * quads * 4)[:, None] + words
    tl.atomic_add(total, tl.sum(data.to(tl.int64) * (2 * places + 1)), sem="relaxed")


_launchers: dict[int, Launcher] = {}  # by device


def _side(rows: Rows) -> tuple[int, ...]:
    _, num_blocks, block_size, _ = rows.pool.shape
    paged, block_shift = int(rows.row is not None), block_size.bit_length() - 1
    return paged, rows.row or 0, rows.first_layer, rows.start, num_blocks, block_shift


def _grid(layers: int, tokens: int, words: int) -> tuple[int, int, int]:
    return -(-tokens // TOKENS.value) * -(-words // WORDS.value), layers, 1


def copy_rows(source: Rows, target: Rows, table: Tensor, faults: Tensor, stream: int = 0) -> None:
    layers, tokens, words = target.shape_shared_with(source)
    tensors = table, faults, source.pool, target.pool
    numbers = *table.shape, tokens, words // 4, *_side(source), *_side(target)
    grid, device = _grid(layers, tokens, words), table.get_device()
    # Triton's own launch takes longer than a short copy. It looks for the right variant, and there is one.
    if launcher := _launchers.get(device):
        stream = stream or torch.cuda.current_stream(device).cuda_stream
        if tokens and layers:
            launcher.launch(grid, stream, *map(Tensor.data_ptr, tensors), *numbers)
        return
    with torch.cuda.stream(torch.cuda.ExternalStream(stream)) if stream else nullcontext():
        if kernel := _copy[grid](*tensors, *numbers):  # None in Triton's interpreter
            _launchers[device] = Launcher(kernel, "P" * len(tensors) + "i" * len(numbers))


def checksum_rows(rows: Rows, table: Tensor, faults: Tensor, total: Tensor) -> None:
    _, tokens, words = rows.shape
    numbers = *table.shape, tokens, words // 4, *_side(rows)
    _checksum[_grid(*rows.shape)](table, faults, rows.pool, total, *numbers)
