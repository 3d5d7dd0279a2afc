"""Which jobs hold seats, blocks and state slots, and which wait for them."""

import itertools
from collections import OrderedDict
from collections.abc import Callable

from p2pkv.scheduling.blocks import BlockPool
from p2pkv.scheduling.job import Job, Phase
from p2pkv.scheduling.limits import Counters, Limits
from p2pkv.scheduling.plan import AcceptKv, Action, OfferKv, ReleaseGrammar, Stretch, WithdrawKv
from p2pkv.scheduling.sequence import Sequence
from p2pkv.scheduling.states import States

_SEATED = Phase.RUNNING, Phase.RECEIVING, Phase.RESERVED, Phase.MOVING
_QUEUED = Phase.WAITING, Phase.OFFERED, Phase.EXPECTED


class Admission:
    def __init__(
        self, limits: Limits, counters: Counters, actions: list[Action], on_stage: Callable[[Job], None]
    ) -> None:
        self._limits, self._counters, self._actions, self._on_stage = limits, counters, actions, on_stage
        self.pool = BlockPool(limits.num_blocks)
        self.states = States(limits) if limits.num_state_slots else None
        self._numbers = itertools.count()
        self.jobs: dict[str, Job] = {}
        self.queues: dict[Phase, OrderedDict[Job, None]] = {phase: OrderedDict() for phase in Phase}

    def add(self, job: Job) -> None:
        job.number, self.jobs[job.request.id] = next(self._numbers), job
        self.queues[job.phase][job] = None

    def move(self, job: Job, phase: Phase) -> None:
        del self.queues[job.phase][job]
        job.phase = phase
        self.queues[phase][job] = None
        self.time(job)

    def time(self, job: Job) -> None:
        """Pass on a change of the job's stage to whoever has a clock."""
        if job.stage != job.timed or job.phase is Phase.ENDED:
            job.timed = job.stage
            self._on_stage(job)

    # Coming in.

    def admit_waiting(self) -> Job | None:
        job = self._next()
        if job is None or job.phase is not Phase.WAITING:
            return None
        leader = job.sequences[0]
        # The cache holds no logits, so the last token is always computed, and so is one that owes a log-prob.
        reusable = len(job.prompt_logprobs) if job.unscored else leader.length - 1
        if not self._seat(job, leader.length, reusable, self._fork_blocks(job)):
            return None
        self.move(job, Phase.RUNNING)
        if not leader.lost:
            job.cached_tokens = leader.computed
            self._counters.cached_tokens += leader.computed
        if job.decode:
            job.transferring = job.lent = True
            prompt = Stretch(leader.blocks, 0, leader.length, next(iter(job.slots), None))
            self._actions.append(OfferKv(job.key, job.decode, [prompt], leader.computed))
        return job

    def admit_transfers(self) -> None:
        while not self.queues[Phase.EVICTED] and (job := self._next()) and job.phase is not Phase.WAITING:
            prompt = len(job.request.prompt)
            if not self._seat(job, prompt + 1, prompt, self._fork_blocks(job)):
                return
            self._accept(job, [prompt], Phase.RECEIVING if job.phase is Phase.OFFERED else Phase.RESERVED)

    def admit_move(self, job: Job, lengths: list[int]) -> bool:
        """Seat a request that comes in mid-stream, now or not at all: its stream is paused meanwhile."""
        prompt, leader = len(job.request.prompt), job.sequences[0]
        shared = prompt // self._limits.block_size
        own = [self._limits.blocks_for(length + 1) - shared for length in lengths[1:]]
        ahead = next(iter(self.queues[Phase.WAITING]), None)
        behind_a_stream = self.queues[Phase.EVICTED] or (ahead and ahead.sequences[0].lost)
        if behind_a_stream or not self._seat(job, lengths[0] + 1, prompt, sum(own)):
            return False
        job.sequences = [leader, *(job.sequence(leader.choice) for _ in own)]
        for fork, count in zip(job.sequences[1:], own, strict=True):
            fork.blocks = self.pool.take(leader.blocks[:shared], count) or []
            fork.computed = shared * self._limits.block_size
        for sequence, slot in zip(job.sequences, job.slots, strict=False):
            sequence.slot = slot
        self._accept(job, lengths, Phase.RECEIVING)
        return True

    def _next(self) -> Job | None:
        """A client in mid-stream comes first, then the oldest job that can start, and then a reservation."""
        waiting, offered, expected = (next(iter(self.queues[phase]), None) for phase in _QUEUED)
        if waiting and offered and not waiting.sequences[0].lost and offered.number < waiting.number:
            return offered
        return waiting or offered or expected

    def _accept(self, job: Job, lengths: list[int], phase: Phase) -> None:
        job.lent, job.received = True, lengths
        self.move(job, phase)
        lacking = zip(job.sequences, lengths, strict=False)  # the others will fork from the first
        stretches = [Stretch(each.blocks, each.computed, stop, each.slot) for each, stop in lacking]
        self._actions.append(AcceptKv(job.key, stretches))

    def _seat(self, job: Job, tokens: int, reusable: int, forks: int) -> bool:
        """Give a job its seats, and its leader blocks for `tokens`. The first `reusable` may be cached."""
        limits, size, leader = self._limits, self._limits.block_size, job.sequences[0]
        seated = sum(other.width for phase in _SEATED for other in self.queues[phase])
        states, computes = self.states, job.phase is Phase.WAITING  # or else its state comes with its KV
        if seated + job.width <= limits.max_num_seqs and (not states or states.has_room(job)):
            found = self.pool.lookup(job.hashes(0, min(reusable, job.cacheable) // size, size))
            cached = found[: states.resumable(job, len(found))] if states and computes else found
            # Room for its forks, and a block for each stream to grow into, or it would be preempted at once.
            spare = 0 if job.decode else seated + forks
            if blocks := self.pool.take(cached, limits.blocks_for(tokens) - len(cached), spare):
                leader.blocks = blocks
                job.published, leader.computed = len(cached), len(cached) * size
                if states:
                    states.seat(job)
                if states and computes:
                    states.resume(job, len(found))
                return True
        if job.phase is not Phase.EXPECTED:
            self._evict_youngest(Phase.RESERVED)
        return False

    def _fork_blocks(self, job: Job) -> int:
        prompt, first_step = len(job.request.prompt), min(1, job.request.max_tokens - 1)
        outputs = [len(sequence.choice.tokens) or first_step for sequence in job.sequences]
        outputs = outputs * job.width if len(outputs) == 1 and job.search else outputs
        return sum(self._limits.fork_blocks(prompt, output) for output in outputs[1:])

    # Running.

    def chunk_length(self, job: Job, sequence: Sequence, most: int) -> int:
        return self.states.chunk_length(job, sequence, most) if self.states and most else most

    def grow(self, job: Job, sequence: Sequence, count: int) -> list[tuple[int, int]] | None:
        """Give a sequence blocks of its own for its next tokens. Returns those to copy first, from and to."""
        blocks, column = sequence.blocks, sequence.computed // self._limits.block_size
        shared = job.width > 1 and column < len(blocks) and self.pool.is_shared(blocks[column])
        needed = max(0, self._limits.blocks_for(sequence.computed + count) - len(blocks)) + shared
        if not needed:
            return []
        if self.pool.free < needed:
            self._evict_youngest(Phase.RESERVED, Phase.RUNNING)
        fresh = self.pool.take([], needed) if job.phase is Phase.RUNNING else None
        if fresh is None:
            return None
        copies = [(blocks[column], fresh.pop())] if shared else []
        for source, target in copies:
            self.pool.release([source])  # another sequence of this job still holds it
            blocks[column] = target
        blocks += fresh
        return copies

    def share_prompt(self, job: Job) -> None:
        """Fork the sequences that have no blocks from the leader, whose prompt is written."""
        prompt = len(job.request.prompt)
        for sequence in job.sequences[1:]:
            if not sequence.blocks:
                sequence.blocks = job.sequences[0].blocks[: self._limits.blocks_for(prompt)]
                sequence.slot, sequence.computed = job.sequences[0].slot, prompt
                self.pool.hold(sequence.blocks)

    def reorder(self, job: Job, beams: list[Sequence], sources: list[int]) -> None:
        """Let new beams take over the blocks and states of the old ones that they come from."""
        for beam, source in zip(beams, sources, strict=True):
            parent = job.sequences[source]
            beam.blocks, beam.slot = parent.blocks[:], parent.slot
            beam.computed, beam.lost = parent.computed, parent.lost
        self.pool.exchange([old.blocks for old in job.sequences], [new.blocks for new in beams])
        job.sequences = beams

    def publish(self, job: Job, sequence: Sequence, written: int) -> None:
        size = self._limits.block_size
        complete = min(written, job.cacheable) // size
        if self._limits.prefix_caching and complete > job.published:
            for digest in job.hashes(job.published, complete, size):
                self.pool.publish(sequence.blocks[job.published], digest)
                job.published += 1

    def _evict_youngest(self, *phases: Phase) -> None:
        """Ask for blocks back, unless some are already on their way.

        Reservations must yield: two pools that meet the same requests in opposite orders would
        otherwise each hold room for the one that the other cannot start.
        """
        if self.queues[Phase.EVICTED] or any(job.steps for job in self.queues[Phase.ENDED]):
            return
        candidates = (job for phase in phases for job in reversed(self.queues[phase]) if not job.decode)
        if victim := next(candidates, None):
            if victim.phase is Phase.RESERVED:
                self._actions.append(WithdrawKv(victim.request.id))
            else:
                self._counters.preemptions += 1
            self.move(victim, Phase.EVICTED)
            self.settle(victim)

    # Going out. Blocks go back only when no launched step and no transfer can touch them.

    def retire(self, job: Job, sequence: Sequence) -> None:
        """A sample that has ended lets go while the others run on."""
        if sequence.choice.finish_reason and not sequence.unread and not job.lent:
            self.pool.release(sequence.blocks)
            job.sequences.remove(sequence)

    def settle(self, job: Job) -> None:
        if job.phase not in (Phase.EVICTED, Phase.ENDED) or job.steps or job.lent:
            return
        if self.states:
            self.states.release(job)
        for sequence in job.sequences:
            self.pool.release(sequence.blocks)
            sequence.blocks, sequence.slot, sequence.unread, sequence.continuations = [], None, 0, None
            sequence.deferred = None
            if not job.transferring:
                sequence.lost = max(sequence.lost, sequence.computed)
        if job.phase is Phase.EVICTED:
            arriving = Phase.OFFERED if job.offered else Phase.EXPECTED
            self.move(job, arriving if job.transferring else Phase.WAITING)
            self.queues[job.phase].move_to_end(job, last=False)
        elif not job.transferring:
            del self.queues[Phase.ENDED][job], self.jobs[job.request.id]
            if job.request.grammar:
                self._actions.append(ReleaseGrammar(job.request.id))
