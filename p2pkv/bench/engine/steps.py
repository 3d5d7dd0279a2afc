"""The wall time of the real step loop, with no proxy: scheduling, launching and encoding included."""

import gc
import statistics
import time
import uuid
from dataclasses import dataclass

import torch

from p2pkv.bench.engine.floors import Floors
from p2pkv.bench.models import LLAMA_8B, fresh_prompt
from p2pkv.bench.report import Row, against
from p2pkv.protocol.codec import encode
from p2pkv.protocol.control import Report
from p2pkv.protocol.requests import Failure, Output, Request, Sampling
from p2pkv.runner.runner import Runner
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.loading import load_runner
from p2pkv.worker.loop import Inbox, StepLoop

CONTEXT = 1536
STEPS = 64  # timed, with the stated context in their middle
GREEDY, NUCLEUS = Sampling(), Sampling(temperature=0.8, top_p=0.9, seed=1)


@dataclass(frozen=True)
class Steps:
    rows: list[Row]
    prefill_1024_ms: float
    batch_64_ms: float


class _Loop:
    def __init__(self, runner: Runner) -> None:
        self._scheduler, self._reported = Scheduler(runner.limits), 0
        self._loop = StepLoop(self._scheduler, runner, None, None, Inbox(), self._report)

    def prefill_ms(self, tokens: int) -> float:
        times = []
        for _ in range(9):
            request = Request(id=uuid.uuid4().hex, prompt=fresh_prompt(tokens), max_tokens=1)
            start = time.perf_counter()
            self._scheduler.submit(request)
            self._drain()
            times.append(time.perf_counter() - start)
        return 1000 * statistics.median(times[2:])

    def decode_ms(self, batch: int, context: int, sampling: Sampling) -> float:
        """The mean step. Early requests decode while later prompts run, so their prompts are shorter."""
        lead = batch * context // self._scheduler.limits.max_num_batched_tokens
        for index in range(batch):
            prompt = fresh_prompt(context - STEPS // 2 - 4 - lead * (batch - 1 - index) // batch)
            options = {"max_tokens": 4 * STEPS, "sampling": sampling, "ignore_eos": True}
            self._scheduler.submit(
                Request.model_validate({"id": uuid.uuid4().hex, "prompt": prompt, **options})
            )
        self._reported = 0
        while self._reported < batch:
            self._loop.step()
        for _ in range(3):
            self._loop.step()
        start = time.perf_counter()
        for _ in range(STEPS):
            self._loop.step()
        elapsed = time.perf_counter() - start
        if self._reported != batch:
            raise RuntimeError(f"only {self._reported} of {batch} requests were running")
        self._scheduler.fail_all("measured")
        self._drain()
        return 1000 * elapsed / STEPS

    def _drain(self) -> None:
        while self._loop.step():
            pass

    def _report(self, outputs: list[Output], failures: list[Failure]) -> None:
        encode(Report(worker="bench", outputs=outputs, failures=failures))
        self._reported = len(outputs)


def measure(device: torch.device) -> Steps:
    torch.cuda.set_device(device)
    config = WorkerConfig(
        load_format="dummy", max_model_len=17408, num_blocks=128 * (CONTEXT + 2 * STEPS) // 16
    )
    runner = load_runner(str(LLAMA_8B), config, device)
    gc.freeze()
    loop, floors, rows, decodes, prefills = _Loop(runner), Floors(runner.model), [], {}, {}
    for batch, context in (1, CONTEXT), (64, CONTEXT), (128, CONTEXT), (8, 16384):
        decodes[batch] = ms = loop.decode_ms(batch, context, GREEDY)
        rows.append(
            against(
                f"decode, batch {batch}, context {context}", ms, "floor", floors.decode_ms(batch, context)
            )
        )
    rows.append(against("top-p 0.9, batch 64", loop.decode_ms(64, CONTEXT, NUCLEUS), "greedy", decodes[64]))
    for tokens in 1024, 8192:
        prefills[tokens] = ms = loop.prefill_ms(tokens)
        rows.append(against(f"prefill, {tokens} tokens", ms, "floor", floors.prefill_ms(tokens)))
    return Steps(rows, prefills[1024], decodes[64])
