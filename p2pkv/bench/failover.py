"""`p2pkv bench failover`: how long a stream pauses when its decode worker is killed, frozen or drained."""

import asyncio
import logging
import os
import signal
import time
from dataclasses import dataclass
from statistics import median

import torch
import uvloop

from p2pkv.bench import client, daemons, models
from p2pkv.bench.report import Row

log = logging.getLogger(__name__)

PROMPT_TOKENS = 1024
OUTPUT_TOKENS = 600
TOKENS_BEFORE_SIGNAL = 50
NUM_DECODE_WORKERS = 2
SIGNAL_BY_EVENT = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "drain": signal.SIGTERM}


@dataclass(frozen=True)
class _Trial:
    longest_gap_ms: float
    median_gap_ms: float
    tokens_recomputed: int


def run(device: torch.device, repeats: int) -> list[Row]:
    flags = ["--device", device, "--load-format", "dummy"]
    flags += ["--decode", NUM_DECODE_WORKERS, "--max-num-seqs", 2, "--num-blocks", 256]
    config_changes = {} if device.type == "cuda" else models.TINY | {"num_hidden_layers": 16}
    rows: list[Row] = []
    with models.dummy_model(**config_changes) as model, daemons.running("serve", model, *flags) as port:
        for event, signal_number in SIGNAL_BY_EVENT.items():
            log.info("measuring a %s", event)
            # `serve` does not restart a drained worker, so the drain comes last and runs only once.
            num_trials = 1 if event == "drain" else repeats
            trials = [uvloop.run(_signal_during_stream(port, signal_number)) for _ in range(num_trials)]
            rows.append(
                {
                    "event": event,
                    "longest_gap_ms": median(trial.longest_gap_ms for trial in trials),
                    "median_gap_ms": median(trial.median_gap_ms for trial in trials),
                    "tokens_recomputed": median(trial.tokens_recomputed for trial in trials),
                }
            )
    return rows


async def _signal_during_stream(port: int, signal_number: int) -> _Trial:
    """Start a stream, and send the signal to the decode worker that serves it."""
    while not _are_links_open(port):
        time.sleep(0.25)
    time.sleep(1)  # /status lags, and its counters must include all of the previous trial
    before = {worker["pid"]: worker for worker in daemons.workers(port)}

    def increase_by_pid(counter: str) -> dict[int, int]:
        return {
            worker["pid"]: worker[counter] - before[worker["pid"]][counter]
            for worker in daemons.workers(port)
            if worker["role"] == "decode" and worker["pid"] in before
        }

    streaming = asyncio.create_task(client.stream(port, PROMPT_TOKENS, OUTPUT_TOKENS))
    busy_pids: list[int] = []
    while not busy_pids and not streaming.done():
        await asyncio.sleep(0.1)
        generated = await asyncio.to_thread(increase_by_pid, "tokens_generated")
        busy_pids = [pid for pid, num_tokens in generated.items() if num_tokens >= TOKENS_BEFORE_SIGNAL]
    if streaming.done():
        raise RuntimeError(f"the stream ended too soon, after {len(streaming.result().events())} events")
    victim = busy_pids[0]
    os.kill(victim, signal_number)

    response = await streaming
    gaps = client.gaps_ms(response.token_times()[1:])  # the first gap is the handoff's
    generated = increase_by_pid("tokens_generated")
    recomputed = increase_by_pid("tokens_recomputed")
    if signal_number == signal.SIGSTOP:
        os.kill(victim, signal.SIGCONT)
    if not any(num_tokens for pid, num_tokens in generated.items() if pid != victim):
        raise RuntimeError("the stream ended before it reached the other worker")
    return _Trial(max(gaps), median(gaps), sum(recomputed.values()))


def _are_links_open(port: int) -> bool:
    """Whether the prefill worker has a link to every decode worker, including one that was restarted."""
    return any(
        sum(link["state"] == "open" for link in worker["links"]) == NUM_DECODE_WORKERS
        for worker in daemons.workers(port)
    )
