"""Gumbel-max sampling with top-k, top-p and min-p. One program takes one row, and nothing is sorted."""

import triton
import triton.language as tl
from torch import Tensor

from p2pkv.ops import noise
from p2pkv.ops.metadata import SamplingMetadata

MIX_A = tl.constexpr(noise.MIX_A)
MIX_B = tl.constexpr(noise.MIX_B)
VOCAB_TILE = 8192  # a program goes through its row this many logits at a time


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * tl.full([], MIX_A, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full([], MIX_B, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _gumbel_noise(noise_key, token_ids):
    """It is made from the same random numbers as `noise.uniform` gives."""
    key_low = tl.load(noise_key).to(tl.uint32, bitcast=True)
    key_high = tl.load(noise_key + 1).to(tl.uint32, bitcast=True)
    bits = _mix(_mix(token_ids.to(tl.uint32) ^ key_low) ^ key_high)
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit
def _load_tile(row, start, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr):
    token_ids = start + tl.arange(0, TILE)
    return token_ids, tl.load(row + token_ids, token_ids < VOCAB_SIZE, -float("inf")).to(tl.float32)


@triton.jit
def _argmax(
    row, noise_key, max_logit, temperature, kth_logit, threshold, log_min_p,
    WITH_NOISE: tl.constexpr, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The best score, the first token that has it, and the best score at each place in a tile.

    With noise, only the logits above `threshold` that pass top-k and min-p take part. Without noise, a score
    is the logit itself, and the arguments after `row` are ignored.
    """
    best_scores = tl.full([TILE], -float("inf"), tl.float32)
    best_ids = tl.zeros([TILE], tl.int32)
    for start in range(0, VOCAB_SIZE, TILE):
        token_ids, logits = _load_tile(row, start, VOCAB_SIZE, TILE)
        if WITH_NOISE:
            scaled = (logits - max_logit) / temperature
            kept = (logits >= kth_logit) & (logits > threshold) & (scaled >= log_min_p)
            scores = tl.where(kept, scaled + _gumbel_noise(noise_key, token_ids), -float("inf"))
        else:
            # A NaN counts as infinity, so that it wins and the caller notices it.
            scores = tl.where(logits == logits, logits, float("inf"))
        best_ids = tl.where(scores > best_scores, token_ids, best_ids)
        best_scores = tl.maximum(best_scores, scores)
    best_score = tl.max(best_scores)
    return best_score, tl.min(tl.where(best_scores == best_score, best_ids, VOCAB_SIZE)), best_scores


@triton.jit
def _mass_above(
    row, max_logit, temperature, kth_logit, threshold, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr
):
    """The unnormalized probability of the tokens above `threshold` that pass top-k."""
    mass = tl.zeros([TILE], tl.float32)
    for start in range(0, VOCAB_SIZE, TILE):
        _, logits = _load_tile(row, start, VOCAB_SIZE, TILE)
        kept = (logits >= kth_logit) & (logits > threshold)
        mass += tl.where(kept, tl.exp((logits - max_logit) / temperature), 0.0)
    return tl.sum(mass)


@triton.jit
def _kth_largest(row, maxima, k, low, high, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr):
    """The k-th largest of a row's logits, or of `maxima` if `row` is None. It is known to lie in [low, high].

    Each round moves one bound to a value that occurs. Every other round tries `low` itself, which is usually
    right or nearly so, and the rest bisect.
    """
    tries_low = tl.full([], True, tl.int1)
    while low < high:
        pivot = tl.where(tries_low, low, tl.maximum(low / 2 + high / 2, low))
        counts = tl.zeros([TILE], tl.int32)
        least_above = tl.full([TILE], float("inf"), tl.float32)
        greatest_other = tl.full([TILE], -float("inf"), tl.float32)
        for start in range(0, 1 if row is None else VOCAB_SIZE, TILE):
            if row is None:
                logits = maxima
            else:
                _, logits = _load_tile(row, start, VOCAB_SIZE, TILE)
            is_above = logits > pivot
            counts += is_above.to(tl.int32)
            least_above = tl.where(is_above, tl.minimum(least_above, logits), least_above)
            greatest_other = tl.where(is_above, greatest_other, tl.maximum(greatest_other, logits))
        if tl.sum(counts) >= k:
            low = tl.min(least_above)
        else:
            high = tl.max(greatest_other)
        tries_low = ~tries_low
    return low


@triton.jit
def _sample(
    logits, temperatures, top_ps, top_ks, log_min_ps, noise_keys, out,
    VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * VOCAB_SIZE
    noise_key = noise_keys + 2 * index
    temperature = tl.load(temperatures + index)
    top_p = tl.load(top_ps + index)
    top_k = tl.load(top_ks + index)
    max_logit, token_id, maxima = _argmax(row, noise_key, 0.0, 1.0, 0.0, 0.0, 0.0, False, VOCAB_SIZE, TILE)
    if tl.abs(max_logit) == float("inf"):
        token_id = -1
    elif temperature > 0:
        threshold = tl.full([], -float("inf"), tl.float32)
        kth_logit = tl.full([], -float("inf"), tl.float32)
        if (top_k > 0) & (top_k < VOCAB_SIZE):
            # For a k up to about 100, few of the k largest logits share a place in the tile. So the maxima of
            # those places give a close lower bound, and the row itself is read only once or twice.
            kth_logit = _kth_largest(None, maxima, top_k, kth_logit, max_logit, VOCAB_SIZE, TILE)
            kth_logit = _kth_largest(row, maxima, top_k, kth_logit, max_logit, VOCAB_SIZE, TILE)
        max_mass = tl.full([], float("inf"), tl.float32)
        if top_p < 1:
            max_mass = top_p * _mass_above(
                row, max_logit, temperature, kth_logit, threshold, VOCAB_SIZE, TILE
            )
        # Top-p is applied by rejection. A winner with more than `max_mass` above it is outside the nucleus,
        # and so is every smaller logit, so we try again above it. The noise is the same in each round, so
        # the first winner inside the nucleus is the token that filtering before sampling would have given.
        rejected = tl.full([], True, tl.int1)
        while rejected:
            log_min_p = tl.load(log_min_ps + index)
            _, token_id, _maxima = _argmax(
                row,
                noise_key,
                max_logit,
                temperature,
                kth_logit,
                threshold,
                log_min_p,
                True,
                VOCAB_SIZE,
                TILE,
            )
            threshold = tl.load(row + token_id).to(tl.float32)
            rejected = top_p < 1
            if rejected:
                mass = _mass_above(row, max_logit, temperature, kth_logit, threshold, VOCAB_SIZE, TILE)
                rejected = mass > max_mass
    tl.store(out + index, token_id)


def sample(logits: Tensor, metadata: SamplingMetadata, out: Tensor) -> None:
    num_rows, vocab_size = logits.shape
    _sample[(num_rows,)](
        logits, metadata.temperature, metadata.top_p, metadata.top_k, metadata.log_min_p, metadata.noise_keys,
        out, vocab_size, VOCAB_TILE, num_warps=32,
    )  # fmt: skip
