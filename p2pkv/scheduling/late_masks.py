"""Puts off the samples whose grammar masks are late, so that the rest of their step need not wait."""

import itertools

from p2pkv.scheduling.request import WorkerRequest
from p2pkv.scheduling.runner_io import SamplingInput
from p2pkv.scheduling.sequence import DeferredSample, Sequence
from p2pkv.scheduling.status import Status
from p2pkv.scheduling.step import Step


class LateMasks:
    """Owns the ids of the logits that the runner has saved. Each is restored or dropped exactly once.

    Only the scheduler calls it.
    """

    def __init__(self) -> None:
        self._logits_ids = itertools.count()
        self._ready: dict[WorkerRequest, None] = {}
        self._logits_to_drop: list[int] = []

    def sampling_input(self, step: Step, late_request_ids: set[str]) -> SamplingInput:
        sampling = SamplingInput(
            step.sample_rows(), logits_to_restore=step.logits_to_restore, logits_to_drop=self._logits_to_drop
        )
        self._logits_to_drop = []
        if not late_request_ids:
            return sampling
        for each in step.scheduled:
            is_sampled = each.choices and not each.sequence.choice.finish_reason
            if is_sampled and each.request.id in late_request_ids:
                logits_id = next(self._logits_ids)
                sampling.logits_to_save[logits_id] = range(each.first_row, each.first_row + len(each.choices))
                each.is_deferred = True
                each.sequence.num_pending_samples -= 1
                each.sequence.deferred_sample = DeferredSample(each.choices, logits_id)
        return sampling

    def on_ready(self, request: WorkerRequest) -> None:
        self._ready[request] = None

    def add_ready_samples(self, step: Step) -> None:
        """Sample the saved logits whose masks have come. A migrating request needs this before it leaves."""
        for request in self._ready:
            if request.status not in (Status.RUNNING, Status.MIGRATING):
                continue
            for sequence in request.sequences:
                if deferred := sequence.deferred_sample:
                    sequence.deferred_sample = None
                    sequence.num_pending_samples += 1
                    sequence.sample_row = step.num_sample_rows
                    request.num_launched_chunks += 1
                    step.add(request, sequence, None, deferred.choices)
                    step.logits_to_restore.append(deferred.logits_id)
        self._ready.clear()

    def drop(self, sequence: Sequence) -> None:
        """The sequence has lost its blocks, so its saved logits will never be sampled."""
        if sequence.deferred_sample:
            self._logits_to_drop.append(sequence.deferred_sample.logits_id)
