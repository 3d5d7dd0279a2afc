"""A sequence is an unfinished choice together with its KV on this worker."""

from dataclasses import dataclass, field
from typing import NamedTuple

from p2pkv.scheduling.beams import BeamCandidates
from p2pkv.scheduling.choice import Choice
from p2pkv.scheduling.runner_io import BlockTable


@dataclass(frozen=True, slots=True)
class DeferredSample:
    """Logits that the runner has saved, because their grammar masks were late.

    They are saved rather than computed again, since a recurrent state cannot take in a token twice.
    """

    choices: list[Choice]
    logits_id: int


class StreamStart(NamedTuple):
    """When a sequence began to decode on this worker, and how many tokens were computed by then."""

    time: float
    position: int


@dataclass(slots=True, eq=False)
class Sequence:
    """The KV cache manager writes `block_tables`, and sets up forks. The scheduler advances the rest."""

    choice: Choice
    prompt: list[int]
    max_output_tokens: int  # it stops running on this worker when its choice has this many

    # One for each cache group, or none while the sequence has no blocks.
    block_tables: list[BlockTable] = field(default_factory=list)
    # Tokens whose KV is written, or will be by a step that has been launched.
    num_computed_tokens: int = 0
    # The tokens before this position have been computed once already, here or on another worker.
    recompute_stop: int = 0
    # Tokens that launched steps will sample, and that the choice does not have yet.
    num_pending_samples: int = 0
    # The latest pending sample's row among the samples of its step.
    sample_row: int = 0
    # A beam keeps its candidates here until the other beams have theirs.
    beam_candidates: BeamCandidates | None = None
    deferred_sample: DeferredSample | None = None
    stream_start: StreamStart | None = None  # only a worker that paces its steps notes it

    @property
    def num_tokens(self) -> int:
        return len(self.prompt) + len(self.choice.tokens)

    @property
    def num_uncomputed_tokens(self) -> int:
        """How many tokens must be computed before its next sample. It is 0 if nothing can be scheduled."""
        num_output_tokens = len(self.choice.tokens) + self.num_pending_samples
        if num_output_tokens >= self.max_output_tokens or self.choice.finish_reason or not self.block_tables:
            return 0
        return len(self.prompt) + num_output_tokens - self.num_computed_tokens

    def token_ids(self, start: int, stop: int) -> list[int]:
        """A slice of the prompt followed by the output."""
        output_start = max(0, start - len(self.prompt))
        output_stop = max(0, stop - len(self.prompt))
        return self.prompt[start:stop] + self.choice.tokens[output_start:output_stop]

    def reset(self) -> None:
        """Forget all progress, since the blocks have been freed."""
        self.num_computed_tokens = 0
        self.num_pending_samples = 0
        self.beam_candidates = None
        self.deferred_sample = None
        self.stream_start = None
