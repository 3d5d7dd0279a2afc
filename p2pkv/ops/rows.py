"""One side of a copy between pools, and the record of addresses that a copy refused.

Copies move 32-bit words, whatever the pool's element type is.
"""

import torch
from msgspec import Struct
from torch import Tensor

# A `faults` tensor holds the number of refused addresses, and then the table row, the table column and the
# block id of one of them.
FAULT_WORDS = 4
FP8_HEAD_SIZE_MULTIPLE = 16  # of what one head caches for a token, so that in fp8 its bytes stay aligned


class Fp8View(Struct, frozen=True):
    """Makes a pool of unquantized KV look like one in fp8. Copies and checksums convert as they go.

    A row has a key and then a value for each head. A latent counts as both, with half of it each.
    """

    dtype: torch.dtype  # in which the pool is stored
    head_dim: int
    scales: Tensor  # float32 [layers, 2], for each layer's keys and values


class Rows(Struct, frozen=True):
    """Tokens `start` to `start + tokens` of one sequence, in some layers of a pool."""

    pool: Tensor  # int32 [layers, blocks, block_size, words]; each layer is contiguous
    row: int | None  # the sequence's row in the table of block ids; None if its blocks are 0, 1, 2 and so on
    first_layer: int
    layers: int
    start: int
    tokens: int
    fp8_view: Fp8View | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.first_layer <= self.pool.shape[0] - self.layers:
            raise ValueError(f"layers {self.first_layer}+{self.layers} are not in the pool")

    @classmethod
    def packed(cls, buffer: Tensor, layers: int, tokens: int, words: int) -> "Rows":
        """Rows at the start of a flat buffer, as they are sent: by layer, and then by token."""
        pool = buffer[: layers * tokens * words].view(layers, tokens, 1, words)
        return cls(pool, row=None, first_layer=0, layers=layers, start=0, tokens=tokens)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The number of layers, of tokens, and of words in a row, as a copy sees them."""
        num_words = self.pool.shape[3]
        if self.fp8_view:
            num_words //= self.fp8_view.dtype.itemsize
        return self.layers, self.tokens, num_words

    def shape_shared_with(self, other: "Rows") -> tuple[int, int, int]:
        """The shape that both sides of a copy have. Raises `ValueError` if they differ."""
        shape = self.shape
        if shape != other.shape:
            raise ValueError(f"cannot copy rows of shape {other.shape} to rows of shape {shape}")
        return shape


def view_by_layer(words: Tensor) -> Tensor:
    """View [blocks, layers, block_size, words] memory as a pool, in which block b has the id b * layers.

    The view's layers overlap, each one block further on than the last. So it needs no kernel of its own.
    """
    num_blocks, num_layers, block_size, row_words = words.shape
    num_ids = (num_blocks - 1) * num_layers + 1
    block_words = block_size * row_words
    shape = (num_layers, num_ids, block_size, row_words)
    return words.as_strided(shape, (block_words, block_words, row_words, 1))


def describe_faults(faults: list[int]) -> str:
    count, row, column, block = faults[:FAULT_WORDS]
    return f"{count} addresses were out of bounds (table row {row}, column {column}, block {block})"
