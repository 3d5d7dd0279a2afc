"""Bounded copies between paged pools, in NumPy: it moves whole rows, on the calling thread alone."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from p2pkv.ops.batch import NULL_SLOT
from p2pkv.ops.rows import FAULT_WORDS, Rows

Indices = NDArray[np.int64]


def _record(faults: Tensor, count: int, row: int, column: int, block: int) -> None:
    record = faults.numpy()
    if not record[0]:
        record[1:FAULT_WORDS] = row, column, block
    record[0] += count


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
        offender = bad.argmax()
        _record(faults, bad.sum(), rows.row or 0, columns[offender], blocks[offender])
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


def copy_states(pool: Tensor, table: Tensor, copies: Tensor, offset: int, faults: Tensor) -> None:
    (rows, columns), pairs = table.shape, []
    for index, (row, *ends) in enumerate(copies.tolist()):
        slots = []
        for given in ends:
            column = given + offset if 0 <= given < columns else given
            listed = 0 <= row < rows and 0 <= column < columns
            slots.append(int(table[row, column]) if listed else -1)
            if not (listed and (slots[-1] == NULL_SLOT or 0 <= slots[-1] < pool.shape[1])):
                _record(faults, 1, row, column, slots[-1])
                faults[FAULT_WORDS + index] = 1
                break
        else:
            pairs += [] if NULL_SLOT in slots else [slots]
    sources, targets = np.array(pairs, np.int64).reshape(-1, 2).T
    for layer in pool.numpy():
        layer[targets] = layer[sources]  # the right side is a copy


def checksum_rows(rows: Rows, table: Tensor, faults: Tensor, total: Tensor) -> None:
    slots = _slots(rows, table, faults)
    _, tokens, words = rows.shape
    places = np.arange(tokens * words, dtype=np.int64).reshape(tokens, words)[slots >= 0]
    for index, layer in enumerate(_layers(rows)):
        weights = 2 * (places + index * tokens * words) + 1
        total += int((layer[slots[slots >= 0]] * weights).sum())
