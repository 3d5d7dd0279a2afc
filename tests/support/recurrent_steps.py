"""A step and a pool of states, for the tests of the recurrent mixers' operations."""

from typing import NamedTuple

import torch

from p2pkv.ops.metadata import OWN_COLUMN
from tests.support.batches import recurrent_metadata

# Each sequence's computed tokens and new tokens. The lengths lie around the convolution's kernel size, the
# scan's tile and the query tile.
CHUNKS = [(0, 1), (1, 1), (70, 1), (0, 2), (2, 2), (9, 3), (0, 17), (5, 131)]
NUM_SLOTS = 12


class Sequence(NamedTuple):
    tokens: range  # within the step
    slot: int
    initial_state: torch.Tensor  # in float64


def randn(device, *shape, dtype=torch.float32):
    return torch.randn(shape).to(device, dtype)


def make_step(device, state_shape):
    """A step's metadata, its sequences and a pool. Only sequences with computed tokens have a state in it.

    The rest of the pool is NaN, and there are gaps between its slots.
    """
    chunks = [*CHUNKS, (300, 1500)] if device == "cuda" else CHUNKS
    metadata = recurrent_metadata(chunks, NUM_SLOTS, device)
    pool = torch.full((NUM_SLOTS, 2, *state_shape), torch.nan, device=device)[:, 0]
    sequences = []
    for index, (num_computed, _) in enumerate(chunks):
        first_token, num_tokens = metadata.prefills.items[index].tolist()
        slot = int(metadata.state_table[index, OWN_COLUMN])
        state = torch.zeros(state_shape, device=device)
        if num_computed:
            state = randn(device, *state_shape)
            pool[slot] = state
        sequences.append(Sequence(range(first_token, first_token + num_tokens), slot, state.double()))
    return metadata, sequences, pool
