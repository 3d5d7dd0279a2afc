"""Gumbel-max sampling. Among the tokens that top-k, top-p and min-p keep, the best logit plus noise wins."""

import torch
from torch import Tensor

from p2pkv.ops.metadata import SamplingMetadata
from p2pkv.ops.noise import uniform

# The noise lies between -2.9 and 16.7. A token this far behind the best one cannot win, so it needs no noise.
NOISE_RANGE = 20


def _smallest_kept(scaled_logits: Tensor, top_k: int, top_p: float) -> Tensor:
    """The smallest logit that top-k and top-p keep. Every token that ties with it is kept too."""
    kept = scaled_logits.sort(descending=True).values
    if 0 < top_k < len(kept):
        kept = kept[kept >= kept[top_k - 1]]
    if top_p < 1:
        probs = kept.double().softmax(0)
        kept = kept[probs.cumsum(0) - probs <= top_p]
    return kept[-1]


def sample(logits: Tensor, metadata: SamplingMetadata, out: Tensor) -> None:
    logits = logits.float()
    max_logits, token_ids = logits.max(dim=-1)
    is_finite = max_logits.isfinite()
    is_random = is_finite & (metadata.temperature > 0)
    for row in is_random.nonzero().flatten().tolist():
        top_k = int(metadata.top_k[row])
        top_p = float(metadata.top_p[row])
        scaled = (logits[row] - max_logits[row]) / metadata.temperature[row]
        if top_k or top_p < 1:
            scaled[scaled < _smallest_kept(scaled, top_k, top_p)] = -torch.inf
        threshold = max(float(metadata.log_min_p[row]), -NOISE_RANGE)
        candidates = (scaled >= threshold).nonzero().flatten()
        key_low, key_high = metadata.noise_keys[row].tolist()
        noise = -(-uniform((key_low, key_high), candidates).log()).log()
        token_ids[row] = candidates[(scaled[candidates] + noise).argmax()]
    out.copy_(token_ids.where(is_finite, -1))
