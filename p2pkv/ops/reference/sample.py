"""Gumbel-max sampling: the largest of logit plus noise, among the tokens that top-k, top-p and min-p keep."""

import torch
from torch import Tensor

from p2pkv.ops.batch import SampleRows
from p2pkv.ops.noise import uniform

# The noise lies between -2.9 and 16.7. A token this far behind the best cannot win, so it needs none.
NOISE_RANGE = 20


def _floor(scaled: Tensor, top_k: int, top_p: float) -> Tensor:
    """The smallest logit that is kept. Tokens that tie with it are all kept."""
    ranked = scaled.sort(descending=True).values
    if 0 < top_k < len(ranked):
        ranked = ranked[ranked >= ranked[top_k - 1]]
    if top_p < 1:
        mass = ranked.double().softmax(0)
        ranked = ranked[mass.cumsum(0) - mass <= top_p]
    return ranked[-1]


def sample(logits: Tensor, rows: SampleRows, out: Tensor) -> None:
    logits = logits.float()
    best, tokens = logits.max(dim=-1)
    usable = best.isfinite()
    for row in (usable & (rows.temperature > 0)).nonzero().flatten().tolist():
        top_k, top_p = int(rows.top_k[row]), float(rows.top_p[row])
        scaled = (logits[row] - best[row]) / rows.temperature[row]
        if top_k or top_p < 1:
            scaled[scaled < _floor(scaled, top_k, top_p)] = -torch.inf
        contenders = (scaled >= max(float(rows.log_min_p[row]), -NOISE_RANGE)).nonzero().flatten()
        key = (int(rows.keys[row, 0]), int(rows.keys[row, 1]))
        noise = -(-uniform(key, contenders).log()).log()
        tokens[row] = contenders[(scaled[contenders] + noise).argmax()]
    out.copy_(tokens.where(usable, -1))
