"""Keeps a worker's streams on their targets, by limiting the time that prompts add to their steps.

The TPOT target is for a stream's mean. So a step may spend the time that earlier steps have saved, and some
that later ones are sure enough to save.
"""

import math
from collections import deque
from typing import NamedTuple

from p2pkv.protocol.costs import (
    STEP_SHARE_OF_TARGET,
    STEPS_IN_A_HANDOFF,
    CostModel,
    StepShape,
    longest_step_s,
)
from p2pkv.scheduling.queues import RequestQueues
from p2pkv.scheduling.request import WorkerRequest
from p2pkv.scheduling.sequence import Sequence, StreamStart
from p2pkv.scheduling.status import Status

Running = list[tuple[WorkerRequest, Sequence]]

# While a stream catches up, prompts still get this share of the time that the streams leave of their target.
CATCH_UP_PROMPT_SHARE = 0.25
# A stream may end at any token. It is expected to last as long as this share of the recent ones did.
SURE_SHARE = 0.9
NUM_RECENT_STREAMS = 64
MAX_EXPECTED_TOKENS = 128


class Pacing(NamedTuple):
    """What the step loop knows of the next step. A target that no proxy states is infinite."""

    costs: CostModel
    tpot_s: float
    itl_s: float
    now: float
    begins_at: float  # when the device will turn to it


class TimeLimit(NamedTuple):
    """How long a step with these streams may take."""

    costs: CostModel
    streams: StepShape
    limit_s: float

    def max_tokens(self, other_chunks: list[tuple[int, int]], start: int, at_most: int) -> int:
        """For a prompt's chunk from `start`. Each of the step's other ones is a start and a length."""
        return self.costs.max_chunk_tokens(self.streams, start, self.limit_s, at_most, other_chunks)


class Pacer:
    """Owns each sequence's `stream_start`, and the lengths of recent streams. Only the scheduler calls it."""

    def __init__(self) -> None:
        self._recent_lengths = deque[int](maxlen=NUM_RECENT_STREAMS)
        self._expected_length = MAX_EXPECTED_TOKENS
        self._busy_since: float | None = None  # when the last step was planned, if it had anything to run

    def on_finished(self, request: WorkerRequest) -> None:
        generation = request.generation
        if generation.search:  # its beams all run until it ends
            lengths = [max((len(beam.tokens) for beam in generation.search.finished), default=0)]
        else:
            lengths = [len(sample.tokens) for sample in generation.samples]
        # A choice that ends at its first token never was a stream.
        self._recent_lengths.extend(length for length in lengths if length > 1)
        if recent := sorted(self._recent_lengths):
            short_length = recent[int((1 - SURE_SHARE) * len(recent))]
            self._expected_length = min(short_length, MAX_EXPECTED_TOKENS)

    def time_limit(
        self, pacing: Pacing, queues: RequestQueues, decodes: Running, prefills: Running
    ) -> TimeLimit | None:
        """None unless there are both prompts to compute and streams that they would delay."""
        self._note_new_streams(pacing, decodes)
        self._busy_since = pacing.now if decodes or prefills else None
        if not (prefills or queues.first(Status.WAITING) or queues.first(Status.FETCHING)):
            return None
        guards_a_handoff = math.isfinite(pacing.itl_s) and _may_delay_a_handoff(queues, decodes)
        has_streams = any(sequence.stream_start for _, sequence in decodes)
        if not (has_streams or guards_a_handoff or queues.first(Status.RECEIVING)):
            return None

        streams = StepShape.of_streams(len(decodes), sum(each.num_computed_tokens for _, each in decodes))
        itl_s = pacing.itl_s / STEPS_IN_A_HANDOFF if guards_a_handoff else pacing.itl_s
        limit_s = longest_step_s(pacing.tpot_s, itl_s)
        if math.isfinite(pacing.tpot_s):
            limit_s = min(limit_s, self._affordable_step_s(pacing, queues, decodes, streams))
        return TimeLimit(pacing.costs, streams, limit_s)

    def _note_new_streams(self, pacing: Pacing, decodes: Running) -> None:
        for request, sequence in decodes:
            if sequence.stream_start is None and not request.decode_worker:
                # The loop hears of a handoff only between steps, so that stream may have waited for two.
                time = (self._busy_since or pacing.now) if request.sender else pacing.begins_at
                sequence.stream_start = StreamStart(time, sequence.num_computed_tokens)

    def _affordable_step_s(
        self, pacing: Pacing, queues: RequestQueues, decodes: Running, streams: StepShape
    ) -> float:
        """After a step of this length, every stream can still end with its mean on target."""
        target_s = STEP_SHARE_OF_TARGET * pacing.tpot_s
        saving_s = (1 - CATCH_UP_PROMPT_SHARE) * max(0, target_s - pacing.costs.step_s(streams))
        slack_s = math.inf
        for request, sequence in decodes:
            if start := sequence.stream_start:
                position = sequence.num_computed_tokens
                saved_s = (position - start.position) * target_s - (pacing.begins_at - start.time)
                num_tokens = position + 2 - len(sequence.prompt)  # that it has after this step
                slack_s = min(slack_s, saved_s + saving_s * self._num_later_tokens(request, num_tokens))
        for request in queues.with_status(Status.RECEIVING):
            # It may have its first token by now, and then this step gives it none for its time.
            slack_s = min(slack_s, saving_s * self._num_later_tokens(request, num_tokens=1) - target_s)
        return target_s + max(slack_s, -saving_s)

    def _num_later_tokens(self, request: WorkerRequest, num_tokens: int) -> int:
        return max(0, min(request.params.max_tokens, self._expected_length) - num_tokens)


def _may_delay_a_handoff(queues: RequestQueues, decodes: Running) -> bool:
    """Whether a handoff is on its way, or this step is the first after one."""
    if queues.first(Status.RESERVED) or queues.first(Status.RECEIVING):
        return True
    return any(
        request.sender and sequence.num_computed_tokens == len(sequence.prompt)
        for request, sequence in decodes
    )
