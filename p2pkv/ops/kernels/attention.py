"""Paged attention. Decodes and prompt chunks share one online-softmax loop over the cache.

They differ in what makes the rows of a program's matrix products: for a chunk, a tile of tokens in
one head; for a decode, the query heads that share a KV head, over one split of the context.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from p2pkv.ops.batch import QUERY_TILE, Batch
from p2pkv.ops.kernels.tiling import launch_fitting, uses_tensor_cores

FEW_TILES = 16
MAX_SPLITS = 32
MIN_SPLITS = 2  # or one long context among short ones would set the pace alone
DECODE_PROGRAMS = 512  # contexts are split until about this many programs share the GPU
_QUERY_TILE = tl.constexpr(QUERY_TILE)


@triton.jit
def _attend(
    q,
    q_positions,
    weighted,
    total,
    peak,
    head_cache,
    table,
    start,
    stop,
    scale,
    SLOT_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
):
    """Fold keys `start` to `stop` into a running softmax. Unmasked ones are whole tiles, seen by all."""
    dims = tl.arange(0, q.shape[1])[None, :]
    for first in range(start, stop, KEYS):
        keys = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
        live = keys < stop if MASKED else tl.full([KEYS], True, tl.int1)
        blocks = tl.load(table + keys // BLOCK_SIZE, live, 0).to(tl.int64)
        at = head_cache + (blocks * BLOCK_SIZE + keys % BLOCK_SIZE)[:, None] * SLOT_STRIDE + dims
        readable = live[:, None]
        if q.shape[1] != HEAD_DIM:
            readable &= dims < HEAD_DIM
        scores = tl.dot(q, tl.trans(tl.load(at, readable, 0.0)), input_precision="ieee")
        if MASKED:
            scores = tl.where(keys[None, :] <= q_positions[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        v = tl.load(at + HEAD_DIM, readable, 0.0)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision="ieee")
        peak = new_peak
    return weighted, total, peak


@triton.jit
def _chunks(
    q,
    out,
    cache,
    positions,
    table_starts,
    blocks,
    tiles,
    scale,
    Q_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    TILE: tl.constexpr,
):
    head = tl.program_id(0)
    tile = tl.num_programs(1) - 1 - tl.program_id(1)  # late tiles see the most keys, so they start first
    first, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    if TILE < _QUERY_TILE:  # several programs share the batch's tile
        skipped = tl.program_id(2) * TILE
        if skipped >= count:
            return
        first += skipped
        count = tl.minimum(count - skipped, TILE)
    position = tl.load(positions + first)
    table = blocks + tl.load(table_starts + first)
    rows, dims = tl.arange(0, TILE), tl.arange(0, PADDED_DIM)[None, :]
    tokens = (first + rows).to(tl.int64)[:, None]
    inside = (rows < count)[:, None] & (dims < HEAD_DIM)
    queries = tl.load(q + tokens * Q_STRIDE + head * HEAD_DIM + dims, inside, 0.0)

    weighted = tl.zeros([TILE, PADDED_DIM], tl.float32)
    total = tl.zeros([TILE], tl.float32)
    peak = tl.full([TILE], -float("inf"), tl.float32)
    head_cache = cache + head // GROUP * 2 * HEAD_DIM
    diagonal = position // KEYS * KEYS
    for masked in tl.static_range(2):
        start, stop = (diagonal, position + count) if masked else (0, diagonal)
        weighted, total, peak = _attend(
            queries, position + rows, weighted, total, peak, head_cache, table, start, stop, scale,
            KV_HEADS * 2 * HEAD_DIM, HEAD_DIM, BLOCK_SIZE, KEYS, masked,
        )  # fmt: skip
    tl.store(out + (tokens * KV_HEADS * GROUP + head) * HEAD_DIM + dims, weighted / total[:, None], inside)


@triton.jit
def _decode_splits(
    q,
    partial,
    log_totals,
    cache,
    positions,
    table_starts,
    blocks,
    scale,
    Q_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
):
    kv_head, split, token = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(1)
    length = tl.load(positions + token) + 1
    share = tl.cdiv(tl.cdiv(length, KEYS), splits) * KEYS
    rows, dims = tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)[None, :]
    heads = kv_head * GROUP + rows
    inside = (rows < GROUP)[:, None] & (dims < HEAD_DIM)
    queries = tl.load(q + token * Q_STRIDE + heads[:, None] * HEAD_DIM + dims, inside, 0.0)

    weighted, total, peak = _attend(
        queries, tl.full([ROWS], -1, tl.int32) + length,
        tl.zeros([ROWS, PADDED_DIM], tl.float32), tl.zeros([ROWS], tl.float32),
        tl.full([ROWS], -float("inf"), tl.float32),
        cache + kv_head * 2 * HEAD_DIM, blocks + tl.load(table_starts + token),
        split * share, tl.minimum((split + 1) * share, length), scale,
        KV_HEADS * 2 * HEAD_DIM, HEAD_DIM, BLOCK_SIZE, KEYS, True,
    )  # fmt: skip
    total = tl.where(total == 0, 1.0, total)  # an empty split: its peak of -inf gives it no weight
    at = (token * KV_HEADS * GROUP + heads) * splits + split
    tl.store(partial + at[:, None] * HEAD_DIM + dims, weighted / total[:, None], inside)
    tl.store(log_totals + at, peak + tl.log2(total), rows < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _decode_merge(
    partial, log_totals, out, splits, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, SPLITS: tl.constexpr
):
    head = tl.program_id(0)
    each, dims = tl.arange(0, SPLITS), tl.arange(0, PADDED_DIM)
    at = head * splits + each
    inside = (each < splits)[:, None] & (dims < HEAD_DIM)[None, :]
    values = tl.load(partial + at[:, None] * HEAD_DIM + dims[None, :], inside, 0.0)
    logs = tl.load(log_totals + at, each < splits, -float("inf"))
    weights = tl.exp2(logs - tl.maximum(tl.max(logs), -1e30))  # padding has no split at all
    merged = tl.sum(values * weights[:, None], 0) / tl.maximum(tl.sum(weights), 1.0)
    tl.store(out + head * HEAD_DIM + dims, merged, dims < HEAD_DIM)


class Tiling(NamedTuple):
    queries: int  # tokens of a prompt chunk in one program
    keys: int
    stages: int


@functools.cache
def _tilings(tensor_cores: bool, padded_dim: int) -> list[Tiling]:
    """The fastest first, and then ones that need ever less shared memory."""
    if not tensor_cores:
        return [Tiling(queries, 16, 1) for queries in (QUERY_TILE, 64, 32, 16)]
    keys = min(64, 8192 // padded_dim)
    return [Tiling(QUERY_TILE, keys, 3), Tiling(64, keys, 3), Tiling(32, 16, 2), Tiling(16, 16, 1)]


def attention(q: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
    _, heads, head_dim = q.shape
    kv_heads, padded_dim = cache.shape[1], max(16, triton.next_power_of_2(head_dim))
    group = heads // kv_heads
    out = q.new_empty(q.shape)
    tables = (cache, batch.positions, batch.table_starts, batch.blocks)
    scale *= math.log2(math.e)
    shape = (q.stride(0), kv_heads, group, head_dim, padded_dim, batch.block_size)
    tilings = _tilings(uses_tensor_cores(q.dtype, q.device), padded_dim)

    if batch.decodes:
        splits = min(MAX_SPLITS, max(MIN_SPLITS, DECODE_PROGRAMS // (batch.decodes * kv_heads)))
        partial = q.new_empty(batch.decodes * heads, splits, head_dim, dtype=torch.float32)
        log_totals = q.new_empty(batch.decodes * heads, splits, dtype=torch.float32)
        rows = max(16, triton.next_power_of_2(group))

        def launch_decodes(tiling: Tiling) -> None:
            _decode_splits[(kv_heads, splits, batch.decodes)](
                q, partial, log_totals, *tables, scale, *shape, tiling.keys, rows,
                num_warps=4, num_stages=tiling.stages,
            )  # fmt: skip

        launch_fitting("decode attention", q.device, (q.dtype, shape), tilings, launch_decodes)
        _decode_merge[(len(partial),)](partial, log_totals, out, splits, head_dim, padded_dim, MAX_SPLITS)
    if tiles := len(batch.tiles):
        # Two narrow programs to a multiprocessor are faster, once there are enough to fill the GPU.
        warps = 4 if tiles > FEW_TILES and padded_dim * q.element_size() <= 256 else 8

        def launch_chunks(tiling: Tiling) -> None:
            _chunks[(heads, tiles, QUERY_TILE // tiling.queries)](
                q, out, *tables, batch.tiles, scale, *shape, tiling.keys, tiling.queries,
                num_warps=warps, num_stages=tiling.stages,
            )  # fmt: skip

        launch_fitting("prefill attention", q.device, (q.dtype, shape, warps), tilings, launch_chunks)
    return out
