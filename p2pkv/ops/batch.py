"""The tensors that describe one step to the kernels."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

QUERY_TILE = 128  # tokens of a prompt chunk that one attention program takes
GROUP_KEYS = 4096  # about as many as the reference gathers at once

# A row of the state table holds the slots that a sequence's state passes through in one step: where it
# is copied from first, where the step updates it, and where it is copied to afterwards.
SOURCE, OWN, SNAPSHOT = range(STATE_COLUMNS := 3)
NULL_SLOT = -1  # in place of a source or a snapshot: there is nothing to copy


@dataclass
class StateRows:
    """A row for each sequence of the step, in the order of their tokens."""

    table: Tensor  # [max_num_seqs, STATE_COLUMNS]; the rows beyond `runs` are left from earlier steps
    runs: Tensor  # [sequences, 2], the first token and the token count of each
    tile_rows: Tensor  # [tiles], the row of each query tile


@dataclass
class Batch:
    """The step's tokens, flat. The first `decodes` are each alone in their sequence; chunks follow."""

    positions: Tensor  # [tokens]; -1 marks the padding of a CUDA graph
    table_starts: Tensor  # [tokens], where in `blocks` the token's sequence begins
    blocks: Tensor  # every sequence's block ids, end to end
    tiles: Tensor  # [tiles, 2], the first token and the token count of each query tile
    decodes: int
    block_size: int
    states: StateRows | None = None  # for a model with recurrent layers

    def slots(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """The cache slots of `positions`, in the sequences that `tokens` belong to."""
        blocks = self.blocks[self.table_starts[tokens] + positions // self.block_size]
        return blocks.long() * self.block_size + positions % self.block_size

    @cached_property
    def own_slots(self) -> Tensor:
        return self.slots(torch.arange(len(self.positions), device=self.blocks.device), self.positions)

    @cached_property
    def contexts(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """The step in groups, each padded to its longest context: a tile, or decodes of similar length.

        A group is its tokens [sequences, tokens], their sequences' slots [sequences, keys], and which
        keys each token sees [sequences, tokens, keys].
        """
        lengths = [position + 1 for position in self.positions[: self.decodes].tolist()]
        groups: list[list[list[int]]] = []
        longest = 0
        for token in sorted(range(self.decodes), key=lambda token: -lengths[token]):
            if not groups or 2 * lengths[token] < longest or len(groups[-1]) * longest > GROUP_KEYS:
                groups.append([])
                longest = lengths[token]
            groups[-1].append([token])
        groups += [[list(range(first, first + count))] for first, count in self.tiles.tolist()]

        contexts = []
        for group in groups:
            tokens = torch.tensor(group, device=self.positions.device)
            positions = self.positions[tokens]
            keys = torch.arange(int(positions.max()) + 1, device=tokens.device)
            # Padding repeats a sequence's last slot. An unwritten one may hold a NaN, which no mask hides.
            slots = self.slots(tokens[:, :1], keys.minimum(positions[:, -1:]))
            contexts.append((tokens, slots, keys <= positions[..., None]))
        return contexts


@dataclass
class Dynamics:
    """How the heads of one Mamba2 layer take in a token. Each tensor has a value per head."""

    dt_bias: Tensor
    log_decay: Tensor  # over a time step dt, a state decays by exp(-exp(log_decay) * dt)
    skip: Tensor  # how much of the input goes straight to the output
    dt_limits: tuple[float, float]


@dataclass
class SampleRows:
    """The options of each row that is sampled."""

    temperature: Tensor
    top_p: Tensor
    top_k: Tensor
    log_min_p: Tensor  # how far a logit may fall behind the best, after the temperature
    keys: Tensor  # [rows, 2] 32-bit halves of the key that fixes the row's noise
