"""The layouts that a plan compares, each with a rough rate at which its search begins."""

import math

from p2pkv.planner.profile import Profile
from p2pkv.planner.simulation.fleet import Layout
from p2pkv.planner.simulation.sizes import scheduler_config, worker_info
from p2pkv.planner.workload import Workload
from p2pkv.protocol.costs import StepShape, attention_pairs
from p2pkv_proxy.core.balancing.demand import Demand
from p2pkv_proxy.core.balancing.headroom import LoadModel, TypicalWorker
from p2pkv_proxy.core.policy import Targets

MAX_SPLITS = 7  # of a large fleet's, only the most promising are simulated
COLOCATED_STEP_TOKENS = 256, 512, 1024, 2048


def targets_for(limits_ms: dict[str, float]) -> Targets | None:
    """A worker paces each single step, so a limit on the gaps is one on its time per token."""
    ttft_ms = limits_ms.get("ttft", math.inf)
    tpot_ms = min(limits_ms.get("tpot", math.inf), limits_ms.get("itl", math.inf))
    return Targets(ttft_ms / 1000, tpot_ms / 1000) if min(ttft_ms, tpot_ms) < math.inf else None


def first_rates(
    profile: Profile, num_workers: int, workload: Workload, limits_ms: dict[str, float]
) -> dict[Layout, float]:
    """The balancer's prediction for one conversation a second is a layout's rate."""
    step_tokens = profile.max_num_batched_tokens
    targets = targets_for(limits_ms)
    info = worker_info("typical", "colocated", profile, scheduler_config(profile, step_tokens))
    worker = TypicalWorker(info, profile.costs.model())
    demand = _demand_of_one_per_s(workload)
    # Without limits every layout has some rate, even one that the model would rule out.
    tpot_s = max(targets.tpot_s if targets else math.inf, 1.5 * worker.costs.step_s(StepShape(1, 1)))
    load = LoadModel(demand, Targets(math.inf, tpot_s), worker, worker)
    colocated_rate = max(load.headroom(0, num_workers), 0.01)

    splits = {}
    for num_prefill in range(1, num_workers):
        layout = Layout(
            prefill=num_prefill, decode=num_workers - num_prefill, max_num_batched_tokens=step_tokens
        )
        prefill_rate = load.prefill_capacity(num_prefill) / demand.prompt_tokens
        splits[layout] = max(min(load.headroom(num_prefill, layout.decode), prefill_rate), 0.01)
    promising = sorted(splits, key=splits.__getitem__)[-MAX_SPLITS:]
    rates = {layout: rate for layout, rate in splits.items() if layout in promising}
    for tokens in *(each for each in COLOCATED_STEP_TOKENS if each < step_tokens), step_tokens:
        rates[Layout(colocated=num_workers, max_num_batched_tokens=tokens)] = colocated_rate
    if targets:
        rates[balanced_layout(num_workers, step_tokens, targets)] = max(rates.values())
    grace_s = limits_ms.get("ttft", 0) / 1000
    return {layout: _for_a_short_run(rate, workload, grace_s) for layout, rate in rates.items()}


def _for_a_short_run(lasting_rate: float, workload: Workload, grace_s: float) -> float:
    """A fleet may fall behind by `grace_s` before it misses the limit, and a short run ends by then."""
    run_s = len(workload.conversations) / lasting_rate
    return lasting_rate * min(2, run_s / max(run_s - grace_s, 1e-9))


def balanced_layout(num_workers: int, step_tokens: int, targets: Targets) -> Layout:
    """It starts as an operator would who has made no plan."""
    return Layout(colocated=num_workers, max_num_batched_tokens=step_tokens, targets=targets)


def _demand_of_one_per_s(workload: Workload) -> Demand:
    """It takes a conversation's own history as cached, and nothing else."""
    prompt_tokens = 0.0
    pairs = 0.0
    output_tokens = 0.0
    context_tokens = 0.0
    for conversation in workload.conversations:
        length = 0
        for turn in conversation:
            pairs += attention_pairs(length, length + turn.num_tokens)
            length += turn.num_tokens
            prompt_tokens += turn.num_tokens
            output_tokens += turn.num_output_tokens
            context_tokens += attention_pairs(length, length + turn.num_output_tokens - 1)
            length += turn.num_output_tokens
    count = len(workload.conversations)
    return Demand(
        prompt_tokens / count,
        pairs / count,
        output_tokens / count,
        context_tokens / count,
        mean_prompt_tokens=prompt_tokens / workload.num_requests,
    )
