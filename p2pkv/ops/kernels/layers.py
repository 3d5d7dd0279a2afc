"""The memory-bound parts of a layer, fused so that each reads and writes its activations once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from p2pkv.ops.batch import Batch


@triton.jit
def _add_rms_norm(x, residual, weight, out, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    scale = tl.load(weight + columns, inside)
    total = tl.load(x + at, inside, 0.0) + tl.load(residual + at, inside, 0.0)
    tl.store(residual + at, total, inside)
    wide = total.to(tl.float32)
    normed = wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
    tl.store(out + at, scale * normed.to(scale.dtype), inside)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, width = x.shape
    out = torch.empty_like(x)
    _add_rms_norm[(tokens,)](x, residual, weight, out, eps, width, triton.next_power_of_2(width), num_warps=8)
    return out


@triton.jit
def _silu_mul(gate_up, out, WIDTH: tl.constexpr, TILE: tl.constexpr):
    token = tl.program_id(0).to(tl.int64) // tl.cdiv(WIDTH, TILE)
    columns = tl.program_id(0) % tl.cdiv(WIDTH, TILE) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def silu_mul(gate_up: Tensor) -> Tensor:
    tokens, width, tile = len(gate_up), gate_up.shape[1] // 2, 1024
    out = gate_up.new_empty(tokens, width)
    _silu_mul[(tokens * triton.cdiv(width, tile),)](gate_up, out, width, tile)
    return out


@triton.jit
def _rotate(source, target, mask, cos, sin, norm, eps, HALF: tl.constexpr, NORM: tl.constexpr):
    low = tl.load(source, mask, 0.0).to(tl.float32)
    high = tl.load(source + HALF, mask, 0.0).to(tl.float32)
    if NORM:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
        low *= scale * tl.load(norm + tl.zeros(low.shape, tl.int32), mask, 0.0)
        high *= scale * tl.load(norm + tl.zeros(low.shape, tl.int32) + HALF, mask, 0.0)
    tl.store(target, low * cos - high * sin, mask)
    tl.store(target + HALF, high * cos + low * sin, mask)


@triton.jit
def _rope_and_store(
    qkv,
    cos_sin,
    qk_norm,
    eps,
    cache,
    positions,
    table_starts,
    blocks,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    NORM: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PADDED_HALF: tl.constexpr,
):
    """One program takes one token's key and value head, and the query heads that share them."""
    token, head = tl.program_id(0).to(tl.int64) // KV_HEADS, tl.program_id(0) % KV_HEADS
    position = tl.load(positions + token)
    if position < 0:
        return
    block = tl.load(blocks + tl.load(table_starts + token) + position // BLOCK_SIZE).to(tl.int64)
    dims = tl.arange(0, PADDED_HALF)[None, :]
    inside = dims < HALF
    cos = tl.load(cos_sin + position * 2 * HALF + dims, inside)
    sin = tl.load(cos_sin + position * 2 * HALF + HALF + dims, inside)

    heads = qkv + token * (GROUP + 2) * KV_HEADS * 2 * HALF + dims
    group = tl.arange(0, PADDED_GROUP)[:, None]
    q = heads + (head * GROUP + group) * 2 * HALF
    k = heads + (GROUP * KV_HEADS + head) * 2 * HALF
    v = k + KV_HEADS * 2 * HALF
    slot = cache + ((block * BLOCK_SIZE + position % BLOCK_SIZE) * KV_HEADS + head) * 4 * HALF + dims
    v_low, v_high = tl.load(v, inside), tl.load(v + HALF, inside)
    _rotate(q, q, inside & (group < GROUP), cos, sin, qk_norm + dims, eps, HALF, NORM)
    _rotate(k, slot, inside, cos, sin, qk_norm + 2 * HALF + dims, eps, HALF, NORM)
    tl.store(slot + 2 * HALF, v_low, inside)
    tl.store(slot + 3 * HALF, v_high, inside)


def rope_and_store(
    qkv: Tensor, cos_sin: Tensor, qk_norm: Tensor | None, eps: float, cache: Tensor, batch: Batch
) -> None:
    tokens, all_heads, head_dim = qkv.shape
    kv_heads = cache.shape[1]
    group, half = all_heads // kv_heads - 2, head_dim // 2
    _rope_and_store[(tokens * kv_heads,)](
        qkv,
        cos_sin,
        qkv if qk_norm is None else qk_norm,
        eps,
        cache,
        batch.positions,
        batch.table_starts,
        batch.blocks,
        kv_heads,
        group,
        half,
        batch.block_size,
        qk_norm is not None,
        triton.next_power_of_2(group),
        triton.next_power_of_2(half),
        num_warps=1,
    )
