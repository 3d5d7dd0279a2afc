"""Follows each request from its first placement to its last token.

An attempt is one run of a request on its workers. Each attempt has an id of its own, and a message that
names an attempt that has ended is dropped. So a late message can never disturb a later attempt.

A request can continue on another worker in three ways:

- Handoff. The prefill worker sends the prompt's KV to the decode worker, within one attempt.
- Migration. A draining worker sends a running request and its KV to a migration target, as a second
  attempt. The first attempt runs on until the second takes over, so a failed migration loses nothing.
- Failover. The attempt is lost, and its KV with it. A new attempt computes the prompt and the delivered
  tokens again, and goes on from there.

    From        To          When
    (new)       STARTING    the request is opened
    STARTING    DECODING    the worker that decodes it sends its first output; this completes a handoff
    DECODING    MIGRATING   that worker is draining, and a peer has room
    MIGRATING   STARTING    the source reports that the request has left, or the target sends an output
    MIGRATING   DECODING    the migration fails
    any other   WAITING     the attempt fails, or one of its workers is lost; this begins a failover
    WAITING     STARTING    the router finds a placement, which is usually at once

In any state, the request ends with its last output, with an error, or when its client leaves.
"""

import logging
import math
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec import structs

from p2pkv.protocol.control import (
    HEARTBEAT_INTERVAL_S,
    Cancel,
    Migrate,
    Report,
    Reserve,
    Submit,
    attempt_name,
)
from p2pkv.protocol.requests import Failure, Migrated, Output, Request
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.core.outbox import Outbox
from p2pkv_proxy.core.policy import Policy
from p2pkv_proxy.core.routing import QUIET_S, Placement, Router
from p2pkv_proxy.core.transcript import OutputOutOfPlace, Transcript
from p2pkv_proxy.core.worker import Worker

log = logging.getLogger(__name__)

# Workers that have just failed a request get it again only after this long. By then a dead one is noticed.
RETRY_DELAY_S = 0.5
# A request is given up after this many interruptions with no new token between them.
MAX_INTERRUPTIONS = 20


class State(Enum):
    STARTING = auto()  # it has an attempt, but the worker that will decode it has sent no output yet
    DECODING = auto()  # one worker has it, and no other worker matters
    MIGRATING = auto()  # it has a second attempt, on a migration target
    WAITING = auto()  # it has no attempt, and waits for a placement


class Fault(Enum):
    """Whether the request itself may have caused the loss of its attempt.

    If so, the failover is a failure, which counts towards `--max-attempts`. Otherwise it is an interruption.
    """

    # A worker died, froze, or failed the request. A failed transfer counts too, because the proxy may hear
    # of it before it hears that the request has crashed the worker at the other end.
    SUSPECT = auto()
    # A message was lost. The network is the usual cause, but a message that cannot be decoded looks the
    # same. That one would be lost in every attempt, so only an attempt that gave no token is suspect.
    LOST_MESSAGES = auto()
    # A worker gave up on a silent proxy, a drain ran out of time, or two messages crossed.
    UNRELATED = auto()


@dataclass(slots=True, eq=False)
class _Attempt:
    tracked: "_TrackedRequest"
    request: Request  # as the workers get it, with the attempt's id
    workers: list[Worker]  # those that may still hold a part of it, and so must be told if it ends
    prefill: Worker | None  # None once the prompt is computed, and for a migration
    decode: Worker
    num_blocks: int  # that it adds to the decode worker's load
    tick_before_start: float  # the time of the proxy's last tick before the attempt began
    is_decoding: bool = False  # whether the decode worker has sent an output
    gave_tokens: bool = False


@dataclass(slots=True, eq=False)
class _TrackedRequest:
    request: Request
    transcript: Transcript
    may_shorten: bool  # the client gave no `max_tokens`, so the output may end where a smaller pool does
    attempt: _Attempt | None = None
    migration: _Attempt | None = None  # replaces `attempt` once the migration target has the request
    num_attempts: int = 0
    num_failures: int = 0
    num_interruptions: int = 0  # since its last token
    failed_at: float = -math.inf  # when its last attempt or migration failed
    last_cause: str = ""
    suspects: list[Worker] = field(default_factory=list)  # the workers that failed its last attempt

    @property
    def state(self) -> State:
        if self.attempt is None:
            return State.WAITING
        if self.migration:
            return State.MIGRATING
        return State.DECODING if self.attempt.is_decoding else State.STARTING

    def num_tokens(self) -> int:
        """Its prompt, and the delivered tokens of all its choices."""
        return len(self.request.prompt) + sum(self.transcript.lengths())

    def shortest_request(self) -> Request:
        """The request with the least `max_tokens` that its next workers must have room for."""
        request = self.request
        if not self.may_shorten:
            return request
        one_more_token = max(self.transcript.lengths()) + 1
        max_tokens = min(request.max_tokens, max(request.min_tokens, one_more_token))
        return structs.replace(request, max_tokens=max_tokens)


class RequestTracker:
    """Owns the open requests and their attempts. Only the event loop calls it.

    Every attempt ends in `_end_attempt`, which takes back the load that it added to its workers, and
    cancels it wherever it may still be. Orders, outputs and errors go to the outbox.
    """

    def __init__(self, proxy_id: str, router: Router, policy: Policy, outbox: Outbox) -> None:
        self.counts = Counter[str]()  # by the name of the metric
        self._proxy_id = proxy_id
        self._router = router
        self._policy = policy
        self._outbox = outbox
        self._requests: dict[str, _TrackedRequest] = {}
        self._attempts: dict[str, _Attempt] = {}
        self._unsent_attempts = set[_Attempt]()  # their orders may still be in the outbox
        self._last_tick = 0.0
        self._tick_before_long_pause = -math.inf  # the last tick before the proxy's latest long pause

    @property
    def is_idle(self) -> bool:
        return not self._requests and not self._attempts

    # Calls for a client.

    def open(self, request: Request, placement: Placement, may_shorten: bool = False) -> None:
        tracked = _TrackedRequest(request, Transcript(request), may_shorten)
        self._requests[request.id] = tracked
        self._submit(tracked, placement)

    def close(self, request_id: str) -> None:
        """Forget a request, and cancel it on its workers. Every request ends here."""
        if tracked := self._requests.pop(request_id, None):
            self._end_all_attempts(tracked)

    def give_up(self, request_id: str, error: ApiError) -> None:
        self._outbox.fail(request_id, error)
        self.close(request_id)

    # Events from the control plane.

    def on_report(self, worker: Worker, report: Report, now: float) -> None:
        for output in report.outputs:
            if attempt := self._attempts.get(output.request_id):
                try:
                    self._on_output(attempt, worker, output)
                except OutputOutOfPlace as error:
                    self._fail_over(attempt, f"{worker.id}: {error}", now, Fault.SUSPECT, [worker])
        for failure in report.failures:
            self._on_failure(worker, failure, now)
        for migrated in report.migrated:
            self._on_migrated(migrated, now)

    def on_worker_lost(self, worker: Worker, reason: str, now: float, fault: Fault) -> None:
        for attempt in list(self._attempts.values()):
            # An attempt that an earlier turn of this loop has ended has no workers left.
            if worker not in attempt.workers:
                continue
            if attempt is attempt.tracked.migration:
                self._cancel_migration(attempt, now)
            elif worker.is_draining or self._was_lost_before(worker, attempt):
                self._fail_over(attempt, f"{worker.id} {reason}", now, Fault.UNRELATED)
            else:
                self._fail_over(attempt, f"{worker.id} {reason}", now, fault)

    def on_all_orders_sent(self) -> None:
        self._unsent_attempts.clear()

    def tick(self, now: float) -> None:
        if self._is_in_long_pause(now):
            self._tick_before_long_pause = self._last_tick
        self._last_tick = now
        for tracked in list(self._requests.values()):
            attempt = tracked.attempt
            if attempt is None:  # it is WAITING
                self._try_to_resubmit(tracked, now)
            elif attempt.decode.is_draining and tracked.state is State.DECODING:
                self._try_to_migrate(attempt, now)

    def discount_pause(self, paused_s: float, now: float) -> None:
        """Leave a pause of the proxy out of the time that requests have waited for a placement."""
        for tracked in self._requests.values():
            tracked.failed_at = min(tracked.failed_at + paused_s, now)

    def _on_output(self, attempt: _Attempt, worker: Worker, output: Output) -> None:
        tracked = attempt.tracked
        if not attempt.is_decoding:
            self._finish_prefill(attempt)
            if worker is attempt.decode:
                self._start_decoding(attempt)
        for new_output in tracked.transcript.add(output):
            self._outbox.deliver(tracked.request.id, new_output)
            if new_output.tokens:
                attempt.gave_tokens = True
                tracked.num_interruptions = 0
        if output.last:
            if worker is attempt.decode:
                self._keep_only(attempt, [])  # the worker has freed the request, and needs no `Cancel`
            self.close(tracked.request.id)

    def _on_failure(self, worker: Worker, failure: Failure, now: float) -> None:
        attempt = self._attempts.get(failure.request_id)
        if attempt is None or worker not in attempt.workers:
            return
        cause = f"{worker.id}: {failure.reason}"
        if attempt is attempt.tracked.migration:
            self._cancel_migration(attempt, now)
        elif failure.refused:
            self.give_up(attempt.tracked.request.id, ApiError(400, failure.reason))
        elif failure.unrelated:
            self._fail_over(attempt, cause, now, Fault.UNRELATED)
        else:
            self._fail_over(attempt, cause, now, Fault.SUSPECT, suspects=attempt.workers)

    # Handoff: from the prefill worker to the decode worker.

    def _submit(self, tracked: _TrackedRequest, placement: Placement) -> None:
        """Begin the first attempt, or the one that follows a failover."""
        assert tracked.state is State.WAITING
        self._router.record(placement)
        request, resumed_choices = tracked.transcript.resume()
        request = self._request_for_new_attempt(tracked, request, placement)
        prefill = placement.prefill
        decode = placement.decode
        if request.max_tokens == 1:  # the prefill worker samples the only token
            decode = prefill
        if prefill.info.role == "decode":
            self.counts["local_prefills"] += 1

        if decode is prefill:
            tracked.attempt = self._begin_attempt(tracked, request, [prefill], prefill, decode)
            self._outbox.send_order(prefill, Submit(request, None, resumed_choices))
        else:
            tracked.attempt = self._begin_attempt(tracked, request, [prefill, decode], prefill, decode)
            self._outbox.send_order(prefill, Submit(request, decode.id, resumed_choices))
            self._outbox.send_order(decode, Reserve(request, prefill.id))

    def _finish_prefill(self, attempt: _Attempt) -> None:
        if attempt.prefill:
            attempt.prefill.remove_prompt(len(attempt.request.prompt))
            attempt.prefill = None

    def _start_decoding(self, attempt: _Attempt) -> None:
        """The decode worker has the KV. From now on, losing the worker that sent it does no harm."""
        if attempt is attempt.tracked.migration:
            self._complete_migration(attempt)
        attempt.is_decoding = True
        self._keep_only(attempt, [attempt.decode])

    # Migration: from a draining worker to a peer. The proxy follows the source worker until the target sends
    # its first output, or the source reports that the request has left.

    def _try_to_migrate(self, attempt: _Attempt, now: float) -> None:
        tracked = attempt.tracked
        if now - tracked.failed_at < RETRY_DELAY_S:
            return
        source = attempt.decode
        target = self._router.choose_migration_target(
            source, tracked.shortest_request(), tracked.num_tokens()
        )
        if target is None:
            return
        request = self._request_for_new_attempt(tracked, attempt.request, Placement(target, target))
        tracked.migration = self._begin_attempt(tracked, request, [source, target], None, target)
        migrate = Migrate(
            request_id=attempt.request.id,
            target_request_id=request.id,
            target=target.id,
            delivered=tracked.transcript.lengths(),
            max_tokens=request.max_tokens,
        )
        self._outbox.send_order(target, Reserve(request, source.id, migrating=True))
        self._outbox.send_order(source, migrate)

    def _on_migrated(self, migrated: Migrated, now: float) -> None:
        attempt = self._attempts.get(migrated.request_id)
        if attempt is None:
            return
        if migration := self._attempts.get(migrated.target_request_id):
            self._complete_migration(migration)
        else:
            # The request left the source just as we cancelled it on the target, so neither has it now.
            self._fail_over(attempt, "its migration was cancelled too late", now, Fault.UNRELATED)

    def _complete_migration(self, migration: _Attempt) -> None:
        tracked = migration.tracked
        assert tracked.attempt
        self._end_attempt(tracked.attempt)
        self._keep_only(migration, [migration.decode])
        tracked.attempt = migration
        tracked.migration = None
        self.counts["moves"] += 1

    def _cancel_migration(self, migration: _Attempt, now: float) -> None:
        """The request runs on where it is, and a later tick tries again."""
        self._end_attempt(migration)
        migration.tracked.migration = None
        migration.tracked.failed_at = now

    # Failover: from a lost attempt to a new one.

    def _fail_over(
        self, attempt: _Attempt, cause: str, now: float, fault: Fault, suspects: list[Worker] | None = None
    ) -> None:
        tracked = attempt.tracked
        if self._counts_as_failure(attempt, fault, now):
            tracked.num_failures += 1
        elif attempt not in self._unsent_attempts:
            tracked.num_interruptions += 1
        self._end_all_attempts(tracked)
        tracked.failed_at = now
        tracked.last_cause = cause
        tracked.suspects = suspects or []

        request_id = tracked.request.id
        if tracked.num_failures >= self._policy.max_attempts:  # this request may be what kills its workers
            message = f"the request failed {tracked.num_failures} times; the last cause: {cause}"
            self.give_up(request_id, ApiError(500, message, code="attempts_exhausted"))
        elif tracked.num_interruptions >= MAX_INTERRUPTIONS:
            count = tracked.num_interruptions
            message = f"the request was interrupted {count} times in a row; the last cause: {cause}"
            self.give_up(request_id, ApiError(503, message, code="worker_lost"))
        else:
            log.warning("failing over: %r", cause, extra={"fields": {"request": request_id}})
            self.counts["failovers"] += 1
            self._try_to_resubmit(tracked, now)

    def _try_to_resubmit(self, tracked: _TrackedRequest, now: float) -> None:
        """If the request cannot go anywhere yet, the next tick tries again."""
        waited_s = now - tracked.failed_at
        try:
            placement = self._router.choose(tracked.shortest_request(), now, tracked.suspects)
        except ApiError as error:
            # Even a 400 is worth waiting out, because the only worker that could hold it may be restarting.
            if waited_s >= self._policy.failover_timeout_s:
                message = f"{tracked.last_cause}, and nothing could take over: {error.message}"
                self.give_up(tracked.request.id, ApiError(503, message, code="worker_lost"))
            return
        uses_a_suspect = placement.prefill in tracked.suspects or placement.decode in tracked.suspects
        needs_delay = uses_a_suspect or tracked.num_interruptions > 1
        if waited_s >= RETRY_DELAY_S or not needs_delay:
            self._submit(tracked, placement)

    def _counts_as_failure(self, attempt: _Attempt, fault: Fault, now: float) -> bool:
        # If the proxy was paused for long, its workers have dropped every open attempt. That is no request's
        # fault, even if we first hear of it as a failed transfer.
        if self._is_in_long_pause(now) or attempt.tick_before_start <= self._tick_before_long_pause:
            return False
        if fault is Fault.LOST_MESSAGES:
            return not attempt.gave_tokens
        return fault is Fault.SUSPECT

    def _is_in_long_pause(self, now: float) -> bool:
        """Whether the proxy has sent no peer list for so long that its workers give up on it."""
        return now - self._last_tick > self._policy.heartbeat_timeout_s - HEARTBEAT_INTERVAL_S

    def _was_lost_before(self, worker: Worker, attempt: _Attempt) -> bool:
        """Whether a lost worker was already dead or frozen when the attempt began."""
        return attempt in self._unsent_attempts or attempt.tick_before_start - worker.heard_at > QUIET_S

    # The bookkeeping of attempts, which all three share.

    def _request_for_new_attempt(
        self, tracked: _TrackedRequest, request: Request, placement: Placement
    ) -> Request:
        """Give the request a new attempt's id, and no more `max_tokens` than the placement has room for."""
        tracked.num_attempts += 1
        attempt_id = attempt_name(self._proxy_id, tracked.request.id, tracked.num_attempts)
        room = max(1, placement.max_output_tokens(request))  # a prompt that is only scored may leave none
        return structs.replace(request, id=attempt_id, max_tokens=min(request.max_tokens, room))

    def _begin_attempt(
        self,
        tracked: _TrackedRequest,
        request: Request,
        workers: list[Worker],
        prefill: Worker | None,
        decode: Worker,
    ) -> _Attempt:
        num_blocks = decode.num_blocks_for(tracked.num_tokens(), request.num_seqs)
        attempt = _Attempt(tracked, request, workers, prefill, decode, num_blocks, self._last_tick)
        self._attempts[request.id] = attempt
        self._unsent_attempts.add(attempt)
        if prefill:
            prefill.add_prompt(len(request.prompt))
        decode.add_sequences(request.num_seqs, num_blocks)
        for worker in workers:
            worker.join_attempt()
        return attempt

    def _keep_only(self, attempt: _Attempt, workers: list[Worker]) -> None:
        """Note that the attempt's other workers no longer take part in it."""
        for worker in attempt.workers:
            if worker not in workers:
                worker.leave_attempt()
        attempt.workers = workers

    def _end_attempt(self, attempt: _Attempt) -> None:
        del self._attempts[attempt.request.id]
        self._finish_prefill(attempt)
        attempt.decode.remove_sequences(attempt.request.num_seqs, attempt.num_blocks)
        for worker in attempt.workers:
            self._outbox.send_order(worker, Cancel(attempt.request.id))
        self._keep_only(attempt, [])

    def _end_all_attempts(self, tracked: _TrackedRequest) -> None:
        if tracked.attempt:
            self._end_attempt(tracked.attempt)
            tracked.attempt = None
        if tracked.migration:
            self._end_attempt(tracked.migration)
            tracked.migration = None
