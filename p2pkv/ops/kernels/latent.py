"""Writes latent attention's cache. The attention itself is a variant of the kernel in `attention_tasks`."""

import triton
import triton.language as tl
from torch import Tensor

from p2pkv.ops.kernels.fp8 import as_argument
from p2pkv.ops.kernels.layers import kv_slot, store_cached
from p2pkv.ops.kernels.overlap import can_overlap, wait_for_earlier_kernels
from p2pkv.ops.metadata import AttentionMetadata, LatentParameters


@triton.jit
def _rotate(
    source, target, target_scale, pairs, mask, cos, sin, NUM_PAIRS: tl.constexpr, IS_INTERLEAVED: tl.constexpr
):
    """The target gets the first of every pair, and then the second of every pair."""
    firsts = 2 * pairs if IS_INTERLEAVED else pairs
    x1 = tl.load(source + firsts, mask, 0.0).to(tl.float32)
    x2 = tl.load(source + firsts + (1 if IS_INTERLEAVED else NUM_PAIRS), mask, 0.0).to(tl.float32)
    dtype: tl.constexpr = source.dtype.element_ty
    store_cached(target + pairs, (x1 * cos - x2 * sin).to(dtype), mask, target_scale)
    store_cached(target + NUM_PAIRS + pairs, (x2 * cos + x1 * sin).to(dtype), mask, target_scale)


@triton.jit
def _latent_rope_and_store(
    q, rotated_q, compressed, norm_weight, eps, cos_sin, latent_cache, kv_scales,
    positions, block_table_starts, block_tables,
    Q_STRIDE: tl.constexpr, Q_HEAD_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    OUT_HEAD_STRIDE: tl.constexpr, COMPRESSED_STRIDE: tl.constexpr, NUM_HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr, NUM_PAIRS: tl.constexpr, IS_INTERLEAVED: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr, PADDED_DIM: tl.constexpr, PADDED_PAIRS: tl.constexpr,
    launch_pdl: tl.constexpr,
):  # fmt: skip
    """One program takes one token."""
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    if position < 0:  # the padding of a CUDA graph
        wait_for_earlier_kernels(launch_pdl)
        return
    slot = kv_slot(block_tables, block_table_starts, token, position, BLOCK_SIZE)
    cached = latent_cache + slot * (LATENT_DIM + 2 * NUM_PAIRS)
    scale = None if kv_scales is None else tl.load(kv_scales)
    pairs = tl.arange(0, PADDED_PAIRS)[None, :]
    pair_mask = pairs < NUM_PAIRS
    cos = tl.load(cos_sin + position * 2 * NUM_PAIRS + pairs, pair_mask, 1.0)
    sin = tl.load(cos_sin + position * 2 * NUM_PAIRS + NUM_PAIRS + pairs, pair_mask, 0.0)
    dims = tl.arange(0, PADDED_DIM)
    weights = tl.load(norm_weight + dims, dims < LATENT_DIM, 0.0)
    wait_for_earlier_kernels(launch_pdl)

    row = compressed + token * COMPRESSED_STRIDE
    latent = tl.load(row + dims, dims < LATENT_DIM, 0.0).to(tl.float32)
    normed = latent * tl.rsqrt(tl.sum(latent * latent) / LATENT_DIM + eps)
    store_cached(
        cached + dims, (weights * normed.to(weights.dtype)).to(weights.dtype), dims < LATENT_DIM, scale
    )
    _rotate(
        row + LATENT_DIM, cached + LATENT_DIM, scale, pairs, pair_mask, cos, sin, NUM_PAIRS, IS_INTERLEAVED
    )

    heads = tl.arange(0, PADDED_HEADS)[:, None]
    source = q + token * Q_STRIDE + heads * Q_HEAD_STRIDE
    target = rotated_q + token * OUT_STRIDE + heads * OUT_HEAD_STRIDE
    _rotate(source, target, None, pairs, pair_mask & (heads < NUM_HEADS), cos, sin, NUM_PAIRS, IS_INTERLEAVED)


def latent_rope_and_store(
    q: Tensor,
    rotated_q: Tensor,
    compressed: Tensor,
    parameters: LatentParameters,
    latent_cache: Tensor,
    metadata: AttentionMetadata,
    kv_scales: Tensor | None = None,
) -> None:
    num_tokens, num_heads, rope_dim = q.shape
    sizes = num_heads, len(parameters.norm_weight), rope_dim // 2
    _latent_rope_and_store[(num_tokens,)](
        q, rotated_q, compressed, parameters.norm_weight, parameters.norm_eps, parameters.cos_sin,
        as_argument(latent_cache), kv_scales,
        metadata.positions, metadata.block_table_starts, metadata.block_tables,
        *q.stride()[:2], *rotated_q.stride()[:2], compressed.stride(0), *sizes,
        parameters.is_interleaved, metadata.block_size, *map(triton.next_power_of_2, sizes),
        launch_pdl=can_overlap(q.device),
    )  # fmt: skip
