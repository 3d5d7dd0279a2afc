"""Whether pulling a prefix from a peer is quicker than computing it."""

from typing import NamedTuple

from p2pkv.protocol.costs import StepShape
from p2pkv.protocol.prefixes import MAX_PULL_TIMEOUT_S, PrefixSource
from p2pkv_proxy.core.worker import Worker

# However quick its link is, a pull of this many tokens costs as much as computing one.
PULLED_TOKENS_PER_COST = 8
# Both workers act only between their steps, so a pull may take this much longer than computing would.
GRACE_S = 1
# For the timeout on a worker whose costs are unknown. It is low, so that the pull gets its chance.
UNMEASURED_TOKENS_PER_S = 1000


class Pull(NamedTuple):
    source: Worker
    stop: int  # where the pulled prefix ends
    cost: int  # the tokens that the puller could compute in the same time
    timeout_s: float

    def as_message(self, keeper: Worker | None) -> PrefixSource:
        """`keeper` is the worker whose host tier will keep the prompt."""
        return PrefixSource(
            worker=self.source.id,
            block_size=self.source.info.block_size,
            num_tokens=self.stop,
            timeout_s=self.timeout_s,
            gives_up_host_copy=keeper is not None
            and keeper is not self.source
            and can_cache_kv_of(self.source, keeper),
        )


def can_cache_kv_of(worker: Worker, source: Worker) -> bool:
    """KV that was in fp8 never enters an unquantized prefix cache."""
    return worker.info.has_fp8_kv or not source.info.has_fp8_kv


def plan_pull(source: Worker, puller: Worker, start: int, stop: int) -> Pull | None:
    """Returns None if the puller would compute these tokens sooner than the open link could carry them.

    While either time is unknown the answer is to pull, which also measures the link.
    """
    num_tokens = stop - start
    compute_s = None
    if costs := puller.heartbeat.costs:
        depth = (start + stop) / 2
        compute_s = costs.prompts_s(StepShape(), depth, num_tokens, puller.info.max_num_batched_tokens)
    bytes_per_s = source.link_rates[puller.id]
    cost = num_tokens // PULLED_TOKENS_PER_COST
    if compute_s and bytes_per_s > 0:
        num_bytes = num_tokens * puller.info.kv_bytes_per_token
        for group in puller.info.other_groups:
            num_bytes += min(num_tokens, group.num_tokens_to_resume) * group.bytes_per_token
        pull_s = num_bytes / bytes_per_s
        if not pull_s < compute_s:
            return None
        cost = max(cost, int(num_tokens * pull_s / compute_s))
    timeout_s = (compute_s or num_tokens / UNMEASURED_TOKENS_PER_S) + GRACE_S
    return Pull(source, stop, cost, min(timeout_s, MAX_PULL_TIMEOUT_S))
