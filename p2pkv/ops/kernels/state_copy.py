"""Bounded copies of whole slots within one pool of recurrent states."""

import triton
import triton.language as tl
from torch import Tensor

from p2pkv.ops.batch import NULL_SLOT
from p2pkv.ops.kernels.guards import look_up, record_faults
from p2pkv.ops.rows import FAULT_WORDS

_NULL, _FAULT_WORDS = tl.constexpr(NULL_SLOT), tl.constexpr(FAULT_WORDS)
TILE_WORDS = 8192  # that one program holds, of all copies together


@triton.jit
def _end(table, table_rows, table_columns, num_slots, row, column, offset, live):
    """One end of each copy: its column, its slot, and whether both are in bounds."""
    in_row = (column >= 0) & (column < table_columns)
    column = tl.where(in_row, column + offset, column)
    slot, listed = look_up(table, table_rows, table_columns, row, column, in_row, live)
    return column, slot, listed & ((slot == _NULL) | ((slot >= 0) & (slot < num_slots)))


@triton.jit(do_not_specialize=["table_rows", "table_columns", "count", "offset", "num_slots", "quads"])
def _copy_states(
    pool, table, copies, faults, table_rows, table_columns, count, offset, num_slots, quads,
    COPIES: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    """A program takes the same few words of every copy, so no other program reads what it writes."""
    each = tl.arange(0, COPIES)
    live = each < count
    row = tl.load(copies + 3 * each, live, 0)
    source_column = tl.load(copies + 3 * each + 1, live, 0).to(tl.int64)
    target_column = tl.load(copies + 3 * each + 2, live, 0).to(tl.int64)
    source_column, source, readable = _end(
        table, table_rows, table_columns, num_slots, row, source_column, offset, live
    )
    target_column, target, writable = _end(
        table, table_rows, table_columns, num_slots, row, target_column, offset, live
    )
    if (tl.program_id(0) == 0) & (tl.program_id(1) == 0):
        bad, column = live & ~(readable & writable), tl.where(readable, target_column, source_column)
        record_faults(faults, bad, row, column, tl.where(readable, target, source))
        tl.store(faults + _FAULT_WORDS + each, 1, bad)

    valid = readable & writable & (source != _NULL) & (target != _NULL)
    words = tl.program_id(0) * WORDS + tl.arange(0, WORDS)[None, :]
    mask, layer = valid[:, None] & (words // 4 < quads), tl.program_id(1).to(tl.int64) * num_slots
    data = tl.load(pool + ((layer + tl.where(valid, source, 0)) * quads * 4)[:, None] + words, mask)
    tl.debug_barrier()  # every thread reads before any writes
    tl.store(pool + ((layer + tl.where(valid, target, 0)) * quads * 4)[:, None] + words, data, mask)


def copy_states(pool: Tensor, table: Tensor, copies: Tensor, offset: int, faults: Tensor) -> None:
    (layers, num_slots, words), count = pool.shape, len(copies)
    padded = 4 ** (((count - 1).bit_length() + 1) // 2)  # each size is compiled, so there are few
    tile = max(4, TILE_WORDS // padded)
    _copy_states[triton.cdiv(words, tile), layers](
        pool, table, copies, faults, *table.shape, count, offset, num_slots, words // 4, padded, tile,
        num_warps=8,
    )  # fmt: skip
