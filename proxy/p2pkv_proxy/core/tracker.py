"""The life of each request at the proxy: its attempts, its failovers, and its moves off a draining worker.

Each attempt has an id of its own, and whatever names one that has ended is dropped.
"""

import logging
import math
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec import Struct, structs

from p2pkv.protocol.control import (
    HEARTBEAT_INTERVAL_S,
    Cancel,
    Migrate,
    Order,
    Report,
    Reserve,
    Submit,
    ToWorker,
    attempt_name,
)
from p2pkv.protocol.requests import Failure, Output, Request
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.core.fleet import Worker
from p2pkv_proxy.core.policy import Policy
from p2pkv_proxy.core.routing import QUIET_S, Route, Router
from p2pkv_proxy.core.transcript import OutOfPlace, Transcript

log = logging.getLogger(__name__)

PAUSE_S = 0.5  # before workers that have just failed a request get it again; by then a dead one is noticed
MAX_INTERRUPTIONS = 20  # failovers in a row that cost no attempt, with no new token between them


class Fault(Enum):
    """Whether a request may have caused what ended its attempt. Only then does the failover cost one."""

    # A worker died, froze, or failed the request. A failed transfer counts too: the proxy may hear of it
    # before it hears that the request has crashed the other end.
    SUSPECT = auto()
    # A message was lost. That is mostly the network, but it is also how one that cannot be decoded shows.
    # Such a message would be lost in every attempt, so only an attempt that gave no token is suspect.
    LOST_MESSAGES = auto()
    # A worker gave up on a silent proxy, a drain ran out of time, or two messages crossed.
    UNRELATED = auto()


class Send(Struct, frozen=True):
    worker: Worker
    message: ToWorker


class Deliver(Struct, frozen=True):
    request: str
    output: Output


class Fail(Struct, frozen=True):
    request: str
    error: ApiError


@dataclass(slots=True, eq=False)
class _Attempt:
    request: Request  # under the attempt's id
    entry: "_Entry"
    decode: Worker
    holders: list[Worker]  # the workers that may still have a part in it
    prefill: Worker | None  # until the prompt is computed
    blocks: int
    began_after: float  # the time of the last tick before it
    arrived: bool = False  # at decode
    gave_tokens: bool = False


@dataclass(slots=True, eq=False)
class _Entry:
    request: Request
    transcript: Transcript
    elastic: bool  # its `max_tokens` is only what its first workers had room for
    attempt: _Attempt | None = None  # None while it waits for a path
    move: _Attempt | None = None  # takes over once its worker has the request
    minted: int = 0
    failures: int = 0  # failovers that cost an attempt
    interruptions: int = 0  # those that did not, since its last token
    cause: str = ""
    failed_at: float = float("-inf")
    suspects: list[Worker] = field(default_factory=list)

    def needs(self) -> Request:
        """The least that its next workers must have room for."""
        request = self.request
        least = min(request.max_tokens, max(request.min_tokens, 1 + max(self.transcript.lengths())))
        return structs.replace(request, max_tokens=least) if self.elastic else request


class RequestTracker:
    """Events go in, and what to send or deliver comes out of `take_actions`."""

    def __init__(self, proxy_id: str, router: Router, policy: Policy) -> None:
        self.actions: list[Send | Deliver | Fail] = []
        self.counts = Counter[str]()
        self._proxy_id, self._router, self._policy = proxy_id, router, policy
        self._entries: dict[str, _Entry] = {}
        self._attempts: dict[str, _Attempt] = {}
        self._unsent = set[_Attempt]()
        self._ticked_at = 0.0
        self._fell_silent_at = -math.inf  # the last tick before the proxy's latest long pause

    def take_actions(self) -> list[Send | Deliver | Fail]:
        """Call until there are none. Every attempt then counts as having reached its workers."""
        actions, self.actions = self.actions, []
        if not actions:
            self._unsent.clear()
        return actions

    def open(self, request: Request, route: Route, elastic: bool = False) -> None:
        entry = self._entries[request.id] = _Entry(request, Transcript(request), elastic)
        self._start(entry, route)

    def close(self, request: str) -> None:
        """The one way out. Whoever may still hold the request is told to let go."""
        if entry := self._entries.pop(request, None):
            self._abandon(entry)

    def give_up(self, request: str, error: ApiError) -> None:
        self.actions.append(Fail(request, error))
        self.close(request)

    def order(self, worker: Worker, order: Order) -> None:
        worker.orders += 1
        self.actions.append(Send(worker, order))

    def report(self, worker: Worker, report: Report, now: float) -> None:
        for output in report.outputs:
            if attempt := self._attempts.get(output.request):
                try:
                    self._output(attempt, worker, output)
                except OutOfPlace as error:
                    self._fail_over(attempt, f"{worker.id}: {error}", now, Fault.SUSPECT, [worker])
        for failure in report.failures:
            if (attempt := self._attempts.get(failure.request)) and worker in attempt.holders:
                self._failure(attempt, worker, failure, now)
        for migrated in report.migrated:
            if attempt := self._attempts.get(migrated.request):
                if move := self._attempts.get(migrated.attempt):
                    self._take_over(move)
                else:  # it got away just as we called the move off
                    self._fail_over(attempt, "its move was called off too late", now, Fault.UNRELATED)

    def lose(self, worker: Worker, why: str, now: float, fault: Fault) -> None:
        for attempt in list(self._attempts.values()):
            if worker in attempt.holders and attempt.request.id in self._attempts:
                if attempt is attempt.entry.move:
                    self._call_off(attempt.entry, now)
                elif worker.draining or self._never_reached(attempt, worker):
                    self._fail_over(attempt, f"{worker.id} {why}", now, Fault.UNRELATED)
                else:
                    self._fail_over(attempt, f"{worker.id} {why}", now, fault)

    def discount(self, paused_s: float, now: float) -> None:
        """Leave a pause of the proxy out of the time that requests have waited for a path."""
        for entry in self._entries.values():
            entry.failed_at = min(entry.failed_at + paused_s, now)

    def tick(self, now: float) -> None:
        if self._is_silent(now):
            self._fell_silent_at = self._ticked_at
        self._ticked_at = now
        for entry in list(self._entries.values()):
            attempt = entry.attempt
            if attempt is None:
                self._retry(entry, now)
            elif attempt.decode.draining and attempt.arrived and not entry.move:
                self._move(entry, attempt, now)

    # Attempts.

    def _start(self, entry: _Entry, route: Route) -> None:
        request, resume = entry.transcript.resume()
        request = self._renamed(entry, request, route)
        prefill = route.prefill
        decode = route.decode if request.max_tokens > 1 else prefill  # one token needs no KV moved
        entry.attempt = self._begin(request, entry, decode, prefill, list(dict.fromkeys((prefill, decode))))
        prefill.ours.prompt_tokens += len(request.prompt)
        self.counts["local_prefills"] += prefill.info.role == "decode"
        self.order(prefill, Submit(request, None if decode is prefill else decode.id, resume))
        if decode is not prefill:
            self.order(decode, Reserve(request, prefill.id))

    def _renamed(self, entry: _Entry, request: Request, route: Route) -> Request:
        entry.minted += 1
        name = attempt_name(self._proxy_id, entry.request.id, entry.minted)
        room = max(1, route.room(len(request.prompt), request.num_seqs))  # a scored prompt may leave none
        return structs.replace(request, id=name, max_tokens=min(request.max_tokens, room))

    def _begin(
        self, request: Request, entry: _Entry, decode: Worker, prefill: Worker | None, holders: list[Worker]
    ) -> _Attempt:
        blocks = decode.blocks_for(len(request.prompt) + sum(entry.transcript.lengths()), request.num_seqs)
        attempt = _Attempt(request, entry, decode, holders, prefill, blocks, self._ticked_at)
        self._attempts[request.id] = attempt
        self._unsent.add(attempt)
        decode.ours.sequences += request.num_seqs
        decode.ours.blocks += blocks
        for worker in holders:
            worker.attempts += 1
        return attempt

    def _output(self, attempt: _Attempt, worker: Worker, output: Output) -> None:
        entry = attempt.entry
        if not attempt.arrived:
            self._prompt_done(attempt)
            if worker is attempt.decode:
                if attempt is entry.move:
                    self._take_over(attempt)
                attempt.arrived = True
                self._keep(attempt, [worker])  # the sender's fate no longer matters to it
        for fresh in entry.transcript.add(output):
            self.actions.append(Deliver(entry.request.id, fresh))
            if fresh.tokens:
                attempt.gave_tokens = True
                entry.interruptions = 0
        if output.last:
            if worker is attempt.decode:
                self._keep(attempt, [])
            self.close(entry.request.id)

    def _prompt_done(self, attempt: _Attempt) -> None:
        if attempt.prefill:
            attempt.prefill.ours.prompt_tokens -= len(attempt.request.prompt)
            attempt.prefill = None

    def _keep(self, attempt: _Attempt, holders: list[Worker]) -> None:
        for worker in attempt.holders:
            worker.attempts -= worker not in holders
        attempt.holders = holders

    def _end(self, attempt: _Attempt) -> None:
        del self._attempts[attempt.request.id]
        self._prompt_done(attempt)
        attempt.decode.ours.sequences -= attempt.request.num_seqs
        attempt.decode.ours.blocks -= attempt.blocks
        for worker in attempt.holders:
            self.order(worker, Cancel(attempt.request.id))
        self._keep(attempt, [])

    def _abandon(self, entry: _Entry) -> None:
        for attempt in filter(None, (entry.attempt, entry.move)):
            self._end(attempt)
        entry.attempt = entry.move = None

    # Failover.

    def _failure(self, attempt: _Attempt, worker: Worker, failure: Failure, now: float) -> None:
        if attempt is attempt.entry.move:
            self._call_off(attempt.entry, now)
        elif failure.refused:
            self.give_up(attempt.entry.request.id, ApiError(400, failure.reason))
        elif failure.unrelated:
            self._fail_over(attempt, f"{worker.id}: {failure.reason}", now, Fault.UNRELATED)
        else:
            self._fail_over(attempt, f"{worker.id}: {failure.reason}", now, Fault.SUSPECT, attempt.holders)

    def _never_reached(self, attempt: _Attempt, worker: Worker) -> bool:
        """Whether a worker that is lost was already dead or frozen when the attempt began."""
        return attempt in self._unsent or attempt.began_after - worker.heard_at > QUIET_S

    def _is_silent(self, now: float) -> bool:
        """Each tick sends the workers a roster. Without one for the heartbeat timeout, they give up on us."""
        return now - self._ticked_at > self._policy.heartbeat_timeout_s - HEARTBEAT_INTERVAL_S

    def _costs_an_attempt(self, attempt: _Attempt, fault: Fault, now: float) -> bool:
        # An attempt that was open during our own long pause is lost to it, whatever we hear first. That may
        # be a failed transfer, because the worker at its other end has dropped the request.
        if self._is_silent(now) or attempt.began_after <= self._fell_silent_at:
            return False
        return fault is Fault.SUSPECT or (fault is Fault.LOST_MESSAGES and not attempt.gave_tokens)

    def _fail_over(
        self, attempt: _Attempt, cause: str, now: float, fault: Fault, suspects: list[Worker] | None = None
    ) -> None:
        entry = attempt.entry
        if self._costs_an_attempt(attempt, fault, now):
            entry.failures += 1
        elif attempt not in self._unsent:
            entry.interruptions += 1
        self._abandon(entry)
        entry.cause, entry.failed_at, entry.suspects = cause, now, suspects or []
        if entry.failures >= self._policy.max_attempts:  # it may be the request that kills its workers
            message = f"the request failed {entry.failures} times; the last cause: {cause}"
            return self.give_up(entry.request.id, ApiError(500, message, code="attempts_exhausted"))
        if entry.interruptions >= MAX_INTERRUPTIONS:
            message = (
                f"the request was interrupted {entry.interruptions} times in a row; the last cause: {cause}"
            )
            return self.give_up(entry.request.id, ApiError(503, message, code="worker_lost"))
        log.warning("failing over: %r", cause, extra={"fields": {"request": entry.request.id}})
        self.counts["failovers"] += 1
        self._retry(entry, now)

    def _retry(self, entry: _Entry, now: float) -> None:
        try:
            route = self._router.choose(entry.needs(), now, entry.suspects)
        except ApiError as error:  # a 400 too: the worker that it did fit may be starting again
            if now - entry.failed_at >= self._policy.failover_timeout_s:
                message = f"{entry.cause}, and nothing could take over: {error.message}"
                self.give_up(entry.request.id, ApiError(503, message, code="worker_lost"))
            return
        must_pause = entry.interruptions > 1 or {route.prefill, route.decode} & {*entry.suspects}
        if now - entry.failed_at >= PAUSE_S or not must_pause:
            self._start(entry, route)

    # Moves. The request stays the source's until the target speaks, or the source says that it has left.

    def _move(self, entry: _Entry, attempt: _Attempt, now: float) -> None:
        source, delivered = attempt.decode, entry.transcript.lengths()
        target = self._router.refuge(source, entry.needs(), len(entry.request.prompt) + sum(delivered))
        if target and now - entry.failed_at >= PAUSE_S:
            request = self._renamed(entry, attempt.request, Route(target, target))
            entry.move = self._begin(request, entry, target, None, [source, target])
            self.order(target, Reserve(request, source.id, migrating=True))
            self.order(
                source, Migrate(attempt.request.id, request.id, target.id, delivered, request.max_tokens)
            )

    def _take_over(self, move: _Attempt) -> None:
        entry = move.entry
        assert entry.attempt
        self._end(entry.attempt)
        self._keep(move, [move.decode])
        entry.attempt, entry.move = move, None
        self.counts["moves"] += 1

    def _call_off(self, entry: _Entry, now: float) -> None:
        assert entry.move
        self._end(entry.move)
        entry.move, entry.failed_at = None, now
