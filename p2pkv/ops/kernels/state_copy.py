"""Bounds-checked copies of whole state slots within one pool. A slot's length is in quads of four words."""

import triton
import triton.language as tl
from torch import Tensor

from p2pkv.ops.kernels.guards import look_up, record_faults
from p2pkv.ops.metadata import NULL_SLOT
from p2pkv.ops.rows import FAULT_WORDS

_NULL_SLOT = tl.constexpr(NULL_SLOT)
_FAULT_WORDS = tl.constexpr(FAULT_WORDS)
WORDS_PER_PROGRAM = 8192  # summed over all copies


@triton.jit
def _look_up_slots(table, num_table_rows, num_table_columns, num_slots, row, column, column_offset, mask):
    """For one side of each copy: its column after the offset, its slot, and whether both are in bounds."""
    in_row = (column >= 0) & (column < num_table_columns)
    column = tl.where(in_row, column + column_offset, column)
    slot, in_table = look_up(table, num_table_rows, num_table_columns, row, column, in_row, mask)
    return column, slot, in_table & ((slot == _NULL_SLOT) | ((slot >= 0) & (slot < num_slots)))


@triton.jit(
    do_not_specialize=[
        "num_table_rows", "num_table_columns", "num_copies", "column_offset", "num_slots", "num_quads"
    ]
)  # fmt: skip
def _copy_states(
    pool, table, copies, faults,
    num_table_rows, num_table_columns, num_copies, column_offset, num_slots, num_quads,
    PADDED_COPIES: tl.constexpr, TILE_WORDS: tl.constexpr,
):  # fmt: skip
    """One program takes the same few words of every copy, so no other program reads what it writes."""
    indexes = tl.arange(0, PADDED_COPIES)
    copy_mask = indexes < num_copies
    row = tl.load(copies + 3 * indexes, copy_mask, 0)
    source_column = tl.load(copies + 3 * indexes + 1, copy_mask, 0).to(tl.int64)
    target_column = tl.load(copies + 3 * indexes + 2, copy_mask, 0).to(tl.int64)
    source_column, source, source_valid = _look_up_slots(
        table, num_table_rows, num_table_columns, num_slots, row, source_column, column_offset, copy_mask
    )
    target_column, target, target_valid = _look_up_slots(
        table, num_table_rows, num_table_columns, num_slots, row, target_column, column_offset, copy_mask
    )
    if (tl.program_id(0) == 0) & (tl.program_id(1) == 0):  # only one program records the faults
        refused = copy_mask & ~(source_valid & target_valid)
        refused_column = tl.where(source_valid, target_column, source_column)
        refused_slot = tl.where(source_valid, target, source)
        record_faults(faults, refused, row, refused_column, refused_slot)
        tl.store(faults + _FAULT_WORDS + indexes, 1, refused)

    active = source_valid & target_valid & (source != _NULL_SLOT) & (target != _NULL_SLOT)
    words = tl.program_id(0) * TILE_WORDS + tl.arange(0, TILE_WORDS)[None, :]
    mask = active[:, None] & (words // 4 < num_quads)
    layer_start = tl.program_id(1).to(tl.int64) * num_slots
    source_offsets = (layer_start + tl.where(active, source, 0)) * num_quads * 4
    data = tl.load(pool + source_offsets[:, None] + words, mask)
    tl.debug_barrier()  # every thread must read before any writes
    target_offsets = (layer_start + tl.where(active, target, 0)) * num_quads * 4
    tl.store(pool + target_offsets[:, None] + words, data, mask)


def copy_states(pool: Tensor, table: Tensor, copies: Tensor, column_offset: int, faults: Tensor) -> None:
    num_layers, num_slots, num_words = pool.shape
    num_copies = len(copies)
    # The kernel is compiled for each padded count. Padding to a power of four keeps those few.
    padded_copies = 4 ** (((num_copies - 1).bit_length() + 1) // 2)
    tile_words = max(4, WORDS_PER_PROGRAM // padded_copies)
    _copy_states[triton.cdiv(num_words, tile_words), num_layers](
        pool, table, copies, faults, *table.shape, num_copies, column_offset, num_slots, num_words // 4,
        padded_copies, tile_words, num_warps=8,
    )  # fmt: skip
