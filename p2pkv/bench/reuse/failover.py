"""The part `failover`: how much of a long prompt is computed again when its decode worker is killed.

One prefill and two decode workers share the device. Unrelated prompts push the stream's prompt out of the
prefill worker's caches, so that only one place in the fleet still holds it.
"""

import asyncio
import logging
import math
import os
import signal
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import pairwise

import torch
import uvloop

from p2pkv.bench import daemons, models
from p2pkv.bench.report import Row, against, figure
from p2pkv.bench.reuse import figures
from p2pkv.bench.reuse.figures import WorkerStatus, logged
from p2pkv.bench.serve.client import Client, Reply
from p2pkv.bench.serve.config import ServerConfig
from p2pkv.bench.serve.prompts import TokenPrompt
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

BLOCK_SIZE = 16
NUM_DECODE_WORKERS = 2
MAX_OUTPUT_TOKENS = 4096  # more than a stream gets through; it is cancelled once it has resumed
WAIT_TIMEOUT_S = 180
# Answers are sampled, so that two streams with one prompt share no more than that prompt.
_REQUEST_FIELDS = {"temperature": 1, "ignore_eos": True, "return_token_ids": True}


@dataclass(frozen=True, kw_only=True)
class _Sizes:
    model_changes: dict[str, int]  # to Llama-3.1-8B's config
    kv_bytes_per_token: int
    prompt_len: int
    filler_len: int  # of each unrelated prompt

    @property
    def pool_tokens(self) -> int:
        return self.prompt_len + MAX_OUTPUT_TOKENS + 4 * BLOCK_SIZE

    @property
    def host_tokens(self) -> int:
        """The tier holds the prompt, and the fillers that push it out of the pool."""
        return self.prompt_len + self.pool_tokens + 3 * self.filler_len


_GPU_SIZES = _Sizes(model_changes={}, kv_bytes_per_token=128 << 10, prompt_len=32768, filler_len=4096)
_CPU_SIZES = _Sizes(model_changes=models.TINY, kv_bytes_per_token=2 << 10, prompt_len=2048, filler_len=512)


@dataclass(frozen=True)
class _Stream:
    reply: Reply
    task: asyncio.Task[None]
    decode_pid: int


def measure(device: torch.device) -> list[Row]:
    sizes = _GPU_SIZES if device.type == "cuda" else _CPU_SIZES
    flags = ["--device", device, "--load-format", "dummy", "--decode", NUM_DECODE_WORKERS]
    flags += ["--block-size", BLOCK_SIZE, "--num-blocks", sizes.pool_tokens // BLOCK_SIZE]
    flags += ["--kv-offloading-size", sizes.host_tokens * sizes.kv_bytes_per_token / (1 << 30)]
    flags += ["--max-num-seqs", 1]  # a second stream then goes to the other decode worker
    log.info("starting 1P2D")
    with models.dummy_model(**sizes.model_changes) as model, daemons.running("serve", model, *flags) as port:
        return uvloop.run(_measure(port, sizes))


async def _measure(port: int, sizes: _Sizes) -> list[Row]:
    async with Client(ServerConfig(port=port)) as client:
        await client.wait_until_ready(_REQUEST_FIELDS)
        fleet = _Fleet(port, client, sizes)
        return logged(await fleet.fail_over_from_host_tier()) + logged(await fleet.fail_over_from_peer())


@dataclass(frozen=True)
class _Fleet:
    port: int
    client: Client
    sizes: _Sizes

    async def fail_over_from_host_tier(self) -> list[Row]:
        await self._wait_for(_is_linked, "the workers' links")
        prompt = models.fresh_prompt(self.sizes.prompt_len)
        # Without a handoff, it is the prefill worker's tier that keeps the prompt.
        await self._prefill(prompt)
        async with self._streaming(prompt) as stream:
            await self._fill(self.sizes.pool_tokens)
            return await self._kill("failover from a host tier", stream)

    async def fail_over_from_peer(self) -> list[Row]:
        await self._wait_for(_is_linked, "the killed worker's restart")
        prompt = models.fresh_prompt(self.sizes.prompt_len)
        async with self._streaming(prompt) as first, self._streaming(prompt, beside=first) as stream:
            first.task.cancel()  # its decode worker keeps the prompt, and is free to take over
            await self._fill(self.sizes.host_tokens)
            return await self._kill("failover from another decode worker", stream)

    async def _prefill(self, prompt: list[int]) -> None:
        """A request for one token stays on the prefill worker."""
        reply = await self.client.stream(TokenPrompt((prompt,), 1), _REQUEST_FIELDS)
        if reply.error:
            raise SetupError(f"a request failed: {reply.error}")

    async def _fill(self, num_tokens: int) -> None:
        """Push everything older out of a cache of this size on the prefill worker."""
        for _ in range(math.ceil(num_tokens / self.sizes.filler_len) + 1):
            await self._prefill(models.fresh_prompt(self.sizes.filler_len))

    @asynccontextmanager
    async def _streaming(self, prompt: list[int], beside: _Stream | None = None) -> AsyncIterator[_Stream]:
        """Start a stream, and wait until it is on a decode worker other than that of `beside`."""
        reply = Reply(TokenPrompt((prompt,), MAX_OUTPUT_TOKENS), time.perf_counter())
        before = await figures.settled_workers(self.port)
        candidates = [worker for worker in before if not beside or worker["pid"] != beside.decode_pid]
        task = asyncio.create_task(self.client.stream_into(reply, _REQUEST_FIELDS))
        try:
            after = await self._wait_for(lambda now: bool(_decoding_pids(candidates, now)), "a handoff", task)
            yield _Stream(reply, task, _decoding_pids(candidates, after)[0])
        finally:
            task.cancel()

    async def _kill(self, name: str, stream: _Stream) -> list[Row]:
        reply = stream.reply
        survivors = [
            worker
            for worker in await figures.settled_workers(self.port)
            if worker["pid"] != stream.decode_pid
        ]
        os.kill(stream.decode_pid, signal.SIGKILL)
        answer_len = len(reply.token_ids)
        last_event = len(reply.arrivals) - 1
        await self._wait_for(lambda now: bool(_decoding_pids(survivors, now)), "the failover", stream.task)
        pids = {worker["pid"] for worker in survivors}
        after = [worker for worker in await figures.settled_workers(self.port) if worker["pid"] in pids]

        def num_computed(role: str) -> int:
            counts = figures.increase(survivors, [worker for worker in after if worker["role"] == role])
            return counts["prompt_tokens_computed"] + counts["tokens_recomputed"]

        pause_s = max(later - earlier for earlier, later in pairwise(reply.arrivals[last_event:]))
        return [
            against(
                f"{name}: recomputed on prefill", num_computed("prefill"), "one block", BLOCK_SIZE, "tokens"
            ),
            against(
                f"{name}: recomputed on decode",
                num_computed("decode"),
                "the answer so far",
                answer_len,
                "tokens",
            ),
            figure(f"{name}: the stream's pause", 1000 * pause_s, "ms"),
            *figures.fetch_rows(name, figures.increase(survivors, after)),
        ]

    async def _wait_for(
        self,
        condition: Callable[[list[WorkerStatus]], bool],
        what: str,
        stream: asyncio.Task[None] | None = None,
    ) -> list[WorkerStatus]:
        deadline = time.monotonic() + WAIT_TIMEOUT_S
        while not condition(workers := await figures.workers(self.port)):
            if stream and stream.done():
                raise SetupError(f"the stream ended before {what}: {stream.exception() or 'it was complete'}")
            if time.monotonic() > deadline:
                raise SetupError(f"waited {WAIT_TIMEOUT_S} s for {what}")
            await asyncio.sleep(0.1)
        return workers


def _is_linked(workers: list[WorkerStatus]) -> bool:
    """Whether the prefill worker has an open link to each decode worker, and one from it."""
    num_open = sum(link["state"] == "open" for worker in workers for link in worker["links"])
    return len(workers) == 1 + NUM_DECODE_WORKERS and num_open >= 2 * NUM_DECODE_WORKERS


def _decoding_pids(before: list[WorkerStatus], now: list[WorkerStatus]) -> list[int]:
    """The decode workers in `before` that have generated tokens since."""
    generated = {worker["pid"]: worker["tokens_generated"] for worker in before if worker["role"] == "decode"}
    return [
        worker["pid"] for worker in now if worker["tokens_generated"] > generated.get(worker["pid"], math.inf)
    ]
