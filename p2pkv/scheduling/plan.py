"""What the scheduler puts out, a plan for the runner and actions for others, and what a plan brings back."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from p2pkv.protocol.codec import Message
from p2pkv.protocol.requests import Failure, Handoff, Left, Output, Request
from p2pkv.scheduling.choice import Choice

# In place of a sampled token.
NOT_FINITE = -1
DEAD_END = -2

CANDIDATE = np.dtype([("token", "<i4"), ("score", "<f4"), ("logprob", "<f4")])


class Slots(NamedTuple):
    """A recurrent state's way through one step."""

    source: int | None  # is copied to its own slot first
    own: int
    snapshot: int | None  # gets a copy afterwards


@dataclass(slots=True)
class Chunk:
    """One sequence's share of a step. Decoding is a chunk of one token.

    A chunk of no tokens only samples, from `logits` that an earlier step computed while its masks were late.
    """

    request: Request
    start: int
    # A negative id stands for a token still on the device: ~i is the previous step's i-th sample.
    tokens: list[int]
    blocks: list[int]
    choices: list[Choice]  # each takes a sample from the last logits; none, if more of the sequence is known
    targets: list[int] = field(default_factory=list)  # prompt tokens to score, one after each first token
    copies: list[tuple[int, int]] = field(default_factory=list)  # blocks to copy first, from and to
    slots: Slots | None = None
    logits: object = None  # the runner's own, for a chunk of no tokens
    deferred: bool = False  # its masks came late, so its samples are void and a later chunk takes them

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


Plan = list[Chunk]  # single tokens come first, and chunks of no tokens last


@dataclass(slots=True)
class Results:
    """A row for each choice of a plan. An array is as wide as any request needs, and absent if none does."""

    tokens: list[int]
    logprobs: NDArray[np.int32] | None = None  # [rows, 1 + alternatives, 2], as in `protocol.logprobs`
    prompt_logprobs: NDArray[np.int32] | None = None  # the same, with a row for each target
    candidates: NDArray[np.void] | None = None  # [rows, count] of CANDIDATE, best first
    copy_violations: int = 0
    spoiled: dict[int, str] = field(default_factory=dict)  # why a chunk's copy was refused, by its place
    not_finite: set[int] = field(default_factory=set)  # the places of chunks that ended in a NaN or infinity

    def record(self, row: int, alternatives: int | None) -> bytes | None:
        if alternatives is None:
            return None
        assert self.logprobs is not None
        return self.logprobs[row, : 1 + alternatives].tobytes()

    def prompt_records(self, first: int, count: int, alternatives: int) -> list[bytes]:
        assert self.prompt_logprobs is not None
        return [row.tobytes() for row in self.prompt_logprobs[first : first + count, : 1 + alternatives]]

    def best(self, row: int, count: int) -> list[tuple[int, float, float]]:
        assert self.candidates is not None
        best: list[tuple[int, float, float]] = self.candidates[row, :count].tolist()
        return best


@dataclass(frozen=True, slots=True)
class CompileGrammar:
    request: str
    grammar: str


@dataclass(frozen=True, slots=True)
class ReleaseGrammar:
    request: str


class Stretch(NamedTuple):
    """Tokens `start` to `stop` of the sequence that has these blocks, and its state after all of them."""

    blocks: list[int]
    start: int
    stop: int
    slot: int | None = None


class OfferKv(Message, tag=True):
    request: str
    peer: str
    stretches: list[Stretch]
    cached: int = 0  # these first tokens can leave at once


@dataclass(frozen=True, slots=True)
class SendHandoff:
    handoff: Handoff


class ExpectKv(Message, tag=True):
    request: str
    peer: str


class AcceptKv(Message, tag=True):
    request: str
    stretches: list[Stretch]


class WithdrawKv(Message, tag=True):
    request: str


class CancelKv(Message, tag=True):
    request: str
    reason: str = "cancelled"


TransferAction = OfferKv | SendHandoff | ExpectKv | AcceptKv | WithdrawKv | CancelKv
Action = Output | Failure | Left | CompileGrammar | ReleaseGrammar | TransferAction
