"""The flags of `p2pkv plan`, apart from those for its workload, which are `p2pkv bench serve`'s."""

import math
from dataclasses import dataclass
from typing import Annotated

from p2pkv.bench.serve.config import LoadConfig
from p2pkv.protocol.errors import SetupError

MAX_GPUS = 1024
MAX_PROMPTS = 1_000_000
BYTES_PER_GIGABIT = 1e9 / 8
DEFAULT_LINK_GBPS = 400
DEFAULT_LINK_BYTES_PER_S = DEFAULT_LINK_GBPS * BYTES_PER_GIGABIT


@dataclass(frozen=True, kw_only=True)
class WorkloadConfig:
    num_prompts: Annotated[
        int,
        "Number of requests, or of conversations, to simulate. A longer trace is sampled by conversation.",
    ] = 1000
    burstiness: Annotated[float, "1 gives Poisson arrivals. Higher is more even, and lower is burstier."] = (
        1.0
    )
    seed: Annotated[int, "The same seed gives the same prompts and arrival times."] = 0

    def __post_init__(self) -> None:
        LoadConfig(num_prompts=self.num_prompts, burstiness=self.burstiness)  # it checks them
        if self.num_prompts > MAX_PROMPTS:
            raise SetupError(f"--num-prompts must be at most {MAX_PROMPTS}, not {self.num_prompts}")


@dataclass(frozen=True, kw_only=True)
class PlanConfig(WorkloadConfig):
    link_gbps: Annotated[float, "Gigabits a second that each GPU can send to other workers."] = (
        DEFAULT_LINK_GBPS
    )
    goodput: Annotated[
        list[str] | None,
        "The limits that a good request meets: ttft:MS, tpot:MS, e2el:MS, or itl:MS for its longest gap.",
    ] = None
    sweep_attainment: Annotated[float, "The fraction of requests that must be good for a rate to pass."] = 0.9
    request_rate: Annotated[float | None, "Also predict each layout's latencies at this rate."] = None

    @property
    def limits_ms(self) -> dict[str, float]:
        return LoadConfig(goodput=self.goodput).limits_ms

    @property
    def link_bytes_per_s(self) -> float:
        return self.link_gbps * BYTES_PER_GIGABIT

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.limits_ms:
            raise SetupError("a plan needs latency limits, such as --goodput ttft:500 tpot:30")
        if min(self.limits_ms.values()) < 1:
            raise SetupError("--goodput's limits are in ms, and must be at least 1")
        if not 0 < self.sweep_attainment <= 1:
            raise SetupError(f"--sweep-attainment must be in (0, 1], not {self.sweep_attainment}")
        for flag, value in ("--link-gbps", self.link_gbps), ("--request-rate", self.request_rate):
            if value is not None and not 0.001 <= value < math.inf:
                raise SetupError(f"{flag} must be a finite number from 0.001, not {value}")
