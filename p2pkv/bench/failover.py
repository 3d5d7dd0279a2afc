"""`p2pkv bench failover`: how long a stream pauses when its decode worker goes away."""

import asyncio
import logging
import os
import signal
import time
from statistics import median

import torch
import uvloop

from p2pkv.bench import client, daemons, models
from p2pkv.bench.report import Row

log = logging.getLogger(__name__)

PROMPT_TOKENS, OUTPUT_TOKENS, TOKENS_BEFORE = 1024, 600, 50
EVENTS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "drain": signal.SIGTERM}


def run(device: torch.device, repeats: int) -> list[Row]:
    flags = ["--device", device, "--load-format", "dummy"]
    flags += ["--decode", 2, "--max-num-seqs", 2, "--num-blocks", 256]
    shape = {} if device.type == "cuda" else models.TINY | {"num_hidden_layers": 16}
    rows: list[Row] = []
    with models.made_up(**shape) as model, daemons.running("serve", model, *flags) as port:
        for event, number in EVENTS.items():
            log.info("measuring a %s", event)
            # `serve` restarts a worker that dies, and not one that was drained.
            runs = [uvloop.run(_disturb(port, number)) for _ in range(1 if event == "drain" else repeats)]
            pause_ms, usual_ms, recomputed = map(median, zip(*runs, strict=True))
            rows.append(
                {
                    "event": event,
                    "longest_gap_ms": pause_ms,
                    "median_gap_ms": usual_ms,
                    "tokens_recomputed": recomputed,
                }
            )
    return rows


async def _disturb(port: int, number: int) -> tuple[float, float, float]:
    while not any(
        sum(link["state"] == "open" for link in each["links"]) == 2 for each in daemons.workers(port)
    ):
        time.sleep(0.25)
    time.sleep(1)  # until the status is from after the last event
    before = {worker["pid"]: worker for worker in daemons.workers(port)}

    def gained(counter: str) -> dict[int, int]:
        now = [each for each in daemons.workers(port) if each["role"] == "decode" and each["pid"] in before]
        return {each["pid"]: each[counter] - before[each["pid"]][counter] for each in now}

    streaming, victims = asyncio.create_task(client.stream(port, PROMPT_TOKENS, OUTPUT_TOKENS)), list[int]()
    while not (victims or streaming.done()):
        await asyncio.sleep(0.1)
        generated = await asyncio.to_thread(gained, "tokens_generated")
        victims = [pid for pid, tokens in generated.items() if tokens >= TOKENS_BEFORE]
    if streaming.done():
        raise RuntimeError(f"the stream ended too soon, after {len(streaming.result().events())} events")
    os.kill(victims[0], number)
    gaps = client.gaps_ms((await streaming).token_times()[1:])
    generated, recomputed = gained("tokens_generated"), gained("tokens_recomputed")
    if number == signal.SIGSTOP:
        os.kill(victims[0], signal.SIGCONT)
    if not any(tokens for pid, tokens in generated.items() if pid != victims[0]):
        raise RuntimeError("the stream ended before it reached the other worker")
    return max(gaps), median(gaps), sum(recomputed.values())
