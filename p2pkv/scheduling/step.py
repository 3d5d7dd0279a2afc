"""The scheduler's record of one step, which ties the runner's rows to the sequences that they belong to."""

from dataclasses import dataclass, field

from p2pkv.protocol.costs import StepShape
from p2pkv.scheduling.choice import Choice, Matcher
from p2pkv.scheduling.request import WorkerRequest
from p2pkv.scheduling.runner_io import Chunk, ForwardInput, PenaltyArrays, SampleParams, SampleRow
from p2pkv.scheduling.sequence import Sequence


@dataclass(slots=True)
class ScheduledSequence:
    request: WorkerRequest
    sequence: Sequence
    chunk: Chunk | None  # None if it only samples from logits that an earlier step saved
    choices: list[Choice]  # each takes a sample; there are none for a chunk in the middle of a prompt
    first_row: int  # of those samples
    position: int  # of the token that they sample
    is_deferred: bool = False  # its grammar masks were late, so this step's samples for it are discarded

    @property
    def completes_prompt(self) -> bool:
        """Whether this chunk ends the prompt, or is the first to read a prompt that was received."""
        if self.chunk is None:
            return False
        prompt_len = len(self.request.params.prompt)
        if self.request.sender:
            return self.chunk.start <= prompt_len <= self.position
        return self.chunk.start < prompt_len <= self.position


@dataclass(slots=True)
class Step:
    # The sequences with chunks come first, so the n-th of them has the runner's n-th chunk.
    scheduled: list[ScheduledSequence] = field(default_factory=list)
    logits_to_restore: list[int] = field(default_factory=list)
    num_sample_rows: int = 0
    _shape: StepShape | None = None

    def add(
        self, request: WorkerRequest, sequence: Sequence, chunk: Chunk | None, choices: list[Choice]
    ) -> None:
        position = sequence.num_computed_tokens
        self.scheduled.append(
            ScheduledSequence(request, sequence, chunk, choices, self.num_sample_rows, position)
        )
        self.num_sample_rows += len(choices)

    def forward_input(self) -> ForwardInput:
        chunks = []
        num_prompt_logprobs = 0
        for scheduled in self.scheduled:
            if chunk := scheduled.chunk:
                chunks.append(chunk)
                if chunk.logprob_targets:
                    num_prompt_logprobs = max(num_prompt_logprobs, scheduled.request.params.logprobs or 0)
        return ForwardInput(chunks, num_prompt_logprobs)

    def sample_params(self) -> list[SampleParams]:
        return [
            SampleParams(scheduled.request.params.sampling, choice.index, scheduled.position)
            for scheduled in self.scheduled
            for choice in scheduled.choices
        ]

    @property
    def shape(self) -> StepShape:
        """Ask for it only once the step is complete."""
        if self._shape is None:
            self._shape = StepShape.of_chunks(
                (each.chunk.start, each.position) for each in self.scheduled if each.chunk
            )
        return self._shape

    def grammar_rows(self) -> list[tuple[str, Matcher | None]]:
        """For each sample, its request's id, and its matcher if it needs a grammar mask."""
        return [
            (scheduled.request.id, None if choice.finish_reason else choice.matcher)
            for scheduled in self.scheduled
            for choice in scheduled.choices
        ]

    def sample_rows(self) -> list[SampleRow]:
        """The previous step must have been read back, since the penalties depend on its tokens."""
        rows = []
        for scheduled in self.scheduled:
            params = scheduled.request.params
            for choice in scheduled.choices:
                row = SampleRow(
                    params.logprobs, choice.options.num_beam_candidates, choice.options.allowed_mask
                )
                if choice.penalties and choice.penalties.token_ids:
                    row.penalties = PenaltyArrays(choice.penalties.token_ids, choice.penalties.values)
                rows.append(row)
        return rows
