"""Makes the workloads of the planner's benchmarks."""

from p2pkv.bench.serve.config import MultiTurnConfig, PromptsConfig, TraceConfig
from p2pkv.planner.config import WorkloadConfig
from p2pkv.planner.profile import Profile
from p2pkv.planner.simulation.sizes import context_len
from p2pkv.planner.workload import Workload, make_workload

RANGE_RATIO = 0.5  # by which made-up lengths vary
CPU_DIVISOR = 8


def scaled(profile: Profile, count: int) -> int:
    """A length or a number of streams that suits a GPU, made smaller for a CPU."""
    return count if profile.is_gpu else -(-count // CPU_DIVISOR)


def varied_lengths(input_len: int, output_len: int) -> PromptsConfig:
    return PromptsConfig(input_len=input_len, output_len=output_len, random_range_ratio=RANGE_RATIO)


def workload_of(
    profile: Profile,
    count: int,
    prompts: PromptsConfig,
    turns: MultiTurnConfig | None = None,
    trace: TraceConfig | None = None,
    seed: int = 0,
) -> Workload:
    config = WorkloadConfig(num_prompts=count, seed=seed)
    return make_workload(
        config,
        prompts,
        turns or MultiTurnConfig(),
        trace or TraceConfig(),
        profile.model,
        context_len(profile),
    )
