"""What every copy kernel does before it forms an address, and what it does instead if that is unsafe."""

import triton
import triton.language as tl


@triton.jit
def look_up(table, table_rows, table_columns, row, column, usable, live):
    """The block ids at these places in 64 bits, or -1, and whether the table has each place."""
    columns = tl.where(usable & (row >= 0) & (row < table_rows), table_columns, 0)
    listed = live & (column >= 0) & (column < columns)
    entry = tl.where(listed, row.to(tl.int64) * table_columns + column, 0)
    return tl.load(table + entry, listed, -1).to(tl.int64), listed


@triton.jit
def record_faults(faults, bad, row, column, block):
    """Count the offenders. Whichever comes first leaves its row, column and block."""
    record = faults + tl.zeros(bad.shape, tl.int32)
    first = bad & (tl.atomic_add(record, 1, bad, sem="relaxed") == 0)
    tl.store(record + 1, row, first)
    tl.store(record + 2, column, first)
    tl.store(record + 3, block, first)
