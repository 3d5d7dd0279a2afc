"""The tensors that describe one step to the kernels."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

QUERY_TILE = 128  # tokens of a prompt chunk that one attention program takes


@dataclass
class Batch:
    """The step's tokens, flat. The first `decodes` are each alone in their sequence; chunks follow."""

    positions: Tensor  # [tokens]; -1 marks the padding of a CUDA graph
    table_starts: Tensor  # [tokens], where in `blocks` the token's sequence begins
    blocks: Tensor  # every sequence's block ids, end to end
    tiles: Tensor  # [tiles, 2], the first token and the token count of each query tile
    decodes: int
    block_size: int

    def slots(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """The cache slots of `positions`, in the sequences that `tokens` belong to."""
        blocks = self.blocks[self.table_starts[tokens] + positions // self.block_size]
        return blocks.long() * self.block_size + positions % self.block_size

    @cached_property
    def own_slots(self) -> Tensor:
        return self.slots(torch.arange(len(self.positions), device=self.blocks.device), self.positions)

    @cached_property
    def contexts(self) -> list[tuple[slice, Tensor, Tensor | None]]:
        """For each decode and tile: its tokens, the slots they attend to, and which token sees which."""
        spans = [(token, 1) for token in range(self.decodes)] + self.tiles.tolist()
        contexts = []
        for first, count in spans:
            positions = self.positions[first : first + count]
            seen = torch.arange(int(positions[-1]) + 1, device=positions.device)
            mask = seen <= positions[:, None] if count > 1 else None
            contexts.append((slice(first, first + count), self.slots(torch.tensor(first), seen), mask))
        return contexts


@dataclass
class SampleRows:
    """The options of each row that is sampled."""

    temperature: Tensor
    top_p: Tensor
    top_k: Tensor
    keys: Tensor  # [rows, 2] 32-bit halves of the key that fixes the row's noise
