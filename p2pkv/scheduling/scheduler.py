"""Continuous batching for all three roles. Events go in; plans and actions come out.

`plan` may be called while one earlier plan is still on the device. Its `commit` must come next.
"""

from collections import deque
from collections.abc import Callable

from p2pkv.protocol.control import Move, WorkerStats, owner_of
from p2pkv.protocol.requests import ChoiceState, Failure, Handoff, Request
from p2pkv.scheduling.admission import Admission
from p2pkv.scheduling.beams import BeamSearch, Continuations, ended
from p2pkv.scheduling.choice import Choice, Matcher, Rules, Spell
from p2pkv.scheduling.job import Job, Phase
from p2pkv.scheduling.limits import Counters, Limits
from p2pkv.scheduling.moves import Moves
from p2pkv.scheduling.plan import (
    DEAD_END,
    NOT_FINITE,
    Action,
    CancelKv,
    Chunk,
    CompileGrammar,
    ExpectKv,
    Plan,
    Results,
    SendHandoff,
)
from p2pkv.scheduling.sequence import DeferredSample, Sequence


class Scheduler:
    def __init__(
        self, limits: Limits, spell: Spell | None = None, on_stage: Callable[[Job], None] = lambda _: None
    ) -> None:
        self.limits, self._spell = limits, spell
        self.counters = Counters()
        self._actions: list[Action] = []
        self._admission = Admission(limits, self.counters, self._actions, on_stage)
        self._moves = Moves(self._admission, self._actions)
        self.pool, self._jobs = self._admission.pool, self._admission.jobs
        self._states = self._admission.states
        self._launched = deque[list[tuple[Job, Sequence]]]()  # whose each chunk of those plans is
        self._masks_ready: dict[Job, None] = {}  # the next plan takes their deferred samples

    def stats(self) -> WorkerStats:
        """Another thread may ask while the loop runs, so the figures may be a moment apart."""
        jobs = list(self._jobs.values())
        waiting = prompt_tokens = sequences = blocks = 0
        for job in jobs:
            leader, prompt = next(iter(job.sequences), None), len(job.request.prompt)
            if not (leader and leader.blocks):
                waiting, blocks = waiting + 1, blocks + self.limits.blocks_for(prompt)
            sequences += 0 if job.decode else job.width
            prompt_tokens += 0 if job.sender else max(0, prompt - (leader.computed if leader else 0))
        return WorkerStats(
            running=len(jobs) - waiting,
            waiting=waiting,
            blocks_in_use=self.pool.in_use,
            blocks_cached=self.pool.cached,
            state_slots_in_use=self._states.in_use if self._states else 0,
            blocks_wanted=blocks,
            sequences=sequences,
            queued_prompt_tokens=prompt_tokens,
            **vars(self.counters),
        )

    def take_actions(self) -> list[Action]:
        actions = self._actions[:]
        self._actions.clear()
        return actions

    # From the proxy.

    def submit(
        self, request: Request, decode: str | None = None, resume: list[ChoiceState] | None = None
    ) -> None:
        self._add(Job(request, decode=decode, resume=resume))

    def reserve(self, request: Request, sender: str, moving: bool = False) -> None:
        self._add(Job(request, sender=sender, moving_in=moving))

    def move(self, order: Move) -> None:
        self._moves.begin(order)

    def cancel(self, request: str) -> None:
        if job := self._jobs.get(request):
            self._end(job)
        else:
            self._moves.call_off(request)

    def keep_only(self, owners: frozenset[str]) -> None:
        for request, job in list(self._jobs.items()):
            if owner_of(request) not in owners:
                self._end(job)

    # From the grammar threads.

    def compiled(self, request: str, matcher: Matcher) -> None:
        job = self._jobs.get(request)
        if job and job.phase is Phase.COMPILING:
            self._begin(job, matcher)

    def masks_ready(self, request: str) -> None:
        if job := self._jobs.get(request):
            self._masks_ready[job] = None

    def grammar_failed(self, request: str, reason: str, refused: bool, unrelated: bool) -> None:
        if job := self._jobs.get(request):
            self._end(job, reason, refused, unrelated)

    # From the transfer engine.

    def offered(self, request: str, lengths: list[int]) -> None:
        """The sender holds KV for sequences of these lengths."""
        job = self._jobs.get(request)
        if job is None:
            return
        job.offered = True
        if job.phase is Phase.EXPECTED:
            self._admission.move(job, Phase.OFFERED)
        elif job.phase is Phase.RESERVED:
            self._admission.move(job, Phase.RECEIVING)
        elif job.phase is Phase.AWAITED and (objection := self._moves.arrive(job, lengths)):
            self._end(job, objection)

    def withdrawn(self, request: str) -> None:
        if job := self._jobs.get(request):
            job.lent = False
            self._admission.settle(job)

    def transfer_ended(self, request: str, handoff: Handoff | None = None, error: str | None = None) -> None:
        """A transfer has let go: sent, received with its `handoff`, or failed with an `error`."""
        job = self._jobs.get(request) or self._moves.job_of(request)  # the second is a search
        assert job
        job.transferring = job.lent = False
        if job.phase is Phase.MOVING and error:
            self._moves.stay(job, error)
        elif job.phase is Phase.MOVING:
            self.counters.requests_moved += 1
            self._moves.leave(job)
        elif handoff and job.phase is not Phase.ENDED:
            self._receive(job, handoff)
        else:
            self._end(job, error and f"the KV transfer failed: {error}")

    # The step.

    def plan(self) -> Plan:
        admission, budget = self._admission, self.limits.max_num_batched_tokens
        running = [
            (job, each, each.uncomputed) for job in admission.queues[Phase.RUNNING] for each in job.sequences
        ]
        chosen: list[tuple[Job, Sequence, int, list[tuple[int, int]]]] = []
        # Streams go before prompts, so that a long prompt slows them but never stops them.
        for job, sequence, uncomputed in sorted(running, key=lambda entry: entry[2] > 1):
            if (
                job.phase is Phase.RUNNING
                and (count := admission.chunk_length(job, sequence, min(uncomputed, budget)))
                and (copies := admission.grow(job, sequence, count)) is not None
            ):
                job.steps += 1
                chosen.append((job, sequence, count, copies))
                budget -= count
        # Only now, or a reservation that yields its blocks to a stream could take them back before it does.
        admission.admit_transfers()
        while budget and (admitted := admission.admit_waiting()):
            leader = admitted.sequences[0]
            count = admission.chunk_length(admitted, leader, min(leader.uncomputed, budget))
            admitted.steps += 1
            chosen.append((admitted, leader, count, []))
            budget -= count

        chosen.sort(key=lambda entry: entry[2] > 1)
        plan, samples = [], 0
        for entry in chosen:
            plan.append(self._launch(*entry, samples))
            samples += len(plan[-1].choices)
        owners = [entry[:2] for entry in chosen]
        for job, sequence in self._take_deferred():
            owners.append((job, sequence))
            plan.append(self._launch_deferred(job, sequence, samples))
            samples += len(plan[-1].choices)
        if plan:
            self._launched.append(owners)
        return plan

    def defer(self, plan: Plan, late: set[str], keep_logits: Callable[[int, int], object]) -> None:
        """Let the `late` requests sit out the sampling of this plan, the only one that is launched.

        Their tokens are computed all the same. `keep_logits(start, stop)` saves the logits of those rows,
        and they are sampled in the first plan after `masks_ready`.
        """
        (owners,) = self._launched
        row = 0
        for (job, sequence), chunk in zip(owners, plan, strict=True):
            stop = row + len(chunk.choices)
            if job.request.id in late and chunk.choices and not sequence.choice.finish_reason:
                chunk.deferred = True
                sequence.unread -= 1
                sequence.deferred = DeferredSample(chunk.choices, keep_logits(row, stop))
            row = stop

    @property
    def blocked(self) -> bool:
        """Whether planning now would leave beams out. They cannot go on until the host has ranked them."""
        return any(
            job.search and each.unread for plan in self._launched for job, each in plan if not job.decode
        )

    def cache_ahead(self, plan: Plan) -> None:
        """Hash the blocks that `commit` will cache while the device runs, so that no token waits for it."""
        (owners,), size = self._launched, self.limits.block_size
        for (job, sequence), chunk in zip(owners, plan, strict=True):
            if job.phase is Phase.RUNNING and self.limits.prefix_caching:
                job.hash_blocks(min(chunk.stop, sequence.length, job.cacheable) // size, size)

    def commit(self, plan: Plan, results: Results) -> None:
        """Apply a finished step."""
        owners, row, scored = self._launched.popleft(), 0, 0
        self.counters.steps += 1
        self.counters.copy_violations += results.copy_violations
        for place, why in results.spoiled.items():
            self._end(owners[place][0], f"a copy was refused: {why}")
        for place, ((job, sequence), chunk) in enumerate(zip(owners, plan, strict=True)):
            # Nothing enters a cache but here. An overflow spoils even the tokens before it in its chunk,
            # because a masked weight of 0 times NaN is NaN. A chunk's last token reads all of its sequence,
            # so if its output is finite, the state and all KV are sound, received KV included.
            sound = job.phase is not Phase.ENDED and place not in results.not_finite
            if sound and chunk.tokens:
                self._admission.publish(job, sequence, chunk.stop)
            if self._states and chunk.tokens:
                self._states.commit(job, chunk, sound)
            if job.phase is not Phase.ENDED:
                self._commit_chunk(job, sequence, chunk, results, row, scored)
            row, scored = row + len(chunk.choices), scored + len(chunk.targets)
        self._advance_searches(list({job: None for job, _ in owners if job.search}))
        for job, _ in owners:
            job.steps -= 1
            self._moves.depart(job)
            self._admission.settle(job)

    def _launch(
        self, job: Job, sequence: Sequence, count: int, copies: list[tuple[int, int]], sample_index: int
    ) -> Chunk:
        start, stop = sequence.computed, sequence.computed + count
        tokens = [~sequence.sample_index] if sequence.unread else sequence.tokens(start, stop)
        choices = []
        if count == sequence.uncomputed and job.samples_prompt:
            # Every sample takes its first token from the prompt's last logits.
            choices = job.choices if stop == len(sequence.prompt) and job.choices else [sequence.choice]
            sequence.unread += 1
            sequence.sample_index = sample_index
        sequence.computed = stop
        new = min(max(start, sequence.lost), stop)
        self.counters.tokens_recomputed += new - start
        self.counters.prompt_tokens_computed += max(0, min(stop, len(sequence.prompt)) - new)
        targets = sequence.prompt[start + 1 : stop + 1] if job.unscored else []
        slots = self._states.launch(job, sequence, stop) if self._states else None
        return Chunk(job.request, start, tokens, sequence.blocks, choices, targets, copies, slots)

    def _take_deferred(self) -> list[tuple[Job, Sequence]]:
        """The sequences whose masks have come. A job that is about to move needs these samples first."""
        jobs = [job for job in self._masks_ready if job.phase in (Phase.RUNNING, Phase.MOVING)]
        self._masks_ready.clear()
        return [(job, sequence) for job in jobs for sequence in job.sequences if sequence.deferred]

    def _launch_deferred(self, job: Job, sequence: Sequence, sample_index: int) -> Chunk:
        deferred = sequence.deferred
        assert deferred
        job.steps += 1
        sequence.deferred = None
        sequence.unread += 1
        sequence.sample_index = sample_index
        return Chunk(job.request, sequence.computed, [], [], deferred.choices, logits=deferred.logits)

    def _commit_chunk(
        self, job: Job, sequence: Sequence, chunk: Chunk, results: Results, row: int, scored: int
    ) -> None:
        if chunk.targets:
            records = results.prompt_records(scored, len(chunk.targets), job.request.logprobs or 0)
            job.prompt_logprobs[chunk.start : chunk.start + len(records)] = records
        if (
            job.width > 1
            and not job.decode
            and sequence is job.sequences[0]
            and chunk.stop >= len(sequence.prompt)
        ):
            self._admission.share_prompt(job)
        if chunk.deferred:
            return
        for at, choice in enumerate(chunk.choices, row):
            token = results.tokens[at]
            if choice.finish_reason:
                continue  # the step was launched before we knew
            self.counters.dead_ends += token == DEAD_END
            if token == DEAD_END and not job.search:
                return self._dead_end(job, [choice])
            if token == NOT_FINITE:
                return self._end(job, "the model's logits are not finite")
            record = results.record(at, job.request.logprobs)
            if job.search:
                count = 0 if token == DEAD_END else choice.rules.candidates
                sequence.continuations = Continuations(results.best(at, count), record)
                continue
            choice.commit(token, record)
            self.counters.tokens_generated += 1
            job.finished = bool(choice.finish_reason) and all(each.finish_reason for each in job.choices)
            self._actions.append(job.output(choice, 1, job.finished))
        if chunk.choices and not job.search:
            sequence.unread -= 1
            for each in job.sequences[:] if len(chunk.choices) > 1 else [sequence]:
                self._admission.retire(job, each)
            self._move_on(job)
        elif not job.samples_prompt and chunk.stop == len(sequence.prompt):
            self._move_on(job)

    def _advance_searches(self, jobs: list[Job]) -> None:
        advanced: dict[Job, BeamSearch] = {}
        for job in jobs:
            ready = [each.continuations for each in job.sequences if each.continuations]
            if (search := job.search) and job.phase is not Phase.ENDED and len(ready) == len(job.sequences):
                beams, sources = search.live, search.advance(ready)
                self.counters.tokens_generated += len(beams)
                if not search.live and not search.pool:
                    self._dead_end(job, beams)
                    continue
                if not job.decode:
                    self._admission.reorder(job, [job.sequence(beam) for beam in search.live], sources)
                advanced[job] = search
        if not advanced:
            return
        for job, over in zip(advanced, ended(list(advanced.values())), strict=True):
            job.finished = over
            self._actions += job.outputs()
            self._move_on(job)

    def _move_on(self, job: Job) -> None:
        """After a token for each choice: leave, end, or stay."""
        if job.decode:
            self._actions.append(SendHandoff(job.handoff()))
            self._admission.move(job, Phase.SENDING)
        elif job.finished:
            self._admission.move(job, Phase.ENDED)
        elif job.timed == "prefill":
            self._admission.time(job)

    # Arriving and leaving.

    def _add(self, job: Job) -> None:
        request = job.request
        if request.id in self._jobs:
            return
        self._admission.add(job)
        if objection := self.limits.objection(request, moves_on=bool(job.decode)):
            self._end(job, objection, refused=True)
        elif request.beams and job.resume:
            self._end(job, "a beam search cannot resume from tokens alone", refused=True)
        elif request.stop_strings and not self._spell:
            self._end(job, "stop strings need a tokenizer, and this worker has none", refused=True)
        elif request.grammar:
            self._actions.append(CompileGrammar(request.id, request.grammar))
            self._admission.time(job)
        else:
            self._begin(job, None)

    def _begin(self, job: Job, matcher: Matcher | None) -> None:
        eos_ids = self.limits.eos_ids | matcher.eos_ids if matcher else self.limits.eos_ids
        job.begin(Choice.first(Rules(job.request, eos_ids, self._spell), matcher))
        if job.sender:
            job.transferring = True
            self._admission.move(job, Phase.AWAITED if job.moving_in else Phase.EXPECTED)
            self._actions.append(ExpectKv(job.key, job.sender))
        elif job.resume and not job.decode:
            self._receive(job, job.handoff())
        else:
            self._admission.move(job, Phase.WAITING)

    def _receive(self, job: Job, handoff: Handoff) -> None:
        if objection := job.restore(handoff, self.limits.vocab_size):
            return self._end(job, objection)
        if job.received:
            self._actions += job.outputs()  # the sender may have died before its own copy reached the proxy
            self._admission.share_prompt(job)
        phase = Phase.ENDED if job.finished else Phase.RUNNING if job.received else Phase.WAITING
        self._admission.move(job, phase)
        self._admission.settle(job)

    def _dead_end(self, job: Job, choices: list[Choice]) -> None:
        errors = filter(None, (each.matcher.error() for each in choices if each.matcher))
        cause = next(errors, "logit_bias, min_tokens and any grammar together rule out each one")
        self._end(job, f"no token is allowed after {len(choices[0].tokens)} of output: {cause}", refused=True)

    def _end(
        self, job: Job, error: str | None = None, refused: bool = False, unrelated: bool = False
    ) -> None:
        if job.phase is not Phase.ENDED:
            self._admission.move(job, Phase.ENDED)
            if error:
                self._actions.append(Failure(job.request.id, error, refused, unrelated))
            if job.transferring:
                self._actions.append(CancelKv(job.key))
        self._admission.settle(job)
