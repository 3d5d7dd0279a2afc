"""The tensors of a forward pass that all cache groups share: token ids, positions and query tiles."""

from typing import NamedTuple

import torch
from torch import Tensor

from p2pkv.ops.metadata import QUERY_TILE
from p2pkv.runner.host import InputBuffer
from p2pkv.scheduling.config import SchedulerConfig
from p2pkv.scheduling.runner_io import Chunk


class BatchShape(NamedTuple):
    num_tokens: int
    num_decodes: int  # the chunks of one token, which come first
    num_prefills: int = 0  # the longer chunks
    num_tiles: int = 0  # the query tiles into which those are cut


def max_tokens_per_step(config: SchedulerConfig) -> int:
    return max(config.max_num_batched_tokens, config.max_num_seqs)


def max_tiles_per_step(config: SchedulerConfig) -> int:
    return config.max_num_seqs + max_tokens_per_step(config) // QUERY_TILE


class TokenInputs:
    def __init__(self, buffer: InputBuffer) -> None:
        self._buffer = buffer

    @staticmethod
    def input_sizes(config: SchedulerConfig) -> dict[str, int]:
        return {
            "token_ids": max_tokens_per_step(config),
            "positions": max_tokens_per_step(config),
            "sampled_tokens": config.max_num_seqs,
            "tiles": 2 * max_tiles_per_step(config),
        }

    def load(self, chunks: list[Chunk], graph_size: int) -> BatchShape:
        """Write the chunks' inputs. For a CUDA graph, they are padded to `graph_size` tokens."""
        token_ids: list[int] = []
        positions: list[int] = []
        sampled_tokens: list[int] = []
        tiles: list[int] = []
        num_decodes = 0
        for chunk in chunks:
            length = len(chunk.token_ids)
            if length == 1:
                num_decodes += 1
            else:
                for offset in range(0, length, QUERY_TILE):
                    tiles += len(token_ids) + offset, min(QUERY_TILE, length - offset)
            token_ids += chunk.token_ids
            positions += range(chunk.start, chunk.start + length)
            sampled_tokens += [len(token_ids) - 1] * chunk.num_samples

        host = self._buffer.on_host
        num_tokens = len(token_ids)
        host["token_ids"][:num_tokens] = token_ids
        host["token_ids"][num_tokens:graph_size] = 0
        host["positions"][:num_tokens] = positions
        host["positions"][num_tokens:graph_size] = -1  # the kernels skip these
        host["sampled_tokens"][: len(sampled_tokens)] = sampled_tokens
        host["tiles"][: len(tiles)] = tiles
        return BatchShape(num_tokens, num_decodes, len(chunks) - num_decodes, len(tiles) // 2)

    def token_ids(self, shape: BatchShape, previous_samples: Tensor) -> Tensor:
        """The input ids. Those that the host has not read yet are taken from the previous step's samples."""
        token_ids = self._buffer.on_device["token_ids"][: shape.num_tokens]
        # A failed sample is negative. Its request is about to end, and any valid id will do until then.
        sampled = previous_samples[(~token_ids).clamp(min=0)].clamp(min=0)
        return torch.where(token_ids < 0, sampled, token_ids)

    def positions(self, shape: BatchShape) -> Tensor:
        return self._buffer.on_device["positions"][: shape.num_tokens]

    def tiles(self, shape: BatchShape) -> Tensor:
        return self._buffer.on_device["tiles"].view(-1, 2)[: shape.num_tiles]

    def sampled_tokens(self, num_rows: int) -> Tensor:
        """For each row of logits, the index of the token whose hidden state it is made from."""
        return self._buffer.on_device["sampled_tokens"][:num_rows]
