"""Predicts a layout's headroom: the factor by which the load could grow before it misses the targets."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from p2pkv.protocol.control import WorkerInfo
from p2pkv.protocol.costs import CostModel, StepShape
from p2pkv_proxy.core.balancing.demand import FleetDemand
from p2pkv_proxy.core.policy import Targets

MIN_HEADROOM = 1 / 64
MAX_HEADROOM = 1024
PRECISION = 1.005
MIN_TTFT_IN_PROMPTS = 4
POOL_SHARE = 0.85  # streams come and go, so their mean must leave some of the pool and of the slots free
# Decode workers get prompts only once prefill is about to miss its target, so not all their time is of use.
OVERFLOW_SHARE = 0.8


class TypicalWorker(NamedTuple):
    info: WorkerInfo
    costs: CostModel


@dataclass(frozen=True)
class LoadModel:
    """A steady load, spread evenly over workers that are all like the typical one of their side."""

    demand: FleetDemand
    targets: Targets
    prefill: TypicalWorker
    decode: TypicalWorker
    link_tokens_per_s: float = math.inf  # that one prefill worker can send

    def can_take(self, factor: float, num_prefill: int, num_decoding: int) -> bool:
        """Whether this multiple of the load meets the targets. With no prefill, the rest are colocated."""
        spare_tokens_per_s = self._spare_capacity(num_decoding, factor)
        if spare_tokens_per_s is None:
            return False
        if num_prefill:
            spare_tokens_per_s *= OVERFLOW_SHARE
        return factor * self.demand.prompt_tokens <= self.prefill_capacity(num_prefill) + spare_tokens_per_s

    def headroom(self, num_prefill: int, num_decoding: int) -> float:
        """It is 0 if even a trickle would miss."""
        low = MIN_HEADROOM
        high = float(MAX_HEADROOM)
        if not self.can_take(low, num_prefill, num_decoding):
            return 0
        while high > PRECISION * low:
            middle = math.sqrt(low * high)
            if self.can_take(middle, num_prefill, num_decoding):
                low = middle
            else:
                high = middle
        return low

    def prefill_capacity(self, num_workers: int) -> float:
        """The prompt tokens that prefill workers can take each second."""
        tokens_per_s = self._prefill_tokens_per_s
        return self._without_long_waits(num_workers, tokens_per_s, tokens_per_s, wait_s=0)

    @cached_property
    def _prefill_tokens_per_s(self) -> float:
        """Steps must be short against the target, since a prompt waits for those already launched."""
        info, costs = self.prefill
        num_tokens = costs.max_chunk_tokens(
            StepShape(), self._depth, self._ttft_s / 3, info.max_num_batched_tokens
        )
        tokens_per_s = num_tokens / costs.step_s(StepShape().with_prompts(self._depth, num_tokens))
        return min(tokens_per_s, self.link_tokens_per_s)

    @cached_property
    def _ttft_s(self) -> float:
        """No layout can meet a target that the prompts are too long for, so the aim is then what one can."""
        mean_prompt = StepShape().with_prompts(self._depth, self.demand.mean_prompt_tokens)
        prompt_s = self.prefill.costs.step_s(mean_prompt)
        return max(self.targets.ttft_s, MIN_TTFT_IN_PROMPTS * prompt_s)

    def _spare_capacity(self, num_workers: int, factor: float) -> float | None:
        """The prompt tokens that decoding workers can take each second, or None if their streams are late.

        The longer its steps are, the more streams a worker has, since each of them lasts longer.
        """
        info, costs = self.decode
        output_tokens_per_s = factor * self.demand.output_tokens / num_workers
        context_tokens_per_s = factor * self.demand.context_tokens / num_workers
        step_s = min(
            self.targets.step_s,
            costs.step_s(StepShape(info.max_num_batched_tokens, 1, info.blocks_total * info.block_size)),
            POOL_SHARE * info.max_num_seqs / max(output_tokens_per_s, 1e-9),
            POOL_SHARE * info.blocks_total * info.block_size / max(context_tokens_per_s, 1e-9),
        )
        streams = StepShape.of_streams(output_tokens_per_s * step_s, context_tokens_per_s * step_s)
        streams_s = costs.step_s(streams)
        if streams_s > step_s:
            return None
        # Prompts can take a little of every step, or much of a few. The first suits a device whose small
        # steps only read the weights, and the second one on which large steps are more efficient.
        at_most = max(1, info.max_num_batched_tokens - int(streams.num_tokens))
        tokens_per_s = 0.0
        peak_tokens_per_s = 0.0
        for limit_s in step_s, min(self.targets.longest_step_s, self._ttft_s / 3):
            num_tokens = costs.max_chunk_tokens(streams, self._depth, limit_s, at_most)
            mixed_s = costs.step_s(streams.with_prompts(self._depth, num_tokens))
            interval_s = mixed_s
            if mixed_s > step_s:
                interval_s = step_s * (mixed_s - streams_s) / max(step_s - streams_s, 1e-9)
            tokens_per_s = max(tokens_per_s, num_tokens / interval_s)
            peak_tokens_per_s = max(peak_tokens_per_s, num_tokens / mixed_s)
        wait_s = min(step_s, self._ttft_s / 3)
        return self._without_long_waits(num_workers, tokens_per_s, peak_tokens_per_s, wait_s)

    def _without_long_waits(
        self, num_workers: int, tokens_per_s: float, peak_tokens_per_s: float, wait_s: float
    ) -> float:
        """A queue's delay grows with the time that a prompt takes, and as the workers' idle time falls.

        A worker can keep up `tokens_per_s`, and computes a prompt that finds no queue at the peak rate.
        """
        prompt_tokens = self.demand.mean_prompt_tokens
        # Many prompts are longer than the mean.
        slack_s = self._ttft_s - wait_s - 2 * prompt_tokens / peak_tokens_per_s
        if not num_workers or slack_s <= 0:
            return 0
        return num_workers * tokens_per_s / (1 + 2 * prompt_tokens / tokens_per_s / (num_workers * slack_s))

    @property
    def _depth(self) -> float:
        """The mean number of keys that a prompt token attends to."""
        return self.demand.attention_pairs / max(self.demand.prompt_tokens, 1e-9)
