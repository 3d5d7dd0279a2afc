"""What the recurrent mixers share. All decodes are computed as one batch, and each longer chunk by itself."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from p2pkv.ops.metadata import OWN_COLUMN, RecurrentMetadata

SCAN_TOKENS = 64  # a state advances by this many tokens at a time


def batches_with_states(pool: Tensor, metadata: RecurrentMetadata) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each batch's token indexes [sequences, tokens], and a copy of its sequences' states.

    The caller updates the copy in place. It is written back to the pool when the loop continues.
    """
    num_decodes = int(metadata.decodes.length)
    num_seqs = num_decodes + int(metadata.prefills.length)
    batches = [slice(num_decodes)] if num_decodes else []
    batches += [slice(index, index + 1) for index in range(num_decodes, num_seqs)]
    for sequences in batches:
        first_tokens, lengths = metadata.prefills.items[sequences].unbind(1)
        slots = metadata.state_table[sequences, OWN_COLUMN]
        in_pool = (slots >= 0) & (slots < len(pool))
        states = pool[slots.where(in_pool, 0)]
        states[metadata.positions[first_tokens] == 0] = 0  # a new sequence ignores what its slot holds
        states[~in_pool] = torch.nan  # a slot outside the pool fails its request, and is never written
        yield first_tokens[:, None] + torch.arange(int(lengths[0]), device=pool.device), states
        pool[slots[in_pool]] = states if in_pool.all() else states[in_pool]


def causal_conv1d(
    xbc: Tensor, weight: Tensor, bias: Tensor | None, conv_states: Tensor, metadata: RecurrentMetadata
) -> Tensor:
    out = xbc.new_empty(xbc.shape)
    conv_kernel = weight.shape[2]
    for token_indexes, states in batches_with_states(conv_states, metadata):
        num_tokens = token_indexes.shape[1]
        inputs = torch.cat((states, xbc[token_indexes].float()), dim=1)
        total = (inputs.unfold(1, conv_kernel, 1) * weight[:, 0]).sum(3)
        if bias is not None:
            total = total + bias
        out[token_indexes] = F.silu(total).to(out.dtype)
        states.copy_(inputs[:, num_tokens:])
    return out
