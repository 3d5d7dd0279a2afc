"""`p2pkv bench balancing`: the balanced fleet against the best fixed layouts, on several simulated loads."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from p2pkv.bench.report import Row
from p2pkv.bench.serve.config import MultiTurnConfig, PromptsConfig, TraceConfig
from p2pkv.bench.serve.prompts import Conversation
from p2pkv.planner.bench_loads import scaled, varied_lengths, workload_of
from p2pkv.planner.config import PlanConfig
from p2pkv.planner.layouts import first_rates
from p2pkv.planner.profile import Profile
from p2pkv.planner.search import Experiment, search_for_the_best
from p2pkv.planner.simulation.sizes import count_workers
from p2pkv.planner.workload import Workload
from p2pkv.protocol.costs import StepShape
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

MOONCAKE = TraceConfig(timed_trace_chunk_hash_size=512, timed_trace_sec_multiplier=0.001)
AGENT_TURNS = 8
# The prompt and output tokens of each phase of the shifting load.
SHIFTING_PHASES = (8192, 128), (1024, 1536), (8192, 128)
# Without --goodput, the limits are these multiples of what an idle worker takes.
TPOT_IN_STEPS = 5
MIN_TTFT_IN_STEPS = 80
TTFT_IN_LONG_PROMPTS = 5


class Loads:
    """Makes each load when it is asked for, since a trace's prompts take much memory."""

    def __init__(
        self, profile: Profile, num_requests: int, azure_traces: list[Path], mooncake_traces: list[Path]
    ) -> None:
        self._profile = profile
        self._num_requests = num_requests
        self._traces = {path.stem: (path, TraceConfig()) for path in azure_traces}
        self._traces |= {path.stem: (path, MOONCAKE) for path in mooncake_traces}
        self.names = [*self._traces, "agents", "shifting"]
        if len(set(self.names)) < len(azure_traces) + len(mooncake_traces) + 2:
            raise SetupError("a trace is named after its file, and needs a name that no other load has")

    def make(self, name: str) -> Workload:
        if name == "agents":
            return self._agents()
        if name == "shifting":
            return self._shifting()
        path, trace = self._traces[name]
        prompts = PromptsConfig(dataset_name="timed_trace", dataset_path=path)
        return workload_of(self._profile, self._num_requests, prompts, trace=trace)

    def _agents(self) -> Workload:
        prompts = replace(self._lengths(8192, 192), random_prefix_len=scaled(self._profile, 4096))
        turns = MultiTurnConfig(
            multi_turn=True,
            multi_turn_num_turns=AGENT_TURNS,
            per_turn_input_len=scaled(self._profile, 2048),
            multi_turn_delay_ms=1000,
        )
        return workload_of(self._profile, self._num_requests // AGENT_TURNS, prompts, turns)

    def _shifting(self) -> Workload:
        count = self._num_requests // len(SHIFTING_PHASES)
        conversations: list[Conversation] = []
        offsets: list[float] = []
        for seed, lengths in enumerate(SHIFTING_PHASES):
            phase = workload_of(self._profile, count, self._lengths(*lengths), seed=seed)
            offsets += [len(conversations) + offset for offset in phase.offsets_at_one_per_s]
            conversations += phase.conversations
        return Workload(conversations=conversations, offsets_at_one_per_s=offsets)

    def _lengths(self, input_len: int, output_len: int) -> PromptsConfig:
        return varied_lengths(scaled(self._profile, input_len), scaled(self._profile, output_len))


def run(
    profile: Profile, num_gpus: int, loads: Loads, only: list[str], goodput: list[str] | None
) -> Iterator[Row]:
    if unknown := set(only).difference(loads.names):
        raise SetupError(f"--only takes {', '.join(loads.names)}, and not {', '.join(sorted(unknown))}")
    num_workers = count_workers(profile, num_gpus)
    if num_workers < 2:
        raise SetupError(f"a split needs two workers, and --gpus {num_gpus} gives one")
    if goodput and set(PlanConfig(goodput=goodput).limits_ms) == {"e2el"}:
        raise SetupError("balancing needs a ttft, a tpot or an itl in --goodput")
    for name in dict.fromkeys(only or loads.names):
        log.info("simulating %s", name)
        workload = loads.make(name)
        config = PlanConfig(goodput=goodput or default_limits(profile, workload))
        yield {"load": name, **_compare(profile, num_workers, workload, config)}


def default_limits(profile: Profile, workload: Workload) -> list[str]:
    costs = profile.costs.model()
    step_ms = 1000 * costs.step_s(StepShape(1, 1))
    lengths = sorted(conversation[0].num_tokens for conversation in workload.conversations)
    long_prompt_ms = 1000 * costs.step_s(StepShape().with_chunk(0, lengths[int(0.9 * len(lengths))]))
    ttft_ms = max(MIN_TTFT_IN_STEPS * step_ms, TTFT_IN_LONG_PROMPTS * long_prompt_ms)
    return [f"ttft:{ttft_ms:.2g}", f"tpot:{TPOT_IN_STEPS * step_ms:.2g}"]


def _compare(profile: Profile, num_workers: int, workload: Workload, config: PlanConfig) -> Row:
    experiment = Experiment.of(profile, workload, config)
    rates = first_rates(profile, num_workers, workload, config.limits_ms)
    searches = search_for_the_best(experiment, rates)
    if any(each.is_unbounded for each in searches.values()):
        return {"note": "a layout meets the limits at any rate; raise --num-prompts, or tighten --goodput"}
    best = {layout.kind: layout for layout in searches}
    split = searches[best["split"]].goodput
    colocated = searches[best["colocated"]].goodput
    balanced = searches[best["balanced"]].goodput
    outcome = searches[best["balanced"]].at_goodput
    return {
        "limits_ms": " ".join(f"{name}:{ms:g}" for name, ms in config.limits_ms.items()),
        "unit": workload.unit,
        "best_split": best["split"].name if split else None,
        "split": split,
        "best_step_tokens": best["colocated"].max_num_batched_tokens if colocated else None,
        "colocated": colocated,
        "balanced": balanced,
        "replay_speed": balanced / workload.trace_rate if workload.trace_rate else None,
        "arrivals_s": len(workload.conversations) / balanced if balanced else None,
        "role_changes": outcome.num_role_changes if outcome else None,
        "split_to_colocated": split / colocated if colocated else None,
        "balanced_to_split": balanced / split if split else None,
        "balanced_to_colocated": balanced / colocated if colocated else None,
    }
