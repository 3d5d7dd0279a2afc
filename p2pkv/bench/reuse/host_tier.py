"""The part `host-tier`: how long a load takes, and what write-backs cost a decode step. It needs a GPU.

Both run on the real step loop in one process, without a proxy.
"""

import itertools
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from p2pkv.bench.engine.step_timer import NUM_TIMED_STEPS, StepTimer
from p2pkv.bench.engine.steps import CONTEXT_LEN
from p2pkv.bench.models import LLAMA_8B, fresh_prompt
from p2pkv.bench.report import Row, against, figure
from p2pkv.protocol.requests import Request
from p2pkv.protocol.stages import WorkerStage
from p2pkv.runner.runner import ModelRunner
from p2pkv.runner.sizing import GIB
from p2pkv.scheduling.reuse.commands import BlockPairs, CopyBlocks
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.kv_transfer.coordinator import TransferCoordinator
from p2pkv.worker.kv_transfer.messages import ForgetKV
from p2pkv.worker.kv_transfer.rank_transfers import RankTransferRunner
from p2pkv.worker.loop import Inbox, StepLoop
from p2pkv.worker.ranks.rank import Rank, tune_interpreter

PROMPT_LEN = 8192  # its KV is 1 GiB
BLOCK_SIZE = 16
BATCH_SIZE = 64
NUM_REPEATS = 5


def measure(device: torch.device) -> list[Row]:
    num_blocks = BATCH_SIZE * (CONTEXT_LEN + 2 * NUM_TIMED_STEPS) // BLOCK_SIZE
    config = WorkerConfig(
        device=str(device),
        load_format="dummy",
        max_model_len=2 * PROMPT_LEN,
        block_size=BLOCK_SIZE,
        num_blocks=num_blocks,
        kv_offloading_size=2.5,
    )
    inbox = Inbox()
    rank = Rank("bench", 0, config)
    with rank.engine:
        runner, transfers = rank.load(str(LLAMA_8B), None, inbox.put)
        tune_interpreter()
        load_ms, first_token_ms, prefill_ms = _time_loads(runner, transfers, inbox)
        return [
            against(f"{PROMPT_LEN} tokens from the host tier", load_ms, "one pinned copy", _copy_ms(device)),
            against("their request's first token", first_token_ms, "computing them", prefill_ms),
            *_write_back_rows(runner, transfers, inbox, prefill_ms),
        ]


def _copy_ms(device: torch.device) -> float:
    source = torch.zeros(GIB, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device=device)
    times = []
    for _ in range(NUM_REPEATS):
        start = time.perf_counter()
        target.copy_(source)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def _time_loads(
    runner: ModelRunner, transfers: RankTransferRunner, inbox: Inbox
) -> tuple[float, float, float]:
    """The medians of a request's `fetch` stage, of its whole time, and of the time to compute its prompt."""
    entered_at: dict[WorkerStage | None, float] = {}
    scheduler = Scheduler(
        runner.config, on_stage=lambda _, stage: entered_at.update({stage: time.perf_counter()})
    )
    coordinator = TransferCoordinator(transfers, lambda command: None, inbox.put)
    loop = StepLoop(scheduler, runner, inbox, lambda results: None, coordinator=coordinator)
    request_ids = map(str, itertools.count())

    def run_ms(prompt: list[int]) -> float:
        start = time.perf_counter()
        scheduler.submit(Request(next(request_ids), prompt, max_tokens=1))
        while not scheduler.stats().is_idle:
            if not loop.step() and not scheduler.stats().is_idle:
                loop.wait_for_work()
        return 1000 * (entered_at[None] - start)

    timings = []
    for _ in range(NUM_REPEATS):
        prompt = fresh_prompt(PROMPT_LEN + 1)
        prefill_ms = run_ms(prompt)
        device_cache = scheduler.kv_cache.groups[0].cache
        device_cache.drop(device_cache.cached_hashes())
        first_token_ms = run_ms(prompt)
        timings.append((1000 * (entered_at["queue"] - entered_at["fetch"]), first_token_ms, prefill_ms))
    assert scheduler.counters.host_tokens == NUM_REPEATS * PROMPT_LEN
    load_ms, first_token_ms, prefill_ms = map(statistics.median, zip(*timings, strict=True))
    return load_ms, first_token_ms, prefill_ms


def _write_back_rows(
    runner: ModelRunner, transfers: RankTransferRunner, inbox: Inbox, prefill_ms: float
) -> list[Row]:
    """A tier is written no faster than prompts are computed. Copying without a pause is the worst case."""
    timer = StepTimer(runner, None, replace(runner.config, num_host_blocks=()))
    alone_ms = timer.decode_ms(BATCH_SIZE, CONTEXT_LEN)
    rows = []
    for name, interval_s in ("at the rate of prefill", prefill_ms / 1000), ("without a pause", 0):
        with _writing_back(transfers, inbox, interval_s) as copy_times:
            ms = timer.decode_ms(BATCH_SIZE, CONTEXT_LEN)
        rows.append(against(f"decode, batch {BATCH_SIZE}, write-backs {name}", ms, "none", alone_ms))
        rows.append(figure(f"1 GiB written back {name}", 1000 * statistics.median(copy_times), "ms"))
    return rows


@contextmanager
def _writing_back(transfers: RankTransferRunner, inbox: Inbox, interval_s: float) -> Iterator[list[float]]:
    """Copy 1 GiB to the host at this interval. Yields the list of the copies' durations."""
    blocks = list(range(PROMPT_LEN // BLOCK_SIZE))
    stopping = threading.Event()
    durations = []

    def copy_until_stopped() -> None:
        pause_s = 0.0
        while not stopping.wait(pause_s):
            start = time.perf_counter()
            transfers.run(CopyBlocks("bench", "host", [BlockPairs(blocks, blocks)]))
            inbox.get()
            transfers.run(ForgetKV("bench"))
            durations.append(time.perf_counter() - start)
            pause_s = max(0, interval_s - durations[-1])

    thread = threading.Thread(target=copy_until_stopped)
    thread.start()
    try:
        yield durations
    finally:
        stopping.set()
        thread.join()
