"""Tells a client why no placement can hold its request."""

from p2pkv.protocol.requests import Request
from p2pkv_proxy.core.errors import ApiError, context_exceeded
from p2pkv_proxy.core.fleet import Topology
from p2pkv_proxy.core.worker import Capacity


def explain_no_fit(topology: Topology, request: Request) -> ApiError:
    """The 400 for a request that no placement can hold."""
    num_seqs = request.num_seqs
    max_num_seqs = _max_num_seqs(topology)
    if num_seqs > max_num_seqs:
        message = f"{num_seqs} samples or beams exceed the workers' --max-num-seqs, {max_num_seqs}"
        if any(worker.info.state_slots_total for worker in topology.colocated + topology.decode):
            message += ", which is at most their --num-state-slots"
        return ApiError(400, message, "n")

    def takes_priorities(capacity: Capacity) -> bool:
        return capacity.takes_priorities

    if request.priority and not topology.where(takes_priorities, takes_priorities):
        return ApiError(
            400, "a priority other than 0 needs workers with --scheduling-policy priority", "priority"
        )

    def supports(capacity: Capacity) -> bool:
        return capacity.supports(request)

    supporting = topology.where(supports, supports)
    if not supporting:
        return ApiError(400, "stop and structured output need workers that have a tokenizer; see --tokenizer")

    reason = f"your prompt has {len(request.prompt)} tokens and you asked for {request.max_tokens} more"
    if num_seqs > 1:
        holding_prompt = supporting.where(lambda capacity: capacity.can_prefill(request), supports)
        room = max((each.max_output_tokens(request) for each in holding_prompt.decode_capacities), default=0)
        reason += f" in each of {num_seqs} sequences, and there is room for {room} in each"
    max_prompt_len = max(capacity.context_len for capacity in supporting.prefill_capacities)
    return context_exceeded(supporting.context_len, reason, max_prompt_len)


def _max_num_seqs(topology: Topology) -> int:
    """The most sequences that both workers of some placement can run."""

    def is_possible(num_seqs: int) -> bool:
        def has_slots(capacity: Capacity) -> bool:
            return capacity.max_num_seqs >= num_seqs

        return bool(topology.where(has_slots, has_slots))

    limits = {each.max_num_seqs for each in topology.prefill_capacities | topology.decode_capacities}
    return next(filter(is_possible, sorted(limits, reverse=True)))
