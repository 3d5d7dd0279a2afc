"""Sends a batch of prompts in an open loop: the arrival times do not depend on the server's replies."""

import asyncio
import itertools
import math
import random
import time
from contextlib import nullcontext
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from p2pkv.bench.serve.canary import Canary, CanaryResults
from p2pkv.bench.serve.client import Client, Json, Reply
from p2pkv.bench.serve.config import LoadConfig
from p2pkv.bench.serve.prompts import Prompt


@dataclass(frozen=True)
class LoadResult:
    rate: float
    replies: list[Reply]  # in the order sent
    duration_s: float
    canaries: CanaryResults | None


def arrival_times(count: int, rate: float, burstiness: float, rng: random.Random) -> list[float]:
    """When each request is due. The gaps are gamma-distributed, and scaled so that the rate is exact."""
    gaps = [1.0 if math.isinf(burstiness) else rng.gammavariate(burstiness, 1) for _ in range(count)]
    unscaled_times = list(itertools.accumulate(gaps))
    unscaled_duration = unscaled_times[-1] or 1  # at a tiny burstiness, every gap can round to 0
    return [unscaled / unscaled_duration * count / rate for unscaled in unscaled_times]


class LoadGenerator:
    """Owns the random arrival times and the --max-concurrency limit. Only the event loop may call it."""

    def __init__(
        self, client: Client, request_fields: Json, config: LoadConfig, canary: Canary | None, quiet: bool
    ) -> None:
        self._client = client
        self._request_fields = request_fields
        self._config = config
        self._canary = canary
        self._quiet = quiet
        self._rng = random.Random(config.seed)
        limit = config.max_concurrency
        self._concurrency_limit = asyncio.Semaphore(limit) if limit else nullcontext()

    async def warm_up(self, prompts: list[Prompt]) -> None:
        await asyncio.gather(*(self._send(prompt, due_at=0) for prompt in prompts))

    async def run(self, prompts: list[Prompt], rate: float) -> LoadResult:
        offsets_s = arrival_times(len(prompts), rate, self._config.burstiness, self._rng)
        progress = self._new_progress()
        bar = progress.add_task(f"{rate:.3g} requests/s", total=len(prompts), failed=0)
        num_failed = 0

        async def send_and_count(prompt: Prompt, due_at: float) -> Reply:
            nonlocal num_failed
            reply = await self._send(prompt, due_at)
            if reply.error:
                num_failed += 1
            progress.update(bar, advance=1, failed=num_failed)
            return reply

        load_ended = asyncio.Event()
        with progress:
            canary_task = (
                asyncio.ensure_future(self._canary.repeat_until(load_ended)) if self._canary else None
            )
            tasks = []
            start = time.perf_counter()
            for prompt, offset_s in zip(prompts, offsets_s, strict=True):
                due_at = start + offset_s
                await asyncio.sleep(max(0, due_at - time.perf_counter()))
                tasks.append(asyncio.ensure_future(send_and_count(prompt, due_at)))
            replies = await asyncio.gather(*tasks)
            duration_s = time.perf_counter() - start
        load_ended.set()
        canaries = await canary_task if canary_task else None
        return LoadResult(rate, replies, duration_s, canaries)

    async def _send(self, prompt: Prompt, due_at: float) -> Reply:
        async with self._concurrency_limit:
            reply = await self._client.stream(prompt, self._request_fields)
        reply.queued_s = max(0, reply.sent_at - due_at)
        return reply

    def _new_progress(self) -> Progress:
        return Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[failed]} failed"),
            console=Console(stderr=True),
            refresh_per_second=2,  # drawing holds the GIL, which delays the timestamps of arriving tokens
            disable=self._quiet,
        )
