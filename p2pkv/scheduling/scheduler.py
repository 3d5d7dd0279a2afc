"""Continuous batching, the same for prefill, decode and colocated workers.

Events go in through methods. Steps come out of `schedule`, and everything else out of `take_actions`.
The step loop calls `schedule`, `sampling_input` and `update_from_output` for each step, in that order. It
may schedule the next step while one is still on the device.
"""

import itertools
from collections import deque

from msgspec import structs

from p2pkv.protocol.control import Migrate, WorkerStats, owner_of
from p2pkv.protocol.prefixes import PrefixHashes, Reuse
from p2pkv.protocol.requests import ChoiceState, Failure, Handoff, Migrated, Request
from p2pkv.scheduling import policy
from p2pkv.scheduling.actions import Action, CompileGrammar, ReleaseGrammar
from p2pkv.scheduling.admission import Admission
from p2pkv.scheduling.batch import Batch
from p2pkv.scheduling.choice import BytesOfToken, Choice, ChoiceOptions, Matcher
from p2pkv.scheduling.config import SchedulerConfig
from p2pkv.scheduling.kv_cache.manager import KVCacheManager
from p2pkv.scheduling.late_masks import LateMasks
from p2pkv.scheduling.output_processor import OutputProcessor
from p2pkv.scheduling.overtaking import Overtaking
from p2pkv.scheduling.pacing import Pacer, Pacing, Running
from p2pkv.scheduling.queues import RequestQueues, StageListener
from p2pkv.scheduling.request import NO_HINTS, WorkerRequest
from p2pkv.scheduling.reuse.prefix_mover import PrefixMover
from p2pkv.scheduling.runner_io import RunnerOutput, SamplingInput
from p2pkv.scheduling.stats import Counters, worker_stats
from p2pkv.scheduling.status import Status
from p2pkv.scheduling.step import Step
from p2pkv.scheduling.transfers import KVTransfers, SequenceKV


class Scheduler:
    """Owns the order in which requests run, and takes each one through its statuses.

    It leaves blocks to the KV cache manager, their pins to the transfers, a waiting request's first blocks to
    `Admission`, and the host tier and pulls to the prefix mover. Only the step loop may call it, except for
    `stats`.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        bytes_of_token: BytesOfToken | None = None,
        on_stage: StageListener = lambda request_id, stage: None,
    ) -> None:
        self.config = config
        self.counters = Counters()
        self.kv_cache = KVCacheManager(config)
        self.transfers = KVTransfers(self.kv_cache)
        self.prefixes = PrefixMover(config, self.kv_cache, self.counters)
        self._queues = RequestQueues(on_stage)
        self._bytes_of_token = bytes_of_token
        self._actions: list[Action] = []
        self._arrival_indexes = itertools.count()
        self._launched_steps = deque[Step]()
        self._admission = Admission(
            config, self._queues, self.kv_cache, self.transfers, self.prefixes.fetcher, self.counters
        )
        self._overtaking = Overtaking(config, self._queues, self.kv_cache, self._admission)
        self._late_masks = LateMasks()
        self._pacer = Pacer()

    def stats(self) -> WorkerStats:
        return worker_stats(self.config, self._queues.all(), self.counters, self.kv_cache.usage())

    def take_actions(self) -> list[Action]:
        actions = [*self.transfers.take_commands(), *self.prefixes.transfers.take_commands(), *self._actions]
        self._actions.clear()
        return actions

    # Messages from a proxy.

    def submit(
        self,
        params: Request,
        decode_worker: str | None = None,
        resume: list[ChoiceState] | None = None,
        reuse: Reuse = NO_HINTS,
        hashes: PrefixHashes | None = None,
    ) -> None:
        """Compute a request's prompt here. With a `decode_worker`, hand it over after its first token."""
        request = WorkerRequest(
            params,
            next(self._arrival_indexes),
            self.config.block_size,
            decode_worker=decode_worker,
            resume=resume,
            reuse=reuse,
            hashes=hashes,
        )
        self._add(request)

    def reserve(
        self,
        params: Request,
        sender: str,
        migrating: bool = False,
        reuse: Reuse = NO_HINTS,
        hashes: PrefixHashes | None = None,
    ) -> None:
        """Make room for a request that `sender` will hand over, after its prefill or in a migration."""
        request = WorkerRequest(
            params,
            next(self._arrival_indexes),
            self.config.block_size,
            sender=sender,
            is_migrating_in=migrating,
            reuse=reuse,
            hashes=hashes,
        )
        self._add(request)

    def migrate(self, migration: Migrate) -> None:
        """Pause a running request, and send it to another worker with all of its KV."""
        request = self._queues.get(migration.request_id)
        if (
            request is None
            or request.status is not Status.RUNNING
            or request.decode_worker
            or len(migration.delivered) != request.params.n
        ):
            self._actions.append(Failure(migration.target_request_id, "the request is not running"))
            return
        request.migration = migration
        self._queues.set_status(request, Status.MIGRATING)
        self._send_migration_if_paused(request)

    def cancel(self, request_id: str) -> None:
        """End a request. If the id is a migration's, only call that off."""
        if request := self._queues.get(request_id):
            self._finish(request)
        elif request_id in self.transfers:
            self.transfers.cancel(request_id)
        elif request := self._find_migrating(request_id):
            self._abort_migration(request, "cancelled")

    def cancel_orphans(self, live_proxies: frozenset[str]) -> None:
        for request in self._queues.all():
            if owner_of(request.id) not in live_proxies:
                self._finish(request)

    # Events from the grammar threads.

    def on_grammar_compiled(self, request_id: str, matcher: Matcher) -> None:
        request = self._queues.get(request_id)
        if request and request.status is Status.WAITING_FOR_GRAMMAR:
            self._start(request, matcher)

    def on_masks_ready(self, request_id: str) -> None:
        if request := self._queues.get(request_id):
            self._late_masks.on_ready(request)

    def on_grammar_failed(self, request_id: str, reason: str, refused: bool, unrelated: bool) -> None:
        if request := self._queues.get(request_id):
            self._finish(request, reason, refused, unrelated)

    # Events from the transfer engine.

    def on_transfer_offered(self, transfer_id: str, lengths: list[int]) -> None:
        """The sender has begun, for sequences of these lengths."""
        self.transfers.on_offered(transfer_id)
        request = self._queues.get(transfer_id)
        if request is None:
            return
        if request.status is Status.WAITING_FOR_PREFILL:
            self._queues.set_status(request, Status.WAITING_FOR_BLOCKS)
        elif request.status is Status.RESERVED:
            self._queues.set_status(request, Status.RECEIVING)
        elif request.status is Status.WAITING_FOR_MIGRATION:
            error = self._admission.admit_migration(request, lengths)
            if error:
                self._finish(request, error)

    def on_transfer_withdrawn(self, transfer_id: str) -> None:
        """A reservation's blocks are no longer open to the sender, so it can free them and wait again."""
        self.transfers.on_withdrawn(transfer_id)
        request = self._queues.get(transfer_id)
        if request and request.status is Status.WITHDRAWING:
            self._free_blocks(request)
            is_offered = self.transfers.is_offered(transfer_id)
            status = Status.WAITING_FOR_BLOCKS if is_offered else Status.WAITING_FOR_PREFILL
            self._queues.set_status(request, status, at_front=True)

    def on_transfer_ended(
        self,
        transfer_id: str,
        handoff: Handoff | None = None,
        error: str | None = None,
        is_corrupt: bool = False,
    ) -> None:
        """A transfer was sent, was received with its `handoff`, or failed with an `error`."""
        transferred = self.transfers.on_ended(transfer_id)
        request = self._queues.get(transfer_id) or self._find_migrating(transfer_id)
        if request is None or request.status is Status.FINISHED:
            return
        if request.status is Status.MIGRATING and error:
            self._abort_migration(request, error)
        elif request.status is Status.MIGRATING:
            self.counters.requests_moved += 1
            self._actions.append(Migrated(request.id, transfer_id))
            self._finish(request)
        elif error:
            self._finish(request, f"the KV transfer failed: {error}", tainted=is_corrupt)
        elif handoff:
            self._restore(request, handoff, [sequence.stop for sequence in transferred])
        else:
            self._finish(request)

    # Scheduling a step.

    def schedule(self, pacing: Pacing | None = None) -> Step | None:
        """Choose the next step's sequences and allocate their blocks. Returns None if nothing can run."""
        self.prefixes.expire()
        decodes, prefills = self._running_sequences()
        time_limit = self._pacer.time_limit(pacing, self._queues, decodes, prefills) if pacing else None
        batch = Batch(self.kv_cache, self.config.max_num_batched_tokens)
        # Decodes go before prompt chunks, so that a long prompt slows the streams but never stops them.
        self._select(batch, decodes)
        batch.limit_time(time_limit)
        self._select(batch, prefills)
        self._requeue_fetched()
        # Reservations are admitted only now. Any earlier, and one that has given up its blocks for a
        # running stream could take them back before that stream does.
        self._admission.admit_incoming()
        self._admission.admit_waiting(batch)
        self._overtaking.share(batch)

        step = batch.to_step(self.counters)
        self._late_masks.add_ready_samples(step)
        if not step.scheduled:
            return None
        self._launched_steps.append(step)
        return step

    @property
    def must_wait_for_beams(self) -> bool:
        """Whether a step scheduled now would leave beams out. They cannot go on until they are ranked."""
        return any(
            each.request.generation.search
            and each.sequence.num_pending_samples
            and not each.request.decode_worker
            for step in self._launched_steps
            for each in step.scheduled
        )

    def _running_sequences(self) -> tuple[Running, Running]:
        """Those that have one token to compute, and those that have more."""
        decodes: Running = []
        prefills: Running = []
        for request in self._queues.with_status(Status.RUNNING):
            for sequence in request.sequences:
                num_tokens = sequence.num_uncomputed_tokens
                if num_tokens == 1:
                    decodes.append((request, sequence))
                elif num_tokens:
                    prefills.append((request, sequence))
        return decodes, prefills

    def _select(self, batch: Batch, running: Running) -> None:
        for request, sequence in running:
            if request.status is not Status.RUNNING:  # it has just been preempted
                continue
            has_room = batch.add(request, sequence)
            if has_room:
                continue
            self._reclaim_blocks()
            # The blocks may not be free at once. The sequence then sits this step out.
            if request.status is Status.RUNNING:
                batch.add(request, sequence)

    def _reclaim_blocks(self) -> None:
        """Take blocks from a pull or a reservation, or else preempt a running request."""
        if self.prefixes.yield_blocks():
            return
        victim = policy.choose_victim(self._queues, (Status.RESERVED, Status.RUNNING))
        if victim is None:
            return
        if victim.status is Status.RESERVED:
            self._admission.withdraw(victim)
        else:
            self.counters.preemptions += 1
            self._queues.set_status(victim, Status.PREEMPTED)
            self._free_if_unused(victim)

    def _requeue_fetched(self) -> None:
        """A request whose fetch has ended goes to the front, so that what it has fetched is still cached."""
        for request, is_corrupt in reversed(self.prefixes.fetcher.take_ended().items()):
            if is_corrupt:
                self._finish(request, "its pulled prefix failed the checksum", unrelated=True, tainted=True)
            else:
                self._queues.set_status(request, Status.WAITING, at_front=True)

    # Sampling a step.

    def sampling_input(self, step: Step, late_request_ids: set[str]) -> SamplingInput:
        """How to sample a step. The step before it must have been read back.

        The late requests have no grammar masks yet. Their tokens are computed all the same, and their
        logits are saved for the first step after `on_masks_ready`.
        """
        return self._late_masks.sampling_input(step, late_request_ids)

    def precompute_block_hashes(self, step: Step) -> None:
        """Hash the blocks that a step completes while the device runs it, so that no token waits for that."""
        if not self.config.enable_prefix_caching:
            return
        for each in step.scheduled:
            if each.request.status is Status.RUNNING:
                num_tokens = min(each.position, each.sequence.num_tokens, each.request.num_cacheable_tokens)
                if num_blocks := num_tokens // self.config.block_size:
                    each.request.block_hash(num_blocks - 1)

    # Applying a step's results.

    def update_from_output(self, step: Step, output: RunnerOutput) -> None:
        oldest_step = self._launched_steps.popleft()
        assert step is oldest_step
        outcome = OutputProcessor(output, self.kv_cache, self.counters).process(step)
        for request, failure in outcome.failures.items():
            self._finish(request, failure.reason, failure.refused, tainted=failure.tainted)
        self._actions += outcome.outputs
        for request in outcome.advanced:
            if request.status is not Status.FINISHED:
                self._hand_off_or_finish(request)

        for scheduled in step.scheduled:
            request = scheduled.request
            request.num_launched_chunks -= 1
            if request.status is Status.RUNNING and scheduled.completes_prompt:
                # Copied now, the prompt's blocks can be freed as soon as the request ends.
                self.prefixes.write_back(request)
            if request.status is not Status.RUNNING:
                self._send_migration_if_paused(request)
                self._free_if_unused(request)

    def _hand_off_or_finish(self, request: WorkerRequest) -> None:
        """Hand the request to its decode worker if it has one, or finish it if every choice is done."""
        if request.decode_worker:
            self._send_handoff(request, request.generation.handoff(request.resume))
            self._queues.set_status(request, Status.SENDING)
        elif request.generation.is_finished:
            self._pacer.on_finished(request)
            self._finish(request)
        else:
            self._queues.report_stage(request)

    # Migrating out.

    def _send_migration_if_paused(self, request: WorkerRequest) -> None:
        """Once a migrating request's last step is read back, its KV covers every token but the last."""
        if request.status is not Status.MIGRATING or request.num_launched_chunks:
            return
        if any(sequence.deferred_sample for sequence in request.sequences):
            return  # one more step must take those samples
        for sequence in request.sequences:
            if sequence.num_pending_samples or sequence.num_computed_tokens != sequence.num_tokens - 1:
                self._abort_migration(request, "the request is still catching up")
                return
        migration = request.migration
        assert migration
        sequences = [SequenceKV(each.block_tables, 0, each.num_computed_tokens) for each in request.sequences]
        self.transfers.offer(migration.target_request_id, migration.target, sequences, num_computed_tokens=0)
        self._send_handoff(request, request.generation.migration_handoff(migration))

    def _send_handoff(self, request: WorkerRequest, handoff: Handoff) -> None:
        was_fp8 = self.config.has_fp8_kv or request.has_widened_kv
        self.transfers.send_handoff(request.transfer_id, structs.replace(handoff, was_fp8=was_fp8))

    def _abort_migration(self, request: WorkerRequest, reason: str) -> None:
        """Run on here. The proxy hears of it before any further token, so it never follows both workers."""
        self._actions.append(Failure(request.transfer_id, reason))
        request.migration = None
        self._queues.set_status(request, Status.RUNNING)

    def _find_migrating(self, transfer_id: str) -> WorkerRequest | None:
        migrating = self._queues.with_status(Status.MIGRATING)
        return next((request for request in migrating if request.transfer_id == transfer_id), None)

    # The start and the end of a request.

    def _add(self, request: WorkerRequest) -> None:
        params = request.params
        if self._queues.get(request.id) or request.id in self.transfers:
            return
        self._queues.add(request)
        if error := self._validation_error(request):
            self._finish(request, error, refused=True)
        elif params.grammar:
            self._actions.append(CompileGrammar(request.id, params.grammar))
            self._queues.report_stage(request)
        else:
            self._start(request, None)

    def _validation_error(self, request: WorkerRequest) -> str | None:
        if error := self.config.validation_error(request.params, prefill_only=bool(request.decode_worker)):
            return error
        if request.params.beams and request.resume:
            return "a beam search cannot resume from tokens alone"
        if request.params.stop_strings and not self._bytes_of_token:
            return "stop strings need a tokenizer, and this worker has none"
        return None

    def _start(self, request: WorkerRequest, matcher: Matcher | None) -> None:
        eos_ids = self.config.eos_ids
        if matcher:
            eos_ids |= matcher.eos_ids
        request.start(Choice.empty(ChoiceOptions(request.params, eos_ids, self._bytes_of_token), matcher))
        if request.sender:
            self.transfers.expect(request.transfer_id, request.sender)
            status = Status.WAITING_FOR_MIGRATION if request.is_migrating_in else Status.WAITING_FOR_PREFILL
            self._queues.set_status(request, status)
        elif request.resume and not request.decode_worker:
            # A failover to a worker that does both phases. The request hands itself its tokens, without KV.
            self._restore(request, request.generation.handoff(request.resume), received_lengths=[])
        else:
            self._queues.set_status(request, Status.WAITING)

    def _restore(self, request: WorkerRequest, handoff: Handoff, received_lengths: list[int]) -> None:
        """Continue a request that began elsewhere. Handoffs, migrations and failovers all come here."""
        if error := request.restore(handoff, received_lengths, self.config.vocab_size):
            self._finish(request, error)
            return
        request.has_widened_kv = handoff.was_fp8 and not self.config.has_fp8_kv
        if received_lengths:
            # The sender may have died before its own copy of these tokens reached the proxy.
            self._actions += request.generation.undelivered_outputs()
        if request.generation.is_finished:
            self._finish(request)
        elif received_lengths:
            self.kv_cache.fork_prompt(request)
            self._queues.set_status(request, Status.RUNNING)
        else:
            self._queues.set_status(request, Status.WAITING)

    def _finish(
        self,
        request: WorkerRequest,
        error: str | None = None,
        refused: bool = False,
        unrelated: bool = False,
        tainted: bool = False,
    ) -> None:
        """With an error, the proxy gets a `Failure`.

        It answers a `refused` request with a 400, and retries an `unrelated` one without counting a failure.
        After a `tainted` one, the whole fleet drops the request's prefix.
        """
        if request.status is Status.FINISHED:
            return
        self._queues.set_status(request, Status.FINISHED)
        if error:
            self._actions.append(Failure(request.id, error, refused, unrelated, tainted))
        self.prefixes.fetcher.forget(request)
        # The peer's report may reach the proxy before ours, so it must know the cause too.
        self.transfers.cancel(request.transfer_id, error if tainted else None)
        self._free_if_unused(request)

    def _free_if_unused(self, request: WorkerRequest) -> None:
        """Free a finished or preempted request's blocks, unless a launched step still uses them."""
        if request.num_launched_chunks:
            return
        if request.status is Status.PREEMPTED:
            for sequence in request.sequences:
                sequence.recompute_stop = max(sequence.recompute_stop, sequence.num_computed_tokens)
            self._free_blocks(request)
            self._queues.set_status(request, Status.WAITING, at_front=True)
        elif request.status is Status.FINISHED:
            self._free_blocks(request)
            self._queues.remove(request)
            if request.params.grammar:
                self._actions.append(ReleaseGrammar(request.id))

    def _free_blocks(self, request: WorkerRequest) -> None:
        if request.status is not Status.WITHDRAWING:
            self.prefixes.write_back(request, is_preempted=request.status is Status.PREEMPTED)
        self.kv_cache.free(request)
        for sequence in request.sequences:
            self._late_masks.drop(sequence)
            sequence.reset()
