"""The scheduler's figures for heartbeats and metrics."""

from dataclasses import dataclass

from p2pkv.protocol.control import WorkerStats
from p2pkv.protocol.costs import attention_pairs
from p2pkv.scheduling.config import SchedulerConfig
from p2pkv.scheduling.request import WorkerRequest
from p2pkv.scheduling.status import WAITING_STATUSES


@dataclass
class Counters:
    """Totals since the worker started. `WorkerStats` has a field of each name."""

    steps: int = 0
    prompts_started: int = 0
    context_tokens_read: int = 0
    attention_pairs_computed: int = 0
    prompt_tokens_computed: int = 0
    tokens_recomputed: int = 0
    tokens_generated: int = 0
    cached_tokens: int = 0
    device_tokens: int = 0
    host_tokens: int = 0
    peer_tokens: int = 0
    host_copies_failed: int = 0
    pulls_complete: int = 0
    pulls_short: int = 0
    pulls_failed: int = 0
    pulls_late: int = 0
    pulls_cancelled: int = 0
    preemptions: int = 0
    requests_moved: int = 0
    dead_ends: int = 0
    copy_violations: int = 0


def worker_stats(
    config: SchedulerConfig, requests: list[WorkerRequest], counters: Counters, cache_usage: dict[str, int]
) -> WorkerStats:
    """Another thread calls this while the step loop runs, so the figures may be a moment apart."""
    num_waiting = 0
    num_blocks_wanted = 0
    num_decoding_seqs = 0
    num_queued_prompt_tokens = 0
    num_queued_pairs = 0.0
    for request in requests:
        num_prompt_tokens = len(request.params.prompt)
        if request.status in WAITING_STATUSES:
            num_waiting += 1
            num_blocks_wanted += config.blocks_for(num_prompt_tokens)
        if not request.decode_worker:
            num_decoding_seqs += request.num_seqs
        if not request.sender:
            first = next(iter(request.sequences), None)
            num_computed_tokens = request.reuse.num_expected_tokens
            if first and first.block_tables:
                num_computed_tokens = first.num_computed_tokens
            if num_computed_tokens < num_prompt_tokens:
                num_queued_prompt_tokens += num_prompt_tokens - num_computed_tokens
                num_queued_pairs += attention_pairs(num_computed_tokens, num_prompt_tokens)
    return WorkerStats(
        running=len(requests) - num_waiting,
        waiting=num_waiting,
        blocks_wanted=num_blocks_wanted,
        sequences=num_decoding_seqs,
        queued_prompt_tokens=num_queued_prompt_tokens,
        queued_attention_pairs=int(num_queued_pairs),
        **cache_usage,
        **vars(counters),
    )
