"""`--only http`: latency and throughput through real daemons, with 1P1D and with a colocated worker.

A deployment takes over half a minute to start on a GPU, so each starts once and gets all of its loads.
"""

import asyncio
import logging
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
import uvloop

from p2pkv.bench import client, daemons, models
from p2pkv.bench.engine.step_timer import NUM_TIMED_STEPS
from p2pkv.bench.engine.steps import CONTEXT_LEN, Steps
from p2pkv.bench.report import Row, against, figure

log = logging.getLogger(__name__)

GPU_MEMORY_UTILIZATION = 0.9
LONG_PROMPT_INTERVAL_S = 0.5
SHORT_PROMPT_LEN = 32


@dataclass(frozen=True)
class Load:
    """Requests of one size that are all sent at once."""

    num_requests: int
    prompt_len: int
    output_len: int

    def __str__(self) -> str:
        return f"{self.num_requests} requests, {self.prompt_len} in, {self.output_len} out"


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """The defaults are the benchmark's, and suit Llama-3.1-8B on one GPU. A test passes smaller ones."""

    model_changes: dict[str, int] = field(default_factory=dict)  # to Llama-3.1-8B's config
    first_token_prompt_len: int = 1024
    # Halfway through their output, these have the context at which the step was timed. The first request
    # gets fewer than 320 tokens while the other prompts are computed, so all 64 then run together.
    full_batch: Load = Load(64, CONTEXT_LEN - 320, 2 * 320)
    background: Load = Load(16, 128, 400)  # the streams that long prompts disturb
    long_prompt_len: int = 8192
    throughput_loads: tuple[Load, ...] = (Load(96, 1024, 128), Load(24, 8192, 128))
    # A token budget is the colocated worker's --max-num-batched-tokens. Each one costs a start.
    default_token_budget: int = 8192
    low_latency_token_budget: int = 512  # what an operator who wants steady streams would set
    other_token_budgets: tuple[int, ...] = (2048,)


@dataclass(frozen=True)
class _Result:
    """What is measured on 1P1D and on each colocated worker alike."""

    p99_gap_ms: float  # beside long prompts
    requests_per_s: dict[Load, float]


def measure(device: torch.device, steps: Steps, sizes: Sizes | None = None) -> list[Row]:
    sizes = sizes or Sizes()
    flags = ["--device", device, "--load-format", "dummy", "--gpu-memory-utilization", GPU_MEMORY_UTILIZATION]
    token_budgets = [sizes.default_token_budget, sizes.low_latency_token_budget, *sizes.other_token_budgets]
    free_bytes_before = _free_gpu_bytes(device)
    with models.dummy_model(**sizes.model_changes) as model:
        started_at = time.monotonic()
        with daemons.running("serve", model, *flags) as port:
            start_up_s = time.monotonic() - started_at
            rows = _against_the_step_loop(port, steps, sizes)
            p99_gap_ms = _p99(uvloop.run(_gaps_beside_long_prompts(port, sizes)))
            used_bytes = free_bytes_before - _free_gpu_bytes(device)
            split = _Result(p99_gap_ms, _throughputs(port, sizes))
        colocated = {budget: _measure_colocated(model, flags, budget, sizes) for budget in token_budgets}

    rows += _latency_rows(split, colocated, sizes)
    if device.type == "cuda":
        _, total_bytes = torch.cuda.mem_get_info(device)
        allowed_bytes = GPU_MEMORY_UTILIZATION * total_bytes
        rows.append(
            against("GPU memory of 1P1D", used_bytes / 2**30, "allowed", allowed_bytes / 2**30, "GiB")
        )
    rows.append(figure("start-up of 1P1D", start_up_s, "s"))
    for load in sizes.throughput_loads:
        rows += _throughput_rows(split, colocated, load)
    return rows


def _measure_colocated(model: Path, flags: list[object], token_budget: int, sizes: Sizes) -> _Result:
    log.info("measuring a colocated worker with --max-num-batched-tokens %d", token_budget)
    with daemons.running(
        "serve", model, *flags, "--colocated", 1, "--max-num-batched-tokens", token_budget
    ) as port:
        gaps = uvloop.run(_gaps_beside_long_prompts(port, sizes))
        return _Result(_p99(gaps), _throughputs(port, sizes))


def _against_the_step_loop(port: int, steps: Steps, sizes: Sizes) -> list[Row]:
    """These rows show what the proxy, HTTP and the handoff add to the bare step loop."""
    prompt_len = sizes.first_token_prompt_len
    batch_size = sizes.full_batch.num_requests
    short_first_token_ms = _first_token_ms(port, SHORT_PROMPT_LEN)
    first_token_ms = _first_token_ms(port, prompt_len)
    gaps = uvloop.run(_gaps_in_a_full_batch(port, sizes.full_batch))
    return [
        figure(f"first token of a short prompt, {SHORT_PROMPT_LEN} tokens", short_first_token_ms, "ms"),
        against(f"first token, {prompt_len} tokens", first_token_ms, "prefill", steps.prefill_1024_ms),
        against(f"mean token gap, batch {batch_size}", statistics.mean(gaps), "step", steps.batch_64_ms),
        against(f"p99 token gap, batch {batch_size}", _p99(gaps), "step", steps.batch_64_ms),
    ]


def _first_token_ms(port: int, prompt_len: int) -> float:
    timings = uvloop.run(client.time_first_tokens(port, prompt_len, repeats=15))
    return statistics.median(timing.first_ms for timing in timings)


def _latency_rows(split: _Result, colocated: dict[int, _Result], sizes: Sizes) -> list[Row]:
    work = f"p99 token gap beside {sizes.long_prompt_len}-token prompts"
    default = colocated[sizes.default_token_budget]
    low_latency = colocated[sizes.low_latency_token_budget]
    rows = [
        against(work, split.p99_gap_ms, "colocated", default.p99_gap_ms),
        against(
            f"{work}, tuned baseline",
            split.p99_gap_ms,
            _colocated_name(sizes.low_latency_token_budget),
            low_latency.p99_gap_ms,
        ),
    ]
    for budget in sizes.other_token_budgets:
        rows.append(figure(f"{work}, {_colocated_name(budget)}", colocated[budget].p99_gap_ms, "ms"))
    return rows


def _throughput_rows(split: _Result, colocated: dict[int, _Result], load: Load) -> list[Row]:
    """A row for 1P1D against the fastest colocated worker, and then a row for each colocated worker."""
    work = f"throughput, {load}"
    unit = "requests/s"
    rates = {budget: result.requests_per_s[load] for budget, result in colocated.items()}
    best_budget = max(rates, key=lambda budget: rates[budget])
    best_name = f"best {_colocated_name(best_budget)}"
    rows = [against(work, split.requests_per_s[load], best_name, rates[best_budget], unit)]
    for budget in sorted(rates):
        rows.append(figure(f"{work}, {_colocated_name(budget)}", rates[budget], unit))
    return rows


def _colocated_name(token_budget: int) -> str:
    return f"colocated, {token_budget} tokens a step"


def _free_gpu_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return free_bytes


def _p99(values: list[float]) -> float:
    return statistics.quantiles(values, n=100)[-1]


async def _send(port: int, load: Load) -> list[client.Stream]:
    return await client.streams(port, [load.prompt_len] * load.num_requests, load.output_len)


def _throughputs(port: int, sizes: Sizes) -> dict[Load, float]:
    return {load: _requests_per_s(port, load) for load in sizes.throughput_loads}


def _requests_per_s(port: int, load: Load) -> float:
    """Timed from the first request to the last token. The prompts are random, so none is cached."""
    responses = uvloop.run(_send(port, load))
    started_at = min(response.sent_at for response in responses)
    ended_at = max(response.token_times()[-1] for response in responses)
    return load.num_requests / (ended_at - started_at)


async def _gaps_in_a_full_batch(port: int, load: Load) -> list[float]:
    """The token gaps during as many steps as the step loop was timed for, halfway through the output."""
    token_times = [response.token_times() for response in await _send(port, load)]
    halfway_at = statistics.median(times[load.output_len // 2] for times in token_times)
    half_window = NUM_TIMED_STEPS // 2
    gaps = []
    for times in token_times:
        middle = sum(arrived_at < halfway_at for arrived_at in times)
        if not half_window < middle < len(times) - half_window:
            raise RuntimeError(f"the {load.num_requests} streams never ran together")
        gaps += client.gaps_ms(times[middle - half_window : middle + half_window + 1])
    return gaps


async def _gaps_beside_long_prompts(port: int, sizes: Sizes) -> list[float]:
    """The token gaps of the background streams, while long prompts keep arriving."""
    background = asyncio.ensure_future(_send(port, sizes.background))
    long_requests = []
    while True:
        await asyncio.wait([background], timeout=LONG_PROMPT_INTERVAL_S)
        if background.done():
            break
        long_requests.append(asyncio.ensure_future(client.stream(port, sizes.long_prompt_len, max_tokens=2)))
    for response in await asyncio.gather(*long_requests):
        response.events()  # raises if the request failed
    return [gap for response in background.result() for gap in client.gaps_ms(response.token_times())]
