"""Makes a profile. It starts a colocated worker, gives it loads of many shapes, and takes its cost model.

Every worker fits that model to the steps that it runs. So the loads need only bring about each kind of step.
"""

import asyncio
import logging
import random
import statistics
import time
from collections.abc import Awaitable, Iterator
from dataclasses import fields
from typing import Any

import torch
import uvloop

from p2pkv.bench import client, daemons
from p2pkv.bench.report import hardware
from p2pkv.planner.profile import VERSION, OtherCache, Profile, StepCosts
from p2pkv.protocol.control import HEARTBEAT_INTERVAL_S
from p2pkv.protocol.costs import StepShape
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.devices import choose_devices

log = logging.getLogger(__name__)

MAX_PROMPT_TOKENS = 32768
SHORT_PROMPT_TOKENS = 16
STREAM_TOKENS = 48
CONTEXT_LENS = 128, 1024, 4096
POOL_SHARE = 0.8  # that a load may fill, so that nothing is preempted
# Each series of loads grows until one takes this long. That bounds the whole on a slow device too.
MAX_LOAD_S = 3
# A plan's command is for another machine.
_MACHINE_FLAGS = "device", "download_dir", "host", "advertise_host", "kv_port", "kv_data_port", "metrics_port"


def measure_profile(model: str, config: WorkerConfig) -> Profile:
    device = choose_devices(config.device)[0]
    log.info("starting a worker on %s", device)
    with daemons.running("serve", model, "--colocated", 1, *_as_flags(config)) as port:
        (status,) = daemons.workers(port)
        short_prompt_s = uvloop.run(_Loads(port, status).run())
        time.sleep(4 * HEARTBEAT_INTERVAL_S)
        (status,) = daemons.workers(port)
    costs = StepCosts(**status["costs"])
    short_step_s = costs.model().step_s(StepShape.of_chunks([(0, _short_len(status))]))
    return Profile(
        version=VERSION,
        model=model,
        flags=_as_flags(config, leave_out=_MACHINE_FLAGS),
        hardware=hardware(torch.device(status["device"])),
        is_gpu=device.type == "cuda",
        tensor_parallel_size=status["tensor_parallel_size"],
        max_model_len=status["max_model_len"],
        max_num_seqs=status["max_num_seqs"],
        max_num_batched_tokens=status["max_num_batched_tokens"],
        block_size=status["block_size"],
        num_blocks=status["blocks_total"],
        num_host_blocks=status["host_blocks_total"],
        prefix_caching=status["prefix_caching"],
        kv_bytes_per_token=status["kv_bytes_per_token"],
        other_caches=[
            OtherCache(
                kind=group["kind"],
                num_tokens_to_resume=group["num_tokens_to_resume"],
                num_blocks=group["blocks_total"],
                bytes_per_token=group["bytes_per_token"],
            )
            for group in status["other_groups"]
        ],
        costs=costs,
        request_overhead_s=max(0, short_prompt_s - short_step_s),
    )


def _as_flags(config: WorkerConfig, leave_out: tuple[str, ...] = ()) -> list[str]:
    flags = []
    for field in fields(config):
        value = getattr(config, field.name)
        name = field.name.replace("_", "-")
        if value == field.default or field.name in leave_out:
            continue
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        else:
            flags += f"--{name}", str(value)
    return flags


def _short_len(status: dict[str, Any]) -> int:
    return int(
        min(SHORT_PROMPT_TOKENS, status["max_num_batched_tokens"], max(1, status["max_model_len"] - 1))
    )


def _ladder(first: int, last: int, factor: int) -> Iterator[int]:
    """`last` is always among them, unless it is below `first`."""
    while first < last:
        yield first
        first *= factor
    if last > 0:
        yield last


class _Loads:
    """Sends one worker its loads, one after another. Only the event loop calls it."""

    def __init__(self, port: int, status: dict[str, Any]) -> None:
        self._port = port
        self._status = status
        self._pool_tokens = int(POOL_SHARE * status["blocks_total"] * status["block_size"])
        self._max_len = min(status["max_model_len"], self._pool_tokens, MAX_PROMPT_TOKENS)
        self._rng = random.Random(0)

    async def run(self) -> float:
        """Returns the time to the first token of a short prompt on the idle worker."""
        log.info("timing prompts")
        for length in _ladder(2, self._max_len - 1, factor=2):
            if await _is_slow(self._prompts(length)):
                break
        for context_len in _ladder(
            CONTEXT_LENS[0], min(CONTEXT_LENS[-1], self._max_len - 2 * STREAM_TOKENS), 6
        ):
            log.info("timing streams with contexts of %d tokens", context_len)
            most = min(self._status["max_num_seqs"], self._pool_tokens // (context_len + 2 * STREAM_TOKENS))
            for num_streams in _ladder(1, most, factor=3):
                if await _is_slow(self._streams(num_streams, context_len)):
                    break
        log.info("timing prompts among streams")
        for length in _ladder(64, min(2048, self._max_len - 2 * STREAM_TOKENS), factor=2):
            if await _is_slow(self._steady_arrivals(length)):
                break
        times = []
        for _ in range(9):
            await asyncio.sleep(0.05)
            response = await self._send(self._tokens(_short_len(self._status)), 1)
            times.append(response.token_times()[0] - response.sent_at)
        return statistics.median(times)

    async def _prompts(self, length: int) -> None:
        """Two fresh prompts of different lengths, and then more text after the second, which is cached."""
        for each in length, length * 3 // 4 + 1:
            prompt = self._tokens(each)
            await self._send(prompt, 1)
        for num_new_tokens in 32, 256:
            if length * 3 // 4 + num_new_tokens < length:
                await self._send(prompt + self._tokens(num_new_tokens), 1)

    async def _streams(self, count: int, context_len: int) -> None:
        await asyncio.gather(*(self._send(self._tokens(context_len), STREAM_TOKENS) for _ in range(count)))

    async def _steady_arrivals(self, length: int) -> None:
        """Clients whose answers differ in length, so that each new prompt meets the others' streams."""

        async def converse() -> None:
            for _ in range(3):
                prompt = self._tokens(self._rng.randint(length // 2 + 1, length))
                await self._send(prompt, self._rng.randint(2, STREAM_TOKENS))

        most_clients = min(self._status["max_num_seqs"], self._pool_tokens // (length + 2 * STREAM_TOKENS))
        num_clients = min(most_clients, 24 if self._status["device"].startswith("cuda") else 4)
        await asyncio.gather(*(converse() for _ in range(num_clients)))

    def _tokens(self, count: int) -> list[int]:
        return self._rng.choices(range(self._status["vocab_size"]), k=count)

    async def _send(self, prompt: list[int], max_tokens: int) -> client.Stream:
        """Greedy streams of a dummy model fall into the same tokens, and so into the same experts."""
        fields = {"prompt": prompt, "temperature": 1}
        response = await client.stream_from(self._port, "/v1/completions", fields, max_tokens)
        response.events()  # raises if the request failed
        return response


async def _is_slow(load: Awaitable[None]) -> bool:
    started_at = time.monotonic()
    await load
    return time.monotonic() - started_at > MAX_LOAD_S
