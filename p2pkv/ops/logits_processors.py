"""Penalties and masks before sampling, and log-probs after it. They are plain torch, for any device.

Results go to the host as int32, so floats are returned as their bits.
"""

import torch
from torch import Tensor


def apply_penalties(scores: Tensor, flat_indexes: Tensor, penalties: Tensor) -> None:
    """Change the scores at these distinct indexes.

    Each row of `penalties` holds a bias, a repetition penalty and a shift, which apply in that order.
    """
    flat_scores = scores.view(-1)
    bias, repetition, shift = penalties.unbind(1)
    biased = flat_scores.index_select(0, flat_indexes) + bias
    penalized = torch.where(biased > 0, biased / repetition, biased * repetition)
    flat_scores.index_copy_(0, flat_indexes, penalized + shift)


def apply_bitmask(scores: Tensor, bitmask: Tensor) -> None:
    """Rule out each token whose bit in `bitmask` [rows, words] is 0. Bits past the vocabulary are ignored."""
    bit_values = 1 << torch.arange(8, dtype=torch.uint8, device=scores.device)
    is_banned = (bitmask.view(torch.uint8)[:, :, None] & bit_values) == 0
    scores.masked_fill_(is_banned.flatten(1)[:, : scores.shape[1]], -torch.inf)


def reset_dead_ends(scores: Tensor) -> Tensor:
    """Return which rows have no token left. Their scores are set to 0, so that they cause no NaN later."""
    is_dead_end = scores.amax(1) == -torch.inf
    scores.masked_fill_(is_dead_end[:, None], 0)
    return is_dead_end


def gather_logprobs(logprobs: Tensor, token_ids: Tensor, num_top: int) -> Tensor:
    """[rows, 1 + num_top, 2]: the id and log-prob of each row's token, and then of its likeliest tokens."""
    ids = token_ids.long().clamp(min=0)[:, None]
    if num_top:
        ids = torch.cat((ids, logprobs.topk(min(num_top, logprobs.shape[1])).indices), dim=1)
    return torch.stack((ids.int(), logprobs.gather(1, ids).view(torch.int32)), dim=2)


def beam_candidates(scores: Tensor, logprobs: Tensor, count: int) -> Tensor:
    """[rows, count, 3]: the id, the score and the unpenalized log-prob of each row's best tokens."""
    top_scores, ids = scores.topk(min(count, scores.shape[1]))
    return torch.stack(
        (ids.int(), top_scores.view(torch.int32), logprobs.gather(1, ids).view(torch.int32)), dim=2
    )
