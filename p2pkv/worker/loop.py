"""The step loop, the same for every role. It waits for events and for its own device, never for a peer."""

import itertools
import queue
from collections.abc import Callable
from contextlib import suppress

from p2pkv.grammar.events import Compiled, GrammarEvent, GrammarFailed, MasksReady
from p2pkv.grammar.grammars import Grammars
from p2pkv.protocol.control import HEARTBEAT_INTERVAL_S, Cancel, Move, Reserve, Submit
from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.membership import ControlEvent, Orphaned, Peers, Stop
from p2pkv.protocol.requests import Failure, Left, Output
from p2pkv.runner.runner import Runner
from p2pkv.scheduling.plan import CompileGrammar, Plan, ReleaseGrammar, TransferAction
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.worker.cores import Cores
from p2pkv.worker.handoffs import Handoffs, KvEnded, KvWithdrawn
from p2pkv.worker.orders import KvOffered, LegEnded, LegEvent, LegWithdrawn

MAX_EVENTS_PER_STEP = 256  # a list of 2,048 prompts arrives over several steps, and stops no stream

Event = ControlEvent | LegEvent | KvWithdrawn | KvEnded | GrammarEvent
Inbox = queue.SimpleQueue[Event]


class StepLoop:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        handoffs: Handoffs | None,
        grammars: Grammars | None,
        inbox: Inbox,
        report: Callable[[list[Output], list[Failure], list[Left]], None],
    ) -> None:
        self._scheduler, self._runner, self._handoffs = scheduler, runner, handoffs
        self._grammars, self._inbox, self._report = grammars, inbox, report
        self._launched: Plan = []
        self.stopped = False
        self.turn = 0  # counts up while there is work, and is 0 while the loop waits for some
        self._turns = itertools.count(1)

    def run(self, cores: Cores | None) -> None:
        while not self.stopped:
            self.turn = next(self._turns)
            if cores:
                cores.claim()
            if not self.step() and not self.stopped:
                if cores:
                    cores.release()
                self.turn = 0
                self._handle(self._wait())

    def _wait(self) -> Event:
        """Python runs signal handlers on this thread, and not every signal interrupts a wait."""
        while True:
            with suppress(queue.Empty):
                return self._inbox.get(timeout=HEARTBEAT_INTERVAL_S)

    def step(self) -> bool:
        """Launch step n+1, then read step n, so that the device never waits for us. False if idle."""
        scheduler, runner = self._scheduler, self._runner
        worked = bool(self._launched)
        if self._launched and (runner.finished() or scheduler.blocked):  # on a CPU, it has always finished
            self._collect()
        for _ in range(min(self._inbox.qsize(), MAX_EVENTS_PER_STEP)):
            self._handle(self._inbox.get())
        plan = scheduler.plan()
        self._act()
        if plan and self._handoffs:
            self._handoffs.launch(plan, runner.forward)
        elif plan:
            runner.forward(plan)
        if self._launched:
            self._collect()
        if plan:
            self._sample(plan)
            scheduler.cache_ahead(plan)
        self._launched = plan
        return worked or bool(plan)

    def _sample(self, plan: Plan) -> None:
        """Only now is each choice's last token known. The device is busy with the forward pass meanwhile."""
        if self._grammars is None:
            self._runner.sample(None)
            return
        samples = [
            (chunk.request.id, None if choice.finish_reason else choice.matcher)
            for chunk in plan
            for choice in chunk.choices
        ]
        masks = self._grammars.masks(samples, self._inbox.put)
        if masks.late:
            self._scheduler.defer(plan, masks.late, self._runner.keep_logits)
        self._runner.sample(masks.bits)

    def _collect(self) -> None:
        self._scheduler.commit(self._launched, self._runner.collect())
        self._launched = []
        self._act()

    def _handle(self, event: Event) -> None:
        scheduler, handoffs = self._scheduler, self._handoffs
        match event:
            case Submit(request, decode, resume):
                scheduler.submit(request, decode, resume)
            case Reserve(request, sender, moving):
                scheduler.reserve(request, sender, moving)
            case Move():
                scheduler.move(event)
            case Cancel(request=request_id):
                scheduler.cancel(request_id)
            case Compiled(request_id, matcher):
                scheduler.compiled(request_id, matcher)
            case MasksReady(request_id):
                scheduler.masks_ready(request_id)
            case GrammarFailed(request_id, reason, refused, unrelated):
                scheduler.grammar_failed(request_id, reason, refused, unrelated)
            case KvOffered(request_id, lengths):
                scheduler.offered(request_id, lengths)
            case LegWithdrawn() | LegEnded() if handoffs and (whole := handoffs.hear(event)):
                self._handle(whole)
            case KvWithdrawn(request_id):
                scheduler.withdrawn(request_id)
            case KvEnded(request_id, handoff, error):
                scheduler.transfer_ended(request_id, handoff, error)
            case Peers(addresses, receivers) if handoffs:
                handoffs.set_peers(addresses, receivers)
            case Orphaned(owners):
                scheduler.keep_only(owners)
            case Stop(str(error)):
                raise SetupError(error)
            case Stop():
                self.stopped = True

    def _act(self) -> None:
        """Report first: the first token must not wait for its handoff."""
        actions = self._scheduler.take_actions()
        outputs = [action for action in actions if isinstance(action, Output)]
        others = actions if len(actions) > len(outputs) else []
        failures = [action for action in others if isinstance(action, Failure)]
        left = [action for action in others if isinstance(action, Left)]
        if outputs or failures or left:
            self._report(outputs, failures, left)
        for action in others:
            if isinstance(action, CompileGrammar):
                self._compile(action)
            elif self._grammars and isinstance(action, ReleaseGrammar):
                self._grammars.release(action.request)
            elif self._handoffs and isinstance(action, TransferAction):
                self._handoffs.perform(action)

    def _compile(self, action: CompileGrammar) -> None:
        if self._grammars:
            self._grammars.compile(action.request, action.grammar, self._inbox.put)
        else:
            reason = "the grammar does not compile: this worker has no tokenizer that llguidance can read"
            self._inbox.put(GrammarFailed(action.request, reason))
