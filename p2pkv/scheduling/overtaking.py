"""Lets short or urgent prompts in between the chunks of a long one.

The step's largest chunk lends up to half of its tokens. So only a more urgent prompt can starve a long one.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from p2pkv.scheduling import policy
from p2pkv.scheduling.admission import Admission
from p2pkv.scheduling.batch import Batch, Selection
from p2pkv.scheduling.config import SchedulerConfig
from p2pkv.scheduling.kv_cache.manager import KVCacheManager
from p2pkv.scheduling.queues import RequestQueues
from p2pkv.scheduling.request import WorkerRequest
from p2pkv.scheduling.sequence import Sequence
from p2pkv.scheduling.status import Status

# A look at the prefix cache takes 1 ms for a prompt of 65,536 tokens. A step makes only so many in vain.
MAX_REFUSALS_PER_STEP = 4


class _Candidate(NamedTuple):
    request: WorkerRequest
    sequence: Sequence
    num_tokens: int  # that it has left to compute


def _may_overtake(request: WorkerRequest, num_tokens: int, long: Selection) -> bool:
    """With half of each step, a prompt gains only if it has under half as many tokens left as the long one.

    Prompts of about one length therefore run one after another, which is best for their TTFT.
    """
    if request.priority != long.request.priority:
        return request.priority < long.request.priority
    return 2 * num_tokens < long.sequence.num_uncomputed_tokens


class Overtaking:
    """Owns no state. Only the scheduler calls it, after it has filled a batch in the usual order."""

    def __init__(
        self, config: SchedulerConfig, queues: RequestQueues, kv_cache: KVCacheManager, admission: Admission
    ) -> None:
        self._config = config
        self._queues = queues
        self._kv_cache = kv_cache
        self._admission = admission

    def share(self, batch: Batch) -> None:
        long = batch.chunk_to_share()
        if long is None:
            return
        candidates = [
            each for each in self._candidates(long) if _may_overtake(each.request, each.num_tokens, long)
        ]
        if not candidates:
            return
        batch.halve(long)
        prompt_chunks = batch.prompt_chunks()
        num_refusals = 0
        candidates.sort(key=lambda each: (each.request.priority, each.num_tokens))
        for request, sequence, _ in candidates:
            if not batch.token_budget or num_refusals == MAX_REFUSALS_PER_STEP:
                break
            if request.status is Status.RUNNING:
                batch.add(request, sequence)
            elif self._waits_for_a_prefix(request, prompt_chunks):
                continue
            elif not self._admit(request, long, batch):
                num_refusals += 1
            prompt_chunks = batch.prompt_chunks()
        batch.add(long.request, long.sequence)  # it takes back what they have left

    def _candidates(self, long: Selection) -> Iterator[_Candidate]:
        """The prompts that are running, and those that wait and may have room."""
        for request in self._queues.with_status(Status.RUNNING):
            for sequence in request.sequences:
                if sequence.num_uncomputed_tokens > 1:
                    yield _Candidate(request, sequence, sequence.num_uncomputed_tokens)

        num_free_slots = self._config.max_num_seqs - policy.num_admitted_seqs(self._queues)
        num_free_blocks = self._kv_cache.num_free_blocks()
        first = self._queues.first(Status.WAITING)
        for request in self._queues.with_status(Status.WAITING):
            if request.priority > long.request.priority:
                return
            if first and first.is_resuming and not request.is_resuming:
                return  # it would take the room that a paused stream waits for
            if request.num_seqs <= num_free_slots and request.may_fit_in(num_free_blocks):
                yield _Candidate(request, request.sequences[0], request.num_tokens_to_compute)

    def _admit(self, request: WorkerRequest, long: Selection, batch: Batch) -> bool:
        """The request only seemed short. Its prefix hit must bear that out."""
        demand, hit = self._admission.find_room_to_compute(request)
        if hit is None:
            request.num_free_blocks_that_failed = self._kv_cache.num_free_blocks()
            return False
        if self._admission.start_fetch(request, demand, hit):
            return True
        request.num_likely_cached_tokens = hit.num_blocks * self._config.block_size
        if not _may_overtake(request, request.num_tokens_to_compute, long):
            return False
        self._admission.start_computing(request, demand, hit, batch)
        return True

    def _waits_for_a_prefix(self, request: WorkerRequest, prompt_chunks: list[Selection]) -> bool:
        """Whether a prompt in the batch is about to cache a part of this one. Both would then compute it."""
        if not (self._config.enable_prefix_caching and request.reuse.enabled):
            return False
        block_size = self._config.block_size
        for other in prompt_chunks:
            num_shared = _num_shared_blocks(request, other.request, block_size)
            # The tokens of the step that is still on the device count as computed, but are not cached yet.
            num_read_back = other.sequence.num_computed_tokens - self._config.max_num_batched_tokens
            is_ahead = num_shared * block_size > max(0, num_read_back)
            if is_ahead and not self._kv_cache.has_block(request.block_hash(num_shared - 1)):
                return True
        return False


def _num_shared_blocks(request: WorkerRequest, other: WorkerRequest, block_size: int) -> int:
    """Of those that the request could reuse. A block's hash covers all before it, so a bisection will do."""
    max_blocks = min(len(request.params.prompt) - 1, len(other.params.prompt)) // block_size
    if not max_blocks or request.block_hash(0) != other.block_hash(0):
        return 0
    return bisect_left(
        range(max_blocks), True, key=lambda index: request.block_hash(index) != other.block_hash(index)
    )
