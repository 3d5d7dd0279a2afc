"""The wall time of the real step loop, with no proxy: scheduling, launching and encoding included."""

import gc
import json
import statistics
import time
import uuid
from dataclasses import dataclass
from typing import Any

import torch

from p2pkv.bench.engine.floors import Floors
from p2pkv.bench.models import LLAMA_8B, byte_level_tokenizer, fresh_prompt
from p2pkv.bench.report import Row, against
from p2pkv.grammar.grammars import Grammars
from p2pkv.protocol.codec import encode
from p2pkv.protocol.control import PeerList
from p2pkv.protocol.membership import Membership
from p2pkv.protocol.requests import Beams, Failure, Migrated, Output, Request, Sampling
from p2pkv.runner.runner import ModelRunner
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.loading import load_runner
from p2pkv.worker.loop import Inbox, StepLoop

CONTEXT = 1536
STEPS = 64  # timed, with the stated context in their middle
PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["reader", "writer", "owner"]},
}
SCHEMA = {  # too long to finish while it is timed
    "type": "array",
    "minItems": STEPS,
    "items": {"type": "object", "properties": PERSON, "required": [*PERSON], "additionalProperties": False},
}
GRAMMAR = '%llguidance {"no_forcing": true}\nstart: %json ' + json.dumps(SCHEMA)  # the proxy's option
# Each makes 64 rows, and is compared with 64 greedy ones.
OPTIONS: dict[str, tuple[int, dict[str, Any]]] = {
    "top-p 0.9, batch 64": (64, {"sampling": Sampling(temperature=0.8, top_p=0.9, seed=1)}),
    "beams, 16 of width 4": (16, {"beams": Beams(widths=[4])}),
    "JSON schema, batch 64": (64, {"grammar": GRAMMAR}),
}


@dataclass(frozen=True)
class Steps:
    rows: list[Row]
    prefill_1024_ms: float
    batch_64_ms: float


class Loop:
    def __init__(self, runner: ModelRunner, grammars: Grammars | None) -> None:
        self._scheduler = Scheduler(runner.config)
        self._membership = Membership("bench", "colocated", ["nowhere"], drain_timeout_s=1)
        self._membership.hear("nowhere", PeerList("bench/1", 0, {}, [], timeout_s=1), now=0)
        self._loop = StepLoop(self._scheduler, runner, Inbox(), self._report, grammars=grammars)

    def prefill_ms(self, tokens: int) -> float:
        times = []
        for _ in range(9):
            request = Request(id=f"bench/{uuid.uuid4().hex}", prompt=fresh_prompt(tokens), max_tokens=1)
            start = time.perf_counter()
            self._scheduler.submit(request)
            self._drain()
            times.append(time.perf_counter() - start)
        return 1000 * statistics.median(times[2:])

    def decode_ms(self, batch: int, context: int, **options: Any) -> float:
        """The mean step. Early requests decode while later prompts run, so their prompts are shorter."""
        lead, requests = batch * context // self._scheduler.config.max_num_batched_tokens, []
        for index in range(batch):
            prompt = fresh_prompt(context - STEPS // 2 - 4 - lead * (batch - 1 - index) // batch)
            name = f"bench/{uuid.uuid4().hex}"
            requests.append(Request(id=name, prompt=prompt, max_tokens=4 * STEPS, ignore_eos=True, **options))
            self._scheduler.submit(requests[-1])
        rows = sum(request.num_seqs for request in requests)
        while self._generate(1) < rows:
            pass
        self._generate(3)
        start = time.perf_counter()
        generated = self._generate(STEPS)
        elapsed = time.perf_counter() - start
        if (running := self._scheduler.stats().running) != batch:
            raise RuntimeError(f"only {running} of {batch} requests were running")
        for request in requests:
            self._scheduler.cancel(request.id)
        self._drain()
        return 1000 * elapsed * rows / generated  # a row whose mask is late sits out, and that counts as time

    def _generate(self, steps: int) -> int:
        before = self._scheduler.counters.tokens_generated
        for _ in range(steps):
            self._loop.step()
        return self._scheduler.counters.tokens_generated - before

    def _drain(self) -> None:
        while self._loop.step():
            pass

    def _report(self, outputs: list[Output], failures: list[Failure], migrated: list[Migrated]) -> None:
        for _, report in self._membership.reports(outputs, failures, migrated):
            encode(report)
        if failures:
            raise RuntimeError(failures[0].reason)


def measure(device: torch.device) -> Steps:
    torch.cuda.set_device(device)
    config = WorkerConfig(
        load_format="dummy", max_model_len=17408, num_blocks=128 * (CONTEXT + 2 * STEPS) // 16
    )
    runner = load_runner(str(LLAMA_8B), config, device)
    gc.freeze()
    grammars = Grammars(byte_level_tokenizer(), runner.config.vocab_size, runner.config.eos_ids)
    loop, floors, rows, decodes, prefills = Loop(runner, grammars), Floors(runner.model), [], {}, {}
    for batch, context in (1, CONTEXT), (64, CONTEXT), (128, CONTEXT), (8, 16384):
        decodes[batch] = ms = loop.decode_ms(batch, context)
        floor = floors.decode_ms(batch, context)
        rows.append(against(f"decode, batch {batch}, context {context}", ms, "floor", floor))
    for name, (batch, options) in OPTIONS.items():
        rows.append(against(name, loop.decode_ms(batch, CONTEXT, **options), "greedy", decodes[64]))
    for tokens in 1024, 8192:
        prefills[tokens] = ms = loop.prefill_ms(tokens)
        rows.append(against(f"prefill, {tokens} tokens", ms, "floor", floors.prefill_ms(tokens)))
    return Steps(rows, prefills[1024], decodes[64])
