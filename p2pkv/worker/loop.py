"""The step loop, the same for every role. It waits for events and for its own device, never for a peer."""

import itertools
import math
import queue
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from p2pkv.grammar.events import Compiled, Emit, GrammarEvent, GrammarFailed, MasksReady
from p2pkv.grammar.masks import Masks
from p2pkv.models.model import OnWritten
from p2pkv.protocol.control import (
    HEARTBEAT_INTERVAL_S,
    Cancel,
    DropPrefix,
    Migrate,
    Reserve,
    ResetPrefixCache,
    Submit,
)
from p2pkv.protocol.costs import CostModel, StepShape
from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.membership import (
    ControlEvent,
    Peers,
    Registered,
    RegistrationEnded,
    Results,
    Stop,
    StreamTargets,
)
from p2pkv.protocol.prefixes import PrefixHashes
from p2pkv.protocol.requests import Failure, Migrated, Output
from p2pkv.scheduling.actions import CompileGrammar, ReleaseGrammar
from p2pkv.scheduling.config import SchedulerConfig
from p2pkv.scheduling.pacing import Pacing
from p2pkv.scheduling.reuse.commands import ReuseCommand
from p2pkv.scheduling.reuse.transfers import Outcome
from p2pkv.scheduling.runner_io import Chunk, ForwardInput, RunnerOutput, SampleParams, SamplingInput
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.scheduling.step import Step
from p2pkv.scheduling.transfers import TransferCommand
from p2pkv.worker.kv_transfer.coordinator import TransferEnded, TransferWithdrawn
from p2pkv.worker.kv_transfer.messages import (
    PullRequested,
    RankEvent,
    RankTransferEnded,
    RankTransferWithdrawn,
    TransferOffered,
)
from p2pkv.worker.ranks.cpu_cores import CpuCores

# A request with 2,048 prompts thus arrives over several steps, and stops no stream.
MAX_EVENTS_PER_STEP = 256


class NewRequest(NamedTuple):
    order: Submit | Reserve
    hashes: PrefixHashes


class DropBlocks(NamedTuple):
    hashes: list[bytes]


Event = ControlEvent | NewRequest | DropBlocks | RankEvent | TransferWithdrawn | TransferEnded | GrammarEvent
Inbox = queue.SimpleQueue[Event]
Report = Callable[[Results], None]


def with_hashes(event: ControlEvent, config: SchedulerConfig) -> Event:
    """Hash any tokens in an event from a proxy, so that the step loop need not."""
    if isinstance(event, DropPrefix):
        return DropBlocks(PrefixHashes(event.cache_salt, event.tokens).of_blocks(config.block_size))
    if not isinstance(event, Submit | Reserve):
        return event
    hashes = PrefixHashes(event.request.cache_salt, event.request.prompt)
    if config.enable_prefix_caching:
        hashes.of_blocks(config.block_size)  # it remembers them
    return NewRequest(event, hashes)


class Runner(Protocol):
    """What the loop needs of `ModelRunner`. The simulator has one without a model."""

    def forward(
        self, forward_input: ForwardInput, samples: list[SampleParams], on_written: OnWritten | None = None
    ) -> None: ...

    def sample(self, sampling: SamplingInput) -> None: ...

    def output_is_ready(self) -> bool: ...

    def read_output(self) -> RunnerOutput: ...


class Coordinator(Protocol):
    """What the loop needs of `TransferCoordinator`. The planner has one that moves no data."""

    def set_peers(self, peers: Peers) -> None: ...

    def stream_callback(self, chunks: list[Chunk]) -> OnWritten | None: ...

    def run(self, command: TransferCommand | ReuseCommand) -> None: ...

    def on_rank_event(
        self, event: RankTransferWithdrawn | RankTransferEnded
    ) -> TransferWithdrawn | TransferEnded | None: ...


class Costs(Protocol):
    """What the loop needs of `CostFit`. The planner has a model that never changes."""

    model: CostModel

    def add_step(self, shape: StepShape, seconds: float) -> None: ...


class GrammarBackend(Protocol):
    """What the loop needs of `Grammars`. The simulator has one without threads."""

    def compile(self, request: str, grammar: str, emit: Emit) -> None: ...

    def masks(self, samples: Sequence[tuple[str, object]], emit: Emit) -> Masks: ...

    def release(self, request: str) -> None: ...


class StepLoop:
    """Drives the scheduler and the runner on the worker's main thread. Other threads use the inbox."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        inbox: Inbox,
        report: Report,
        *,
        coordinator: Coordinator | None = None,
        costs: Costs | None = None,
        grammars: GrammarBackend | None = None,
        broadcast: Callable[[ForwardInput], None] = lambda forward_input: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`report` sends results to the proxies, and `broadcast` gives a step to the other ranks."""
        self._scheduler = scheduler
        self._runner = runner
        self._inbox = inbox
        self._report = report
        self._coordinator = coordinator
        self._costs = costs
        self._targets = StreamTargets()
        self._grammars = grammars
        self._broadcast = broadcast
        self._clock = clock
        self._launched: Step | None = None
        # When the step that will be read next began. Any host time that the device waits for belongs to it.
        self._step_began_at = 0.0
        self._results = Results()  # for the next report
        self.stopped = False
        # For the watchdog. It counts up while there is work, and is 0 while the loop waits for some.
        self.iteration = 0

    def run(self, cpu_cores: CpuCores | None) -> None:
        iterations = itertools.count(1)
        while not self.stopped:
            self.iteration = next(iterations)
            if cpu_cores:
                cpu_cores.claim()
            if not self.step() and not self.stopped:
                if cpu_cores:
                    cpu_cores.release()
                self.iteration = 0
                self.wait_for_work()

    def step(self) -> bool:
        """Launch step n+1 and then read step n, so that the device never waits. Returns False if idle."""
        had_work = self._launched is not None
        if not had_work:
            self._step_began_at = self._clock()
        # On a CPU the output is always ready.
        if had_work and (self._runner.output_is_ready() or self._scheduler.must_wait_for_beams):
            self._read_launched_step(self._clock())
        checked_at = self._clock()
        self._scheduler.prefixes.set_time(checked_at)
        for _ in range(min(self._inbox.qsize(), MAX_EVENTS_PER_STEP)):
            self._handle(self._inbox.get())
        step = self._scheduler.schedule(self._pacing())
        self._run_actions()
        if step:
            self._forward(step)
        self._read_launched_step(checked_at)
        if step:
            self._sample(step)
            self._scheduler.precompute_block_hashes(step)
        self._launched = step
        return had_work or step is not None

    def _pacing(self) -> Pacing | None:
        targets = self._targets
        if self._costs is None or math.isinf(min(targets.tpot_s, targets.itl_s)):
            return None
        now = self._clock()
        return Pacing(self._costs.model, targets.tpot_s, targets.itl_s, now, self._expected_end(now))

    def _expected_end(self, at_earliest: float) -> float:
        """When the launched step ends, by the cost model."""
        if self._costs is None or self._launched is None:
            return at_earliest
        return max(at_earliest, self._step_began_at + self._costs.model.step_s(self._launched.shape))

    def _forward(self, step: Step) -> None:
        forward_input = step.forward_input()
        self._broadcast(forward_input)
        on_written = self._coordinator.stream_callback(forward_input.chunks) if self._coordinator else None
        self._runner.forward(forward_input, step.sample_params(), on_written)

    def _sample(self, step: Step) -> None:
        """Masks and penalties need the previous step's tokens. The device runs the forward pass meanwhile."""
        masks = Masks(None, set())
        if self._grammars:
            masks = self._grammars.masks(step.grammar_rows(), self._inbox.put)
        sampling = self._scheduler.sampling_input(step, masks.late)
        sampling.grammar_bitmask = masks.bits
        self._runner.sample(sampling)

    def _read_launched_step(self, checked_at: float) -> None:
        """`checked_at` is when the loop last looked for the step's output."""
        step = self._launched
        if step is None:
            return
        has_ended_unseen = self._runner.output_is_ready()
        output = self._runner.read_output()
        ended_at = self._clock()
        if has_ended_unseen:
            # Launching a step that has no graph can outlast the step before it. The device has then begun
            # the new one, which would seem too short if its time were counted from now.
            ended_at = min(ended_at, self._expected_end(checked_at))
        step_s = ended_at - self._step_began_at
        self._step_began_at = ended_at
        self._launched = None
        self._scheduler.update_from_output(step, output)
        self._run_actions()
        if self._costs:
            self._costs.add_step(step.shape, step_s)

    def wait_for_work(self) -> None:
        """Return after an event, or at a pull's deadline.

        Each wait is short, because signal handlers run on this thread and may not interrupt it.
        """
        deadline = self._scheduler.prefixes.transfers.next_deadline()
        while (remaining_s := deadline - self._clock()) > 0:
            with suppress(queue.Empty):
                event = self._inbox.get(timeout=min(remaining_s, HEARTBEAT_INTERVAL_S))
                self._scheduler.prefixes.set_time(self._clock())
                self._handle(event)
                return

    def _handle(self, event: Event) -> None:
        scheduler = self._scheduler
        match event:
            case NewRequest(Submit(request, decode_worker, resume, reuse), hashes):
                scheduler.submit(request, decode_worker, resume, reuse, hashes)
            case NewRequest(Reserve(request, sender, migrating, reuse), hashes):
                scheduler.reserve(request, sender, migrating, reuse, hashes)
            case Migrate():
                scheduler.migrate(event)
            case Cancel(request_id):
                scheduler.cancel(request_id)
            case DropBlocks(hashes):
                scheduler.prefixes.drop(hashes)
            case ResetPrefixCache(reset_id):
                scheduler.prefixes.drop(None)
                self._results.cache_updates = scheduler.kv_cache.describe_contents()
                self._results.finished_resets.append(reset_id)
            case Registered():
                self._results.cache_updates = scheduler.kv_cache.describe_contents()
            case RegistrationEnded(live_proxies):
                scheduler.cancel_orphans(live_proxies)
            case Compiled(request_id, matcher):
                scheduler.on_grammar_compiled(request_id, matcher)
            case MasksReady(request_id):
                scheduler.on_masks_ready(request_id)
            case GrammarFailed(request_id, reason, refused, unrelated):
                scheduler.on_grammar_failed(request_id, reason, refused, unrelated)
            case TransferOffered(transfer_id, lengths):
                scheduler.on_transfer_offered(transfer_id, lengths)
            case RankTransferWithdrawn() | RankTransferEnded():
                assert self._coordinator
                if transfer_event := self._coordinator.on_rank_event(event):
                    self._handle(transfer_event)
            case TransferWithdrawn(transfer_id):
                scheduler.on_transfer_withdrawn(transfer_id)
            case TransferEnded(transfer_id, _, error, stop) if transfer_id in scheduler.prefixes.transfers:
                scheduler.prefixes.transfers.on_ended(transfer_id, Outcome(error, event.is_corrupt, stop))
            case TransferEnded(transfer_id, handoff, error):
                scheduler.on_transfer_ended(transfer_id, handoff, error, event.is_corrupt)
            case PullRequested(peer, request):
                scheduler.prefixes.server.serve(peer, request)
            case Peers():
                assert self._coordinator
                self._coordinator.set_peers(event)
            case StreamTargets():
                self._targets = event
            case Stop(str(error)):
                raise SetupError(error)
            case Stop():
                self.stopped = True

    def _run_actions(self) -> None:
        results = self._results
        # These leave with the outputs of their step, so a client's next turn finds them in the index.
        results.cache_updates += self._scheduler.kv_cache.take_updates()
        commands = []
        for action in self._scheduler.take_actions():
            if isinstance(action, Output):
                results.outputs.append(action)
            elif isinstance(action, Failure):
                results.failures.append(action)
            elif isinstance(action, Migrated):
                results.migrated.append(action)
            else:
                commands.append(action)
        # The report goes first, so that a request's first token does not wait for its handoff.
        if results:
            self._results = Results()
            self._report(results)
        for command in commands:
            match command:
                case CompileGrammar():
                    self._compile(command)
                case ReleaseGrammar(request_id):
                    if self._grammars:
                        self._grammars.release(request_id)
                case _:
                    assert self._coordinator
                    self._coordinator.run(command)

    def _compile(self, command: CompileGrammar) -> None:
        if self._grammars:
            self._grammars.compile(command.request_id, command.grammar, self._inbox.put)
        else:
            reason = "the grammar does not compile: this worker has no tokenizer that llguidance can read"
            self._inbox.put(GrammarFailed(command.request_id, reason))
