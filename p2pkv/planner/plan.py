"""Puts a plan together: the workload, the layouts, and the search for each one's goodput."""

from p2pkv.bench.serve.config import MultiTurnConfig, PromptsConfig, TraceConfig
from p2pkv.planner.config import PlanConfig
from p2pkv.planner.layouts import first_rates
from p2pkv.planner.profile import Profile
from p2pkv.planner.report import Plan
from p2pkv.planner.search import Experiment, search
from p2pkv.planner.simulation.sizes import scheduler_config, worker_info
from p2pkv.planner.workload import make_workload
from p2pkv.protocol.errors import SetupError
from p2pkv_proxy.core.worker import Capacity


def make_plan(
    profile: Profile,
    num_gpus: int,
    config: PlanConfig,
    prompts: PromptsConfig,
    turns: MultiTurnConfig,
    trace: TraceConfig,
) -> Plan:
    num_workers, num_left_over = divmod(num_gpus, profile.tensor_parallel_size)
    if num_left_over:
        raise SetupError(
            f"--gpus {num_gpus} is no multiple of the profile's --tensor-parallel-size, "
            f"{profile.tensor_parallel_size}"
        )
    info = worker_info("any", "colocated", profile, scheduler_config(profile, profile.max_num_batched_tokens))
    workload = make_workload(config, prompts, turns, trace, profile.model, Capacity.of(info).context_len)
    experiment = Experiment(
        profile=profile,
        workload=workload,
        link_bytes_per_s=config.link_bytes_per_s,
        limits_ms=config.limits_ms,
        attainment=config.sweep_attainment,
    )
    searches = search(
        experiment, first_rates(profile, num_workers, workload, config.limits_ms), config.request_rate
    )
    return Plan(experiment, searches, config.request_rate)
