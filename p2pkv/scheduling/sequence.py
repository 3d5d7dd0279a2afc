"""An unfinished choice's KV and state on this worker, and how far its steps have got."""

from dataclasses import dataclass, field

from p2pkv.scheduling.beams import Continuations
from p2pkv.scheduling.choice import Choice


@dataclass(frozen=True, slots=True)
class DeferredSample:
    """Logits that wait for their grammar masks. A recurrent state could not compute them a second time."""

    choices: list[Choice]
    logits: object  # the runner's own


@dataclass(slots=True, eq=False)
class Sequence:
    choice: Choice
    prompt: list[int]
    due: int  # the length of output at which it stops running here

    blocks: list[int] = field(default_factory=list)
    slot: int | None = None  # where its recurrent state is; forks share one until they write
    computed: int = 0  # tokens whose KV is written, or will be by a launched step
    lost: int = 0  # tokens whose KV has existed before, so that a preemption or a failover recomputes them
    unread: int = 0  # tokens that launched steps sample, and that the choice does not have yet
    sample_index: int = 0  # the latest one's place among its step's samples
    continuations: Continuations | None = None  # a beam's, while it waits for the other beams
    deferred: DeferredSample | None = None  # all its tokens are then computed, so no step takes it

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.choice.tokens)

    @property
    def uncomputed(self) -> int:
        """Tokens to run before the next sample. It is 0 once the last sample due here is launched."""
        output = len(self.choice.tokens) + self.unread
        if output >= self.due or self.choice.finish_reason or not self.blocks:
            return 0
        return len(self.prompt) + output - self.computed

    def tokens(self, start: int, stop: int) -> list[int]:
        """Part of the prompt followed by the output."""
        edge = len(self.prompt)
        return self.prompt[start:stop] + self.choice.tokens[max(0, start - edge) : max(0, stop - edge)]
