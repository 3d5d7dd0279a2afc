"""The layouts that a plan compares, each with a rough rate at which its search begins."""

import math

from p2pkv.planner.config import MAX_GPUS
from p2pkv.planner.profile import Profile
from p2pkv.planner.simulation.fleet import Layout
from p2pkv.planner.simulation.sizes import scheduler_config, worker_info
from p2pkv.planner.workload import Workload
from p2pkv.protocol.costs import StepShape, attention_pairs
from p2pkv_proxy.core.balancing.demand import FleetDemand
from p2pkv_proxy.core.balancing.headroom import LoadModel, TypicalWorker
from p2pkv_proxy.core.policy import Targets

MAX_SPLITS = 7  # of a large fleet's, only the most promising are simulated
COLOCATED_STEP_TOKENS = 256, 512, 1024, 2048
MIN_STEP_TOKENS = 16
MIN_RATE = 0.01


def first_rates(
    profile: Profile, num_workers: int, workload: Workload, limits_ms: dict[str, float]
) -> dict[Layout, float]:
    """The balancer's prediction for one conversation a second is a layout's rate."""
    step_tokens = profile.max_num_batched_tokens
    targets = Targets.from_ms(limits_ms.get("ttft"), limits_ms.get("tpot"), limits_ms.get("itl"))
    tpot_s = min(limits_ms.get("tpot", math.inf), limits_ms.get("itl", math.inf)) / 1000
    demand = _demand_of_one_per_s(workload)
    load = _load_model(profile, demand, tpot_s, step_tokens)
    # A fleet may fall behind by these times before it misses a limit, and a short run ends by then.
    prefill_grace_s = limits_ms.get("ttft", 0) / 1000
    output_len = demand.output_tokens * len(workload.conversations) / workload.num_requests
    decode_grace_s = prefill_grace_s + (output_len * tpot_s / 2 if math.isfinite(tpot_s) else 0)

    splits = {}
    for num_prefill in range(1, num_workers):
        layout = Layout(
            prefill=num_prefill, decode=num_workers - num_prefill, max_num_batched_tokens=step_tokens
        )
        prefill_rate = load.prefill_capacity(num_prefill) / demand.prompt_tokens
        decode_rate = load.headroom(num_prefill * MAX_GPUS, layout.decode)  # as if prefill had no limit
        splits[layout] = min(
            _for_a_short_run(prefill_rate, workload, prefill_grace_s),
            _for_a_short_run(decode_rate, workload, decode_grace_s),
        )
    promising = sorted(splits, key=splits.__getitem__)[-MAX_SPLITS:]
    rates = {layout: rate for layout, rate in splits.items() if layout in promising}
    for tokens in _colocated_step_sizes(profile, tpot_s):
        load = _load_model(profile, demand, tpot_s, tokens)
        # Prompts go first, so either they or the streams that they leave behind set the limit.
        lasting_rate = load.headroom(0, num_workers)
        prefill_rate = load.prefill_capacity(num_workers) / demand.prompt_tokens
        rates[Layout(colocated=num_workers, max_num_batched_tokens=tokens)] = min(
            _for_a_short_run(prefill_rate, workload, prefill_grace_s),
            _for_a_short_run(lasting_rate, workload, decode_grace_s),
        )
    if targets:
        rates[balanced_layout(num_workers, step_tokens, targets)] = max(rates.values())
    return rates


def _colocated_step_sizes(profile: Profile, tpot_s: float) -> list[int]:
    """With a slow device or a tight limit they go further down, to a step that the streams can bear."""
    costs = profile.costs.model()
    largest = profile.max_num_batched_tokens
    sizes = [*(each for each in COLOCATED_STEP_TOKENS if each < largest), largest]
    while sizes[0] // 2 >= MIN_STEP_TOKENS and costs.step_s(StepShape(sizes[0], 1)) > tpot_s:
        sizes.insert(0, sizes[0] // 2)
    return sizes


def lasting_rate_of_one_worker(profile: Profile, workload: Workload, tpot_s: float) -> float:
    load = _load_model(profile, _demand_of_one_per_s(workload), tpot_s, profile.max_num_batched_tokens)
    return max(load.headroom(0, 1), MIN_RATE)


def _load_model(profile: Profile, demand: FleetDemand, tpot_s: float, step_tokens: int) -> LoadModel:
    info = worker_info("typical", "colocated", profile, scheduler_config(profile, step_tokens))
    worker = TypicalWorker(info, profile.costs.model())
    # With loose limits every layout has some rate, even one that the model would rule out.
    targets = Targets(tpot_s=max(tpot_s, 1.5 * worker.costs.step_s(StepShape(1, 1))))
    return LoadModel(demand, targets, worker, worker)


def _for_a_short_run(lasting_rate: float, workload: Workload, grace_s: float) -> float:
    lasting_rate = max(lasting_rate, MIN_RATE)
    run_s = len(workload.conversations) / lasting_rate
    return lasting_rate * min(2, run_s / max(run_s - grace_s, 1e-9))


def balanced_layout(num_workers: int, step_tokens: int, targets: Targets) -> Layout:
    """It starts as an operator would who has made no plan."""
    return Layout(colocated=num_workers, max_num_batched_tokens=step_tokens, targets=targets)


def _demand_of_one_per_s(workload: Workload) -> FleetDemand:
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
    return FleetDemand(
        prompt_tokens / count,
        pairs / count,
        output_tokens / count,
        context_tokens / count,
        mean_prompt_tokens=prompt_tokens / workload.num_requests,
    )
