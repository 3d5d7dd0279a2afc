"""The same work through real daemons and HTTP."""

import asyncio
import statistics
import time

import torch
import uvloop

from p2pkv.bench import client, daemons, models
from p2pkv.bench.engine.steps import CONTEXT, STEPS, Steps
from p2pkv.bench.report import Row, against

GPU_SHARE = 0.9


def measure(device: torch.device, steps: Steps) -> list[Row]:
    flags = ["--device", device, "--load-format", "dummy", "--gpu-memory-utilization", GPU_SHARE]
    free_before, total = torch.cuda.mem_get_info(device)
    with models.made_up() as model:
        started = time.monotonic()
        with daemons.running("serve", model, *flags) as port:
            start_up = time.monotonic() - started
            first_token = statistics.median(
                first for first, _ in uvloop.run(client.one_by_one(port, 1024, 15))
            )
            gaps = uvloop.run(_full_batch(port))
            split = uvloop.run(_beside_long_prompts(port))
            used = free_before - torch.cuda.mem_get_info(device)[0]
        with daemons.running("serve", model, *flags, "--colocated", 1) as port:
            colocated = uvloop.run(_beside_long_prompts(port))
    return [
        against("first token, 1024 tokens", first_token, "prefill", steps.prefill_1024_ms),
        against("mean token gap, batch 64", statistics.mean(gaps), "step", steps.batch_64_ms),
        against("p99 token gap, batch 64", _p99(gaps), "step", steps.batch_64_ms),
        against("p99 token gap beside 8192-token prompts", _p99(split), "colocated", _p99(colocated)),
        against("GPU memory of 1P1D", used / 2**30, "allowed", GPU_SHARE * total / 2**30, "GiB"),
        {"work": "start-up of 1P1D", "measured": start_up, "unit": "s"},
    ]


def _p99(values: list[float]) -> float:
    return statistics.quantiles(values, n=100)[-1]


async def _full_batch(port: int) -> list[float]:
    """Token gaps over as many steps, at the same mean context, as the step was measured with."""
    lead = 320  # more tokens than the first request gets while the other prompts are computed
    results = await client.streams(port, [CONTEXT - lead] * 64, 2 * lead)
    times = [result.token_times() for result in results]
    middle = statistics.median(each[lead] for each in times)
    windows = []
    for each in times:
        at = sum(moment < middle for moment in each)
        if not STEPS // 2 < at < len(each) - STEPS // 2:
            raise RuntimeError("the 64 streams never ran together")
        windows.append(each[at - STEPS // 2 : at + STEPS // 2 + 1])
    return [gap for window in windows for gap in client.gaps_ms(window)]


async def _beside_long_prompts(port: int) -> list[float]:
    """The token gaps of 16 streams while a long prompt arrives twice a second."""
    background = asyncio.ensure_future(client.streams(port, [128] * 16, 400))
    prompts = []
    while not (await asyncio.wait([background], timeout=0.5))[0]:
        prompts.append(asyncio.ensure_future(client.stream(port, 8192, 2)))
    for result in await asyncio.gather(*prompts):
        result.events()
    return [gap for result in background.result() for gap in client.gaps_ms(result.token_times())]
