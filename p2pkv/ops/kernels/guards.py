"""The bounds check that every copy kernel makes before it forms an address, and its record of failures."""

import triton
import triton.language as tl


@triton.jit
def look_up(table, num_table_rows, num_table_columns, row, column, enabled, mask):
    """The table's entries at these places, as int64, and whether each place is in the table.

    A place outside the table gives -1 and is not read. So does one where `enabled` or `mask` is false.
    """
    row_length = tl.where(enabled & (row >= 0) & (row < num_table_rows), num_table_columns, 0)
    in_table = mask & (column >= 0) & (column < row_length)
    offset = tl.where(in_table, row.to(tl.int64) * num_table_columns + column, 0)
    return tl.load(table + offset, in_table, -1).to(tl.int64), in_table


@triton.jit
def record_faults(faults, refused, row, column, block):
    """Count the refused addresses. The first one to be counted also stores its row, column and block."""
    record = faults + tl.zeros(refused.shape, tl.int32)
    is_first = refused & (tl.atomic_add(record, 1, refused, sem="relaxed") == 0)
    tl.store(record + 1, row, is_first)
    tl.store(record + 2, column, is_first)
    tl.store(record + 3, block, is_first)
