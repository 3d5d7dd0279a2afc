"""Runs the chosen parts of the reuse benchmark."""

import logging
from collections.abc import Callable
from functools import partial

import torch

from p2pkv.bench.engine.run import in_subprocess
from p2pkv.bench.report import Row
from p2pkv.bench.reuse import conversations, failover, host_tier
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

# The parts that share no deployment with another.
_SEPARATE_PARTS: dict[str, Callable[[torch.device], list[Row]]] = {
    "host-tier": partial(in_subprocess, host_tier.measure),
    "failover": failover.measure,
}
PARTS = (*conversations.PARTS, *_SEPARATE_PARTS)


def run(device: torch.device, parts: list[str]) -> list[Row]:
    """With no `parts`, run all that suit the device."""
    on_gpu = device.type == "cuda"
    parts = parts or [part for part in PARTS if on_gpu or part != "host-tier"]
    if "host-tier" in parts and not on_gpu:
        raise SetupError("--only host-tier needs a GPU")
    for part in parts:
        if part not in PARTS:
            raise SetupError(f"--only must be one of {', '.join(PARTS)}, not {part!r}")
    rows = []
    if any(part in parts for part in conversations.PARTS):
        rows += conversations.measure(device, parts)
    for part, measure in _SEPARATE_PARTS.items():
        if part in parts:
            log.info("measuring %s", part)
            rows += measure(device)
    return rows
