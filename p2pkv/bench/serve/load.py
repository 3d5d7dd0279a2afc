"""Sends a batch of prompts on a schedule that does not wait for the server."""

import asyncio
import itertools
import math
import random
import time
from contextlib import nullcontext
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from p2pkv.bench.serve.canary import Canary, Tally
from p2pkv.bench.serve.config import LoadConfig
from p2pkv.bench.serve.prompts import Prompt
from p2pkv.bench.serve.server import Json, Reply, Server


@dataclass(frozen=True)
class Run:
    rate: float
    replies: list[Reply]
    duration_s: float
    canaries: Tally | None


def schedule(count: int, rate: float, burstiness: float, chance: random.Random) -> list[float]:
    """When each request is due. The gaps are gamma-distributed, and scaled so that the rate is exact."""
    gaps = [1.0 if math.isinf(burstiness) else chance.gammavariate(burstiness, 1) for _ in range(count)]
    times = list(itertools.accumulate(gaps))
    return [moment / (times[-1] or 1) * count / rate for moment in times]


class Load:
    def __init__(
        self, server: Server, options: Json, config: LoadConfig, canary: Canary | None, quiet: bool
    ) -> None:
        self._server, self._options, self._config, self._canary = server, options, config, canary
        self._chance, self._quiet = random.Random(config.seed), quiet
        self._seats = asyncio.Semaphore(config.max_concurrency) if config.max_concurrency else nullcontext()

    async def warm_up(self, prompts: list[Prompt]) -> None:
        await asyncio.gather(*(self._send(prompt, 0) for prompt in prompts))

    async def run(self, prompts: list[Prompt], rate: float) -> Run:
        due = schedule(len(prompts), rate, self._config.burstiness, self._chance)
        landed, sends, failures = asyncio.Event(), [], 0
        progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[failed]} failed"),
            console=Console(stderr=True),
            refresh_per_second=2,  # drawing takes turns with the clock readings
            disable=self._quiet,
        )
        bar = progress.add_task(f"{rate:.3g} requests/s", total=len(prompts), failed=0)

        async def send(prompt: Prompt, due_at: float) -> Reply:
            nonlocal failures
            reply = await self._send(prompt, due_at)
            failures += bool(reply.error)
            progress.update(bar, advance=1, failed=failures)
            return reply

        with progress:
            flying = asyncio.ensure_future(self._canary.fly(landed)) if self._canary else None
            start = time.perf_counter()
            for prompt, after_s in zip(prompts, due, strict=True):
                await asyncio.sleep(max(0, start + after_s - time.perf_counter()))
                sends.append(asyncio.ensure_future(send(prompt, start + after_s)))
            replies = await asyncio.gather(*sends)
            duration_s = time.perf_counter() - start
        landed.set()
        return Run(rate, replies, duration_s, await flying if flying else None)

    async def _send(self, prompt: Prompt, due_at: float) -> Reply:
        async with self._seats:
            reply = await self._server.stream(prompt, self._options)
        reply.queued_s = max(0, reply.sent_at - due_at)
        return reply
