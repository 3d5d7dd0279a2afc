"""The parts of a gated delta net, other than its convolution."""

import torch
import torch.nn.functional as F
from torch import Tensor

from p2pkv.ops.metadata import KEY_NORM_EPS, DecayParameters, RecurrentMetadata
from p2pkv.ops.reference.recurrent import SCAN_TOKENS, batches_with_states


def gated_delta_rule(
    qkv: Tensor, ba: Tensor, parameters: DecayParameters, states: Tensor, metadata: RecurrentMetadata
) -> Tensor:
    _, num_heads, head_dim, key_dim = states.shape
    qk, v = qkv.float().tensor_split([-num_heads * head_dim], dim=1)
    v = v.unflatten(1, (num_heads, head_dim))
    qk = qk.unflatten(1, (2, -1, key_dim))
    qk = qk * torch.rsqrt(qk.square().sum(3, keepdim=True) + KEY_NORM_EPS)
    q, k = qk.repeat_interleave(num_heads // qk.shape[2], dim=2).unbind(1)
    q = q * key_dim**-0.5
    b, a = ba.float().chunk(2, dim=1)
    beta = b.sigmoid()
    log_decay = -parameters.a_log.exp() * F.softplus(a + parameters.dt_bias)

    out: Tensor = v.new_empty(v.shape)
    for token_indexes, batch_states in batches_with_states(states, metadata):
        for tokens in token_indexes.split(SCAN_TOKENS, dim=1):
            by_head = (each[tokens].transpose(1, 2) for each in (q, k, v, beta, log_decay))
            out[tokens] = _advance(batch_states, *by_head).transpose(1, 2)
    return out.flatten(1).to(qkv.dtype)


def _advance(states: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> Tensor:
    """Advance the states in place by some tokens, and return their outputs. All begin [sequences, heads].

    A token first decays the state. It then corrects what the state recalls for its key, and reads the state:

        delta = beta * (v - state @ k)
        state += outer(delta, k)
        output = state @ q

    What the state recalls includes the earlier tokens' deltas. So the deltas of several tokens are the
    solution of one triangular system, and the rest is matrix products.
    """
    # The differences of these sums matter, and float32 would lose them.
    cumulative = log_decay.double().cumsum(2)
    num_tokens = cumulative.shape[2]
    causal = torch.ones(num_tokens, num_tokens, dtype=torch.bool, device=states.device).tril()
    decay_between = (cumulative[..., None] - cumulative[..., None, :]).float().where(causal, -torch.inf).exp()
    decay_from_start = cumulative.float().exp()[..., None]

    errors = v - decay_from_start * (k @ states.mT)
    # The solver reads only what is below the diagonal.
    recalled = beta[..., None] * decay_between * (k @ k.mT)
    deltas = torch.linalg.solve_triangular(
        recalled, beta[..., None] * errors, upper=False, unitriangular=True
    )
    outputs: Tensor = decay_from_start * (q @ states.mT) + (decay_between * (q @ k.mT)) @ deltas
    states.mul_(decay_from_start[:, :, -1:]).add_((deltas.mT * decay_between[:, :, -1:]) @ k)
    return outputs


def rms_norm_then_gate(y: Tensor, gate: Tensor, weight: Tensor, eps: float, positions: Tensor) -> Tensor:
    by_head = y.float().unflatten(1, (-1, len(weight)))
    normed = weight * F.rms_norm(by_head, weight.shape, eps=eps).to(y.dtype)
    gated = normed.flatten(1) * F.silu(gate.float())
    return gated.masked_fill_(positions[:, None] < 0, 0).to(y.dtype)
