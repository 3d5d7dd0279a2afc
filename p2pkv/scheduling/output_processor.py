"""Applies a step's results to its requests: tokens, log-probs, beams and the prefix cache.

It changes no status. It tells the scheduler which requests have advanced and which have failed.
"""

from dataclasses import dataclass, field

from p2pkv.protocol.requests import Failure, Output
from p2pkv.scheduling.beams import BeamCandidates
from p2pkv.scheduling.choice import Choice
from p2pkv.scheduling.generation import Generation
from p2pkv.scheduling.kv_cache.manager import KVCacheManager
from p2pkv.scheduling.request import WorkerRequest
from p2pkv.scheduling.runner_io import DEAD_END, NOT_FINITE, RunnerOutput
from p2pkv.scheduling.stats import Counters
from p2pkv.scheduling.status import Status
from p2pkv.scheduling.step import ScheduledSequence, Step

NOT_FINITE_REASON = "the model's logits are not finite"


@dataclass(slots=True)
class StepOutcome:
    outputs: list[Output] = field(default_factory=list)
    failures: dict[WorkerRequest, Failure] = field(default_factory=dict)
    # The requests that got a token, or whose prompt is complete and needs none. A dict keeps their order.
    advanced: dict[WorkerRequest, None] = field(default_factory=dict)


class OutputProcessor:
    """Processes the results of one step, and is then discarded."""

    def __init__(self, output: RunnerOutput, kv_cache: KVCacheManager, counters: Counters) -> None:
        self._output = output
        self._kv_cache = kv_cache
        self._counters = counters
        self._outcome = StepOutcome()
        self._num_targets_read = 0

    def process(self, step: Step) -> StepOutcome:
        self._counters.steps += 1
        self._counters.copy_violations += self._output.num_copy_violations
        for index, error in self._output.copy_errors.items():
            self._fail(step.scheduled[index].request, f"a copy was refused: {error}")
        for index, scheduled in enumerate(step.scheduled):
            # An overflow spoils even the earlier tokens of its chunk, because a masked weight of 0 times NaN
            # is NaN. The request fails at once, since a sliding window could hide the NaN from later chunks.
            if index in self._output.not_finite_chunks and self._is_live(scheduled.request):
                self._fail(scheduled.request, NOT_FINITE_REASON, tainted=True)
            is_live = self._is_live(scheduled.request)
            self._finish_chunk(scheduled, is_valid=is_live)
            if is_live:
                self._update_sequence(scheduled)
        self._advance_searches(step)
        return self._outcome

    def _is_live(self, request: WorkerRequest) -> bool:
        return request.status is not Status.FINISHED and request not in self._outcome.failures

    def _finish_chunk(self, scheduled: ScheduledSequence, is_valid: bool) -> None:
        request = scheduled.request
        chunk = scheduled.chunk
        if chunk is None:
            return
        self._kv_cache.finish_chunk(request, chunk, is_valid)
        if chunk.logprob_targets:
            rows = range(self._num_targets_read, self._num_targets_read + len(chunk.logprob_targets))
            self._num_targets_read = rows.stop
            records = self._output.prompt_logprobs_of(rows, request.params.logprobs or 0)
            request.generation.add_prompt_logprobs(chunk.start, records)

    def _update_sequence(self, scheduled: ScheduledSequence) -> None:
        request = scheduled.request
        prompt_is_computed = scheduled.position >= len(request.params.prompt)
        runs_forks = request.num_seqs > 1 and not request.decode_worker
        if runs_forks and prompt_is_computed and scheduled.sequence is request.sequences[0]:
            self._kv_cache.fork_prompt(request)

        if scheduled.is_deferred:
            return
        if not scheduled.choices:
            if prompt_is_computed and not request.samples_after_prompt:
                self._outcome.advanced[request] = None
        elif request.generation.search:
            self._keep_beam_candidates(scheduled)
        else:
            self._append_samples(scheduled)
            if runs_forks:
                self._free_finished_samples(scheduled)

    def _append_samples(self, scheduled: ScheduledSequence) -> None:
        request = scheduled.request
        for row, choice in enumerate(scheduled.choices, scheduled.first_row):
            if choice.finish_reason:
                continue  # this step was launched before the choice's last token was read
            token = self._output.token_ids[row]
            if token == DEAD_END:
                self._counters.dead_ends += 1
                self._fail_at_dead_end(request, [choice])
                return
            if token == NOT_FINITE:
                self._fail(request, NOT_FINITE_REASON, tainted=True)
                return
            logprobs = self._output.logprobs_of(row, request.params.logprobs)
            self._outcome.outputs.append(request.generation.append(choice, token, logprobs))
            self._counters.tokens_generated += 1
        scheduled.sequence.num_pending_samples -= 1
        self._outcome.advanced[request] = None

    def _free_finished_samples(self, scheduled: ScheduledSequence) -> None:
        """A finished sample gives up its blocks while the request's other samples run on."""
        request = scheduled.request
        sampled = request.sequences[:] if len(scheduled.choices) > 1 else [scheduled.sequence]
        for sequence in sampled:
            if sequence.choice.finish_reason and not sequence.num_pending_samples:
                self._kv_cache.free_sequence(sequence)
                request.sequences.remove(sequence)

    def _keep_beam_candidates(self, scheduled: ScheduledSequence) -> None:
        request = scheduled.request
        row = scheduled.first_row
        token = self._output.token_ids[row]
        if token == NOT_FINITE:
            self._fail(request, NOT_FINITE_REASON, tainted=True)
            return
        num_candidates = scheduled.sequence.choice.options.num_beam_candidates
        if token == DEAD_END:
            self._counters.dead_ends += 1
            num_candidates = 0
        scheduled.sequence.beam_candidates = BeamCandidates(
            self._output.beam_candidates_of(row, num_candidates),
            self._output.logprobs_of(row, request.params.logprobs),
        )

    def _advance_searches(self, step: Step) -> None:
        searching = {each.request: None for each in step.scheduled if each.request.generation.search}
        advanced = [request for request in searching if self._is_live(request) and self._rank_beams(request)]
        if not advanced:
            return
        Generation.finish_searches([request.generation for request in advanced])
        for request in advanced:
            self._outcome.outputs += request.generation.undelivered_outputs()
            self._outcome.advanced[request] = None

    def _rank_beams(self, request: WorkerRequest) -> bool:
        """Advance a search by one token, if all its beams have their candidates. Returns whether it did."""
        search = request.generation.search
        assert search
        old_beams = request.sequences
        candidates = [beam.beam_candidates for beam in old_beams if beam.beam_candidates]
        if len(candidates) < len(old_beams):
            return False
        parents = search.advance(candidates)
        self._counters.tokens_generated += len(old_beams)
        if not search.running and not search.finished:
            self._fail_at_dead_end(request, [beam.choice for beam in old_beams])
            return False
        if not request.decode_worker:
            request.sequences = [request.new_sequence(choice) for choice in search.running]
            self._kv_cache.fork_beams(old_beams, request.sequences, parents)
        return True

    def _fail_at_dead_end(self, request: WorkerRequest, choices: list[Choice]) -> None:
        grammar_errors = (choice.matcher.error() for choice in choices if choice.matcher)
        other_cause = "logit_bias, allowed_token_ids, min_tokens and any grammar together rule out each one"
        cause = next(filter(None, grammar_errors), other_cause)
        reason = f"no token is allowed after {len(choices[0].tokens)} of output: {cause}"
        self._fail(request, reason, refused=True)

    def _fail(
        self, request: WorkerRequest, reason: str, refused: bool = False, tainted: bool = False
    ) -> None:
        self._outcome.failures.setdefault(request, Failure(request.id, reason, refused, tainted=tainted))
