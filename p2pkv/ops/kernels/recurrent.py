"""What the recurrent mixers share: the way to a state, and the convolution.

A sequence at position 0 ignores what its state slot holds, so slots never need clearing. A sequence whose
slot lies outside the pool writes no state, and its output is NaN.

A program takes every n-th item of a `WorkList`, so a grid of any size computes the whole step.
"""

import triton
import triton.language as tl
from torch import Tensor

from p2pkv.ops.kernels.overlap import can_overlap, wait_for_earlier_kernels
from p2pkv.ops.metadata import NUM_STATE_COLUMNS, OWN_COLUMN, QUERY_TILE, RecurrentMetadata

# The channels that one program of the convolution takes.
DECODE_CHANNEL_TILE = 512
PREFILL_CHANNEL_TILE = 32
_OWN_COLUMN = tl.constexpr(OWN_COLUMN)
_NUM_STATE_COLUMNS = tl.constexpr(NUM_STATE_COLUMNS)


@triton.jit
def own_state(pool, state_table, seq, num_slots, SLOT_STRIDE: tl.constexpr):
    """A pointer to a sequence's state, and whether its slot is in the pool. If not, it points to slot 0."""
    slot = tl.load(state_table + seq * _NUM_STATE_COLUMNS + _OWN_COLUMN).to(tl.int64)
    in_pool = (slot >= 0) & (slot < num_slots)
    return pool + tl.where(in_pool, slot, 0) * SLOT_STRIDE, tl.where(in_pool, 1, 0)


@triton.jit
def _load_inputs(inputs, offsets, start, stop, mask, STRIDE: tl.constexpr):
    """Offsets count from a chunk's first token. Those outside `start` to `stop` give 0."""
    mask = mask & (offsets >= start) & (offsets < stop)
    return tl.load(inputs + offsets.to(tl.int64) * STRIDE, mask, 0.0).to(tl.float32)


@triton.jit
def _convolve(
    total, weights, inputs, offsets, start, stop, mask, STRIDE: tl.constexpr, CONV_KERNEL: tl.constexpr
):
    """Add what the inputs from `start` to `stop` give to the outputs at these offsets."""
    for tap in tl.static_range(CONV_KERNEL):
        tap_inputs = _load_inputs(inputs, offsets + tap + 1 - CONV_KERNEL, start, stop, mask, STRIDE)
        total += tap_inputs * tl.load(weights + tap, mask)
    return total


@triton.jit(do_not_specialize=["num_slots"])
def _causal_conv1d(
    xbc, weight, bias, conv_states, out, positions, state_table, chunks, query_tiles, tile_seq_indexes,
    num_items, num_slots,
    X_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr, NUM_CHANNELS: tl.constexpr, CONV_KERNEL: tl.constexpr,
    HAS_BIAS: tl.constexpr, PADDED_STATE_LEN: tl.constexpr, TOKEN_TILE: tl.constexpr,
    CHANNEL_TILE: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """One program takes some channels of one decode or one query tile.

    Only a chunk's first tile reads the conv state. So that tile also writes the new one, and no program can
    overwrite what another still needs.
    """
    for item in range(tl.program_id(1), tl.load(num_items), tl.num_programs(1)):
        if TOKEN_TILE == 1:
            seq = item
            chunk_start = item
            chunk_len = 1
            tile_start = item
        else:
            seq = tl.load(tile_seq_indexes + item)
            tile_start = tl.load(query_tiles + 2 * item)
            chunk_start = tl.load(chunks + 2 * seq)
            chunk_len = tl.load(chunks + 2 * seq + 1)
        channels = tl.program_id(0) * CHANNEL_TILE + tl.arange(0, CHANNEL_TILE)[None, :]
        mask = channels < NUM_CHANNELS
        weights = weight + channels * CONV_KERNEL
        offsets = tile_start - chunk_start + tl.arange(0, TOKEN_TILE)[:, None]
        chunk = xbc + tl.cast(chunk_start, tl.int64) * X_STRIDE + channels
        conv_state, in_pool = own_state(conv_states, state_table, seq, num_slots, SLOT_STRIDE)
        conv_state += channels
        state_end = conv_state + (CONV_KERNEL - 1) * NUM_CHANNELS  # the state has the negative offsets
        state_start = tl.where(tl.load(positions + chunk_start) > 0, 1 - CONV_KERNEL, 0)

        # The NaN for a slot outside the pool is made here, and the scan passes it on.
        total = tl.zeros([TOKEN_TILE, CHANNEL_TILE], tl.float32) + tl.where(in_pool > 0, 0.0, float("nan"))
        if HAS_BIAS:
            total += tl.load(bias + channels, mask)
        wait_for_earlier_kernels(launch_pdl)
        total = _convolve(total, weights, chunk, offsets, 0, chunk_len, mask, X_STRIDE, CONV_KERNEL)
        if tile_start == chunk_start:
            total = _convolve(
                total, weights, state_end, offsets, state_start, 0, mask, NUM_CHANNELS, CONV_KERNEL
            )
            state_rows = tl.arange(0, PADDED_STATE_LEN)[:, None]
            last_offsets = chunk_len + state_rows + 1 - CONV_KERNEL
            last_inputs = _load_inputs(chunk, last_offsets, 0, chunk_len, mask, X_STRIDE)
            last_inputs += _load_inputs(state_end, last_offsets, state_start, 0, mask, NUM_CHANNELS)
            tl.debug_barrier()  # the state shifts in place, so every thread must read before any writes
            state_mask = mask & (state_rows < in_pool * (CONV_KERNEL - 1))
            tl.store(conv_state + state_rows * NUM_CHANNELS, last_inputs, state_mask)
        out_ptrs = out + (chunk_start + offsets).to(tl.int64) * NUM_CHANNELS + channels
        tl.store(out_ptrs, total * tl.sigmoid(total), mask & (offsets < chunk_len))
    wait_for_earlier_kernels(launch_pdl)  # if there was no item


def causal_conv1d(
    xbc: Tensor, weight: Tensor, bias: Tensor | None, conv_states: Tensor, metadata: RecurrentMetadata
) -> Tensor:
    num_channels, _, conv_kernel = weight.shape
    out = xbc.new_empty(xbc.shape)
    has_bias = bias is not None
    args = (
        xbc,
        weight,
        bias if has_bias else weight,  # without a bias, any pointer will do
        conv_states,
        out,
        metadata.positions,
        metadata.state_table,
        metadata.prefills.items,
        metadata.query_tiles.items,
        metadata.tile_seq_indexes,
    )
    shape_args = (
        len(conv_states),
        xbc.stride(0),
        conv_states.stride(0),
        num_channels,
        conv_kernel,
        has_bias,
        triton.next_power_of_2(conv_kernel - 1),
    )
    for work, token_tile, channel_tile, num_warps in (
        (metadata.decodes, 1, DECODE_CHANNEL_TILE, 4),
        (metadata.query_tiles, QUERY_TILE, PREFILL_CHANNEL_TILE, 8),
    ):
        if work.grid_size:
            _causal_conv1d[triton.cdiv(num_channels, channel_tile), work.grid_size](
                *args, work.length, *shape_args, token_tile, channel_tile,
                num_warps=num_warps, num_stages=1, launch_pdl=can_overlap(xbc.device),
            )  # fmt: skip
    return out


@triton.jit
def softplus(x):
    small = tl.exp(-tl.abs(x))
    # For a very small argument, log(1 + small) would lose its digits, so the series is used.
    log1p = tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.maximum(x, 0.0) + log1p


@triton.jit
def head_tile(HEAD_DIM: tl.constexpr, DIM_TILE: tl.constexpr):
    """This program's head, and its rows of that head's state."""
    tiles_per_head = tl.cdiv(HEAD_DIM, DIM_TILE)
    head = tl.program_id(0) // tiles_per_head
    return head, tl.program_id(0) % tiles_per_head * DIM_TILE + tl.arange(0, DIM_TILE)
