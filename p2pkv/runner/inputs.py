"""The tensors of a forward pass that all cache groups share: token ids, positions and query tiles."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from p2pkv.ops.metadata import QUERY_TILE
from p2pkv.runner.host import InputBuffer
from p2pkv.scheduling.config import SchedulerConfig
from p2pkv.scheduling.runner_io import Chunk

# A graph for steps with chunks has grids for this many sequences. With more, a program takes several.
GRAPH_DECODES = 16
GRAPH_PREFILLS = 4


class BatchShape(NamedTuple):
    """What a step's kernels are launched for.

    Without a graph, these are the step's own counts. For a graph they only size the grids, and it runs any
    step of its kind that has no more tokens.
    """

    num_tokens: int
    num_decodes: int  # the chunks of one token, which come first
    num_prefills: int = 0  # the longer chunks
    num_tiles: int = 0  # the query tiles into which those are cut
    is_for_graph: bool = False

    @staticmethod
    def of_decode_graph(size: int) -> "BatchShape":
        return BatchShape(size, num_decodes=size, is_for_graph=True)

    @staticmethod
    def of_mixed_graph(size: int) -> "BatchShape":
        num_prefills = min(size, GRAPH_PREFILLS)
        num_tiles = size // QUERY_TILE + num_prefills
        return BatchShape(size, min(size, GRAPH_DECODES), num_prefills, num_tiles, is_for_graph=True)


def max_tokens_per_step(config: SchedulerConfig) -> int:
    return max(config.max_num_batched_tokens, config.max_num_seqs)


def max_tiles_per_step(config: SchedulerConfig) -> int:
    return config.max_num_seqs + max_tokens_per_step(config) // QUERY_TILE


class TokenInputs:
    def __init__(self, config: SchedulerConfig, buffer: InputBuffer) -> None:
        self._token_ids = buffer.add_array(max_tokens_per_step(config))
        self._positions = buffer.add_array(max_tokens_per_step(config))
        self._sampled_tokens = buffer.add_array(config.max_num_seqs)
        self._tiles = buffer.add_array(max_tiles_per_step(config), 2)

    def load(self, chunks: list[Chunk]) -> BatchShape:
        token_ids: list[int] = []
        decode_positions: list[int] = []
        sampled_tokens: list[int] = []
        tiles: list[tuple[int, int]] = []
        for chunk in chunks:
            first_token = len(token_ids)
            length = len(chunk.token_ids)
            if length == 1:
                decode_positions.append(chunk.start)
            else:
                self._positions.on_host[first_token : first_token + length] = np.arange(
                    chunk.start, chunk.stop
                )
                for offset in range(0, length, QUERY_TILE):
                    tiles.append((first_token + offset, min(QUERY_TILE, length - offset)))
            token_ids += chunk.token_ids
            sampled_tokens += [len(token_ids) - 1] * chunk.num_samples

        self._token_ids.write(token_ids)
        self._positions.write(decode_positions)
        self._sampled_tokens.write(sampled_tokens)
        self._tiles.write(tiles)
        num_decodes = len(decode_positions)
        return BatchShape(len(token_ids), num_decodes, len(chunks) - num_decodes, len(tiles))

    def pad(self, num_tokens: int, graph_size: int) -> None:
        self._token_ids.on_host[num_tokens:graph_size] = 0
        self._positions.on_host[num_tokens:graph_size] = -1  # these write no KV

    def token_ids(self, shape: BatchShape, previous_samples: Tensor) -> Tensor:
        """The input ids. Those that the host has not read yet are taken from the previous step's samples."""
        token_ids = self._token_ids.on_device[: shape.num_tokens]
        # A failed sample is negative. Its request is about to end, and any valid id will do until then.
        sampled = previous_samples[(~token_ids).clamp(min=0)].clamp(min=0)
        return torch.where(token_ids < 0, sampled, token_ids)

    def positions(self, shape: BatchShape) -> Tensor:
        return self._positions.on_device[: shape.num_tokens]

    def tiles(self) -> Tensor:
        """The rows past the step's tiles are stale."""
        return self._tiles.on_device

    def sampled_tokens(self, num_rows: int) -> Tensor:
        """For each row of logits, the index of the token whose hidden state it is made from."""
        return self._sampled_tokens.on_device[:num_rows]
