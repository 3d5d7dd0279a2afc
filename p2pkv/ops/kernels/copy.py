"""Bounds-checked copies between pools. Either pool may be another process's, or in pinned host memory.

Each kernel is compiled once for all pools. So the probe that opens a link loads every kernel that the link's
transfers will use, except those for an `Fp8View`, which a worker loads when it starts. A row's length is
passed in quads of four words, which tells the compiler that every row is aligned to 16 bytes.
"""

from contextlib import nullcontext

import torch
import triton
import triton.language as tl
from torch import Tensor

from p2pkv.ops.driver import KernelLauncher
from p2pkv.ops.kernels.fp8 import decode_fp8, encode_fp8
from p2pkv.ops.kernels.guards import look_up, record_faults
from p2pkv.ops.rows import Fp8View, Rows

# One program takes this many words of this many tokens, in one layer.
TILE_TOKENS = tl.constexpr(16)
TILE_WORDS = tl.constexpr(256)


@triton.jit
def _tile(num_tokens, num_quads):
    """This program's tokens and words, each with its mask, and whether it records its tokens' faults."""
    tiles_per_row = tl.cdiv(num_quads * 4, TILE_WORDS)
    tokens = tl.program_id(0) // tiles_per_row * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    words = tl.program_id(0) % tiles_per_row * TILE_WORDS + tl.arange(0, TILE_WORDS)
    # Many programs check the same token, and only one of them may count it.
    records_faults = (tl.program_id(0) % tiles_per_row == 0) & (tl.program_id(1) == 0)
    return tokens, tokens < num_tokens, words[None, :], (words // 4 < num_quads)[None, :], records_faults


@triton.jit
def _slots(
    tokens, token_mask, table, num_table_rows, num_table_columns, faults, records_faults,
    is_paged, row, first_layer, start, num_blocks, layer_stride, block_shift,
):  # fmt: skip
    """Each token's slot in this program's layer, and whether it is valid. An invalid one is in block 0."""
    position = tokens.to(tl.int64) + start
    column = position >> block_shift
    block, _ = look_up(table, num_table_rows, num_table_columns, row, column, is_paged != 0, token_mask)
    block = tl.where(is_paged != 0, block, column)
    valid = token_mask & (block >= 0) & (block < num_blocks)
    if records_faults:
        record_faults(faults, token_mask & ~valid, row, column, block)
    block = tl.where(valid, block, 0) + (first_layer.to(tl.int64) + tl.program_id(1)) * layer_stride
    return (block << block_shift) + (position - (column << block_shift)), valid


@triton.jit
def _unquantized(pool, slots, num_quads, scales, first_layer, HEAD_DIM: tl.constexpr):
    """For a pool with an `Fp8View`: the pointers to this program's elements, their mask and their scales."""
    tile = tl.program_id(0) % tl.cdiv(num_quads * 4, TILE_WORDS)
    columns = tile * (4 * TILE_WORDS) + tl.arange(0, 4 * TILE_WORDS)[None, :]
    layer_scales = scales + 2 * (first_layer + tl.program_id(1))
    column_scales = tl.where(columns // HEAD_DIM % 2 == 0, tl.load(layer_scales), tl.load(layer_scales + 1))
    return pool + (slots * num_quads * 16)[:, None] + columns, columns // 16 < num_quads, column_scales


@triton.jit
def _load_words(pool, slots, valid, words, word_mask, num_quads, scales, first_layer, HEAD_DIM: tl.constexpr):
    if scales is None:
        data = tl.load(pool + (slots * num_quads * 4)[:, None] + words, valid[:, None] & word_mask, 0)
    else:
        pointers, mask, column_scales = _unquantized(pool, slots, num_quads, scales, first_layer, HEAD_DIM)
        values = tl.load(pointers, valid[:, None] & mask, 0.0).to(tl.float32)
        # Integer arithmetic does the rounding. With the GPU's own conversion, Triton 3.6 gives a kernel that
        # gets a byte of some words wrong.
        codes = encode_fp8(values * (1 / column_scales), tl.uint8).to(tl.int32)
        data = tl.sum(tl.reshape(codes, [TILE_TOKENS, TILE_WORDS, 4]) << (8 * tl.arange(0, 4)), 2)
    return data


@triton.jit
def _store_words(
    data, pool, slots, valid, words, word_mask, num_quads, scales, first_layer, HEAD_DIM: tl.constexpr
):
    if scales is None:
        tl.store(pool + (slots * num_quads * 4)[:, None] + words, data, valid[:, None] & word_mask)
    else:
        pointers, mask, column_scales = _unquantized(pool, slots, num_quads, scales, first_layer, HEAD_DIM)
        codes = tl.reshape(data[:, :, None] >> (8 * tl.arange(0, 4)), [TILE_TOKENS, 4 * TILE_WORDS])
        values = decode_fp8(codes.to(tl.uint8)).to(tl.float32)
        tl.store(pointers, values * column_scales, valid[:, None] & mask)


_SHAPE_ARGS = ["num_table_rows", "num_table_columns", "num_tokens", "num_quads"]
_ROWS_ARGS = ["is_paged", "row", "first_layer", "start", "num_blocks", "layer_stride", "block_shift"]
_SOURCE_ARGS = [f"source_{name}" for name in _ROWS_ARGS]
_TARGET_ARGS = [f"target_{name}" for name in _ROWS_ARGS]


@triton.jit(do_not_specialize=_SHAPE_ARGS + _SOURCE_ARGS + _TARGET_ARGS)
def _copy_rows(
    table, faults, source_pool, target_pool, num_table_rows, num_table_columns, num_tokens, num_quads,
    source_is_paged, source_row, source_first_layer, source_start,
    source_num_blocks, source_layer_stride, source_block_shift,
    target_is_paged, target_row, target_first_layer, target_start,
    target_num_blocks, target_layer_stride, target_block_shift,
    source_scales, target_scales, HEAD_DIM: tl.constexpr,
):  # fmt: skip
    tokens, token_mask, words, word_mask, records_faults = _tile(num_tokens, num_quads)
    source_slots, source_valid = _slots(
        tokens, token_mask, table, num_table_rows, num_table_columns, faults, records_faults,
        source_is_paged, source_row, source_first_layer, source_start,
        source_num_blocks, source_layer_stride, source_block_shift,
    )  # fmt: skip
    target_slots, target_valid = _slots(
        tokens, token_mask, table, num_table_rows, num_table_columns, faults, records_faults,
        target_is_paged, target_row, target_first_layer, target_start,
        target_num_blocks, target_layer_stride, target_block_shift,
    )  # fmt: skip
    valid = source_valid & target_valid
    data = _load_words(
        source_pool, source_slots, valid, words, word_mask, num_quads, source_scales, source_first_layer,
        HEAD_DIM,
    )  # fmt: skip
    _store_words(
        data, target_pool, target_slots, valid, words, word_mask, num_quads, target_scales,
        target_first_layer, HEAD_DIM,
    )  # fmt: skip


@triton.jit(do_not_specialize=_SHAPE_ARGS + _ROWS_ARGS)
def _checksum_rows(
    table, faults, pool, total, num_table_rows, num_table_columns, num_tokens, num_quads,
    is_paged, row, first_layer, start, num_blocks, layer_stride, block_shift,
    scales, HEAD_DIM: tl.constexpr,
):  # fmt: skip
    tokens, token_mask, words, word_mask, records_faults = _tile(num_tokens, num_quads)
    slots, valid = _slots(
        tokens, token_mask, table, num_table_rows, num_table_columns, faults, records_faults,
        is_paged, row, first_layer, start, num_blocks, layer_stride, block_shift,
    )  # fmt: skip
    data = _load_words(pool, slots, valid, words, word_mask, num_quads, scales, first_layer, HEAD_DIM)
    word_indexes = ((tl.program_id(1).to(tl.int64) * num_tokens + tokens) * num_quads * 4)[:, None] + words
    tl.atomic_add(total, tl.sum(data.to(tl.int64) * (2 * word_indexes + 1)), sem="relaxed")


_copy_launchers: dict[int, KernelLauncher] = {}  # by device index


def _rows_args(rows: Rows) -> tuple[int, ...]:
    """The values of `_ROWS_ARGS`. A block size is always a power of two."""
    _, num_blocks, block_size, row_words = rows.pool.shape
    layer_stride = rows.pool.stride(0) // (block_size * row_words)  # in blocks
    is_paged = int(rows.row is not None)
    block_shift = block_size.bit_length() - 1
    return is_paged, rows.row or 0, rows.first_layer, rows.start, num_blocks, layer_stride, block_shift


def _grid(num_layers: int, num_tokens: int, num_words: int) -> tuple[int, int, int]:
    return -(-num_tokens // TILE_TOKENS.value) * -(-num_words // TILE_WORDS.value), num_layers, 1


def _pool_and_scales(rows: Rows) -> tuple[Tensor, Tensor | None]:
    view = rows.fp8_view
    return (rows.pool.view(view.dtype), view.scales) if view else (rows.pool, None)


def _head_dim(view: Fp8View | None) -> int | None:
    return view.head_dim if view else None


def copy_rows(source: Rows, target: Rows, table: Tensor, faults: Tensor, stream: int = 0) -> None:
    num_layers, num_tokens, num_words = target.shape_shared_with(source)
    source_pool, source_scales = _pool_and_scales(source)
    target_pool, target_scales = _pool_and_scales(target)
    view = source.fp8_view or target.fp8_view
    tensors = table, faults, source_pool, target_pool
    integers = *table.shape, num_tokens, num_words // 4, *_rows_args(source), *_rows_args(target)
    grid = _grid(num_layers, num_tokens, num_words)
    device = table.get_device()
    # Triton's launch searches for the right compiled variant, which takes longer than a short copy does.
    # There is only one that does not convert, so every such copy after the first launches it directly.
    if not view and (launcher := _copy_launchers.get(device)):
        stream = stream or torch.cuda.current_stream(device).cuda_stream
        if num_tokens and num_layers:
            launcher.launch(grid, stream, *map(Tensor.data_ptr, tensors), *integers)
        return
    with torch.cuda.stream(torch.cuda.ExternalStream(stream)) if stream else nullcontext():
        kernel = _copy_rows[grid](*tensors, *integers, source_scales, target_scales, _head_dim(view))
    if kernel and not view:  # Triton's interpreter returns None
        _copy_launchers[device] = KernelLauncher(kernel, "P" * len(tensors) + "i" * len(integers))


def checksum_rows(rows: Rows, table: Tensor, faults: Tensor, total: Tensor) -> None:
    num_layers, num_tokens, num_words = rows.shape
    pool, scales = _pool_and_scales(rows)
    integers = *table.shape, num_tokens, num_words // 4, *_rows_args(rows)
    _checksum_rows[_grid(num_layers, num_tokens, num_words)](
        table, faults, pool, total, *integers, scales, _head_dim(rows.fp8_view)
    )
