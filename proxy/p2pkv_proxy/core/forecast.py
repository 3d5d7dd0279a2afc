"""Predicts whether a placement would meet the latency targets, from its workers' costs and their load."""

from p2pkv.protocol.costs import STEPS_IN_A_HANDOFF, StepShape, attention_pairs, longest_step_s
from p2pkv_proxy.core.lookup import Hit
from p2pkv_proxy.core.placement import Pair
from p2pkv_proxy.core.policy import Targets
from p2pkv_proxy.core.worker import Worker

TTFT_SHARE_OF_TARGET = 0.75  # the rest is for HTTP, for later prompts that overtake, and for errors


def strain(pair: Pair, hit: Hit, prompt_len: int, num_seqs: int, targets: Targets) -> float:
    """The largest share that the request would take of a limit: its TTFT, its TPOT, or the decode's room.

    Up to 1, it meets the targets. The decode worker's other streams then do too, since it paces its steps.
    """
    decode = pair.decode
    streams = decode.streams
    streams = StepShape.of_streams(streams.num_tokens + num_seqs, streams.num_context_tokens + prompt_len)
    step_s = decode.heartbeat.costs.step_s(streams) if decode.heartbeat.costs else 0
    return max(
        _first_token_s(pair.prefill, hit, prompt_len, targets) / (TTFT_SHARE_OF_TARGET * targets.ttft_s),
        step_s / targets.step_s,
        decode.utilization_with(prompt_len, num_seqs),
    )


def _first_token_s(worker: Worker, hit: Hit, prompt_len: int, targets: Targets) -> float:
    """The time to compute the worker's queue and then this prompt, in steps that its streams can bear."""
    costs = worker.heartbeat.costs
    if costs is None:
        return 0
    start = min(hit.num_tokens, prompt_len - 1)
    num_tokens = worker.queued_tokens + prompt_len - start + hit.cost
    num_pairs = worker.queued_pairs + attention_pairs(start, prompt_len)
    depth = num_pairs / num_tokens
    streams = worker.streams
    chunk_tokens = max(1, worker.info.max_num_batched_tokens - int(streams.num_tokens))
    launched_s = 0.0
    if streams.num_tokens:
        limit_s = targets.step_s
        if worker.info.role == "decode":  # it shortens its steps for handoffs
            limit_s = min(limit_s, longest_step_s(targets.tpot_s, targets.itl_s / STEPS_IN_A_HANDOFF))
        chunk_tokens = costs.max_chunk_tokens(streams, depth, limit_s, chunk_tokens)
        launched_s = 2 * costs.step_s(streams)  # one step runs, and the next is already planned
    return launched_s + costs.prompts_s(streams, depth, num_tokens, chunk_tokens)
