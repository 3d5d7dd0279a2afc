"""The parts of a gated delta net, other than its convolution. `reference.delta_net` explains the rule.

A decode is one kernel, which reads and writes each state once. A longer chunk takes two. The first does all
that needs no state, for every tile of tokens at once. The second carries the state from tile to tile.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from p2pkv.ops.kernels.overlap import can_overlap, wait_for_earlier_kernels
from p2pkv.ops.kernels.recurrent import head_tile, own_state, softplus
from p2pkv.ops.kernels.tiling import launch_first_fitting, uses_tensor_cores
from p2pkv.ops.metadata import KEY_NORM_EPS, QUERY_TILE, DecayParameters, RecurrentMetadata


class ChunkTiling(NamedTuple):
    token_tile: int  # it divides `QUERY_TILE`
    num_stages: int


CHUNK_TILINGS = [ChunkTiling(64, 3), ChunkTiling(32, 2), ChunkTiling(16, 1)]  # the largest comes first
HEAD_DIM_TILE = 32  # the rows of a head's state that one program takes
NORM_HEAD_TILE = 8  # the heads that one program of the norm takes

# What the first kernel leaves for the second, for each token and head. The first three are factors that
# normalize a query or a key, and apply the decay.
_READ_BY_QUERY = tl.constexpr(0)  # from the tile's start to the token
_READ_BY_KEY = tl.constexpr(1)
_WRITE_BY_KEY = tl.constexpr(2)  # from the token to the tile's end
_TILE_DECAY = tl.constexpr(3)
_NUM_FACTORS = tl.constexpr(4)
_KEY_NORM_EPS = tl.constexpr(KEY_NORM_EPS)


@triton.jit
def _columns(
    head, NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, NUM_GROUPS: tl.constexpr, KEY_DIM: tl.constexpr
):
    """Where a head's query, key and value start in a row of `qkv`."""
    q_start = head // (NUM_HEADS // NUM_GROUPS) * KEY_DIM
    return q_start, q_start + NUM_GROUPS * KEY_DIM, 2 * NUM_GROUPS * KEY_DIM + head * HEAD_DIM


@triton.jit
def _inverse_norms(x):
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, 1) + _KEY_NORM_EPS)


@triton.jit
def _beta_and_log_decay(ba, dt_bias, a_log, tokens, mask, head, NUM_HEADS: tl.constexpr):
    """A token outside the mask leaves the state as it is."""
    b = tl.load(ba + tokens * 2 * NUM_HEADS + head, mask, 0.0).to(tl.float32)
    a = tl.load(ba + tokens * 2 * NUM_HEADS + NUM_HEADS + head, mask, 0.0).to(tl.float32)
    log_decay = -tl.exp(tl.load(a_log + head)) * softplus(a + tl.load(dt_bias + head))
    return tl.where(mask, tl.sigmoid(b), 0.0), tl.where(mask, log_decay, 0.0)


@triton.jit(do_not_specialize=["num_slots"])
def _decode_delta_rule(
    qkv, ba, dt_bias, a_log, states, out, positions, state_table, num_slots, num_decodes, query_scale,
    SLOT_STRIDE: tl.constexpr, QKV_STRIDE: tl.constexpr, NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    NUM_GROUPS: tl.constexpr, KEY_DIM: tl.constexpr, PADDED_KEY_DIM: tl.constexpr, DIM_TILE: tl.constexpr,
    launch_pdl: tl.constexpr,
):  # fmt: skip
    """One program takes part of one head of one decode."""
    for decode in range(tl.program_id(1), tl.load(num_decodes), tl.num_programs(1)):
        token = tl.cast(decode, tl.int64)
        head, dims = head_tile(HEAD_DIM, DIM_TILE)
        key_dims = tl.arange(0, PADDED_KEY_DIM)[None, :]
        state_mask = (dims < HEAD_DIM)[:, None] & (key_dims < KEY_DIM)
        state_ptrs, in_pool = own_state(states, state_table, token, num_slots, SLOT_STRIDE)
        state_ptrs += (head * HEAD_DIM + dims)[:, None] * KEY_DIM + key_dims
        has_state = tl.load(positions + token) > 0
        wait_for_earlier_kernels(launch_pdl)
        state = tl.where(has_state, tl.load(state_ptrs, state_mask, 0.0), 0.0)

        row = qkv + token * QKV_STRIDE
        q_start, k_start, v_start = _columns(head, NUM_HEADS, HEAD_DIM, NUM_GROUPS, KEY_DIM)
        q = tl.load(row + q_start + key_dims, key_dims < KEY_DIM, 0.0).to(tl.float32)
        k = tl.load(row + k_start + key_dims, key_dims < KEY_DIM, 0.0).to(tl.float32)
        v = tl.load(row + v_start + dims, dims < HEAD_DIM, 0.0).to(tl.float32)
        q *= _inverse_norms(q)[:, None] * query_scale
        k *= _inverse_norms(k)[:, None]
        beta, log_decay = _beta_and_log_decay(ba, dt_bias, a_log, token, token >= 0, head, NUM_HEADS)

        state *= tl.exp(log_decay)
        state += (beta * (v - tl.sum(state * k, 1)))[:, None] * k
        # If `in_pool` is 0, no dimension passes the mask.
        tl.store(state_ptrs, state, state_mask & (dims < in_pool * HEAD_DIM)[:, None])
        tl.store(out + (token * NUM_HEADS + head) * HEAD_DIM + dims, tl.sum(state * q, 1), dims < HEAD_DIM)
    wait_for_earlier_kernels(launch_pdl)  # if there was no decode


@triton.jit
def _invert(lower, PRECISION: tl.constexpr):
    """The inverse of the identity plus a matrix that is zero on and above its diagonal.

    Each round joins the inverses of neighbouring blocks on the diagonal into that of a block twice as large.
    Unlike a power series, that stays accurate when many keys are alike.
    """
    rows = tl.arange(0, lower.shape[0])[:, None]
    columns = tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, -lower, 0.0))
    for power in tl.static_range(1, lower.shape[0].value.bit_length() - 1):
        corners = tl.where((rows ^ columns) >> power == 1, lower, 0.0)
        inverse -= tl.dot(
            tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION
        )
    return inverse


@triton.jit
def _prepare_tiles(
    qkv, ba, dt_bias, a_log, delta_weights, output_weights, factors, query_tiles, num_tiles, query_scale,
    QKV_STRIDE: tl.constexpr, NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, NUM_GROUPS: tl.constexpr,
    KEY_DIM: tl.constexpr, PADDED_KEY_DIM: tl.constexpr, TOKEN_TILE: tl.constexpr, PRECISION: tl.constexpr,
    launch_pdl: tl.constexpr,
):  # fmt: skip
    """One program takes one head, and `TOKEN_TILE` tokens of a query tile.

    A row of `delta_weights` makes a token's delta from the tile's errors, and a row of `output_weights` makes
    its output from the tile's deltas.
    """
    wait_for_earlier_kernels(launch_pdl)
    head = tl.program_id(0)
    offsets = tl.arange(0, TOKEN_TILE)
    for tile in range(tl.program_id(2), tl.load(num_tiles), tl.num_programs(2)):
        tile_offsets = tl.program_id(1) * TOKEN_TILE + offsets
        tokens = (tl.load(query_tiles + 2 * tile) + tile_offsets).to(tl.int64)
        token_mask = tile_offsets < tl.load(query_tiles + 2 * tile + 1)
        key_dims = tl.arange(0, PADDED_KEY_DIM)[None, :]
        qk_ptrs = qkv + tokens[:, None] * QKV_STRIDE + key_dims
        qk_mask = token_mask[:, None] & (key_dims < KEY_DIM)
        q_start, k_start, _ = _columns(head, NUM_HEADS, HEAD_DIM, NUM_GROUPS, KEY_DIM)
        q = tl.load(qk_ptrs + q_start, qk_mask, 0.0)
        k = tl.load(qk_ptrs + k_start, qk_mask, 0.0)
        q_factors = _inverse_norms(q) * query_scale
        k_factors = _inverse_norms(k)
        beta, log_decay = _beta_and_log_decay(ba, dt_bias, a_log, tokens, token_mask, head, NUM_HEADS)
        from_start = tl.cumsum(log_decay, 0)
        whole_tile = tl.sum(log_decay, 0)

        rows = tokens * NUM_HEADS + head
        own_factors = factors + rows * _NUM_FACTORS
        to_end = tl.exp(tl.minimum(whole_tile - from_start, 0.0))
        tl.store(own_factors + _READ_BY_QUERY, q_factors * tl.exp(from_start), token_mask)
        tl.store(own_factors + _READ_BY_KEY, k_factors * tl.exp(from_start), token_mask)
        tl.store(own_factors + _WRITE_BY_KEY, k_factors * to_end, token_mask)
        tl.store(own_factors + _TILE_DECAY, tl.exp(whole_tile), token_mask)

        causal = offsets[:, None] >= offsets[None, :]
        between = tl.exp(tl.where(causal, from_start[:, None] - from_start[None, :], -float("inf")))
        between *= k_factors[None, :]
        places = rows[:, None] * TOKEN_TILE + offsets[None, :]
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * between * q_factors[:, None]
        tl.store(output_weights + places, scores, token_mask[:, None])
        recalled = tl.dot(k, tl.trans(k), input_precision="ieee") * between * (beta * k_factors)[:, None]
        inverse = _invert(tl.where(offsets[:, None] > offsets[None, :], recalled, 0.0), PRECISION)
        tl.store(delta_weights + places, inverse * beta[None, :], token_mask[:, None])


@triton.jit(do_not_specialize=["num_slots"])
def _prefill_delta_rule(
    qkv, delta_weights, output_weights, factors, states, out, positions, state_table, num_slots,
    num_decodes, num_prefills, chunks,
    SLOT_STRIDE: tl.constexpr, QKV_STRIDE: tl.constexpr, NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    NUM_GROUPS: tl.constexpr, KEY_DIM: tl.constexpr, PADDED_KEY_DIM: tl.constexpr, DIM_TILE: tl.constexpr,
    TOKEN_TILE: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """One program takes part of one head of one chunk. Its state stays in registers, transposed."""
    wait_for_earlier_kernels(launch_pdl)
    for prefill in range(tl.program_id(1), tl.load(num_prefills), tl.num_programs(1)):
        seq = tl.load(num_decodes) + prefill
        chunk_start = tl.load(chunks + 2 * seq)
        chunk_len = tl.load(chunks + 2 * seq + 1)
        head, dims = head_tile(HEAD_DIM, DIM_TILE)
        dims = dims[None, :]
        q_start, k_start, v_start = _columns(head, NUM_HEADS, HEAD_DIM, NUM_GROUPS, KEY_DIM)
        key_dims = tl.arange(0, PADDED_KEY_DIM)
        offsets = tl.arange(0, TOKEN_TILE)
        state_mask = (key_dims < KEY_DIM)[:, None] & (dims < HEAD_DIM)
        state_ptrs, in_pool = own_state(states, state_table, seq, num_slots, SLOT_STRIDE)
        state_ptrs += (head * HEAD_DIM + dims) * KEY_DIM + key_dims[:, None]
        state = tl.where(tl.load(positions + chunk_start) > 0, tl.load(state_ptrs, state_mask, 0.0), 0.0)

        for tile_start in range(0, chunk_len, TOKEN_TILE):
            first_token = (chunk_start + tile_start).to(tl.int64)
            tokens = first_token + offsets[:, None]
            token_mask = tile_start + offsets[:, None] < chunk_len
            inputs = qkv + tokens * QKV_STRIDE
            qk_mask = token_mask & (key_dims < KEY_DIM)[None, :]
            v_mask = token_mask & (dims < HEAD_DIM)
            q = tl.load(inputs + q_start + key_dims[None, :], qk_mask, 0.0)
            k = tl.load(inputs + k_start + key_dims[None, :], qk_mask, 0.0)
            v = tl.load(inputs + v_start + dims, v_mask, 0.0)
            rows = tokens * NUM_HEADS + head
            own_factors = factors + rows * _NUM_FACTORS
            places = rows * TOKEN_TILE + offsets[None, :]

            rounded_state = state.to(k.dtype)
            recalled = tl.dot(k, rounded_state, input_precision="ieee")
            errors = v - recalled * tl.load(own_factors + _READ_BY_KEY, token_mask, 0.0)
            weights = tl.load(delta_weights + places, token_mask, 0.0)
            deltas = tl.dot(weights, errors.to(k.dtype), input_precision="ieee")

            y = tl.dot(q, rounded_state, input_precision="ieee")
            y *= tl.load(own_factors + _READ_BY_QUERY, token_mask, 0.0)
            weights = tl.load(output_weights + places, token_mask, 0.0)
            y = tl.dot(weights, deltas.to(k.dtype), y, input_precision="ieee")
            tl.store(out + rows * HEAD_DIM + dims, y, v_mask)

            state *= tl.load(factors + (first_token * NUM_HEADS + head) * _NUM_FACTORS + _TILE_DECAY)
            deltas *= tl.load(own_factors + _WRITE_BY_KEY, token_mask, 0.0)
            state = tl.dot(tl.trans(k), deltas.to(k.dtype), state, input_precision="ieee")
        # If `in_pool` is 0, no dimension passes the mask.
        tl.store(state_ptrs, state, state_mask & (dims < in_pool * HEAD_DIM))


def gated_delta_rule(
    qkv: Tensor, ba: Tensor, parameters: DecayParameters, states: Tensor, metadata: RecurrentMetadata
) -> Tensor:
    num_slots, num_heads, head_dim, key_dim = states.shape
    num_groups = (qkv.shape[1] - num_heads * head_dim) // (2 * key_dim)
    out = qkv.new_empty(len(qkv), num_heads * head_dim)
    inputs = qkv, ba, parameters.dt_bias, parameters.a_log
    state_args = states, out, metadata.positions, metadata.state_table, num_slots, metadata.decodes.length
    padded_key_dim = max(16, triton.next_power_of_2(key_dim))
    shape_args = qkv.stride(0), num_heads, head_dim, num_groups, key_dim, padded_key_dim
    query_scale = key_dim**-0.5
    programs_per_seq = num_heads * triton.cdiv(head_dim, HEAD_DIM_TILE)
    launch_pdl = can_overlap(qkv.device)
    has_tensor_cores = uses_tensor_cores(qkv.dtype, qkv.device)

    def launch_prefills(tiling: ChunkTiling) -> None:
        tiles = metadata.query_tiles
        prefills = metadata.prefills
        delta_weights = qkv.new_empty(len(qkv), num_heads, tiling.token_tile)
        factors = qkv.new_empty(len(qkv), num_heads, _NUM_FACTORS.value, dtype=torch.float32)
        prepared = delta_weights, torch.empty_like(delta_weights), factors
        _prepare_tiles[num_heads, QUERY_TILE // tiling.token_tile, tiles.grid_size](
            *inputs, *prepared, tiles.items, tiles.length, query_scale, *shape_args, tiling.token_tile,
            "tf32" if has_tensor_cores else "ieee", num_stages=1, launch_pdl=launch_pdl,
        )  # fmt: skip
        _prefill_delta_rule[programs_per_seq, prefills.grid_size](
            qkv, *prepared, *state_args, prefills.length, prefills.items, states.stride(0), *shape_args,
            HEAD_DIM_TILE, tiling.token_tile, num_stages=tiling.num_stages, launch_pdl=launch_pdl,
        )  # fmt: skip

    if grid_size := metadata.decodes.grid_size:
        _decode_delta_rule[programs_per_seq, grid_size](
            *inputs, *state_args, query_scale, states.stride(0), *shape_args, HEAD_DIM_TILE,
            num_warps=8, num_stages=1, launch_pdl=launch_pdl,
        )  # fmt: skip
    if metadata.prefills.grid_size:
        tilings = CHUNK_TILINGS if has_tensor_cores else CHUNK_TILINGS[-1:]
        launch_first_fitting("delta rule", qkv.device, (qkv.dtype, shape_args), tilings, launch_prefills)
    return out


@triton.jit
def _rms_norm_then_gate(
    y, gate, weight, out, positions, eps,
    GATE_STRIDE: tl.constexpr, NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    HEAD_TILE: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """One program takes some heads of one token."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    columns = heads * HEAD_DIM + dims
    mask = (heads < NUM_HEADS) & (dims < HEAD_DIM)
    is_real = mask & (heads < tl.where(tl.load(positions + token) < 0, 0, NUM_HEADS))
    weights = tl.load(weight + dims, dims < HEAD_DIM, 0.0)
    wait_for_earlier_kernels(launch_pdl)
    x = tl.load(y + token * NUM_HEADS * HEAD_DIM + columns, is_real, 0.0).to(tl.float32)
    z = tl.load(gate + token * GATE_STRIDE + columns, is_real, 0.0).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps)
    result = weights * normed.to(weights.dtype) * (z * tl.sigmoid(z))
    tl.store(out + token * NUM_HEADS * HEAD_DIM + columns, result, mask)


def rms_norm_then_gate(y: Tensor, gate: Tensor, weight: Tensor, eps: float, positions: Tensor) -> Tensor:
    head_dim = len(weight)
    num_heads = y.shape[1] // head_dim
    out = torch.empty_like(y)
    _rms_norm_then_gate[len(y), triton.cdiv(num_heads, NORM_HEAD_TILE)](
        y, gate, weight, out, positions, eps, gate.stride(0), num_heads, head_dim,
        triton.next_power_of_2(head_dim), NORM_HEAD_TILE, launch_pdl=can_overlap(y.device),
    )  # fmt: skip
    return out
