"""Keeps a worker's streams on their target, by limiting the prompt tokens that share a step with them."""

from itertools import chain
from typing import NamedTuple

from p2pkv.protocol.costs import CostModel, StepShape
from p2pkv.scheduling.queues import RequestQueues
from p2pkv.scheduling.request import WorkerRequest
from p2pkv.scheduling.sequence import Sequence
from p2pkv.scheduling.status import Status

Running = list[tuple[WorkerRequest, Sequence]]


class Pacing(NamedTuple):
    costs: CostModel
    target_tpot_s: float

    def token_budget(self, queues: RequestQueues, decodes: Running, prefills: Running, at_most: int) -> int:
        """The whole budget, unless there are both prompts to compute and streams that they would delay."""
        starts = [sequence.num_computed_tokens for _, sequence in prefills]
        for request in chain(
            queues.with_status(Status.FETCHING), filter(None, [queues.first(Status.WAITING)])
        ):
            starts.append(max(request.reuse.num_expected_tokens, request.num_likely_cached_tokens))
        if not starts or len(decodes) >= at_most:
            return at_most
        has_streams = any(not request.decode_worker for request, _ in decodes)
        if not (has_streams or queues.first(Status.RECEIVING)):
            return at_most
        streams = StepShape.of_streams(len(decodes), sum(each.num_computed_tokens for _, each in decodes))
        # The later a chunk is in its prompt, the more its attention costs.
        return len(decodes) + self.costs.max_chunk_tokens(
            streams, max(starts), self.target_tpot_s, at_most - len(decodes)
        )
