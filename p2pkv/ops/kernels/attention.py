"""Paged attention. Decodes and prefills share one online-softmax loop over the cache.

They differ in what the rows of a program's matrix products are. For a prefill they are a tile of tokens, in
one head. For a decode they are the query heads that share a KV head, and the program sees only one split of
the context. A second kernel then merges the splits.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from p2pkv.ops.kernels.tiling import launch_first_fitting, uses_tensor_cores
from p2pkv.ops.metadata import QUERY_TILE, AttentionMetadata

FEW_TILES = 16  # a step with no more query tiles than this does not fill the GPU
MAX_SPLITS = 32
MIN_SPLITS = 2  # otherwise a single program would take a long context among many short ones
TARGET_DECODE_PROGRAMS = 512  # contexts are split until about this many programs share the GPU
_QUERY_TILE = tl.constexpr(QUERY_TILE)
_LOG2_E = tl.constexpr(math.log2(math.e))  # the kernels use exp2


@triton.jit
def _attend(
    q, q_positions, acc, exp_sum, max_score, head_cache, block_table, start, stop, scale,
    SLOT_STRIDE: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, KEY_TILE: tl.constexpr,
    WINDOW: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Add the keys from `start` to `stop` to an online softmax, whose state is returned.

    Without `MASKED`, the range must consist of whole key tiles that every query sees. Without a `WINDOW`,
    it must start at a key tile.
    """
    dims = tl.arange(0, q.shape[1])[None, :]
    for tile_start in range(start, stop, KEY_TILE):
        first_key = tl.multiple_of(tile_start, KEY_TILE) if WINDOW is None else tile_start
        key_positions = first_key + tl.arange(0, KEY_TILE)
        key_mask = key_positions < stop if MASKED else tl.full([KEY_TILE], True, tl.int1)
        blocks = tl.load(block_table + key_positions // BLOCK_SIZE, key_mask, 0).to(tl.int64)
        slots = blocks * BLOCK_SIZE + key_positions % BLOCK_SIZE
        k_ptrs = head_cache + slots[:, None] * SLOT_STRIDE + dims
        kv_mask = key_mask[:, None]
        if q.shape[1] != HEAD_DIM:
            kv_mask &= dims < HEAD_DIM
        scores = tl.dot(q, tl.trans(tl.load(k_ptrs, kv_mask, 0.0)), input_precision="ieee")
        if MASKED:
            is_seen = key_positions[None, :] <= q_positions[:, None]
            if WINDOW is not None:
                is_seen &= key_mask[None, :] & (key_positions[None, :] > q_positions[:, None] - WINDOW)
            scores = tl.where(is_seen, scores, -float("inf"))
        new_max_score = tl.maximum(max_score, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_max_score[:, None])
        rescale = tl.exp2(max_score - new_max_score)
        exp_sum = exp_sum * rescale + tl.sum(weights, 1)
        v = tl.load(k_ptrs + HEAD_DIM, kv_mask, 0.0)
        acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
        max_score = new_max_score
    return acc, exp_sum, max_score


@triton.jit
def _prefill_attention(
    q, out, kv_cache, positions, block_table_starts, block_tables, query_tiles, sinks, scale,
    Q_STRIDE: tl.constexpr, NUM_KV_HEADS: tl.constexpr, QUERIES_PER_KV: tl.constexpr, HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, WINDOW: tl.constexpr, KEY_TILE: tl.constexpr,
    NUM_QUERIES: tl.constexpr,
):  # fmt: skip
    """One program takes `NUM_QUERIES` tokens of one query tile, in one head."""
    head = tl.program_id(0)
    tile = tl.num_programs(1) - 1 - tl.program_id(1)  # late tiles see the most keys, so they start first
    first_token = tl.load(query_tiles + 2 * tile)
    num_tokens = tl.load(query_tiles + 2 * tile + 1)
    if NUM_QUERIES < _QUERY_TILE:  # several programs share the query tile
        num_skipped = tl.program_id(2) * NUM_QUERIES
        if num_skipped >= num_tokens:
            return
        first_token += num_skipped
        num_tokens = tl.minimum(num_tokens - num_skipped, NUM_QUERIES)
    first_position = tl.load(positions + first_token)
    block_table = block_tables + tl.load(block_table_starts + first_token)
    rows = tl.arange(0, NUM_QUERIES)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    tokens = (first_token + rows).to(tl.int64)[:, None]
    q_mask = (rows < num_tokens)[:, None] & (dims < HEAD_DIM)
    queries = tl.load(q + tokens * Q_STRIDE + head * HEAD_DIM + dims, q_mask, 0.0)

    acc = tl.zeros([NUM_QUERIES, PADDED_DIM], tl.float32)
    exp_sum = tl.zeros([NUM_QUERIES], tl.float32)
    # A late query may see no key of its first tiles. With -inf here, that would give it a NaN.
    max_score = tl.full([NUM_QUERIES], -1e30, tl.float32)
    if sinks is not None:
        exp_sum += 1
        max_score = tl.zeros([NUM_QUERIES], tl.float32) + tl.load(sinks + head).to(tl.float32) * _LOG2_E
    head_cache = kv_cache + head // QUERIES_PER_KV * 2 * HEAD_DIM
    q_positions = first_position + rows
    if WINDOW is None:
        start = 0
    else:
        # The first query sees keys that have left the last one's window, so these need a mask.
        first_key = tl.maximum(first_position + 1 - WINDOW, 0)
        num_left = tl.maximum(first_position + num_tokens - WINDOW - first_key, 0)
        start = tl.minimum(first_key + tl.cdiv(num_left, KEY_TILE) * KEY_TILE, first_position + num_tokens)
        acc, exp_sum, max_score = _attend(
            queries, q_positions, acc, exp_sum, max_score, head_cache, block_table, first_key, start,
            scale, NUM_KV_HEADS * 2 * HEAD_DIM, HEAD_DIM, BLOCK_SIZE, KEY_TILE, WINDOW, True,
        )  # fmt: skip
    # All these queries see every key from `start` to `diagonal`, so that pass needs no mask.
    diagonal = start + tl.maximum(first_position - start, 0) // KEY_TILE * KEY_TILE
    for masked in tl.static_range(2):
        pass_start, pass_stop = (diagonal, first_position + num_tokens) if masked else (start, diagonal)
        acc, exp_sum, max_score = _attend(
            queries, q_positions, acc, exp_sum, max_score, head_cache, block_table, pass_start, pass_stop,
            scale, NUM_KV_HEADS * 2 * HEAD_DIM, HEAD_DIM, BLOCK_SIZE, KEY_TILE, WINDOW, masked,
        )  # fmt: skip
    out_ptrs = out + (tokens * NUM_KV_HEADS * QUERIES_PER_KV + head) * HEAD_DIM + dims
    tl.store(out_ptrs, acc / exp_sum[:, None], q_mask)


@triton.jit
def _decode_attention(
    q, split_outputs, split_log_sums, kv_cache, positions, block_table_starts, block_tables, scale,
    Q_STRIDE: tl.constexpr, NUM_KV_HEADS: tl.constexpr, QUERIES_PER_KV: tl.constexpr, HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, WINDOW: tl.constexpr, KEY_TILE: tl.constexpr,
    NUM_ROWS: tl.constexpr,
):  # fmt: skip
    """One program takes one split of one decode's context, for the query heads that share one KV head."""
    kv_head = tl.program_id(0)
    split = tl.program_id(1)
    token = tl.program_id(2)
    num_splits = tl.num_programs(1)
    seq_len = tl.load(positions + token) + 1
    first_key = 0 if WINDOW is None else tl.maximum(seq_len - WINDOW, 0)
    split_len = tl.cdiv(tl.cdiv(seq_len - first_key, KEY_TILE), num_splits) * KEY_TILE
    rows = tl.arange(0, NUM_ROWS)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    heads = kv_head * QUERIES_PER_KV + rows
    q_mask = (rows < QUERIES_PER_KV)[:, None] & (dims < HEAD_DIM)
    queries = tl.load(q + token * Q_STRIDE + heads[:, None] * HEAD_DIM + dims, q_mask, 0.0)

    q_positions = tl.full([NUM_ROWS], -1, tl.int32) + seq_len
    acc = tl.zeros([NUM_ROWS, PADDED_DIM], tl.float32)
    exp_sum = tl.zeros([NUM_ROWS], tl.float32)
    max_score = tl.full([NUM_ROWS], -float("inf"), tl.float32)
    head_cache = kv_cache + kv_head * 2 * HEAD_DIM
    block_table = block_tables + tl.load(block_table_starts + token)
    start = first_key + split * split_len
    stop = tl.minimum(start + split_len, seq_len)
    acc, exp_sum, max_score = _attend(
        queries, q_positions, acc, exp_sum, max_score, head_cache, block_table, start, stop, scale,
        NUM_KV_HEADS * 2 * HEAD_DIM, HEAD_DIM, BLOCK_SIZE, KEY_TILE, WINDOW, True,
    )  # fmt: skip
    # An empty split must not divide by 0. Its `max_score` is -inf, so the merge gives it no weight.
    exp_sum = tl.where(exp_sum == 0, 1.0, exp_sum)
    out_rows = (token * NUM_KV_HEADS * QUERIES_PER_KV + heads) * num_splits + split
    tl.store(split_outputs + out_rows[:, None] * HEAD_DIM + dims, acc / exp_sum[:, None], q_mask)
    tl.store(split_log_sums + out_rows, max_score + tl.log2(exp_sum), rows < QUERIES_PER_KV)


@triton.jit(do_not_specialize=["num_splits"])
def _merge_splits(
    split_outputs, split_log_sums, sinks, out, num_splits,
    NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, PADDED_SPLITS: tl.constexpr,
):  # fmt: skip
    """One program takes one head of one decode, and weights each split by its share of the softmax."""
    out_row = tl.program_id(0)
    splits = tl.arange(0, PADDED_SPLITS)
    dims = tl.arange(0, PADDED_DIM)
    rows = out_row * num_splits + splits
    mask = (splits < num_splits)[:, None] & (dims < HEAD_DIM)[None, :]
    outputs = tl.load(split_outputs + rows[:, None] * HEAD_DIM + dims[None, :], mask, 0.0)
    log_sums = tl.load(split_log_sums + rows, splits < num_splits, -float("inf"))
    # All splits of a CUDA graph's padding are empty. The two lower bounds keep its result finite.
    max_log_sum = tl.maximum(tl.max(log_sums), -1e30)
    weights = tl.exp2(log_sums - max_log_sum)
    total_weight = tl.maximum(tl.sum(weights), 1.0)
    if sinks is not None:  # only here, so that it counts once however many splits there are
        total_weight += tl.exp2(tl.load(sinks + out_row % NUM_HEADS).to(tl.float32) * _LOG2_E - max_log_sum)
    merged = tl.sum(outputs * weights[:, None], 0) / total_weight
    tl.store(out + out_row * HEAD_DIM + dims, merged, dims < HEAD_DIM)


class Tiling(NamedTuple):
    num_queries: int  # the tokens that one prefill program takes
    key_tile: int
    num_stages: int


@functools.cache
def _tilings(has_tensor_cores: bool, padded_dim: int) -> list[Tiling]:
    """The fastest tiling comes first. Each later one needs less shared memory."""
    if not has_tensor_cores:
        return [Tiling(num_queries, 16, 1) for num_queries in (QUERY_TILE, 64, 32, 16)]
    key_tile = min(64, 8192 // padded_dim)
    return [Tiling(QUERY_TILE, key_tile, 3), Tiling(64, key_tile, 3), Tiling(32, 16, 2), Tiling(16, 16, 1)]


def attention(
    q: Tensor, kv_cache: Tensor, metadata: AttentionMetadata, scale: float, sinks: Tensor | None = None
) -> Tensor:
    _, num_heads, head_dim = q.shape
    num_kv_heads = kv_cache.shape[1]
    queries_per_kv = num_heads // num_kv_heads
    padded_dim = max(16, triton.next_power_of_2(head_dim))
    out = q.new_empty(q.shape)
    scale *= _LOG2_E.value
    cache_args = kv_cache, metadata.positions, metadata.block_table_starts, metadata.block_tables
    shape_args = (
        q.stride(0),
        num_kv_heads,
        queries_per_kv,
        head_dim,
        padded_dim,
        metadata.block_size,
        metadata.window,
    )
    tilings = _tilings(uses_tensor_cores(q.dtype, q.device), padded_dim)

    if num_decodes := metadata.num_decodes:
        num_splits = min(MAX_SPLITS, max(MIN_SPLITS, TARGET_DECODE_PROGRAMS // (num_decodes * num_kv_heads)))
        split_outputs = q.new_empty(num_decodes * num_heads, num_splits, head_dim, dtype=torch.float32)
        split_log_sums = q.new_empty(num_decodes * num_heads, num_splits, dtype=torch.float32)
        num_rows = max(16, triton.next_power_of_2(queries_per_kv))

        def launch_decodes(tiling: Tiling) -> None:
            _decode_attention[(num_kv_heads, num_splits, num_decodes)](
                q, split_outputs, split_log_sums, *cache_args, scale, *shape_args, tiling.key_tile, num_rows,
                num_warps=4, num_stages=tiling.num_stages,
            )  # fmt: skip

        launch_first_fitting("decode attention", q.device, (q.dtype, shape_args), tilings, launch_decodes)
        _merge_splits[(num_decodes * num_heads,)](
            split_outputs, split_log_sums, sinks, out, num_splits, num_heads, head_dim, padded_dim, MAX_SPLITS
        )

    if num_tiles := len(metadata.query_tiles):
        # With 4 warps, two programs share a multiprocessor. That is faster once they fill the GPU.
        num_warps = 4 if num_tiles > FEW_TILES and padded_dim * q.element_size() <= 256 else 8

        def launch_prefills(tiling: Tiling) -> None:
            _prefill_attention[(num_heads, num_tiles, QUERY_TILE // tiling.num_queries)](
                q, out, *cache_args, metadata.query_tiles, sinks, scale, *shape_args,
                tiling.key_tile, tiling.num_queries, num_warps=num_warps, num_stages=tiling.num_stages,
            )  # fmt: skip

        variant = q.dtype, shape_args, num_warps
        launch_first_fitting("prefill attention", q.device, variant, tilings, launch_prefills)
    return out
