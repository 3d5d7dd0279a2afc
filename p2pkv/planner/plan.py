"""Puts a plan together: the workload, the layouts, and the search for each one's goodput."""

from p2pkv.bench.serve.config import MultiTurnConfig, PromptsConfig, TraceConfig
from p2pkv.planner.config import PlanConfig
from p2pkv.planner.layouts import first_rates
from p2pkv.planner.profile import Profile
from p2pkv.planner.report import Plan
from p2pkv.planner.search import Experiment, search
from p2pkv.planner.simulation.sizes import context_len, count_workers
from p2pkv.planner.workload import make_workload


def make_plan(
    profile: Profile,
    num_gpus: int,
    config: PlanConfig,
    prompts: PromptsConfig,
    turns: MultiTurnConfig,
    trace: TraceConfig,
) -> Plan:
    num_workers = count_workers(profile, num_gpus)
    tokenizer = profile.flag_value("--tokenizer") or profile.model
    workload = make_workload(config, prompts, turns, trace, tokenizer, context_len(profile))
    experiment = Experiment.of(profile, workload, config)
    searches = search(
        experiment, first_rates(profile, num_workers, workload, config.limits_ms), config.request_rate
    )
    return Plan(experiment, searches, config.request_rate)
