"""Bounds-checked copies between pools. They use NumPy, which copies whole rows and starts no threads."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from p2pkv.ops.metadata import NULL_SLOT
from p2pkv.ops.quantized import FP8, to_fp8
from p2pkv.ops.rows import FAULT_WORDS, Rows


def _record_faults(faults: Tensor, count: int, row: int, column: int, block: int) -> None:
    record = faults.numpy()
    if not record[0]:  # only the first refused address is kept
        record[1:FAULT_WORDS] = row, column, block
    record[0] += count


def _slots(rows: Rows, table: Tensor, faults: Tensor) -> NDArray[np.int64]:
    """Each token's slot in the pool, or -1 if its table row, table column or block id is out of bounds."""
    _, num_blocks, block_size, _ = rows.pool.shape
    positions = np.arange(rows.start, rows.start + rows.tokens, dtype=np.int64)
    columns, offsets = np.divmod(positions, block_size)
    blocks = columns
    if rows.row is not None:
        num_table_rows, num_table_columns = table.shape
        blocks = np.full_like(columns, -1)
        if 0 <= rows.row < num_table_rows:
            in_table = (columns >= 0) & (columns < num_table_columns)
            blocks[in_table] = table.numpy()[rows.row, columns[in_table]]
    refused = (blocks < 0) | (blocks >= num_blocks)
    if refused.any():
        first = refused.argmax()
        _record_faults(faults, refused.sum(), rows.row or 0, columns[first], blocks[first])
    return np.where(refused, -1, blocks * block_size + offsets)


def _layers(rows: Rows) -> NDArray[np.int32]:
    """The pool's memory in the rows' layers, as [layers, slots, words]."""
    return rows.pool[rows.first_layer : rows.first_layer + rows.layers].flatten(1, 2).numpy()


def _read(rows: Rows, layer: int, slots: NDArray[np.int64]) -> NDArray[np.int32]:
    """These slots' words, in the rows' layer with this index."""
    words: NDArray[np.int32] = _layers(rows)[layer, slots]
    if (view := rows.fp8_view) and len(slots):
        kv = torch.from_numpy(words).view(view.dtype).view(len(slots), -1, 2, view.head_dim)
        codes = to_fp8(kv, view.scales[rows.first_layer + layer, :, None]).view(torch.uint8)
        codes[codes == 0xFF] = 0x7F  # a NaN's sign would not survive the way back, but a checksum counts it
        words = codes.flatten(1).view(torch.int32).numpy()
    return words.reshape(len(slots), rows.shape[2])


def _write(rows: Rows, layer: int, slots: NDArray[np.int64], words: NDArray[np.int32]) -> None:
    if not len(slots):
        return
    if view := rows.fp8_view:
        codes = torch.from_numpy(words).view(FP8).view(len(slots), -1, 2, view.head_dim)
        kv = codes.float() * view.scales[rows.first_layer + layer, :, None]
        words = kv.to(view.dtype).flatten(1).view(torch.int32).numpy()
    _layers(rows)[layer, slots] = words


def copy_rows(source: Rows, target: Rows, table: Tensor, faults: Tensor, stream: int = 0) -> None:
    assert not stream  # a CPU has no streams
    target.shape_shared_with(source)
    source_slots = _slots(source, table, faults)
    target_slots = _slots(target, table, faults)
    valid = (source_slots >= 0) & (target_slots >= 0)
    is_plain = valid.all() and not (source.fp8_view or target.fp8_view)
    # Indexing both sides would copy the data twice, so a side without a block table is sliced instead.
    for layer, (source_layer, target_layer) in enumerate(zip(_layers(source), _layers(target), strict=True)):
        if is_plain and target.row is None:
            out = target_layer[target_slots[0] : target_slots[-1] + 1]
            source_layer.take(source_slots, axis=0, out=out, mode="clip")
        elif is_plain and source.row is None:
            target_layer[target_slots] = source_layer[source_slots[0] : source_slots[-1] + 1]
        else:
            _write(target, layer, target_slots[valid], _read(source, layer, source_slots[valid]))


def copy_states(pool: Tensor, table: Tensor, copies: Tensor, column_offset: int, faults: Tensor) -> None:
    num_slots = pool.shape[1]
    num_rows, num_columns = table.shape

    def look_up(row: int, column: int) -> int | None:
        """The slot at this place in the table. If either is out of bounds, record a fault and return None."""
        if 0 <= column < num_columns:  # the offset must not bring a column back into bounds
            column += column_offset
        in_table = 0 <= row < num_rows and 0 <= column < num_columns
        slot = int(table[row, column]) if in_table else -1
        if in_table and (slot == NULL_SLOT or 0 <= slot < num_slots):
            return slot
        _record_faults(faults, 1, row, column, slot)
        return None

    sources = []
    targets = []
    for index, (row, source_column, target_column) in enumerate(copies.tolist()):
        source = look_up(row, source_column)
        target = None if source is None else look_up(row, target_column)  # a copy counts as one fault at most
        if source is None or target is None:
            faults[FAULT_WORDS + index] = 1
        elif NULL_SLOT not in (source, target):
            sources.append(source)
            targets.append(target)
    source_slots, target_slots = np.array([sources, targets], np.int64)
    for layer in pool.numpy():
        layer[target_slots] = layer[source_slots]  # the right side is a copy, so all reads come first


def checksum_rows(rows: Rows, table: Tensor, faults: Tensor, total: Tensor) -> None:
    slots = _slots(rows, table, faults)
    valid = slots >= 0
    _, num_tokens, num_words = rows.shape
    words_per_layer = num_tokens * num_words
    word_indexes = np.arange(words_per_layer, dtype=np.int64).reshape(num_tokens, num_words)[valid]
    for layer in range(rows.layers):
        multipliers = 2 * (word_indexes + layer * words_per_layer) + 1
        total += int((_read(rows, layer, slots[valid]) * multipliers).sum())
