"""Where the rows of a copy live, and the record of addresses that were refused."""

from msgspec import Struct
from torch import Tensor

# The words of a `faults` tensor: how many addresses were refused, then one offender's row, column and block.
FAULT_WORDS = 4


class Rows(Struct, frozen=True):
    """Tokens `start` to `start + tokens` of one sequence, in some layers of a pool."""

    pool: Tensor  # int32 [layers, blocks, block_size, words], contiguous
    row: int | None  # the row of the block table that maps the tokens; None if they lie in order
    first_layer: int
    layers: int
    start: int
    tokens: int

    def __post_init__(self) -> None:
        if not 0 <= self.first_layer <= self.pool.shape[0] - self.layers:
            raise ValueError(f"layers {self.first_layer}+{self.layers} are not in the pool")

    @classmethod
    def packed(cls, buffer: Tensor, layers: int, tokens: int, words: int) -> "Rows":
        """The wire layout: by layer, then token, at the start of a flat buffer."""
        return cls(
            buffer[: layers * tokens * words].view(layers, tokens, 1, words), None, 0, layers, 0, tokens
        )

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.layers, self.tokens, self.pool.shape[3]

    def shape_shared_with(self, other: "Rows") -> tuple[int, int, int]:
        if (shape := self.shape) != other.shape:
            raise ValueError(f"cannot copy rows of shape {other.shape} to rows of shape {shape}")
        return shape


def describe_faults(faults: list[int]) -> str:
    count, row, column, block = faults[:FAULT_WORDS]
    return f"{count} addresses were out of bounds (table row {row}, column {column}, block {block})"
