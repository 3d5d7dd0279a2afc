"""The operator's choices about routing, failover and balancing."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from p2pkv.protocol.costs import STEP_SHARE_OF_TARGET, longest_step_s

Routing = Literal["load", "round-robin"]


class Targets(NamedTuple):
    """The latencies that requests should keep. One that the operator has not stated is infinite."""

    ttft_s: float = math.inf
    tpot_s: float = math.inf  # for the mean of a stream's gaps between tokens
    itl_s: float = math.inf  # for each of them

    @staticmethod
    def from_ms(ttft_ms: float | None, tpot_ms: float | None, itl_ms: float | None) -> "Targets | None":
        """None if none is stated."""
        stated_ms = ttft_ms, tpot_ms, itl_ms
        return Targets(*((ms or math.inf) / 1000 for ms in stated_ms)) if any(stated_ms) else None

    @property
    def step_s(self) -> float:
        """How long the steps of a busy worker with streams take on average."""
        return min(STEP_SHARE_OF_TARGET * self.tpot_s, self.longest_step_s)

    @property
    def longest_step_s(self) -> float:
        return longest_step_s(self.tpot_s, self.itl_s)


@dataclass(frozen=True)
class Policy:
    routing: Routing = "load"
    local_prefill_tokens: int = 0
    heartbeat_timeout_s: float = 4
    max_attempts: int = 4
    failover_timeout_s: float = 60
    role_fallback: bool = True
    targets: Targets | None = None  # they switch balancing on
    demand_window_s: float = 6  # the balancer goes by the load of this last while, or longer if it is light
