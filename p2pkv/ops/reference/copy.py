"""Bounded copies between paged pools, in NumPy: it moves whole rows, on the calling thread alone."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from p2pkv.ops.rows import Rows

Indices = NDArray[np.int64]


def _slots(rows: Rows, table: Tensor, faults: Tensor) -> Indices:
    """Each token's slot in the pool, or -1 if its row, column or block id is out of bounds."""
    _, num_blocks, block_size, _ = rows.pool.shape
    columns, offsets = np.divmod(np.arange(rows.start, rows.start + rows.tokens, dtype=np.int64), block_size)
    blocks = columns
    if rows.row is not None:
        blocks = np.full_like(columns, -1)
        if 0 <= rows.row < table.shape[0]:
            listed = (columns >= 0) & (columns < table.shape[1])
            blocks[listed] = table.numpy()[rows.row, columns[listed]]
    bad = (blocks < 0) | (blocks >= num_blocks)
    if bad.any():
        offender, record = bad.argmax(), faults.numpy()
        if not record[0]:
            record[1:] = rows.row or 0, columns[offender], blocks[offender]
        record[0] += bad.sum()
    return np.where(bad, -1, blocks * block_size + offsets)


def _layers(rows: Rows) -> NDArray[np.int32]:
    return rows.pool[rows.first_layer : rows.first_layer + rows.layers].flatten(1, 2).numpy()


def copy_rows(source: Rows, target: Rows, table: Tensor, faults: Tensor, stream: int = 0) -> None:
    assert not stream  # a CPU has none
    target.shape_shared_with(source)
    read, write = _slots(source, table, faults), _slots(target, table, faults)
    valid = (read >= 0) & (write >= 0)
    # Indexing both sides would copy twice, so a side whose tokens lie in order is sliced instead.
    for origin, destination in zip(_layers(source), _layers(target), strict=True):
        if valid.all() and target.row is None:
            origin.take(read, axis=0, out=destination[write[0] : write[-1] + 1], mode="clip")
        elif valid.all() and source.row is None:
            destination[write] = origin[read[0] : read[-1] + 1]
        else:
            destination[write[valid]] = origin[read[valid]]


def checksum_rows(rows: Rows, table: Tensor, faults: Tensor, total: Tensor) -> None:
    slots = _slots(rows, table, faults)
    _, tokens, words = rows.shape
    places = np.arange(tokens * words, dtype=np.int64).reshape(tokens, words)[slots >= 0]
    for index, layer in enumerate(_layers(rows)):
        weights = 2 * (places + index * tokens * words) + 1
        total += int((layer[slots[slots >= 0]] * weights).sum())
