"""What the request tracker knows of each request and of its attempts. Only the tracker changes these."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec import structs

from p2pkv.protocol.prefixes import Reuse
from p2pkv.protocol.requests import Request
from p2pkv_proxy.core.prefixes import RequestPrefix
from p2pkv_proxy.core.transcript import Transcript
from p2pkv_proxy.core.worker import Worker


class State(Enum):
    STARTING = auto()  # it has an attempt, but the worker that will decode it has sent no output yet
    DECODING = auto()  # one worker has it, and no other worker matters
    MIGRATING = auto()  # it has a second attempt, on a migration target
    WAITING = auto()  # it has no attempt, and waits for a placement


class Fault(Enum):
    """Whether the request itself may have caused the loss of its attempt.

    If so, the failover is a failure, which counts towards `--max-attempts`. Otherwise it is an interruption.
    """

    # A worker died, froze, or failed the request. A failed transfer counts too, because the proxy may hear
    # of it before it hears that the request has crashed the worker at the other end.
    SUSPECT = auto()
    # A message was lost. The network is the usual cause, but a message that cannot be decoded looks the
    # same. That one would be lost in every attempt, so only an attempt that gave no token is suspect.
    LOST_MESSAGES = auto()
    # A worker gave up on a silent proxy, a drain ran out of time, or two messages crossed.
    UNRELATED = auto()


@dataclass(slots=True, eq=False)
class Attempt:
    tracked: "TrackedRequest"
    request: Request  # as the workers get it, with the attempt's id
    workers: list[Worker]  # those that may still hold a part of it, and so must be told if it ends
    prefill: Worker | None  # None once the prompt is computed, and for a migration
    decode: Worker
    decode_reuse: Reuse  # what the decode worker was told
    num_reused_tokens: int  # of the prompt, which the prefill worker is not expected to compute
    num_blocks: int  # that it adds to the decode worker's load
    tick_before_start: float  # the time of the proxy's last tick before the attempt began
    is_decoding: bool = False  # whether the decode worker has sent an output
    gave_tokens: bool = False


@dataclass(slots=True, eq=False)
class TrackedRequest:
    request: Request
    transcript: Transcript
    prefix: RequestPrefix
    may_shorten: bool  # the client gave no `max_tokens`, so the output may end where a smaller pool does
    attempt: Attempt | None = None
    migration: Attempt | None = None  # replaces `attempt` once the migration target has the request
    attempt_ids: list[str] = field(default_factory=list)  # of all that have begun, in order
    num_failures: int = 0
    num_interruptions: int = 0  # since its last token
    failed_at: float = -math.inf  # when its last attempt or migration failed
    last_cause: str = ""
    suspects: list[Worker] = field(default_factory=list)  # the workers that failed its last attempt

    @property
    def state(self) -> State:
        if self.attempt is None:
            return State.WAITING
        if self.migration:
            return State.MIGRATING
        return State.DECODING if self.attempt.is_decoding else State.STARTING

    def began_after(self, attempt: Attempt, other_id: str) -> bool:
        return self.attempt_ids.index(attempt.request.id) > self.attempt_ids.index(other_id)

    def num_tokens(self) -> int:
        """Its prompt, and the delivered tokens of all its choices."""
        return len(self.request.prompt) + sum(self.transcript.lengths())

    def update_prefix(self) -> None:
        """Add the delivered tokens. A request with several sequences puts only its prompt in the caches."""
        if self.request.num_seqs == 1 and not self.request.beams:
            self.prefix.set_delivered(self.transcript.first_choice())

    def shortest_request(self) -> Request:
        """The request with the least `max_tokens` that its next workers must have room for."""
        request = structs.replace(self.request, score_prompt=self.transcript.lacks_prompt_logprobs)
        if not self.may_shorten:
            return request
        one_more_token = max(self.transcript.lengths()) + 1
        max_tokens = min(request.max_tokens, max(request.min_tokens, one_more_token))
        return structs.replace(request, max_tokens=max_tokens)
