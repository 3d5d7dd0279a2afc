"""The parts of a Mamba2 mixer. A sequence at position 0 ignores its slot, so a reused one starts clean."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from p2pkv.ops.batch import OWN, QUERY_TILE, STATE_COLUMNS, Batch, Dynamics
from p2pkv.ops.kernels.tiling import launch_fitting, uses_tensor_cores

_OWN, _COLUMNS = tl.constexpr(OWN), tl.constexpr(STATE_COLUMNS)
HEAD_TILE = 32  # of a head's dimensions in one program; two such programs fill a GPU with one prompt
SCAN_TILINGS = [(64, 3), (32, 2), (16, 1)]  # tokens and stages, the fastest first


@triton.jit
def _slot(pool, table, row, num_slots, SLOT_STRIDE: tl.constexpr):
    """A sequence's slot, and 1 if it lies in the pool. If not, it is never written, and the output is NaN."""
    slot = tl.load(table + row * _COLUMNS + _OWN).to(tl.int64)
    sound = (slot >= 0) & (slot < num_slots)
    return pool + tl.where(sound, slot, 0) * SLOT_STRIDE, tl.where(sound, 1, 0)


@triton.jit
def _conv_inputs(
    run, window, offsets, wanted, resumes, STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr
):
    """The inputs at these offsets from a sequence's first token in this step. Earlier ones are its window."""
    new = tl.load(run + offsets.to(tl.int64) * STRIDE, wanted & (offsets >= 0), 0.0)
    old = tl.load(window + (offsets + TAPS - 1) * CHANNELS, wanted & (offsets < 0), 0.0)
    return new.to(tl.float32) + tl.where(resumes, old, 0.0)


@triton.jit(do_not_specialize=["num_slots"])
def _convolve(
    xbc, taps, bias, windows, out, positions, table, runs, tiles, tile_rows, num_slots,
    STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
    BIAS: tl.constexpr, KEPT: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A tile of tokens, or a decode. Only a sequence's first tile reads the window, so it also writes it."""
    if TOKENS == 1:
        row, begin, length, first = tl.program_id(1), tl.program_id(1), 1, tl.program_id(1)
    else:
        row, first = tl.load(tile_rows + tl.program_id(1)), tl.load(tiles + 2 * tl.program_id(1))
        begin, length = tl.load(runs + 2 * row), tl.load(runs + 2 * row + 1)
    position = tl.load(positions + begin)
    if position < 0:
        return
    channels = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside, offsets = channels < CHANNELS, first - begin + tl.arange(0, TOKENS)[:, None]
    run, live = xbc + begin.to(tl.int64) * STRIDE + channels, inside & (offsets < length)
    window, sound = _slot(windows, table, row, num_slots, SLOT_STRIDE)
    window += channels

    # The scan passes a NaN on.
    total = tl.zeros([TOKENS, WIDTH], tl.float32) + tl.where(sound > 0, 0.0, float("nan"))
    if BIAS:
        total += tl.load(bias + channels, inside)
    for tap in tl.static_range(TAPS):
        inputs = _conv_inputs(
            run, window, offsets + tap + 1 - TAPS, live, position > 0, STRIDE, CHANNELS, TAPS
        )
        total += inputs * tl.load(taps + channels * TAPS + tap, inside)
    tl.store(out + (begin + offsets).to(tl.int64) * CHANNELS + channels, total * tl.sigmoid(total), live)

    if (first == begin) & (sound > 0):
        places = tl.arange(0, KEPT)[:, None]
        kept = inside & (places < TAPS - 1)
        last = _conv_inputs(
            run, window, length + places + 1 - TAPS, kept, position > 0, STRIDE, CHANNELS, TAPS
        )
        tl.debug_barrier()  # the window shifts, so every thread reads before any writes
        tl.store(window + places * CHANNELS, last, kept)


def convolve(xbc: Tensor, taps: Tensor, bias: Tensor | None, windows: Tensor, batch: Batch) -> Tensor:
    assert batch.states
    (channels, _, count), states, out = taps.shape, batch.states, xbc.new_empty(xbc.shape)
    tensors = xbc, taps, taps if bias is None else bias, windows, out, batch.positions
    tables = states.table, states.runs, batch.tiles, states.tile_rows, len(windows)
    shape = xbc.stride(0), windows.stride(0), channels, count, bias is not None
    for programs, tokens, width in (batch.decodes, 1, 512), (len(batch.tiles), QUERY_TILE, 32):
        if programs:
            _convolve[triton.cdiv(channels, width), programs](
                *tensors, *tables, *shape, triton.next_power_of_2(count - 1), tokens, width
            )
    return out


@triton.jit
def _time_step(raw, low, high):
    """Softplus, within its limits."""
    small = tl.exp(-tl.abs(raw))
    log1p = tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.minimum(tl.maximum(tl.maximum(raw, 0.0) + log1p, low), high)


@triton.jit
def _head_tile(
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr, DIMS: tl.constexpr
):
    """This program's head and some of its dimensions, and where its B starts in a row of x, B and C."""
    parts = tl.cdiv(HEAD_DIM, DIMS)
    head, dims = tl.program_id(0) // parts, tl.program_id(0) % parts * DIMS + tl.arange(0, DIMS)
    return head, dims, HEADS * HEAD_DIM + head // (HEADS // GROUPS) * SIZE


@triton.jit(do_not_specialize=["num_slots"])
def _step(
    xbc, dt, dt_bias, log_decay, skip, matrices, out, positions, table, num_slots, low, high,
    DT_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """One decode. Its state is read once and written once, which is nearly all of the cost."""
    token = tl.program_id(1).to(tl.int64)
    position = tl.load(positions + token)
    if position < 0:
        return
    head, dims, b_start = _head_tile(HEADS, HEAD_DIM, GROUPS, SIZE, DIMS)
    places = tl.arange(0, PADDED_SIZE)[None, :]
    inside = (dims < HEAD_DIM)[:, None] & (places < SIZE)
    at, sound = _slot(matrices, table, token, num_slots, SLOT_STRIDE)
    at += (head * HEAD_DIM + dims)[:, None] * SIZE + places
    state = tl.where(position > 0, tl.load(at, inside, 0.0), 0.0)

    row = xbc + token * (HEADS * HEAD_DIM + 2 * GROUPS * SIZE)
    x = tl.load(row + head * HEAD_DIM + dims, dims < HEAD_DIM, 0.0).to(tl.float32)
    b = tl.load(row + b_start + places, places < SIZE, 0.0).to(tl.float32)
    c = tl.load(row + b_start + GROUPS * SIZE + places, places < SIZE, 0.0).to(tl.float32)
    raw = tl.load(dt + token * DT_STRIDE + head).to(tl.float32) + tl.load(dt_bias + head)
    step = _time_step(raw, low, high)
    state = state * tl.exp(-step * tl.exp(tl.load(log_decay + head).to(tl.float32))) + (x * step)[:, None] * b
    tl.store(at, state, inside & (dims < sound * HEAD_DIM)[:, None])
    y = tl.sum(state * c, 1) + x * tl.load(skip + head)
    tl.store(out + (token * HEADS + head) * HEAD_DIM + dims, y, dims < HEAD_DIM)


@triton.jit(do_not_specialize=["num_slots", "first_row"])
def _scan(
    xbc, dt, dt_bias, log_decay, skip, matrices, out, positions, table, num_slots, low, high, runs, first_row,
    DT_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, DIMS: tl.constexpr,
    TOKENS: tl.constexpr,
):  # fmt: skip
    """One prompt chunk, `TOKENS` at a time, as matrix products. The state stays in registers throughout."""
    row = first_row + tl.program_id(1)
    begin, length = tl.load(runs + 2 * row), tl.load(runs + 2 * row + 1)
    head, dims, b_start = _head_tile(HEADS, HEAD_DIM, GROUPS, SIZE, DIMS)
    dims, places, order = dims[None, :], tl.arange(0, PADDED_SIZE), tl.arange(0, TOKENS)
    inside = (places < SIZE)[:, None] & (dims < HEAD_DIM)
    at, sound = _slot(matrices, table, row, num_slots, SLOT_STRIDE)
    at += (head * HEAD_DIM + dims) * SIZE + places[:, None]
    state = tl.where(tl.load(positions + begin) > 0, tl.load(at, inside, 0.0), 0.0)  # transposed
    rate = -tl.exp(tl.load(log_decay + head).to(tl.float32))
    bias, passed = tl.load(dt_bias + head).to(tl.float32), tl.load(skip + head).to(tl.float32)

    for done in range(0, length, TOKENS):
        tokens, live = (begin + done + order).to(tl.int64), done + order < length
        rows = xbc + tokens[:, None] * (HEADS * HEAD_DIM + 2 * GROUPS * SIZE)
        has_x, has_bc = live[:, None] & (dims < HEAD_DIM), live[:, None] & (places < SIZE)[None, :]
        x = tl.load(rows + head * HEAD_DIM + dims, has_x, 0.0)
        b = tl.trans(tl.load(rows + b_start + places[None, :], has_bc, 0.0))
        c = tl.load(rows + b_start + GROUPS * SIZE + places[None, :], has_bc, 0.0)
        raw = tl.load(dt + tokens * DT_STRIDE + head, live, 0.0).to(tl.float32) + bias
        step = tl.where(live, _time_step(raw, low, high), 0.0)  # a step of 0 leaves the state alone
        total, whole = tl.cumsum(step * rate, 0), tl.sum(step * rate, 0)

        # `reference.mamba._advance` explains these products.
        since = tl.where(order[:, None] >= order[None, :], total[:, None] - total[None, :], -float("inf"))
        weights = tl.dot(c, b, input_precision="ieee") * tl.exp(since) * step[None, :]
        y = tl.dot(c, state.to(c.dtype), input_precision="ieee") * tl.exp(total)[:, None] + x * passed
        y = tl.dot(weights.to(x.dtype), x, y, input_precision="ieee")
        tl.store(out + (tokens[:, None] * HEADS + head) * HEAD_DIM + dims, y, has_x)
        inputs = x * (step * tl.exp(tl.minimum(whole - total, 0.0)))[:, None]
        state = tl.dot(b, inputs.to(b.dtype), state * tl.exp(whole), input_precision="ieee")
    tl.store(at, state, inside & (dims < sound * HEAD_DIM))


def scan(xbc: Tensor, dt: Tensor, dynamics: Dynamics, matrices: Tensor, batch: Batch) -> Tensor:
    assert batch.states
    slots, heads, head_dim, size = matrices.shape
    groups, out = (xbc.shape[1] - heads * head_dim) // (2 * size), xbc.new_empty(len(xbc), heads * head_dim)
    weights = dynamics.dt_bias, dynamics.log_decay, dynamics.skip
    tensors = xbc, dt, *weights, matrices, out, batch.positions, batch.states.table
    arguments = *tensors, slots, *dynamics.dt_limits
    padded_size = max(16, triton.next_power_of_2(size))
    shape = dt.stride(0), matrices.stride(0), heads, head_dim, groups, size, padded_size, HEAD_TILE
    programs = heads * triton.cdiv(head_dim, HEAD_TILE)
    if batch.decodes:
        _step[programs, batch.decodes](*arguments, *shape, num_warps=8)
    if chunks := len(batch.states.runs) - batch.decodes:
        runs = batch.states.runs

        def launch(tiling: tuple[int, int]) -> None:
            tokens, stages = tiling
            _scan[programs, chunks](*arguments, runs, batch.decodes, *shape, tokens, num_stages=stages)

        tilings = SCAN_TILINGS if uses_tensor_cores(xbc.dtype, xbc.device) else SCAN_TILINGS[-1:]
        launch_fitting("Mamba2 scan", xbc.device, (xbc.dtype, shape), tilings, launch)
    return out


@triton.jit
def _gated_rms_norm(
    y, gate, weight, out, eps,
    GATE_STRIDE: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    token, inside = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED) < WIDTH
    columns = tl.program_id(1) * WIDTH + tl.arange(0, PADDED)
    z = tl.load(gate + token * GATE_STRIDE + columns, inside, 0.0).to(tl.float32)
    gated = tl.load(y + token * GROUPS * WIDTH + columns, inside, 0.0) * z * tl.sigmoid(z)
    scale, normed = tl.load(weight + columns, inside), gated * tl.rsqrt(tl.sum(gated * gated) / WIDTH + eps)
    tl.store(out + token * GROUPS * WIDTH + columns, scale * normed.to(scale.dtype), inside)


def gated_rms_norm(y: Tensor, gate: Tensor, weight: Tensor, groups: int, eps: float) -> Tensor:
    width, out = y.shape[1] // groups, torch.empty_like(y)
    _gated_rms_norm[len(y), groups](
        y, gate, weight, out, eps, gate.stride(0), groups, width, triton.next_power_of_2(width), num_warps=8
    )
    return out
