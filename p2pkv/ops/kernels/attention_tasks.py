"""Paged attention. One kernel runs the tasks of `attention_plan`, and another merges partial results.

Both read their number of items from the device, and a program takes every n-th item. So a grid of any size
computes the whole step, and a CUDA graph can hold one for steps of many shapes.

Latent attention is the variant with a `ROPE_DIM`. Its one KV head is a latent, which serves as both the key
and the value, followed by that many more dimensions of the key.
"""

import math

import triton
import triton.language as tl

from p2pkv.ops import attention_plan
from p2pkv.ops.kernels.fp8 import decode_fp8, quantize_rows
from p2pkv.ops.kernels.overlap import wait_for_earlier_kernels

_FIRST_ENTRY = tl.constexpr(attention_plan.FIRST_ENTRY)
_NUM_ENTRIES = tl.constexpr(attention_plan.NUM_ENTRIES)
_TABLE_START = tl.constexpr(attention_plan.TABLE_START)
_KEY_START = tl.constexpr(attention_plan.KEY_START)
_KEY_STOP = tl.constexpr(attention_plan.KEY_STOP)
_NUM_TASK_COLUMNS = tl.constexpr(attention_plan.NUM_TASK_COLUMNS)
_NO_PARTIAL = tl.constexpr(attention_plan.NO_PARTIAL)
LOG2_E = tl.constexpr(math.log2(math.e))  # the kernels use exp2
# In place of -inf as the largest score so far. A row may see no key of a tile, and -inf minus -inf is NaN.
_NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def _load_kv(pointers, mask, dtype: tl.constexpr):
    """Keys or values in this type. Those in fp8 are left unscaled."""
    stored = tl.load(pointers, mask, 0.0)
    if stored.dtype != dtype:
        stored = decode_fp8(stored).to(dtype)
    return stored


@triton.jit
def _attend(
    q, q_rope, q_positions, acc, exp_sum, max_score, head_cache, block_table, start, stop, scales,
    SLOT_STRIDE: tl.constexpr, HEAD_DIM: tl.constexpr, ROPE_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    KEY_TILE: tl.constexpr, WINDOW: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Add the keys from `start` to `stop` to an online softmax, whose state is returned.

    Without `MASKED`, the range must consist of whole key tiles that every row sees.
    """
    dims = tl.arange(0, q.shape[1])[None, :]
    # In fp8, the second product would need the values transposed, which costs more than it saves.
    v_dtype: tl.constexpr = tl.float16 if q.dtype == tl.float8e4nv else q.dtype
    for tile_start in range(start, stop, KEY_TILE):
        key_positions = tile_start + tl.arange(0, KEY_TILE)
        key_mask = key_positions < stop if MASKED else tl.full([KEY_TILE], True, tl.int1)
        unsigned_positions = key_positions.to(tl.uint32)  # these divide with one shift
        blocks = tl.load(block_table + unsigned_positions // BLOCK_SIZE, key_mask, 0).to(tl.uint32)
        slots = (blocks * BLOCK_SIZE + unsigned_positions % BLOCK_SIZE).to(tl.int64)
        k_ptrs = head_cache + slots[:, None] * SLOT_STRIDE + dims
        kv_mask = key_mask[:, None]
        if q.shape[1] != HEAD_DIM:
            kv_mask &= dims < HEAD_DIM
        k = _load_kv(k_ptrs, kv_mask, q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if ROPE_DIM:
            rope_dims = tl.arange(0, q_rope.shape[1])[None, :]
            rope_ptrs = head_cache + slots[:, None] * SLOT_STRIDE + HEAD_DIM + rope_dims
            k_rope = _load_kv(rope_ptrs, key_mask[:, None] & (rope_dims < ROPE_DIM), q.dtype)
            scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee")
        if MASKED:
            is_seen = key_positions[None, :] <= tl.minimum(q_positions, stop - 1)[:, None]
            if WINDOW is not None:
                is_seen &= key_positions[None, :] > q_positions[:, None] - WINDOW
            scores = tl.where(is_seen, scores, -float("inf"))
        new_max_score = tl.maximum(max_score, tl.max(scores, 1) * scales)
        weights = tl.exp2(scores * scales[:, None] - new_max_score[:, None])
        rescale = tl.exp2(max_score - new_max_score)
        exp_sum = exp_sum * rescale + tl.sum(weights, 1)
        v = k if ROPE_DIM else _load_kv(k_ptrs + HEAD_DIM, kv_mask, v_dtype)
        acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
        max_score = new_max_score
    return acc, exp_sum, max_score


@triton.jit
def run_tasks(
    tasks, num_tasks, entries, q, out, partial_outputs, partial_log_sums, kv_cache, positions, block_tables,
    sinks, kv_scales, scale,
    Q_STRIDE: tl.constexpr, NUM_KV_HEADS: tl.constexpr, QUERIES_PER_KV: tl.constexpr, HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, ROPE_DIM: tl.constexpr, PADDED_ROPE_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, WINDOW: tl.constexpr, IS_WIDE: tl.constexpr,
    FP8_QUERIES: tl.constexpr, ROW_TILE: tl.constexpr, KEY_TILE: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """One program takes one KV head, and `ROW_TILE` rows of a task. A row is one query head of one token."""
    num_heads: tl.constexpr = NUM_KV_HEADS * QUERIES_PER_KV
    slot_stride: tl.constexpr = HEAD_DIM + ROPE_DIM if ROPE_DIM else NUM_KV_HEADS * 2 * HEAD_DIM
    kv_head = tl.program_id(0)
    head_cache = kv_cache + kv_head * 2 * HEAD_DIM
    v_scale = 1.0
    if kv_scales is not None:
        scale *= tl.load(kv_scales)
        v_scale = tl.load(kv_scales + 1)
    for index in range(tl.program_id(2), tl.load(num_tasks), tl.num_programs(2)):
        task = tasks + index * _NUM_TASK_COLUMNS
        first_entry = tl.load(task + _FIRST_ENTRY)
        num_entries = tl.load(task + _NUM_ENTRIES)
        block_table = block_tables + tl.load(task + _TABLE_START)
        start = tl.load(task + _KEY_START)
        stop = tl.load(task + _KEY_STOP)
        first_row = tl.program_id(1) * ROW_TILE
        stop = tl.where(first_row < num_entries * QUERIES_PER_KV, stop, start)

        rows = first_row + tl.arange(0, ROW_TILE)
        row_mask = rows < num_entries * QUERIES_PER_KV
        heads = kv_head * QUERIES_PER_KV + rows % QUERIES_PER_KV
        # The rows beyond the end repeat the last token, and are not stored.
        row_entries = first_entry + tl.minimum(rows // QUERIES_PER_KV, num_entries - 1)
        tokens = tl.load(entries + 2 * row_entries)
        q_positions = tl.load(positions + tokens)
        # Either all of a task's results are partial, or none is.
        is_final = tl.load(entries + 2 * first_entry + 1) == _NO_PARTIAL
        dims = tl.arange(0, PADDED_DIM)[None, :]
        q_rows = q + (tokens.to(tl.int64) * Q_STRIDE + heads * (HEAD_DIM + ROPE_DIM))[:, None]
        q_ptrs = q_rows + dims
        wait_for_earlier_kernels(launch_pdl)
        q_tile = tl.load(q_ptrs, dims < HEAD_DIM, 0.0)
        scales = tl.full([ROW_TILE], scale, tl.float32)
        if FP8_QUERIES:
            q_tile, q_scales = quantize_rows(q_tile, kv_cache.dtype.element_ty)
            scales *= q_scales
            # Only a large product is faster in fp8. A small one takes the same numbers as float16, so that
            # a token's result does not depend on its kind of task.
            if not IS_WIDE or PADDED_DIM < 32 or q_tile.dtype == tl.uint8:
                q_tile = decode_fp8(q_tile)
        elif kv_scales is not None and q_tile.dtype == tl.bfloat16:
            q_tile = q_tile.to(tl.float16)  # fp8 becomes float16 in one instruction, but bfloat16 in three
        q_rope = None
        if ROPE_DIM:
            rope_dims = tl.arange(0, PADDED_ROPE_DIM)[None, :]
            q_rope = tl.load(q_rows + HEAD_DIM + rope_dims, rope_dims < ROPE_DIM, 0.0).to(q_tile.dtype)

        acc = tl.zeros([ROW_TILE, PADDED_DIM], tl.float32)
        exp_sum = tl.zeros([ROW_TILE], tl.float32)
        max_score = tl.full([ROW_TILE], _NO_SCORE, tl.float32)
        if IS_WIDE:
            stop = tl.minimum(stop, tl.max(q_positions) + 1)  # later keys are for the task's later rows
            if WINDOW is not None:
                # The first token sees keys that have left the last one's window, so these need a mask.
                num_left = tl.maximum(tl.max(q_positions) + 1 - WINDOW - start, 0)
                edge = tl.minimum(start + tl.cdiv(num_left, KEY_TILE) * KEY_TILE, stop)
                acc, exp_sum, max_score = _attend(
                    q_tile, q_rope, q_positions, acc, exp_sum, max_score, head_cache, block_table,
                    start, edge, scales, slot_stride, HEAD_DIM, ROPE_DIM, BLOCK_SIZE, KEY_TILE, WINDOW, True,
                )  # fmt: skip
                start = edge
            num_seen_by_all = tl.maximum(tl.minimum(tl.min(q_positions) + 1, stop) - start, 0)
            diagonal = start + num_seen_by_all // KEY_TILE * KEY_TILE
            acc, exp_sum, max_score = _attend(
                q_tile, q_rope, q_positions, acc, exp_sum, max_score, head_cache, block_table,
                start, diagonal, scales, slot_stride, HEAD_DIM, ROPE_DIM, BLOCK_SIZE, KEY_TILE, WINDOW, False,
            )  # fmt: skip
            start = diagonal
        acc, exp_sum, max_score = _attend(
            q_tile, q_rope, q_positions, acc, exp_sum, max_score, head_cache, block_table,
            start, stop, scales, slot_stride, HEAD_DIM, ROPE_DIM, BLOCK_SIZE, KEY_TILE, WINDOW, True,
        )  # fmt: skip

        # A row that saw no key must not divide by 0. With its `max_score`, the merge gives it no weight.
        exp_sum = tl.where(exp_sum == 0, 1.0, exp_sum)
        divisor = exp_sum
        if sinks is not None:  # for partial results the merge adds the sink, so that it counts once
            sink_weights = tl.exp2(tl.load(sinks + heads).to(tl.float32) * LOG2_E - max_score)
            divisor += tl.where(is_final, sink_weights, 0.0)
        result = acc * (v_scale / divisor)[:, None]
        out_mask = row_mask[:, None] & (dims < HEAD_DIM)
        if is_final:
            out_rows = tokens.to(tl.int64) * num_heads + heads
            tl.store(out + out_rows[:, None] * HEAD_DIM + dims, result, out_mask)
        else:
            partial_rows = tl.load(entries + 2 * row_entries + 1) * num_heads + heads
            tl.store(partial_outputs + partial_rows[:, None] * HEAD_DIM + dims, result, out_mask)
            tl.store(partial_log_sums + partial_rows, max_score + tl.log2(exp_sum), row_mask)
    wait_for_earlier_kernels(launch_pdl)  # if there was no task


@triton.jit
def merge_partials(
    merges, num_merges, partial_outputs, partial_log_sums, sinks, out,
    NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, TILE: tl.constexpr,
    launch_pdl: tl.constexpr,
):  # fmt: skip
    """One program takes one head of a token, and weights each partial result by its share of the softmax.

    A token without any is the padding of a CUDA graph. It gets zeros, so that all padding is alike and goes
    to the same few experts.
    """
    head = tl.program_id(0)
    dims = tl.arange(0, PADDED_DIM)
    for index in range(tl.program_id(1), tl.load(num_merges), tl.num_programs(1)):
        token = tl.load(merges + 3 * index).to(tl.int64)
        first = tl.load(merges + 3 * index + 1)
        count = tl.load(merges + 3 * index + 2)
        acc = tl.zeros([PADDED_DIM], tl.float32)
        total_weight = tl.zeros([], tl.float32)
        max_log_sum = tl.full([], _NO_SCORE, tl.float32)
        if sinks is not None:
            total_weight += 1
            max_log_sum = tl.load(sinks + head).to(tl.float32) * LOG2_E
        wait_for_earlier_kernels(launch_pdl)
        for tile_start in range(0, count, TILE):
            offsets = tile_start + tl.arange(0, TILE)
            rows = (first + offsets) * NUM_HEADS + head
            mask = (offsets < count)[:, None] & (dims < HEAD_DIM)[None, :]
            outputs = tl.load(partial_outputs + rows[:, None] * HEAD_DIM + dims[None, :], mask, 0.0)
            log_sums = tl.load(partial_log_sums + rows, offsets < count, -float("inf"))
            new_max_log_sum = tl.maximum(max_log_sum, tl.max(log_sums))
            weights = tl.exp2(log_sums - new_max_log_sum)
            rescale = tl.exp2(max_log_sum - new_max_log_sum)
            acc = acc * rescale + tl.sum(outputs * weights[:, None], 0)
            total_weight = total_weight * rescale + tl.sum(weights)
            max_log_sum = new_max_log_sum
        merged = acc / tl.maximum(total_weight, 1.0)
        tl.store(out + (token * NUM_HEADS + head) * HEAD_DIM + dims, merged, dims < HEAD_DIM)
    wait_for_earlier_kernels(launch_pdl)  # if there was no merge
