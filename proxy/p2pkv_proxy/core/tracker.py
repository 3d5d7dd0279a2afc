"""Follows each request from its first placement to its last token.

An attempt is one run of a request on its workers. Each attempt has an id of its own, and a message that
names an attempt that has ended is dropped. So a late message can never disturb a later attempt.

A request can continue on another worker in three ways:

- Handoff. The prefill worker sends the prompt's KV to the decode worker, within one attempt.
- Migration. A draining worker sends a running request and its KV to a migration target, as a second
  attempt. The first attempt runs on until the second takes over, so a failed migration loses nothing.
- Failover. The attempt is lost. A new attempt rebuilds the KV of the prompt and the delivered tokens, from
  the fleet's caches as far as they hold it, and goes on from there.

    From        To          When
    (new)       STARTING    the request is opened
    STARTING    DECODING    the worker that decodes it sends its first output; this completes a handoff
    DECODING    MIGRATING   that worker is draining or is back to prefill alone, and a peer has room
    MIGRATING   STARTING    the source reports that the request has left, or the target sends an output
    MIGRATING   DECODING    the migration fails
    any other   WAITING     the attempt fails, or one of its workers is lost; this begins a failover
    WAITING     STARTING    the router finds a placement, which is usually at once

In any state, the request ends with its last output, with an error, or when its client leaves.
"""

import logging
import math
from collections import Counter

from msgspec import structs

from p2pkv.protocol.control import (
    HEARTBEAT_INTERVAL_S,
    Cancel,
    Migrate,
    Report,
    Reserve,
    Submit,
    attempt_fields,
    attempt_name,
)
from p2pkv.protocol.prefixes import Reuse
from p2pkv.protocol.requests import Failure, Migrated, Output, Request
from p2pkv_proxy.core.attempts import Attempt, Fault, State, TrackedRequest
from p2pkv_proxy.core.cache_control import CacheControl
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.core.outbox import Outbox
from p2pkv_proxy.core.placement import Placement
from p2pkv_proxy.core.policy import Policy
from p2pkv_proxy.core.routing import Router
from p2pkv_proxy.core.transcript import OutputOutOfPlace, Transcript
from p2pkv_proxy.core.worker import QUIET_S, Worker

log = logging.getLogger(__name__)

# Workers that have just failed a request get it again only after this long. By then a dead one is noticed.
RETRY_DELAY_S = 0.5
# A request is given up after this many interruptions with no new token between them.
MAX_INTERRUPTIONS = 20


class RequestTracker:
    """Owns the open requests and their attempts. Only the event loop calls it.

    Every attempt ends in `_end_attempt`, which takes back the load that it added to its workers, and
    cancels it wherever it may still be. Orders, outputs and errors go to the outbox.
    """

    def __init__(
        self, proxy_id: str, router: Router, caches: CacheControl, policy: Policy, outbox: Outbox
    ) -> None:
        self.counts = Counter[str]()  # by the name of the metric
        self._proxy_id = proxy_id
        self._router = router
        self._caches = caches
        self._policy = policy
        self._outbox = outbox
        self._requests: dict[str, TrackedRequest] = {}
        self._attempts: dict[str, Attempt] = {}
        self._unsent_attempts = set[Attempt]()  # their orders may still be in the outbox
        self._last_tick = 0.0
        self._tick_before_long_pause = -math.inf  # the last tick before the proxy's latest long pause

    @property
    def is_idle(self) -> bool:
        return not self._requests and not self._attempts

    # Calls for a client.

    def open(self, request: Request, placement: Placement, may_shorten: bool = False) -> None:
        tracked = TrackedRequest(request, Transcript(request), placement.prefix, may_shorten)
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
            elif tracked.state is State.DECODING and self._router.sheds_streams(attempt.decode):
                self._try_to_migrate(attempt, now)

    def discount_pause(self, paused_s: float, now: float) -> None:
        """Leave a pause of the proxy out of the time that requests have waited for a placement."""
        for tracked in self._requests.values():
            tracked.failed_at = min(tracked.failed_at + paused_s, now)

    def _on_output(self, attempt: Attempt, worker: Worker, output: Output) -> None:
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
        if failure.tainted:
            self._on_taint(worker, failure, now)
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

    def _on_taint(self, worker: Worker, failure: Failure, now: float) -> None:
        """The other worker may have reported the same failure first, so its attempt may have ended."""
        tracked = self._requests.get(str(attempt_fields(failure.request_id)["request"]))
        if tracked is None or tracked.prefix.is_tainted or failure.request_id not in tracked.attempt_ids:
            return
        tracked.prefix.is_tainted = True
        tracked.update_prefix()
        self._caches.drop_prefix(tracked.prefix)
        if tracked.attempt and tracked.began_after(tracked.attempt, failure.request_id):
            # The retry has already begun, and it may be reusing the damaged KV.
            self._fail_over(tracked.attempt, f"{worker.id}: {failure.reason}", now, Fault.UNRELATED)

    # Handoff: from the prefill worker to the decode worker.

    def _submit(self, tracked: TrackedRequest, placement: Placement) -> None:
        """Begin the first attempt, or the one that follows a failover."""
        assert tracked.state is State.WAITING
        request, resumed_choices = tracked.transcript.resume()
        request = self._request_for_new_attempt(tracked, request, placement.max_output_tokens(request))
        prefill = placement.prefill
        decode = placement.decode
        if request.max_tokens == 1:  # the prefill worker samples the only token
            decode = prefill

        hands_off = decode is not prefill
        prefill_reuse, decode_reuse = self._router.record(placement, hands_off)
        workers = [prefill, decode] if hands_off else [prefill]
        num_reused_tokens = prefill_reuse.num_expected_tokens
        tracked.attempt = self._begin_attempt(
            tracked, request, workers, prefill, decode_reuse, num_reused_tokens
        )
        if hands_off:
            self._outbox.send_order(prefill, Submit(request, decode.id, resumed_choices, prefill_reuse))
            self._outbox.send_order(decode, Reserve(request, prefill.id, reuse=decode_reuse))
        else:
            self._outbox.send_order(prefill, Submit(request, None, resumed_choices, prefill_reuse))

    def _finish_prefill(self, attempt: Attempt) -> None:
        if attempt.prefill:
            attempt.prefill.remove_prompt(len(attempt.request.prompt), attempt.num_reused_tokens)
            attempt.prefill = None

    def _start_decoding(self, attempt: Attempt) -> None:
        """The decode worker has the KV. From now on, losing the worker that sent it does no harm."""
        if attempt is attempt.tracked.migration:
            self._complete_migration(attempt)
        attempt.is_decoding = True
        self._keep_only(attempt, [attempt.decode])

    # Migration: from a draining worker to a peer. The proxy follows the source worker until the target sends
    # its first output, or the source reports that the request has left.

    def _try_to_migrate(self, attempt: Attempt, now: float) -> None:
        tracked = attempt.tracked
        if now - tracked.failed_at < RETRY_DELAY_S:
            return
        source = attempt.decode
        target = self._router.choose_migration_target(
            source, tracked.shortest_request(), tracked.num_tokens()
        )
        if target is None:
            return
        room = target.capacity.max_output_tokens(attempt.request)
        request = self._request_for_new_attempt(tracked, attempt.request, room)
        reuse = self._router.reuse_for_migration(tracked.prefix, attempt.decode_reuse)
        tracked.migration = self._begin_attempt(tracked, request, [source, target], None, reuse)
        migrate = Migrate(
            request_id=attempt.request.id,
            target_request_id=request.id,
            target=target.id,
            delivered=tracked.transcript.lengths(),
            max_tokens=request.max_tokens,
        )
        self._outbox.send_order(target, Reserve(request, source.id, migrating=True, reuse=reuse))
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

    def _complete_migration(self, migration: Attempt) -> None:
        tracked = migration.tracked
        assert tracked.attempt
        self._end_attempt(tracked.attempt)
        self._keep_only(migration, [migration.decode])
        tracked.attempt = migration
        tracked.migration = None
        self.counts["moves"] += 1

    def _cancel_migration(self, migration: Attempt, now: float) -> None:
        """The request runs on where it is, and a later tick tries again."""
        self._end_attempt(migration)
        migration.tracked.migration = None
        migration.tracked.failed_at = now

    # Failover: from a lost attempt to a new one.

    def _fail_over(
        self, attempt: Attempt, cause: str, now: float, fault: Fault, suspects: list[Worker] | None = None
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
        tracked.update_prefix()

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

    def _try_to_resubmit(self, tracked: TrackedRequest, now: float) -> None:
        """If the request cannot go anywhere yet, the next tick tries again."""
        waited_s = now - tracked.failed_at
        try:
            placement = self._router.choose(tracked.shortest_request(), now, tracked.suspects, tracked.prefix)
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

    def _counts_as_failure(self, attempt: Attempt, fault: Fault, now: float) -> bool:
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

    def _was_lost_before(self, worker: Worker, attempt: Attempt) -> bool:
        """Whether a lost worker was already dead or frozen when the attempt began."""
        return attempt in self._unsent_attempts or attempt.tick_before_start - worker.heard_at > QUIET_S

    # The bookkeeping of attempts, which all three share.

    def _request_for_new_attempt(self, tracked: TrackedRequest, request: Request, room: int) -> Request:
        """Give the request a new attempt's id, and no more `max_tokens` than its workers have room for."""
        attempt_id = attempt_name(self._proxy_id, tracked.request.id, len(tracked.attempt_ids) + 1)
        tracked.attempt_ids.append(attempt_id)
        room = max(1, room)  # a prompt that is only scored may leave none
        return structs.replace(request, id=attempt_id, max_tokens=min(request.max_tokens, room))

    def _begin_attempt(
        self,
        tracked: TrackedRequest,
        request: Request,
        workers: list[Worker],
        prefill: Worker | None,
        decode_reuse: Reuse,
        num_reused_tokens: int = 0,
    ) -> Attempt:
        """The last of the workers will decode the request."""
        decode = workers[-1]
        num_blocks = decode.num_blocks_for(tracked.num_tokens(), request.num_seqs)
        attempt = Attempt(
            tracked=tracked,
            request=request,
            workers=workers,
            prefill=prefill,
            decode=decode,
            decode_reuse=decode_reuse,
            num_reused_tokens=num_reused_tokens,
            num_blocks=num_blocks,
            tick_before_start=self._last_tick,
        )
        self._attempts[request.id] = attempt
        self._unsent_attempts.add(attempt)
        if prefill:
            prefill.add_prompt(len(request.prompt), num_reused_tokens)
        decode.add_sequences(request.num_seqs, num_blocks)
        for worker in workers:
            worker.join_attempt()
        return attempt

    def _keep_only(self, attempt: Attempt, workers: list[Worker]) -> None:
        """Note that the attempt's other workers no longer take part in it."""
        for worker in attempt.workers:
            if worker not in workers:
                worker.leave_attempt()
        attempt.workers = workers

    def _end_attempt(self, attempt: Attempt) -> None:
        del self._attempts[attempt.request.id]
        self._finish_prefill(attempt)
        attempt.decode.remove_sequences(attempt.request.num_seqs, attempt.num_blocks)
        for worker in attempt.workers:
            self._outbox.send_order(worker, Cancel(attempt.request.id))
        self._keep_only(attempt, [])

    def _end_all_attempts(self, tracked: TrackedRequest) -> None:
        if tracked.attempt:
            self._end_attempt(tracked.attempt)
            tracked.attempt = None
        if tracked.migration:
            self._end_attempt(tracked.migration)
            tracked.migration = None
