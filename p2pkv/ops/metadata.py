"""The tensors that describe one step to the kernels.

A step's tokens lie in one flat batch. The decodes come first, with one token each, and the longer chunks
follow. Those are cut into query tiles, which the convolution and the reference attention take one at a time.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from p2pkv.ops.activation import Activation
from p2pkv.ops.quantized import Weight

QUERY_TILE = 128  # the most tokens in a query tile
KEY_NORM_EPS = 1e-6  # with which a delta net normalizes its queries and keys
MAX_KEYS_PER_GATHER = 4096  # the reference attention gathers about this many keys at once

# The columns of the state table. In one step, a sequence's state may be copied from a source slot to its own
# slot. The step then updates its own slot, which may afterwards be copied to a snapshot.
SOURCE_COLUMN = 0
OWN_COLUMN = 1
SNAPSHOT_COLUMN = 2
NUM_STATE_COLUMNS = 3
NULL_SLOT = -1  # in place of a source or a snapshot, when there is nothing to copy


class PaddedBatch(NamedTuple):
    """Sequences that the reference attention computes together, padded to the longest of their contexts."""

    token_indexes: Tensor  # [sequences, tokens]
    kv_slots: Tensor  # [sequences, keys]
    causal_mask: Tensor  # [sequences, tokens, keys]


class WorkList(NamedTuple):
    """Items that a kernel's programs share out. In a CUDA graph, their number varies but the grid cannot."""

    items: Tensor  # [at least `length`, ...]
    length: Tensor  # [1]
    grid_size: int  # 0 only if there can be no item


@dataclass(kw_only=True)
class DevicePlan:
    """An `AttentionPlan`, as the kernels take it."""

    narrow_tasks: WorkList
    wide_tasks: WorkList
    merges: WorkList
    entries: Tensor
    num_partials: int  # or more
    tokens_per_wide_task: int


@dataclass(kw_only=True)
class AttentionMetadata:
    """One step, as the attention layers of one cache group see it."""

    positions: Tensor  # [tokens]; -1 marks the padding of a CUDA graph
    block_tables: Tensor  # all sequences' block tables, end to end
    block_table_starts: Tensor  # [tokens], where in `block_tables` each token's sequence begins
    block_size: int
    # How many keys a token sees, including its own. The table's entries before them are never read.
    window: int | None = None
    plan: DevicePlan | None = None  # for the kernels

    # Only the reference operations use the rest. The properties are cached because every layer needs them.

    query_tiles: Tensor  # [tiles, 2], each tile's first token and number of tokens
    num_decodes: int

    @cached_property
    def slot_mapping(self) -> Tensor:
        """The KV slot that each token writes to."""
        token_indexes = torch.arange(len(self.positions), device=self.block_tables.device)
        return self._kv_slots(token_indexes, self.positions)

    @cached_property
    def padded_batches(self) -> list[PaddedBatch]:
        """The whole step. A padded batch is either some decodes or one query tile."""
        batches = self._decode_batches()
        for first_token, num_tokens in self.query_tiles.tolist():
            batches.append([list(range(first_token, first_token + num_tokens))])
        return [self._pad(torch.tensor(batch, device=self.positions.device)) for batch in batches]

    def _decode_batches(self) -> list[list[list[int]]]:
        """The decodes' token indexes, batched so that padding at most doubles any sequence's length."""
        seq_lens = (self.positions[: self.num_decodes] + 1).clamp(0, self.window).tolist()
        batches: list[list[list[int]]] = []
        padded_len = 0
        for token in sorted(range(self.num_decodes), key=lambda token: -seq_lens[token]):
            is_full = not batches or len(batches[-1]) * padded_len > MAX_KEYS_PER_GATHER
            if is_full or 2 * seq_lens[token] < padded_len:
                batches.append([])
                padded_len = seq_lens[token]
            batches[-1].append([token])
        return batches

    def _pad(self, token_indexes: Tensor) -> PaddedBatch:
        positions = self.positions[token_indexes]
        first_keys = (
            (positions + 1 - self.window).clamp(min=0) if self.window else torch.zeros_like(positions)
        )
        num_keys = int((positions[:, -1] - first_keys[:, 0]).max()) + 1
        key_positions = first_keys[:, :1] + torch.arange(num_keys, device=token_indexes.device)
        # The padding repeats a sequence's last slot. An unwritten slot may hold a NaN, which no mask hides.
        kv_slots = self._kv_slots(token_indexes[:, :1], key_positions.minimum(positions[:, -1:]))
        keys = key_positions[:, None]
        return PaddedBatch(
            token_indexes, kv_slots, (first_keys[..., None] <= keys) & (keys <= positions[..., None])
        )

    def _kv_slots(self, token_indexes: Tensor, positions: Tensor) -> Tensor:
        """The KV slots of these positions, in the sequences that these tokens belong to."""
        blocks = self.block_tables[self.block_table_starts[token_indexes] + positions // self.block_size]
        return blocks.long() * self.block_size + positions % self.block_size


@dataclass(kw_only=True)
class RecurrentMetadata:
    """One step, as the recurrent layers of one cache group see it. Sequences are in their tokens' order."""

    positions: Tensor  # [tokens]
    state_table: Tensor  # [max_num_seqs, NUM_STATE_COLUMNS]; rows past the step's sequences are stale
    # The items of these two are each sequence's first token and number of tokens. Both have the whole step's,
    # so the prefills begin after the decodes.
    decodes: WorkList
    prefills: WorkList
    query_tiles: WorkList  # each tile's first token and number of tokens
    tile_seq_indexes: Tensor  # [tiles], the sequence that each query tile belongs to


CacheMetadata = AttentionMetadata | RecurrentMetadata


@dataclass(kw_only=True)
class ScanParameters:
    """The weights of one selective scan, under their usual names. Each tensor has one value for each head."""

    dt_bias: Tensor
    a_log: Tensor  # over a time step dt, the state is multiplied by exp(-exp(a_log) * dt)
    d: Tensor  # how much of the input goes straight to the output
    dt_limits: tuple[float, float]


@dataclass(kw_only=True)
class DecayParameters:
    """In float32. Each token multiplies a head's state by exp(-exp(a_log) * softplus(a + dt_bias))."""

    dt_bias: Tensor
    a_log: Tensor


@dataclass(kw_only=True)
class LatentParameters:
    """How a token's compressed key and value become its row of a latent cache."""

    norm_weight: Tensor  # of the RMS norm on the latent
    norm_eps: float
    cos_sin: Tensor
    is_interleaved: bool  # whether neighbouring dimensions rotate together, and not the two halves'


@dataclass(kw_only=True)
class Experts:
    """The weights of the experts that one rank holds, whole or in part. Their ids begin at `first_id`."""

    first_id: int
    # Gate and up rows alternate, so that one tile of the product has both inputs of the activation.
    gate_up: Weight  # [experts, 2 * width, hidden_size], or half as many rows if there is no gate
    gate_up_bias: Tensor | None  # [experts, 2 * width]
    down: Weight  # [experts, hidden_size, width]
    down_bias: Tensor | None  # [experts, hidden_size]
    activation: Activation


@dataclass(kw_only=True)
class SamplingMetadata:
    """The sampling parameters of each row of logits."""

    temperature: Tensor  # 0 for a greedy row, whose other parameters are ignored
    top_p: Tensor
    top_k: Tensor  # 0 for no limit
    log_min_p: Tensor  # how far a logit may fall behind the best one, after dividing by the temperature
    noise_keys: Tensor  # [rows, 2], the 32-bit halves of the key that determines the row's noise
