"""The memory-bound parts of a layer, fused so that each reads and writes its activations once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from p2pkv.ops.activation import Activation
from p2pkv.ops.kernels.fp8 import as_argument, encode_fp8, new_fp8_rows, store_fp8_row, warps_for_row
from p2pkv.ops.kernels.overlap import can_overlap, wait_for_earlier_kernels
from p2pkv.ops.metadata import AttentionMetadata
from p2pkv.ops.quantized import Fp8Rows

ACTIVATION_TILE = 1024  # the columns that one program takes


@triton.jit
def _add_rms_norm(
    x, residual, weight, out, fp8_out, fp8_scales, eps,
    SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, PADDED_SIZE)
    mask = columns < SIZE
    offsets = tl.program_id(0).to(tl.int64) * SIZE + columns
    weights = tl.load(weight + columns, mask, 0.0)
    wait_for_earlier_kernels(launch_pdl)
    total = tl.load(x + offsets, mask, 0.0)
    if residual is not None:
        total = total + tl.load(residual + offsets, mask, 0.0)
        tl.store(residual + offsets, total, mask)
    total_fp32 = total.to(tl.float32)
    normed = total_fp32 * tl.rsqrt(tl.sum(total_fp32 * total_fp32) / SIZE + eps)
    result = (weights * normed.to(weights.dtype)).to(x.dtype.element_ty)
    if out is not None:
        tl.store(out + offsets, result, mask)
    if fp8_out is not None:
        store_fp8_row(result, mask, fp8_out + offsets, fp8_scales + tl.program_id(0))


def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x)
    _launch_norm(x, residual, weight, eps, out, None, None)
    return out


def add_rms_norm_to_fp8(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, keeps_unquantized: bool
) -> Fp8Rows:
    num_tokens, size = x.shape
    values, scales, _ = new_fp8_rows(num_tokens, size, x.device)
    out = torch.empty_like(x) if keeps_unquantized else None
    _launch_norm(x, residual, weight, eps, out, as_argument(values), scales)
    return Fp8Rows(values, scales, out)


def _launch_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    out: Tensor | None,
    fp8_out: Tensor | None,
    fp8_scales: Tensor | None,
) -> None:
    num_tokens, size = x.shape
    _add_rms_norm[(num_tokens,)](
        x, residual, weight, out, fp8_out, fp8_scales, eps, size, triton.next_power_of_2(size),
        num_warps=8, launch_pdl=can_overlap(x.device),
    )  # fmt: skip


@triton.jit
def with_gate(
    gate, up, SLOPE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr
):
    """The formula of `Activation`, in float32. The constants come from `activation_args`."""
    if LIMIT is not None:
        gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL)
    logit = SLOPE * gate
    if CUBIC != 0:
        logit += CUBIC * gate * gate * gate
    return gate * tl.sigmoid(logit) * (up + UP_OFFSET)


@triton.jit
def squared_relu(x):
    x = tl.maximum(x, 0.0, tl.PropagateNan.ALL)
    return x * x


def activation_args(activation: Activation) -> tuple[float, float, float | None, float]:
    return activation.slope, activation.cubic, activation.limit, activation.up_offset


@triton.jit
def _activate(
    gate_up, out, fp8_scales, SIZE: tl.constexpr, TILE: tl.constexpr, HAS_GATE: tl.constexpr,
    SLOPE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr,
    launch_pdl: tl.constexpr,
):  # fmt: skip
    """With `fp8_scales`, the tile must be a whole row."""
    wait_for_earlier_kernels(launch_pdl)
    token = tl.program_id(0).to(tl.int64) // tl.cdiv(SIZE, TILE)
    columns = tl.program_id(0) % tl.cdiv(SIZE, TILE) * TILE + tl.arange(0, TILE)
    mask = columns < SIZE
    if HAS_GATE:
        gate = tl.load(gate_up + token * 2 * SIZE + columns, mask, 0.0).to(tl.float32)
        up = tl.load(gate_up + token * 2 * SIZE + SIZE + columns, mask, 0.0).to(tl.float32)
        result = with_gate(gate, up, SLOPE, CUBIC, LIMIT, UP_OFFSET)
    else:
        result = squared_relu(tl.load(gate_up + token * SIZE + columns, mask, 0.0).to(tl.float32))
    if fp8_scales is None:
        tl.store(out + token * SIZE + columns, result, mask)
    else:
        store_fp8_row(result, mask, out + token * SIZE + columns, fp8_scales + token)


def activate(gate_up: Tensor, activation: Activation) -> Tensor:
    num_tokens = len(gate_up)
    size = gate_up.shape[1] // activation.num_inputs
    out = gate_up.new_empty(num_tokens, size)
    _activate[(num_tokens * triton.cdiv(size, ACTIVATION_TILE),)](
        gate_up, out, None, size, ACTIVATION_TILE, activation.has_gate, *activation_args(activation),
        launch_pdl=can_overlap(out.device),
    )  # fmt: skip
    return out


def activate_to_fp8(gate_up: Tensor, activation: Activation) -> Fp8Rows:
    num_tokens = len(gate_up)
    size = gate_up.shape[1] // activation.num_inputs
    padded_size = triton.next_power_of_2(size)
    out = new_fp8_rows(num_tokens, size, gate_up.device)
    _activate[(num_tokens,)](
        gate_up, as_argument(out.values), out.scales, size, padded_size, activation.has_gate,
        *activation_args(activation), num_warps=warps_for_row(padded_size),
        launch_pdl=can_overlap(gate_up.device),
    )  # fmt: skip
    return out


@triton.jit
def _sigmoid_gate(
    x, gate, out, SIZE: tl.constexpr, GATE_STRIDE: tl.constexpr, TILE: tl.constexpr, launch_pdl: tl.constexpr
):
    wait_for_earlier_kernels(launch_pdl)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < SIZE
    logits = tl.load(gate + token * GATE_STRIDE + columns, mask, 0.0)
    values = tl.load(x + token * SIZE + columns, mask, 0.0)
    tl.store(out + token * SIZE + columns, values * tl.sigmoid(logits.to(tl.float32)), mask)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    num_tokens, size = x.shape
    out = torch.empty_like(x)
    _sigmoid_gate[num_tokens, triton.cdiv(size, ACTIVATION_TILE)](
        x, gate, out, size, gate.stride(0), ACTIVATION_TILE, launch_pdl=can_overlap(x.device)
    )
    return out


@triton.jit
def store_cached(pointers, values, mask, scale):
    """With a scale, the target is in fp8."""
    if scale is not None:
        values = encode_fp8(values.to(tl.float32) * (1 / scale), pointers.dtype.element_ty)
    tl.store(pointers, values, mask)


@triton.jit
def kv_slot(block_tables, block_table_starts, token, position, BLOCK_SIZE: tl.constexpr):
    block_table = block_tables + tl.load(block_table_starts + token)
    block = tl.load(block_table + position // BLOCK_SIZE).to(tl.int64)
    return block * BLOCK_SIZE + position % BLOCK_SIZE


@triton.jit
def _rotate(
    source, target, target_scale, firsts, seconds, mask, cos, sin, norm, eps,
    HEAD_DIM: tl.constexpr, HAS_NORM: tl.constexpr,
):  # fmt: skip
    """Apply RoPE to some heads, after an RMS norm if there is one. It rotates pairs of dimensions."""
    x1 = tl.load(source + firsts, mask, 0.0).to(tl.float32)
    x2 = tl.load(source + seconds, mask, 0.0).to(tl.float32)
    if HAS_NORM:
        scale = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1, keep_dims=True) / HEAD_DIM + eps)
        norm += tl.zeros(x1.shape, tl.int32)  # this broadcasts its pointers to all the heads
        x1 *= scale * tl.load(norm + firsts, mask, 0.0)
        x2 *= scale * tl.load(norm + seconds, mask, 0.0)
    # Rounding to the model's type first gives the same fp8 as a transfer from an unquantized cache does.
    dtype: tl.constexpr = source.dtype.element_ty
    store_cached(target + firsts, (x1 * cos - x2 * sin).to(dtype), mask, target_scale)
    store_cached(target + seconds, (x2 * cos + x1 * sin).to(dtype), mask, target_scale)


@triton.jit
def _rope_and_store(
    qkv, cos_sin, qk_norm, eps, kv_cache, kv_scales, positions, block_table_starts, block_tables,
    QKV_STRIDE: tl.constexpr, NUM_KV_HEADS: tl.constexpr, QUERIES_PER_KV: tl.constexpr,
    HALF_DIM: tl.constexpr, NUM_ROTATED: tl.constexpr, BLOCK_SIZE: tl.constexpr, HAS_NORM: tl.constexpr,
    PADDED_QUERIES: tl.constexpr, PADDED_HALF_DIM: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """One program takes one KV head of one token, and the query heads that share it."""
    token = tl.program_id(0).to(tl.int64) // NUM_KV_HEADS
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    position = tl.load(positions + token)
    if position < 0:  # the padding of a CUDA graph
        wait_for_earlier_kernels(launch_pdl)
        return
    slot = kv_slot(block_tables, block_table_starts, token, position, BLOCK_SIZE)
    pairs = tl.arange(0, PADDED_HALF_DIM)[None, :]
    mask = pairs < HALF_DIM
    rotates = pairs < NUM_ROTATED
    cos = tl.load(cos_sin + position * 2 * NUM_ROTATED + pairs, rotates, 1.0)
    sin = tl.load(cos_sin + position * 2 * NUM_ROTATED + NUM_ROTATED + pairs, rotates, 0.0)
    firsts = pairs
    seconds = pairs + HALF_DIM
    if NUM_ROTATED < HALF_DIM:  # the dimensions that do not rotate are paired up too, with an angle of 0
        firsts = tl.where(rotates, pairs, pairs + NUM_ROTATED)
        seconds = tl.where(rotates, pairs + NUM_ROTATED, seconds)

    head_dim: tl.constexpr = 2 * HALF_DIM
    first_head = qkv + token * QKV_STRIDE
    queries = tl.arange(0, PADDED_QUERIES)[:, None]
    q = first_head + (kv_head * QUERIES_PER_KV + queries) * head_dim
    k = first_head + (QUERIES_PER_KV * NUM_KV_HEADS + kv_head) * head_dim
    v = k + NUM_KV_HEADS * head_dim
    cached = kv_cache + (slot * NUM_KV_HEADS + kv_head) * 2 * head_dim  # the key, and then the value
    k_scale = None if kv_scales is None else tl.load(kv_scales)
    v_scale = None if kv_scales is None else tl.load(kv_scales + 1)
    wait_for_earlier_kernels(launch_pdl)
    v1 = tl.load(v + pairs, mask)
    v2 = tl.load(v + HALF_DIM + pairs, mask)
    query_mask = mask & (queries < QUERIES_PER_KV)
    _rotate(q, q, None, firsts, seconds, query_mask, cos, sin, qk_norm, eps, head_dim, HAS_NORM)
    _rotate(k, cached, k_scale, firsts, seconds, mask, cos, sin, qk_norm + head_dim, eps, head_dim, HAS_NORM)
    store_cached(cached + head_dim + pairs, v1, mask, v_scale)
    store_cached(cached + head_dim + HALF_DIM + pairs, v2, mask, v_scale)


def rope_and_store(
    qkv: Tensor,
    cos_sin: Tensor,
    qk_norm: Tensor | None,
    eps: float,
    kv_cache: Tensor,
    metadata: AttentionMetadata,
    kv_scales: Tensor | None = None,
) -> None:
    num_tokens, num_qkv_heads, head_dim = qkv.shape
    num_kv_heads = kv_cache.shape[1]
    queries_per_kv = num_qkv_heads // num_kv_heads - 2
    half_dim = head_dim // 2
    _rope_and_store[(num_tokens * num_kv_heads,)](
        qkv,
        cos_sin,
        qkv if qk_norm is None else qk_norm,  # without a norm, any pointer will do
        eps,
        as_argument(kv_cache),
        kv_scales,
        metadata.positions,
        metadata.block_table_starts,
        metadata.block_tables,
        qkv.stride(0),
        num_kv_heads,
        queries_per_kv,
        half_dim,
        cos_sin.shape[1] // 2,
        metadata.block_size,
        qk_norm is not None,
        triton.next_power_of_2(queries_per_kv),
        triton.next_power_of_2(half_dim),
        num_warps=1,
        launch_pdl=can_overlap(qkv.device),
    )
