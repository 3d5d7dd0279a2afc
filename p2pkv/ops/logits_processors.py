"""Changes to a whole batch's scores before sampling, and its log-probs after. Plain torch, on any device."""

import torch
from torch import Tensor


def edit(scores: Tensor, places: Tensor, values: Tensor) -> None:
    """At distinct `places` of the flattened scores, apply `values`: a bias, a repetition penalty, a shift."""
    flat, (bias, repetition, shift) = scores.view(-1), values.unbind(1)
    biased = flat.index_select(0, places) + bias
    flat.index_copy_(0, places, torch.where(biased > 0, biased / repetition, biased * repetition) + shift)


def mask(scores: Tensor, allowed: Tensor) -> None:
    """Rule out each token whose bit in `allowed` [rows, words] is clear. Spare bits are not read."""
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=scores.device)
    clear = (allowed.view(torch.uint8)[:, :, None] & bits) == 0
    scores.masked_fill_(clear.flatten(1)[:, : scores.shape[1]], -torch.inf)


def dead_ends(scores: Tensor) -> Tensor:
    """Which rows have no token left. They are made finite, so that nothing downstream meets a NaN."""
    dead = scores.amax(1) == -torch.inf
    scores.masked_fill_(dead[:, None], 0)
    return dead


def records(logprobs: Tensor, tokens: Tensor, alternatives: int) -> Tensor:
    """[rows, 1 + alternatives, 2]: the id and the log-prob's bits of each row's token, then of its best."""
    ids = tokens.long().clamp(min=0)[:, None]
    if alternatives:
        ids = torch.cat((ids, logprobs.topk(min(alternatives, logprobs.shape[1])).indices), dim=1)
    return torch.stack((ids.int(), logprobs.gather(1, ids).view(torch.int32)), dim=2)


def candidates(scores: Tensor, logprobs: Tensor, count: int) -> Tensor:
    """[rows, count, 3]: each row's best tokens, with the bits of their scores and of their raw log-probs."""
    best, ids = scores.topk(min(count, scores.shape[1]))
    return torch.stack((ids.int(), best.view(torch.int32), logprobs.gather(1, ids).view(torch.int32)), dim=2)
