"""The parts of a Mamba2 mixer, other than its convolution. The rules in `recurrent` hold here too."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from p2pkv.ops.kernels.overlap import can_overlap, wait_for_earlier_kernels
from p2pkv.ops.kernels.recurrent import head_tile, own_state, softplus
from p2pkv.ops.kernels.tiling import launch_first_fitting, uses_tensor_cores
from p2pkv.ops.metadata import RecurrentMetadata, ScanParameters


class ScanTiling(NamedTuple):
    token_tile: int
    num_stages: int


SCAN_TILINGS = [ScanTiling(64, 3), ScanTiling(32, 2), ScanTiling(16, 1)]  # the fastest comes first
# The dimensions of a head that one program takes. With two programs for a head, one prompt fills the GPU.
HEAD_DIM_TILE = 32


@triton.jit
def _clamped_softplus(x, low, high):
    return tl.minimum(tl.maximum(softplus(x), low), high)


@triton.jit
def _head_and_group(
    NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, NUM_GROUPS: tl.constexpr, STATE_SIZE: tl.constexpr,
    DIM_TILE: tl.constexpr,
):  # fmt: skip
    """This program's head, its dimensions of that head, and where that head's B starts in a row of `xbc`."""
    head, dims = head_tile(HEAD_DIM, DIM_TILE)
    return head, dims, NUM_HEADS * HEAD_DIM + head // (NUM_HEADS // NUM_GROUPS) * STATE_SIZE


@triton.jit(do_not_specialize=["num_slots"])
def _decode_scan(
    xbc, dt, dt_bias, a_log, d, ssm_states, out, positions, state_table, num_slots, dt_min, dt_max,
    num_decodes,
    DT_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr, NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    NUM_GROUPS: tl.constexpr, STATE_SIZE: tl.constexpr, PADDED_STATE_SIZE: tl.constexpr,
    DIM_TILE: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """One program takes part of one head of one decode. Reading and writing the state is most of the cost."""
    wait_for_earlier_kernels(launch_pdl)
    for decode in range(tl.program_id(1), tl.load(num_decodes), tl.num_programs(1)):
        token = tl.cast(decode, tl.int64)
        position = tl.load(positions + token)
        head, dims, b_start = _head_and_group(NUM_HEADS, HEAD_DIM, NUM_GROUPS, STATE_SIZE, DIM_TILE)
        state_dims = tl.arange(0, PADDED_STATE_SIZE)[None, :]
        state_mask = (dims < HEAD_DIM)[:, None] & (state_dims < STATE_SIZE)
        state_ptrs, in_pool = own_state(ssm_states, state_table, token, num_slots, SLOT_STRIDE)
        state_ptrs += (head * HEAD_DIM + dims)[:, None] * STATE_SIZE + state_dims
        state = tl.where(position > 0, tl.load(state_ptrs, state_mask, 0.0), 0.0)

        row = xbc + token * (NUM_HEADS * HEAD_DIM + 2 * NUM_GROUPS * STATE_SIZE)
        x = tl.load(row + head * HEAD_DIM + dims, dims < HEAD_DIM, 0.0).to(tl.float32)
        b = tl.load(row + b_start + state_dims, state_dims < STATE_SIZE, 0.0).to(tl.float32)
        c_ptrs = row + b_start + NUM_GROUPS * STATE_SIZE + state_dims
        c = tl.load(c_ptrs, state_dims < STATE_SIZE, 0.0).to(tl.float32)
        raw_dt = tl.load(dt + token * DT_STRIDE + head).to(tl.float32) + tl.load(dt_bias + head)
        time_step = _clamped_softplus(raw_dt, dt_min, dt_max)
        decay = tl.exp(-time_step * tl.exp(tl.load(a_log + head).to(tl.float32)))
        state = state * decay + (x * time_step)[:, None] * b
        # If `in_pool` is 0, no dimension passes the mask.
        tl.store(state_ptrs, state, state_mask & (dims < in_pool * HEAD_DIM)[:, None])
        y = tl.sum(state * c, 1) + x * tl.load(d + head)
        tl.store(out + (token * NUM_HEADS + head) * HEAD_DIM + dims, y, dims < HEAD_DIM)


@triton.jit(do_not_specialize=["num_slots"])
def _prefill_scan(
    xbc, dt, dt_bias, a_log, d, ssm_states, out, positions, state_table, num_slots, dt_min, dt_max,
    num_decodes, num_prefills, chunks,
    DT_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr, NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    NUM_GROUPS: tl.constexpr, STATE_SIZE: tl.constexpr, PADDED_STATE_SIZE: tl.constexpr,
    DIM_TILE: tl.constexpr, TOKEN_TILE: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """One program takes part of one head of one chunk, `TOKEN_TILE` tokens at a time, as matrix products.

    The state stays in registers throughout, transposed to [state dimensions, head dimensions].
    """
    wait_for_earlier_kernels(launch_pdl)
    for prefill in range(tl.program_id(1), tl.load(num_prefills), tl.num_programs(1)):
        seq = tl.load(num_decodes) + prefill
        chunk_start = tl.load(chunks + 2 * seq)
        chunk_len = tl.load(chunks + 2 * seq + 1)
        head, dims, b_start = _head_and_group(NUM_HEADS, HEAD_DIM, NUM_GROUPS, STATE_SIZE, DIM_TILE)
        dims = dims[None, :]
        state_dims = tl.arange(0, PADDED_STATE_SIZE)
        offsets = tl.arange(0, TOKEN_TILE)
        state_mask = (state_dims < STATE_SIZE)[:, None] & (dims < HEAD_DIM)
        state_ptrs, in_pool = own_state(ssm_states, state_table, seq, num_slots, SLOT_STRIDE)
        state_ptrs += (head * HEAD_DIM + dims) * STATE_SIZE + state_dims[:, None]
        state = tl.where(tl.load(positions + chunk_start) > 0, tl.load(state_ptrs, state_mask, 0.0), 0.0)
        a = -tl.exp(tl.load(a_log + head).to(tl.float32))
        head_dt_bias = tl.load(dt_bias + head).to(tl.float32)
        head_d = tl.load(d + head).to(tl.float32)

        for tile_start in range(0, chunk_len, TOKEN_TILE):
            tokens = (chunk_start + tile_start + offsets).to(tl.int64)
            token_mask = tile_start + offsets < chunk_len
            rows = xbc + tokens[:, None] * (NUM_HEADS * HEAD_DIM + 2 * NUM_GROUPS * STATE_SIZE)
            x_mask = token_mask[:, None] & (dims < HEAD_DIM)
            bc_mask = token_mask[:, None] & (state_dims < STATE_SIZE)[None, :]
            x = tl.load(rows + head * HEAD_DIM + dims, x_mask, 0.0)
            b = tl.trans(tl.load(rows + b_start + state_dims[None, :], bc_mask, 0.0))
            c = tl.load(rows + b_start + NUM_GROUPS * STATE_SIZE + state_dims[None, :], bc_mask, 0.0)
            raw_dt = tl.load(dt + tokens * DT_STRIDE + head, token_mask, 0.0).to(tl.float32) + head_dt_bias
            # Past the chunk's end the time step is 0, which leaves the state unchanged.
            time_step = tl.where(token_mask, _clamped_softplus(raw_dt, dt_min, dt_max), 0.0)
            log_decay = tl.cumsum(time_step * a, 0)  # from the tile's start to each token
            tile_log_decay = tl.sum(time_step * a, 0)

            # `reference.mamba._advance` explains these products.
            causal = offsets[:, None] >= offsets[None, :]
            log_decay_between = tl.where(causal, log_decay[:, None] - log_decay[None, :], -float("inf"))
            weights = tl.dot(c, b, input_precision="ieee") * tl.exp(log_decay_between) * time_step[None, :]
            y = tl.dot(c, state.to(c.dtype), input_precision="ieee") * tl.exp(log_decay)[:, None] + x * head_d
            y = tl.dot(weights.to(x.dtype), x, y, input_precision="ieee")
            tl.store(out + (tokens[:, None] * NUM_HEADS + head) * HEAD_DIM + dims, y, x_mask)
            inputs = x * (time_step * tl.exp(tl.minimum(tile_log_decay - log_decay, 0.0)))[:, None]
            state = tl.dot(b, inputs.to(b.dtype), state * tl.exp(tile_log_decay), input_precision="ieee")
        # If `in_pool` is 0, no dimension passes the mask.
        tl.store(state_ptrs, state, state_mask & (dims < in_pool * HEAD_DIM))


def selective_scan(
    xbc: Tensor, dt: Tensor, parameters: ScanParameters, ssm_states: Tensor, metadata: RecurrentMetadata
) -> Tensor:
    num_slots, num_heads, head_dim, state_size = ssm_states.shape
    num_groups = (xbc.shape[1] - num_heads * head_dim) // (2 * state_size)
    out = xbc.new_empty(len(xbc), num_heads * head_dim)
    args = (
        xbc,
        dt,
        parameters.dt_bias,
        parameters.a_log,
        parameters.d,
        ssm_states,
        out,
        metadata.positions,
        metadata.state_table,
        num_slots,
        *parameters.dt_limits,
        metadata.decodes.length,
    )
    shape_args = (
        dt.stride(0),
        ssm_states.stride(0),
        num_heads,
        head_dim,
        num_groups,
        state_size,
        max(16, triton.next_power_of_2(state_size)),
        HEAD_DIM_TILE,
    )
    programs_per_seq = num_heads * triton.cdiv(head_dim, HEAD_DIM_TILE)
    if grid_size := metadata.decodes.grid_size:
        _decode_scan[programs_per_seq, grid_size](
            *args, *shape_args, num_warps=8, num_stages=1, launch_pdl=can_overlap(xbc.device)
        )
    prefills = metadata.prefills
    if prefills.grid_size:

        def launch(tiling: ScanTiling) -> None:
            _prefill_scan[programs_per_seq, prefills.grid_size](
                *args, prefills.length, prefills.items, *shape_args, tiling.token_tile,
                num_stages=tiling.num_stages, launch_pdl=can_overlap(xbc.device),
            )  # fmt: skip

        tilings = SCAN_TILINGS if uses_tensor_cores(xbc.dtype, xbc.device) else SCAN_TILINGS[-1:]
        launch_first_fitting("Mamba2 scan", xbc.device, (xbc.dtype, shape_args), tilings, launch)
    return out


@triton.jit
def _gated_rms_norm(
    y, gate, weight, out, positions, eps,
    GATE_STRIDE: tl.constexpr, NUM_GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr,
    launch_pdl: tl.constexpr,
):  # fmt: skip
    """One program takes one group of one token."""
    wait_for_earlier_kernels(launch_pdl)
    token = tl.program_id(0).to(tl.int64)
    mask = tl.arange(0, PADDED_SIZE) < GROUP_SIZE
    columns = tl.program_id(1) * GROUP_SIZE + tl.arange(0, PADDED_SIZE)
    is_real = tl.arange(0, PADDED_SIZE) < tl.where(tl.load(positions + token) < 0, 0, GROUP_SIZE)
    z = tl.load(gate + token * GATE_STRIDE + columns, is_real, 0.0).to(tl.float32)
    gated = tl.load(y + token * NUM_GROUPS * GROUP_SIZE + columns, is_real, 0.0) * z * tl.sigmoid(z)
    weights = tl.load(weight + columns, mask)
    normed = gated * tl.rsqrt(tl.sum(gated * gated) / GROUP_SIZE + eps)
    tl.store(out + token * NUM_GROUPS * GROUP_SIZE + columns, weights * normed.to(weights.dtype), mask)


def gated_rms_norm(
    y: Tensor, gate: Tensor, weight: Tensor, num_groups: int, eps: float, positions: Tensor
) -> Tensor:
    group_size = y.shape[1] // num_groups
    padded_size = triton.next_power_of_2(group_size)
    out = torch.empty_like(y)
    _gated_rms_norm[len(y), num_groups](
        y, gate, weight, out, positions, eps, gate.stride(0), num_groups, group_size, padded_size,
        num_warps=8, launch_pdl=can_overlap(y.device),
    )  # fmt: skip
    return out
