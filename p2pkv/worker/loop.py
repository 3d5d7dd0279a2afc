"""The step loop, the same for every role. It waits for events and for its own device, never for a peer."""

import queue
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from p2pkv.grammar.grammars import GrammarError, GrammarMatcher, Grammars
from p2pkv.protocol.control import Cancel, Rejection, Reserve, Submit
from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.requests import Failure, Output
from p2pkv.runner.runner import Runner
from p2pkv.scheduling.plan import CompileGrammar, Plan
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.worker.control import ControlEvent, Orphaned, Peers
from p2pkv.worker.cores import Cores
from p2pkv.worker.handoffs import Handoffs, KvEnded, KvOffered, KvWithdrawn, TransferEvent


@dataclass(frozen=True)
class Stop:
    pass


@dataclass(frozen=True)
class Compiled:
    request: str
    matcher: Future[GrammarMatcher]


Event = ControlEvent | TransferEvent | Compiled | Stop
Inbox = queue.SimpleQueue[Event]


class StepLoop:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        handoffs: Handoffs | None,
        grammars: Grammars | None,
        inbox: Inbox,
        report: Callable[[list[Output], list[Failure]], None],
    ) -> None:
        self._scheduler, self._runner, self._handoffs = scheduler, runner, handoffs
        self._grammars, self._inbox, self._report = grammars, inbox, report
        self._launched: Plan = []
        self._stopped = False

    def run(self, cores: Cores | None) -> None:
        while not self._stopped:
            if cores:
                cores.claim()
            if not self.step() and not self._stopped:
                if cores:
                    cores.release()
                self._handle(self._inbox.get())

    def step(self) -> bool:
        """Launch step n+1, then read step n, so that the device never waits for us. False if idle."""
        scheduler, runner = self._scheduler, self._runner
        worked = bool(self._launched)
        if self._launched and (runner.finished() or scheduler.blocked):  # on a CPU, it has always finished
            self._collect()
        while not self._inbox.empty():
            self._handle(self._inbox.get())
        plan = scheduler.plan()
        self._act()
        if plan:
            runner.forward(plan, self._handoffs.streamer(plan) if self._handoffs else None)
        if self._launched:
            self._collect()
        if plan:
            # Only now is each choice's last token known. The device is busy with the forward pass meanwhile.
            matchers = [choice.matcher for chunk in plan for choice in chunk.choices]
            runner.sample(self._grammars.masks(matchers) if self._grammars else None)
            scheduler.cache_ahead(plan)
        self._launched = plan
        return worked or bool(plan)

    def _collect(self) -> None:
        self._scheduler.commit(self._launched, self._runner.collect())
        self._launched = []
        self._act()

    def _handle(self, event: Event) -> None:
        scheduler, handoffs = self._scheduler, self._handoffs
        match event:
            case Submit(request=request, decode=decode) if handoffs or not decode:
                scheduler.submit(request, decode)
            case Reserve(request=request, prefill=prefill) if handoffs:
                scheduler.reserve(request, prefill)
            case Cancel(request=request_id):
                scheduler.cancel(request_id)
            case Compiled(request_id, matcher):
                try:
                    scheduler.compiled(request_id, matcher.result())
                except GrammarError as error:
                    scheduler.compiled(request_id, None, f"the grammar does not compile: {error}")
            case KvOffered(request_id):
                scheduler.offered(request_id)
            case KvWithdrawn(request_id):
                scheduler.withdrawn(request_id)
            case KvEnded(request_id, handoff, error) if handoffs:
                handoffs.forget(request_id)
                scheduler.transfer_ended(request_id, handoff, error)
            case Peers(addresses) if handoffs:
                handoffs.set_peers(addresses)
            case Orphaned():
                scheduler.fail_all("the worker lost contact with the proxy")
            case Rejection(reason=reason):
                raise SetupError(f"the proxy refused this worker: {reason}")
            case Stop():
                self._stopped = True

    def _act(self) -> None:
        """Report first: the first token must not wait for its handoff."""
        actions = self._scheduler.take_actions()
        outputs = [action for action in actions if isinstance(action, Output)]
        failures = [action for action in actions if isinstance(action, Failure)]
        if outputs or failures:
            self._report(outputs, failures)
        for action in actions if len(actions) > len(outputs) else []:
            if isinstance(action, CompileGrammar):
                self._compile(action)
            elif self._handoffs and not isinstance(action, Output | Failure):
                self._handoffs.perform(action)

    def _compile(self, action: CompileGrammar) -> None:
        if self._grammars:
            matcher = self._grammars.compile(action.grammar)
        else:
            matcher = Future()
            matcher.set_exception(GrammarError("this worker has no tokenizer that llguidance can read"))
        matcher.add_done_callback(lambda done: self._inbox.put(Compiled(action.request, done)))
