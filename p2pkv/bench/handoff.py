"""`p2pkv bench handoff`: what a client pays for the split, against a colocated worker."""

import logging
from statistics import median

import torch
import uvloop

from p2pkv.bench import client, daemons, models
from p2pkv.bench.report import Row

log = logging.getLogger(__name__)


def run(device: torch.device, tokens: int, repeats: int) -> list[Row]:
    setups = {"colocated": ["--colocated", "1"]}
    for transport in ("cuda-ipc", "nccl") if device.type == "cuda" else ("tcp",):
        setups[transport] = ["--transport", transport]
    setups[f"{transport}, no streaming"] = [*setups[transport], "--no-kv-streaming"]
    flags = f"--device {device} --load-format dummy --max-num-seqs 2 --num-blocks {tokens // 8 + 8}".split()
    rows: list[Row] = []
    with models.made_up(**{} if device.type == "cuda" else models.TINY) as model:
        for name, setup in setups.items():
            log.info("measuring %s", name)
            with daemons.running("serve", model, *flags, *setup) as port:
                times = uvloop.run(client.one_by_one(port, tokens, repeats))
            log.info("first two tokens after %.1f and %.1f ms", *map(median, zip(*times, strict=True)))
            rows.append(
                {
                    "setup": name,
                    "first_token_ms": median(first for first, _ in times),
                    "gap_ms": median(second - first for first, second in times),
                    "second_token_ms": median(second for _, second in times),
                }
            )
    return rows
