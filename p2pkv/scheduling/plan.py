"""What the scheduler puts out: a plan for the runner, and actions for the transfer engine."""

from dataclasses import dataclass

from p2pkv.protocol.requests import Failure, Handoff, Output, Sampling


@dataclass(slots=True)
class Chunk:
    """One sequence's share of a step. Decoding is a chunk of one token."""

    request: str
    start: int
    # A negative id stands for a token still on the device: ~i is the previous step's i-th sample.
    tokens: list[int]
    blocks: list[int]
    sampling: Sampling | None  # None: more of the sequence is known, so nothing is sampled yet

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


Plan = list[Chunk]  # single tokens come first


@dataclass(frozen=True, slots=True)
class OfferKv:
    request: str
    peer: str
    blocks: list[int]
    cached: int  # these first tokens can leave at once
    stop: int


@dataclass(frozen=True, slots=True)
class SendHandoff:
    handoff: Handoff


@dataclass(frozen=True, slots=True)
class ExpectKv:
    request: str
    peer: str


@dataclass(frozen=True, slots=True)
class AcceptKv:
    request: str
    blocks: list[int]
    start: int
    stop: int


@dataclass(frozen=True, slots=True)
class WithdrawKv:
    request: str


@dataclass(frozen=True, slots=True)
class CancelKv:
    request: str


TransferAction = OfferKv | SendHandoff | ExpectKv | AcceptKv | WithdrawKv | CancelKv
Action = Output | Failure | TransferAction
