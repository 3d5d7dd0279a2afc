"""The parts of a Mamba2 mixer, other than its convolution."""

import torch
import torch.nn.functional as F
from torch import Tensor

from p2pkv.ops.metadata import RecurrentMetadata, ScanParameters
from p2pkv.ops.reference.recurrent import SCAN_TOKENS, batches_with_states


def selective_scan(
    xbc: Tensor, dt: Tensor, parameters: ScanParameters, ssm_states: Tensor, metadata: RecurrentMetadata
) -> Tensor:
    _, num_heads, head_dim, state_size = ssm_states.shape
    x_size = num_heads * head_dim
    num_groups = (xbc.shape[1] - x_size) // (2 * state_size)
    x, b, c = xbc.float().split([x_size, num_groups * state_size, num_groups * state_size], dim=1)
    x = x.view(len(x), num_groups, -1, head_dim)
    b = b.view(-1, num_groups, state_size)
    c = c.view(-1, num_groups, state_size)
    dt = F.softplus(dt.float() + parameters.dt_bias).clamp(*parameters.dt_limits).view(x.shape[:3])
    log_decay = -parameters.a_log.float().exp().view(num_groups, -1) * dt
    inputs = x * dt[..., None]
    y: Tensor = x * parameters.d.view(num_groups, -1, 1)
    for token_indexes, states in batches_with_states(ssm_states, metadata):
        grouped_states = states.view(len(states), num_groups, -1, head_dim, state_size)
        for tokens in token_indexes.split(SCAN_TOKENS, dim=1):
            y[tokens] += _advance(grouped_states, inputs[tokens], b[tokens], c[tokens], log_decay[tokens])
    return y.flatten(1).to(xbc.dtype)


def _advance(states: Tensor, inputs: Tensor, b: Tensor, c: Tensor, log_decay: Tensor) -> Tensor:
    """Advance the states in place by some tokens, and return those tokens' outputs.

    For one token, `state = decay * state + outer(input, b)` and `output = state @ c`. When that is unrolled,
    each output is a weighted sum of the inputs up to it, as in attention, plus a term from the initial state.

    The einsum letters are s for the sequence, t for the token, u for an earlier token, g for the group, h for
    the head, p for the head's dimension and n for the state's dimension.
    """
    # The differences of these sums matter, and float32 would lose them.
    cumulative = log_decay.double().cumsum(1)
    num_tokens = cumulative.shape[1]
    causal = torch.ones(num_tokens, num_tokens, dtype=torch.bool, device=states.device).tril()
    log_decay_between = (cumulative[:, :, None] - cumulative[:, None]).float()
    decay_between = log_decay_between.where(causal[..., None, None], -torch.inf).exp()
    decay_from_start = cumulative.float().exp()

    weights = torch.einsum("stgn,sugn->stug", c, b)[..., None] * decay_between
    outputs = torch.einsum("stugh,sughp->stghp", weights, inputs)
    outputs += torch.einsum("stgn,sghpn->stghp", c, states) * decay_from_start[..., None]
    added = torch.einsum("sughp,sugn->sghpn", inputs * decay_between[:, -1, ..., None], b)
    states.mul_(decay_from_start[:, -1, ..., None, None]).add_(added)
    return outputs


def gated_rms_norm(
    y: Tensor, gate: Tensor, weight: Tensor, num_groups: int, eps: float, positions: Tensor
) -> Tensor:
    gated = (y.float() * F.silu(gate.float())).masked_fill_(positions[:, None] < 0, 0)
    gated = gated.view(len(y), num_groups, -1)
    return weight * F.rms_norm(gated, gated.shape[2:], eps=eps).flatten(1).to(y.dtype)
