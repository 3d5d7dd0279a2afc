"""The scheduling policy: who is admitted next, with what demand, and who gives up blocks.

These functions only read. Every queue is in the order of priority, where a lower number goes first.
"""

from p2pkv.scheduling.kv_cache.group import Demand
from p2pkv.scheduling.queues import RequestQueues
from p2pkv.scheduling.request import WorkerRequest
from p2pkv.scheduling.status import Status

# The requests that count against `max_num_seqs`. One that is withdrawing may run after all, and one that is
# preempted may already be in the step that is being scheduled.
_HOLD_SEQUENCE_SLOTS = (
    Status.FETCHING,
    Status.RESERVED,
    Status.WITHDRAWING,
    Status.RECEIVING,
    Status.RUNNING,
    Status.PREEMPTED,
    Status.MIGRATING,
)


def num_admitted_seqs(queues: RequestQueues) -> int:
    return sum(request.num_seqs for status in _HOLD_SEQUENCE_SLOTS for request in queues.with_status(status))


def next_to_admit(queues: RequestQueues) -> WorkerRequest | None:
    """A request that can start comes before any reservation.

    At equal priority, a resuming request comes first, and then the oldest.
    """
    waiting = queues.first(Status.WAITING)
    offered = queues.first(Status.WAITING_FOR_BLOCKS)
    if waiting and offered:
        return min(
            waiting, offered, key=lambda each: (each.priority, not each.is_resuming, each.arrival_index)
        )
    return waiting or offered or queues.first(Status.WAITING_FOR_PREFILL)


def is_reclaiming_blocks(queues: RequestQueues) -> bool:
    """Whether a request has been told to give up its blocks, and still has them."""
    return bool(queues.first(Status.PREEMPTED) or queues.first(Status.WITHDRAWING))


def may_accept_migration(queues: RequestQueues) -> bool:
    """A migration must not take the room that one of this worker's own streams is waiting for."""
    has_paused_stream = any(request.is_resuming for request in queues.with_status(Status.WAITING))
    return not is_reclaiming_blocks(queues) and not has_paused_stream


def choose_victim(queues: RequestQueues, statuses: tuple[Status, ...]) -> WorkerRequest | None:
    """The request that should give up its blocks: the newest of the lowest priority. Try `statuses` in order.

    There is none while other blocks are about to be freed. A prefill worker's requests are never chosen,
    since they do not grow and their transfers have pinned their blocks.
    """
    if is_reclaiming_blocks(queues) or queues.first(Status.FINISHED):
        return None
    for status in statuses:
        for request in queues.last_to_first(status):
            if not request.decode_worker:
                return request
    return None


def demand_to_compute(request: WorkerRequest, num_other_seqs: int) -> Demand:
    """For a request whose first sequence is computed here."""
    generation = request.generation
    num_tokens = request.sequences[0].num_tokens
    # The prefix cache holds no logits. So the last token is always computed, and so is any token whose
    # prompt log-prob is still missing.
    max_cached_tokens = num_tokens - 1
    if request.num_seqs > 1:  # the others fork from the first after a step that ends the prompt
        max_cached_tokens = len(request.params.prompt) - 1
    if generation.needs_prompt_logprobs:
        max_cached_tokens = len(generation.prompt_logprobs)
    stays_here = not request.decode_worker
    return Demand(
        num_tokens=num_tokens,
        max_cached_tokens=max_cached_tokens,
        is_received=False,
        fork_lengths=_fork_lengths(request) if stays_here else [],
        num_spare_blocks=num_other_seqs if stays_here else 0,
    )


def demand_to_receive(request: WorkerRequest, num_other_seqs: int, lengths: list[int]) -> Demand:
    """For a request whose KV arrives for sequences of these lengths. Each also needs its next token's row."""
    if request.is_migrating_in:
        fork_lengths = [length + 1 for length in lengths[1:]]
    else:
        fork_lengths = _fork_lengths(request)
    return Demand(
        num_tokens=lengths[0] + 1,
        max_cached_tokens=len(request.params.prompt),
        is_received=True,
        fork_lengths=fork_lengths,
        num_spare_blocks=num_other_seqs,
    )


def _fork_lengths(request: WorkerRequest) -> list[int]:
    """How many tokens each sequence but the first will have KV for, after its next step."""
    params = request.params
    first_step = min(1, params.max_tokens - 1)  # the last token needs no KV
    lengths = [len(params.prompt) + (len(each.choice.tokens) or first_step) for each in request.sequences]
    if request.generation.search and len(lengths) == 1:
        lengths *= request.num_seqs  # a search starts with one beam
    return lengths[1:]
