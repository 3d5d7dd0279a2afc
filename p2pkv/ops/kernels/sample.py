"""Gumbel-max sampling with top-k, top-p and min-p, one program a row, and no sort."""

import triton
import triton.language as tl
from torch import Tensor

from p2pkv.ops import noise
from p2pkv.ops.batch import SampleRows

MIX_A = tl.constexpr(noise.MIX_A)
MIX_B = tl.constexpr(noise.MIX_B)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * tl.full([], MIX_A, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full([], MIX_B, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _gumbel(keys, tokens):
    low, high = tl.load(keys).to(tl.uint32, bitcast=True), tl.load(keys + 1).to(tl.uint32, bitcast=True)
    bits = _mix(_mix(tokens.to(tl.uint32) ^ low) ^ high)
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit
def _load(row, first, VOCAB: tl.constexpr, TILE: tl.constexpr):
    tokens = first + tl.arange(0, TILE)
    return tokens, tl.load(row + tokens, tokens < VOCAB, -float("inf")).to(tl.float32)


@triton.jit
def _winner(
    row, keys, peak, temperature, floor, log_min_p,
    NOISY: tl.constexpr, VOCAB: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The best score and its first token. With noise, only logits above `floor` and min-p take part."""
    best, where = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.int32)
    for first in range(0, VOCAB, TILE):
        tokens, logits = _load(row, first, VOCAB, TILE)
        if NOISY:
            scaled = (logits - peak) / temperature
            kept = (logits > floor) & (scaled >= log_min_p)
            score = tl.where(kept, scaled + _gumbel(keys, tokens), -float("inf"))
        else:
            score = tl.where(logits == logits, logits, float("inf"))  # a NaN must not go unnoticed
        where = tl.where(score > best, tokens, where)
        best = tl.maximum(best, score)
    top = tl.max(best)
    return top, tl.min(tl.where(best == top, where, VOCAB))


@triton.jit
def _mass_above(row, peak, temperature, floor, VOCAB: tl.constexpr, TILE: tl.constexpr):
    mass = tl.zeros([TILE], tl.float32)
    for first in range(0, VOCAB, TILE):
        _, logits = _load(row, first, VOCAB, TILE)
        mass += tl.where(logits > floor, tl.exp((logits - peak) / temperature), 0.0)
    return tl.sum(mass)


@triton.jit
def _as_float(rank):
    """The float32 of an integer rank. Ranks order as their floats do."""
    bits = rank.to(tl.int32)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.float32, bitcast=True)


@triton.jit
def _top_k_floor(row, k, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """By bisection, a value with the k largest logits and their ties above it, and no others."""
    low, high = tl.full([], -0x7F800001, tl.int64), tl.full([], 0x7F800000, tl.int64)  # -inf and +inf
    while high - low > 1:
        middle = (low + high) >> 1
        counts = tl.zeros([TILE], tl.int32)
        for first in range(0, VOCAB, TILE):
            _, logits = _load(row, first, VOCAB, TILE)
            counts += (logits > _as_float(middle)).to(tl.int32)
        count = tl.sum(counts)
        low = tl.where(count >= k, middle, low)
        high = tl.where(count <= k, middle, high)
    return _as_float(low)


@triton.jit
def _sample(
    logits, temperatures, top_ps, top_ks, log_min_ps, all_keys, out, VOCAB: tl.constexpr, TILE: tl.constexpr
):
    index = tl.program_id(0)
    row, keys = logits + index.to(tl.int64) * VOCAB, all_keys + 2 * index
    temperature, top_p, top_k = (
        tl.load(temperatures + index),
        tl.load(top_ps + index),
        tl.load(top_ks + index),
    )
    peak, token = _winner(row, keys, 0.0, 1.0, 0.0, 0.0, False, VOCAB, TILE)
    if tl.abs(peak) == float("inf"):
        token = -1
    elif temperature > 0:
        floor = tl.full([], -float("inf"), tl.float32)
        if (top_k > 0) & (top_k < VOCAB):
            floor = _top_k_floor(row, top_k, VOCAB, TILE)
        allowed = tl.full([], float("inf"), tl.float32)
        if top_p < 1:
            allowed = top_p * _mass_above(row, peak, temperature, floor, VOCAB, TILE)
        # A winner with too much mass above it is outside the nucleus, and so is all below it. The noise
        # is fixed, so the first winner inside is the very token that cutting first would have given.
        rejected = tl.full([], True, tl.int1)
        while rejected:
            _, token = _winner(
                row, keys, peak, temperature, floor, tl.load(log_min_ps + index), True, VOCAB, TILE
            )
            floor = tl.load(row + token).to(tl.float32)
            rejected = top_p < 1
            if rejected:
                rejected = _mass_above(row, peak, temperature, floor, VOCAB, TILE) > allowed
    tl.store(out + index, token)


def sample(logits: Tensor, rows: SampleRows, out: Tensor) -> None:
    count, vocab = logits.shape
    _sample[(count,)](
        logits, rows.temperature, rows.top_p, rows.top_k, rows.log_min_p, rows.keys, out,
        vocab, 8192, num_warps=32,
    )  # fmt: skip
