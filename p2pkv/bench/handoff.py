"""`p2pkv bench handoff`: how much later a request's first tokens come with 1P1D than when colocated."""

import logging
from statistics import median

import torch
import uvloop

from p2pkv.bench import client, daemons, models
from p2pkv.bench.report import Row

log = logging.getLogger(__name__)


def run(device: torch.device, prompt_len: int, repeats: int) -> list[Row]:
    on_gpu = device.type == "cuda"
    transports = ["cuda-ipc", "nccl"] if on_gpu else ["tcp"]
    flags_by_setup = {"colocated": ["--colocated", "1"]}
    for transport in transports:
        flags_by_setup[transport] = ["--transport", transport]
    slowest = transports[-1]
    flags_by_setup[f"{slowest}, no streaming"] = ["--transport", slowest, "--no-kv-streaming"]
    common_flags = ["--device", device, "--load-format", "dummy"]
    common_flags += ["--max-num-seqs", 2, "--num-blocks", prompt_len // 8 + 8]
    config_changes = {} if on_gpu else models.TINY

    rows: list[Row] = []
    with models.dummy_model(**config_changes) as model:
        for setup, flags in flags_by_setup.items():
            log.info("measuring %s", setup)
            with daemons.running("serve", model, *common_flags, *flags) as port:
                timings = uvloop.run(client.time_first_tokens(port, prompt_len, repeats))
            first_ms = median(timing.first_ms for timing in timings)
            second_ms = median(timing.second_ms for timing in timings)
            gap_ms = median(timing.second_ms - timing.first_ms for timing in timings)
            log.info("first two tokens after %.1f and %.1f ms", first_ms, second_ms)
            rows.append(
                {"setup": setup, "first_token_ms": first_ms, "gap_ms": gap_ms, "second_token_ms": second_ms}
            )
    return rows
