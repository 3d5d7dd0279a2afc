"""What a layer keeps for each sequence. Layers with equal specs form a cache group.

A group has one pool of blocks, with a slice of each block for each of its layers, and a sequence has one
block table for each group. The scheduler and the transfers loop over the groups, and ask the spec for
whatever differs between them.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

CacheKind = Literal["full", "window", "state"]  # each has its own way to keep and to resume a sequence

# A recurrent state is stored as one block of this many rows, because a whole layer's state could be
# larger than one piece of a transfer.
STATE_ROWS = 16
STATE_ALIGNMENT = 4  # the copy kernels need rows that are a multiple of 16 bytes, or four float32 elements


def heads_per_rank(num_heads: int, tp_size: int) -> int:
    """With more ranks than heads, several ranks hold the same one."""
    return max(1, num_heads // tp_size)


@dataclass(frozen=True, kw_only=True)
class CacheSpec(ABC):
    kind: ClassVar[CacheKind]
    dtype: str  # torch's name for the element type

    @property
    def is_fp8(self) -> bool:
        return self.dtype == "float8_e4m3fn"

    @property
    @abstractmethod
    def head_counts(self) -> set[int]:
        """Tensor-parallel ranks divide a block by heads, of which it may have several kinds."""

    @abstractmethod
    def block_shape(self, block_size: int, tp_size: int) -> tuple[int, ...]:
        """The shape of one block in one layer, on one rank. It begins with the rows."""

    @property
    @abstractmethod
    def num_tokens_to_resume(self) -> int | None:
        """How much of a prefix's end must be cached in order to resume it. None stands for all of it."""

    @abstractmethod
    def first_token_needed(self, num_tokens: int, block_size: int = 1) -> int:
        """To continue a sequence of this length, it takes the cache of this token and of all later ones.

        Whoever wants to cache those tokens as whole blocks gives its `block_size`.
        """

    @abstractmethod
    def rows_of(self, start: int, stop: int) -> range:
        """The rows that hold the cache of the tokens from `start` to `stop`."""

    def rows_to_transfer(self, start: int, stop: int) -> range:
        """The rows that a receiver needs, if it lacks a sequence's last tokens, from `start` to `stop`."""
        return self.rows_of(max(start, self.first_token_needed(stop)), stop)

    @abstractmethod
    def num_final_rows(self, num_rows: int, num_computed_tokens: int, num_tokens: int) -> int:
        """How many of a sequence's rows may already be sent, when only some of its tokens are computed."""


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(CacheSpec):
    """A row for each token, with the key and the value of each head. A written row never changes."""

    num_heads: int
    head_dim: int

    @property
    def head_counts(self) -> set[int]:
        return {self.num_heads}

    @property
    def head_shape(self) -> tuple[int, ...]:
        return 2, self.head_dim

    def block_shape(self, block_size: int, tp_size: int) -> tuple[int, ...]:
        return block_size, heads_per_rank(self.num_heads, tp_size), *self.head_shape

    def rows_of(self, start: int, stop: int) -> range:
        return range(start, stop)

    def num_final_rows(self, num_rows: int, num_computed_tokens: int, num_tokens: int) -> int:
        return num_computed_tokens


@dataclass(frozen=True, kw_only=True)
class FullAttentionSpec(AttentionSpec):
    kind = "full"

    @property
    def num_tokens_to_resume(self) -> None:
        return None

    def first_token_needed(self, num_tokens: int, block_size: int = 1) -> int:
        return 0


@dataclass(frozen=True, kw_only=True)
class LatentSpec(FullAttentionSpec):
    """A row has one head, which is a token's latent and its rotated key. So every rank holds all of it."""

    @property
    def head_shape(self) -> tuple[int, ...]:
        return (self.head_dim,)


@dataclass(frozen=True, kw_only=True)
class SlidingWindowSpec(AttentionSpec):
    """A token sees only the last `window` keys, including its own."""

    kind = "window"
    window: int
    # What is sent also covers the window at the last multiple of this many tokens. A receiver whose blocks
    # are no larger can then cache the prompt. It is the same on every worker, since both ends must agree.
    alignment: int = 16

    @property
    def num_tokens_to_resume(self) -> int:
        """The earlier tokens that a token sees, rounded up."""
        return -(-(self.window - 1) // self.alignment) * self.alignment

    def first_token_needed(self, num_tokens: int, block_size: int = 1) -> int:
        first = max(0, num_tokens - num_tokens % self.alignment - self.num_tokens_to_resume)
        return first - first % block_size


class StateSection(NamedTuple):
    """A part of a recurrent state that ranks divide by its own heads."""

    num_heads: int
    head_size: int  # in elements


@dataclass(frozen=True, kw_only=True)
class RecurrentStateSpec(CacheSpec):
    """One block for each sequence, called its state slot. Every token rewrites the whole of it."""

    kind = "state"
    sections: tuple[StateSection, ...]  # a rank's shares of them lie end to end, whatever the rows are

    @property
    def head_counts(self) -> set[int]:
        return {section.num_heads for section in self.sections}

    @property
    def common_head_size(self) -> int:
        """Between workers of unequal sizes, a state travels in parts of this many elements."""
        return math.gcd(*(section.head_size for section in self.sections))

    def row_length(self, tp_size: int) -> int:
        num_elements = sum(heads_per_rank(each.num_heads, tp_size) * each.head_size for each in self.sections)
        alignment = math.lcm(STATE_ALIGNMENT, self.common_head_size)
        return -(-num_elements // (alignment * STATE_ROWS)) * alignment

    def block_shape(self, block_size: int, tp_size: int) -> tuple[int, ...]:
        return STATE_ROWS, self.row_length(tp_size)

    @property
    def num_tokens_to_resume(self) -> int:
        return 1  # the state after the last token stands for all of them

    def first_token_needed(self, num_tokens: int, block_size: int = 1) -> int:
        return max(0, num_tokens - self.num_tokens_to_resume)

    def rows_of(self, start: int, stop: int) -> range:
        return range(STATE_ROWS)

    def num_final_rows(self, num_rows: int, num_computed_tokens: int, num_tokens: int) -> int:
        return num_rows if num_computed_tokens == num_tokens else 0


@dataclass(frozen=True)
class CacheGroup:
    spec: CacheSpec
    num_layers: int


def group_layers(layer_specs: list[CacheSpec]) -> tuple[CacheGroup, ...]:
    """Group a model's layers by their specs. The first group is always one of full attention.

    That group's blocks are the ones that `--num-blocks` sets and `/status` counts. In a model without
    full attention it has no layers, so its blocks take no memory and only count tokens.
    """
    groups = [CacheGroup(spec, num_layers) for spec, num_layers in Counter(layer_specs).items()]
    groups.sort(key=lambda group: group.spec.kind != "full")
    if groups[0].spec.kind != "full":
        empty_spec = FullAttentionSpec(dtype="float32", num_heads=1, head_dim=0)
        groups.insert(0, CacheGroup(empty_spec, num_layers=0))
    return tuple(groups)
