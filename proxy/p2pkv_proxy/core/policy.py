"""The operator's choices about routing and failover."""

from dataclasses import dataclass
from typing import Literal

Routing = Literal["load", "round-robin"]


@dataclass(frozen=True)
class Policy:
    routing: Routing = "load"
    local_prefill_tokens: int = 0
    heartbeat_timeout_s: float = 4
    max_attempts: int = 4
    failover_timeout_s: float = 60
