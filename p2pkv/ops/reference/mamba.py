"""The parts of a Mamba2 mixer. Decodes go as one batch, and each prompt chunk on its own."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from p2pkv.ops.batch import OWN, Batch, Dynamics

SCAN_TOKENS = 64


def _groups(pool: Tensor, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
    """Sequences with equally many tokens: those [sequences, tokens], and their states to update in place."""
    assert batch.states
    runs, slots = batch.states.runs, batch.states.table[:, OWN]
    groups = [slice(row, row + 1) for row in range(batch.decodes, len(runs))]
    for rows in [slice(batch.decodes)] * bool(batch.decodes) + groups:
        first, count = runs[rows].unbind(1)
        sound = (slots[rows] >= 0) & (slots[rows] < len(pool))
        states = pool[slots[rows] * sound]
        states[batch.positions[first] == 0] = 0  # whatever the slot's last holder left
        states[~sound] = torch.nan  # a slot outside the pool fails its request, and is never written
        yield first[:, None] + torch.arange(int(count[0]), device=pool.device), states
        pool[slots[rows][sound]] = states if sound.all() else states[sound]


def convolve(xbc: Tensor, taps: Tensor, bias: Tensor | None, windows: Tensor, batch: Batch) -> Tensor:
    out = xbc.new_empty(xbc.shape)
    for tokens, window in _groups(windows, batch):
        inputs, count = torch.cat((window, xbc[tokens].float()), dim=1), tokens.shape[1]
        total = (inputs.unfold(1, taps.shape[2], 1) * taps[:, 0]).sum(3)
        out[tokens] = F.silu(total if bias is None else total + bias).to(out.dtype)
        window.copy_(inputs[:, count:])
    return out


def scan(xbc: Tensor, dt: Tensor, dynamics: Dynamics, matrices: Tensor, batch: Batch) -> Tensor:
    _, heads, head_dim, size = matrices.shape
    groups = (xbc.shape[1] - heads * head_dim) // (2 * size)
    x, b, c = xbc.float().split([heads * head_dim, groups * size, groups * size], dim=1)
    x, b, c = x.view(len(x), groups, -1, head_dim), b.view(-1, groups, size), c.view(-1, groups, size)
    dt = F.softplus(dt.float() + dynamics.dt_bias).clamp(*dynamics.dt_limits).view(x.shape[:3])
    log_decay = -dynamics.log_decay.float().exp().view(groups, -1) * dt
    inputs = x * dt[..., None]
    y: Tensor = x * dynamics.skip.view(groups, -1, 1)
    for tokens, states in _groups(matrices, batch):
        grouped = states.view(len(states), groups, -1, head_dim, size)
        for some in tokens.split(SCAN_TOKENS, dim=1):
            y[some] += _advance(grouped, inputs[some], b[some], c[some], log_decay[some])
    return y.flatten(1).to(xbc.dtype)


def _advance(states: Tensor, inputs: Tensor, b: Tensor, c: Tensor, log_decay: Tensor) -> Tensor:
    """Take some tokens into the states, in place, and return their outputs.

    Token by token, that is `state = decay * state + outer(input, b)` and `output = state @ c`. Unrolled,
    each output is a weighted sum of the inputs up to it, as in attention, plus what the first state gives.
    The letters: sequence, token, earlier token (u), group, head, head's dimension, state's dimension.
    """
    total = log_decay.double().cumsum(1)  # only differences count, and float32 would lose them
    causal = torch.ones(2 * total.shape[1:2], dtype=torch.bool, device=total.device).tril()[..., None, None]
    decay = (total[:, :, None] - total[:, None]).float().where(causal, -torch.inf).exp()
    weights, kept = torch.einsum("stgn,sugn->stug", c, b)[..., None] * decay, total.float().exp()
    outputs = torch.einsum("stugh,sughp->stghp", weights, inputs)
    outputs += torch.einsum("stgn,sghpn->stghp", c, states) * kept[..., None]
    added = torch.einsum("sughp,sugn->sghpn", inputs * decay[:, -1, ..., None], b)
    states.mul_(kept[:, -1, ..., None, None]).add_(added)
    return outputs


def gated_rms_norm(y: Tensor, gate: Tensor, weight: Tensor, groups: int, eps: float) -> Tensor:
    gated = (y.float() * F.silu(gate.float())).view(len(y), groups, -1)
    return weight * F.rms_norm(gated, gated.shape[2:], eps=eps).flatten(1).to(y.dtype)
