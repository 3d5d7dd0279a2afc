"""The plain data that passes between the scheduler and the model runner.

Nothing here refers to a request, a sequence or a choice. A step has two halves: the forward pass, whose
input every rank gets, and the sampling, which only rank 0 does.
"""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from p2pkv.protocol.codec import IntArray, Message
from p2pkv.protocol.requests import Sampling

# The sampler gives one of these in place of a token.
NOT_FINITE = -1
DEAD_END = -2  # a grammar and the biases have ruled out every token

BEAM_CANDIDATE = np.dtype([("token", "<i4"), ("score", "<f4"), ("logprob", "<f4")])

BlockCopy = tuple[int, int]  # the source block and the target block
# Every step gives the runner whole tables. For 256 contexts of 16,384 tokens, lists would cost it 7 ms.
BlockTable = IntArray


def new_block_table(blocks: Iterable[int]) -> BlockTable:
    return array("i", blocks)


class ChunkBlocks(Struct, array_like=True, gc=False):
    """A chunk's blocks in one cache group."""

    block_table: BlockTable
    copy_before: BlockCopy | None = None  # a shared block is copied before the chunk writes to it
    copy_after: BlockCopy | None = None  # a snapshot for the prefix cache


class Chunk(Struct, array_like=True, gc=False):
    """The tokens of one sequence that one step computes. A decode is a chunk of one token."""

    start: int  # the first token's position
    # A negative id stands for a token that is still on the device: ~i is the previous step's i-th sample.
    token_ids: list[int]
    blocks: list[ChunkBlocks]  # one for each cache group
    num_samples: int = 0  # the rows of logits to make from its last token
    logprob_targets: list[int] | None = None  # for prompt log-probs, the token that follows each one
    transfer_id: str | None = None  # the transfer that sends its KV as the layers write it

    @property
    def stop(self) -> int:
        return self.start + len(self.token_ids)


class ForwardInput(Message, tag=True):
    chunks: list[Chunk]  # those of one token come first
    num_prompt_logprobs: int = 0  # how many top tokens to give for each of the chunks' targets


class PenaltyArrays(NamedTuple):
    token_ids: IntArray
    values: "array[float]"  # for each token: a bias, a repetition penalty and a shift


class SampleParams(Struct, gc=False):
    """What is known of a sample when its step is scheduled. Rank 0 uploads it with the step's tokens."""

    sampling: Sampling
    # With the seed, these two fix the row's random noise.
    choice_index: int
    position: int


class SampleRow(Struct, gc=False):
    """What else is done to one row of logits. The penalties must wait for the previous step's tokens."""

    num_logprobs: int | None = None  # how many top tokens to give, or None for no log-probs at all
    num_beam_candidates: int = 0
    allowed_mask: NDArray[np.int32] | None = None  # a bit for each token; those beyond its end are banned
    penalties: PenaltyArrays | None = None


@dataclass(slots=True)
class SamplingInput:
    """The rows are those that the forward pass made, followed by those of `logits_to_restore`.

    A request whose grammar masks are late is not sampled with its step. The runner saves its logits under
    an id, and a later step restores them.
    """

    rows: list[SampleRow]
    grammar_bitmask: NDArray[np.int32] | None = None
    logits_to_restore: list[int] = field(default_factory=list)
    logits_to_save: dict[int, range] = field(default_factory=dict)
    logits_to_drop: list[int] = field(default_factory=list)


@dataclass(slots=True)
class RunnerOutput:
    """The results of one step. An array is as wide as any row needs, and None if no row needs it."""

    token_ids: list[int]  # one for each sample row
    logprobs: NDArray[np.int32] | None = None  # [rows, 1 + top tokens, 2], as `protocol.logprobs` packs them
    prompt_logprobs: NDArray[np.int32] | None = None  # the same, with a row for each target
    beam_candidates: NDArray[np.void] | None = None  # [rows, candidates] of BEAM_CANDIDATE, best first
    num_copy_violations: int = 0
    copy_errors: dict[int, str] = field(default_factory=dict)  # by the index of the chunk
    not_finite_chunks: set[int] = field(default_factory=set)  # those that met a NaN or an infinity

    def logprobs_of(self, row: int, num_logprobs: int | None) -> bytes | None:
        if num_logprobs is None:
            return None
        assert self.logprobs is not None
        return self.logprobs[row, : 1 + num_logprobs].tobytes()

    def prompt_logprobs_of(self, rows: range, num_logprobs: int) -> list[bytes]:
        assert self.prompt_logprobs is not None
        return [self.prompt_logprobs[row, : 1 + num_logprobs].tobytes() for row in rows]

    def beam_candidates_of(self, row: int, count: int) -> list[tuple[int, float, float]]:
        assert self.beam_candidates is not None
        candidates: list[tuple[int, float, float]] = self.beam_candidates[row, :count].tolist()
        return candidates
