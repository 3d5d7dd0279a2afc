"""The operator's choices about routing, failover and balancing."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Routing = Literal["load", "round-robin"]


class Targets(NamedTuple):
    """The latencies that requests should keep. One that the operator has not stated is infinite."""

    ttft_s: float
    tpot_s: float


@dataclass(frozen=True)
class Policy:
    routing: Routing = "load"
    local_prefill_tokens: int = 0
    heartbeat_timeout_s: float = 4
    max_attempts: int = 4
    failover_timeout_s: float = 60
    role_fallback: bool = True
    targets: Targets | None = None  # they switch balancing on
    demand_window_s: float = 6  # the balancer goes by the load of this last while
