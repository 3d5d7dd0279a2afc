"""One request on one worker: its tokens, its blocks, and what still holds them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from p2pkv.protocol.requests import FinishReason, Handoff, Output, Request
from p2pkv.scheduling.blocks import block_hash, root_hash


class Phase(Enum):
    EXPECTED = auto()  # no blocks; its prefill has not started
    OFFERED = auto()  # no blocks; its prefill worker holds KV for it
    WAITING = auto()  # no blocks; to be computed here
    RESERVED = auto()  # has blocks; its prefill has not started, so it yields them on demand
    RECEIVING = auto()  # has blocks, and its KV is on the way
    RUNNING = auto()
    SENDING = auto()  # handed off; keeps its blocks until the transfer ends
    EVICTED = auto()  # queues again once steps and transfers have let go of its blocks
    ENDED = auto()  # is forgotten once they have


@dataclass(slots=True, eq=False)
class Sequence:
    request: Request
    phase: Phase
    decode: str | None = None  # the worker it moves to after its first token
    tokens: list[int] = field(init=False)  # the prompt, then the output
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0

    blocks: list[int] = field(default_factory=list)
    computed: int = 0  # tokens whose KV is written, or will be by a launched step
    lost: int = 0  # tokens whose KV a preemption threw away
    published: int = 0  # blocks offered to the prefix cache
    steps: int = 0  # launched and not yet collected
    unread: int = 0  # tokens that those steps sample
    sample_index: int = 0  # the latest one's place among its step's samples

    transferring: bool = False
    lent: bool = False  # the transfer may touch the blocks
    offered: bool = False
    _hashes: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.tokens = list(self.request.prompt)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def uncomputed(self) -> int:
        """Tokens to run before the next sample. None once the last sample due here is launched."""
        due = 1 if self.decode else self.request.max_tokens
        return 0 if self.generated + self.unread >= due else len(self.tokens) + self.unread - self.computed

    def commit(self, token: int, eos_ids: frozenset[int]) -> None:
        """Every token passes through here, the first included, on whichever worker it was sampled."""
        self.tokens.append(token)
        if token in eos_ids and not self.request.ignore_eos:
            self.finish_reason = "stop"
        elif self.generated == self.request.max_tokens:
            self.finish_reason = "length"

    def output(self, count: int) -> Output:
        """The last `count` tokens, for the proxy."""
        return Output(
            request=self.request.id,
            position=self.generated - count,
            tokens=self.tokens[-count:],
            finish_reason=self.finish_reason,
            cached_tokens=self.cached_tokens,
        )

    def handoff(self) -> Handoff:
        return Handoff(
            request=self.request,
            output=self.tokens[len(self.request.prompt) :],
            finish_reason=self.finish_reason,
            cached_tokens=self.cached_tokens,
        )

    def restore(self, handoff: Handoff) -> None:
        self.tokens = self.request.prompt + handoff.output
        self.finish_reason = handoff.finish_reason
        self.cached_tokens = handoff.cached_tokens

    def hashes(self, first: int, stop: int, block_size: int) -> Iterator[bytes]:
        """The hashes of blocks `first` to `stop`. A lookup that misses early computes few of them."""
        for index in range(first, stop):
            if index >= len(self._hashes):
                self.hash_blocks(index + 1, block_size)
            yield self._hashes[index]

    def hash_blocks(self, stop: int, block_size: int) -> None:
        for index in range(len(self._hashes), stop):
            parent = self._hashes[-1] if index else root_hash(self.request.cache_salt)
            self._hashes.append(
                block_hash(parent, self.tokens[index * block_size : (index + 1) * block_size])
            )
