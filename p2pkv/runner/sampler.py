"""From logits to a step's results. Each operation covers the batch, and runs only if some row needs it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from p2pkv.models.model import Model
from p2pkv.ops import steer
from p2pkv.ops.backend import Ops
from p2pkv.ops.batch import SampleRows
from p2pkv.runner.host import upload
from p2pkv.scheduling.choice import Choice
from p2pkv.scheduling.plan import DEAD_END, Plan

SCORED_ROWS = 256  # prompt tokens whose logits exist at once


def sample(
    ops: Ops,
    logits: Tensor,
    rows: SampleRows,
    choices: list[Choice],
    masks: NDArray[np.int32] | None,
    tokens: Tensor,
) -> dict[str, Tensor]:
    """Write each choice's next token to `tokens`, and return what else the batch asks for.

    This may overwrite `logits`.
    """
    device = logits.device
    alternatives = [count for each in choices if (count := each.rules.request.logprobs) is not None]
    candidates = [each.rules.candidates for each in choices]
    edited = [(row, each.edits) for row, each in enumerate(choices) if each.edits and each.edits.tokens]
    steered = bool(edited) or masks is not None
    if not (alternatives or any(candidates) or steered):
        ops.sample(logits, rows, tokens)
        return {}

    scores = logprobs = logits.float()
    if alternatives or any(candidates):
        logprobs = scores.log_softmax(1)
    if any(candidates):  # as in transformers, a beam's biases and penalties apply to its log-probs
        scores = torch.where(upload(np.array(candidates) > 0, device)[:, None], logprobs, scores)
    if edited:
        places = [np.array(edits.tokens, np.int64) + row * scores.shape[1] for row, edits in edited]
        values = np.concatenate([edits.values for _, edits in edited]).reshape(-1, 3)
        steer.edit(scores, upload(np.concatenate(places), device), upload(values, device))
    if masks is not None:
        steer.mask(scores, upload(masks, device))
    dead = steer.dead_ends(scores) if steered else None
    ops.sample(scores, rows, tokens)
    if dead is not None:
        tokens.masked_fill_(dead, DEAD_END)

    results = {}
    if alternatives:
        results["logprobs"] = steer.records(logprobs, tokens, max(alternatives))
    if any(candidates):
        results["candidates"] = steer.candidates(scores, logprobs, max(candidates))
    return results


def score_prompts(model: Model, hidden: Tensor, plan: Plan) -> Tensor:
    """The records of the plan's targets, in order."""
    rows: list[int] = []
    first = 0
    for chunk in plan:
        rows += range(first, first + len(chunk.targets))
        first += len(chunk.tokens)
    targets = [token for chunk in plan for token in chunk.targets]
    alternatives = max(chunk.request.logprobs or 0 for chunk in plan if chunk.targets)
    parts = []
    for some_rows, some_targets in upload(np.array([rows, targets]), model.device).split(SCORED_ROWS, dim=1):
        logits = hidden.new_empty(len(some_rows), model.config.vocab_size)
        model.vocabulary.logits(hidden[some_rows], out=logits)
        parts.append(steer.records(logits.float().log_softmax(1), some_targets, alternatives))
    return torch.cat(parts)
