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
def _conv_inputs(
    chunk, conv_state, offsets, mask, has_state,
    X_STRIDE: tl.constexpr, NUM_CHANNELS: tl.constexpr, CONV_KERNEL: tl.constexpr,
):  # fmt: skip
    """The inputs at these offsets from a chunk's first token. Negative offsets are in the conv state."""
    from_chunk = tl.load(chunk + offsets.to(tl.int64) * X_STRIDE, mask & (offsets >= 0), 0.0)
    from_state = tl.load(conv_state + (offsets + CONV_KERNEL - 1) * NUM_CHANNELS, mask & (offsets < 0), 0.0)
    return from_chunk.to(tl.float32) + tl.where(has_state, from_state, 0.0)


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
    wait_for_earlier_kernels(launch_pdl)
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
        position = tl.load(positions + chunk_start)
        channels = tl.program_id(0) * CHANNEL_TILE + tl.arange(0, CHANNEL_TILE)[None, :]
        channel_mask = channels < NUM_CHANNELS
        offsets = tile_start - chunk_start + tl.arange(0, TOKEN_TILE)[:, None]
        chunk = xbc + tl.cast(chunk_start, tl.int64) * X_STRIDE + channels
        mask = channel_mask & (offsets < chunk_len)
        conv_state, in_pool = own_state(conv_states, state_table, seq, num_slots, SLOT_STRIDE)
        conv_state += channels

        # The NaN for a slot outside the pool is made here, and the scan passes it on.
        total = tl.zeros([TOKEN_TILE, CHANNEL_TILE], tl.float32) + tl.where(in_pool > 0, 0.0, float("nan"))
        if HAS_BIAS:
            total += tl.load(bias + channels, channel_mask)
        for tap in tl.static_range(CONV_KERNEL):
            tap_offsets = offsets + tap + 1 - CONV_KERNEL
            inputs = _conv_inputs(
                chunk, conv_state, tap_offsets, mask, position > 0, X_STRIDE, NUM_CHANNELS, CONV_KERNEL
            )
            total += inputs * tl.load(weight + channels * CONV_KERNEL + tap, channel_mask)
        out_ptrs = out + (chunk_start + offsets).to(tl.int64) * NUM_CHANNELS + channels
        tl.store(out_ptrs, total * tl.sigmoid(total), mask)

        if (tile_start == chunk_start) & (in_pool > 0):
            state_rows = tl.arange(0, PADDED_STATE_LEN)[:, None]
            state_mask = channel_mask & (state_rows < CONV_KERNEL - 1)
            last_offsets = chunk_len + state_rows + 1 - CONV_KERNEL
            last_inputs = _conv_inputs(
                chunk, conv_state, last_offsets, state_mask, position > 0, X_STRIDE, NUM_CHANNELS, CONV_KERNEL
            )
            tl.debug_barrier()  # the state shifts in place, so every thread must read before any writes
            tl.store(conv_state + state_rows * NUM_CHANNELS, last_inputs, state_mask)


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
    for work, token_tile, channel_tile in (
        (metadata.decodes, 1, DECODE_CHANNEL_TILE),
        (metadata.query_tiles, QUERY_TILE, PREFILL_CHANNEL_TILE),
    ):
        if work.grid_size:
            _causal_conv1d[triton.cdiv(num_channels, channel_tile), work.grid_size](
                *args, work.length, *shape_args, token_tile, channel_tile,
                num_stages=1, launch_pdl=can_overlap(xbc.device),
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
