"""`--only steps`: the wall time of the real step loop, without a proxy.

The time includes scheduling, launching the kernels and encoding the outputs.
"""

import gc
import json
import statistics
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from p2pkv.bench.engine.floors import Floors
from p2pkv.bench.models import LLAMA_8B, byte_level_tokenizer, fresh_prompt
from p2pkv.bench.report import Row, against
from p2pkv.grammar.grammars import Grammars
from p2pkv.protocol.codec import encode
from p2pkv.protocol.control import PeerList
from p2pkv.protocol.membership import Membership, Results
from p2pkv.protocol.requests import Beams, Request, Sampling
from p2pkv.runner.runner import ModelRunner
from p2pkv.scheduling.config import SchedulerConfig
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.loading import load_runner
from p2pkv.worker.loop import Inbox, StepLoop

CONTEXT_LEN = 1536
NUM_TIMED_STEPS = 64  # the sequences reach the stated context length halfway through these
PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["reader", "writer", "owner"]},
}
SCHEMA = {  # no output can complete this within the timed steps
    "type": "array",
    "minItems": NUM_TIMED_STEPS,
    "items": {"type": "object", "properties": PERSON, "required": [*PERSON], "additionalProperties": False},
}
GRAMMAR = '%llguidance {"no_forcing": true}\nstart: %json ' + json.dumps(SCHEMA)  # as the proxy writes it
# The number of requests, and their fields. Each case makes 64 sequences, to compare with 64 greedy ones.
SAMPLING_CASES: dict[str, tuple[int, dict[str, Any]]] = {
    "top-p 0.9, batch 64": (64, {"sampling": Sampling(temperature=0.8, top_p=0.9, seed=1)}),
    "beams, 16 of width 4": (16, {"beams": Beams(widths=[4])}),
    "JSON schema, batch 64": (64, {"grammar": GRAMMAR}),
}


@dataclass(frozen=True)
class Steps:
    """The rows of this part, and the two figures that `--only http` compares itself with."""

    rows: list[Row]
    prefill_1024_ms: float
    batch_64_ms: float


class StepTimer:
    """Owns a colocated worker's scheduler and step loop, and runs them on the calling thread.

    The scheduler holds no request between two measurements.
    """

    def __init__(
        self, runner: ModelRunner, grammars: Grammars | None, config: SchedulerConfig | None = None
    ) -> None:
        self._scheduler = Scheduler(config or runner.config)
        self._membership = Membership("bench", "colocated", ["nowhere"], drain_timeout_s=1)
        self._membership.on_message("nowhere", PeerList("bench/1", 0, {}, [], timeout_s=1), now=0)
        self._loop = StepLoop(self._scheduler, runner, Inbox(), self._report, grammars=grammars)

    def prefill_ms(self, prompt_len: int) -> float:
        times = []
        for _ in range(9):
            request = Request(id=_new_request_id(), prompt=fresh_prompt(prompt_len), max_tokens=1)
            start = time.perf_counter()
            self._scheduler.submit(request)
            self._run_until_idle()
            times.append(time.perf_counter() - start)
        return 1000 * statistics.median(times[2:])  # the first two runs warm up

    def decode_ms(self, num_requests: int, context_len: int, **request_fields: Any) -> float:
        """The mean time of a step that decodes all the requests."""
        with self.decoding(num_requests, context_len, **request_fields) as num_seqs:
            return self.step_ms(num_seqs)

    @contextmanager
    def decoding(self, num_requests: int, context_len: int, **request_fields: Any) -> Iterator[int]:
        """Within it, the requests are all decoding. Yields their number of sequences."""
        num_prefill_steps = num_requests * context_len // self._scheduler.config.max_num_batched_tokens
        requests = []
        for index in range(num_requests):
            # An early request decodes while the later prompts are computed, so it gets a shorter prompt.
            head_start = num_prefill_steps * (num_requests - 1 - index) // num_requests
            request = Request(
                id=_new_request_id(),
                prompt=fresh_prompt(context_len - NUM_TIMED_STEPS // 2 - 4 - head_start),
                max_tokens=4 * NUM_TIMED_STEPS,
                ignore_eos=True,
                **request_fields,
            )
            self._scheduler.submit(request)
            requests.append(request)
        num_seqs = sum(request.num_seqs for request in requests)
        while self._run_steps(1) < num_seqs:  # until every sequence is decoding
            pass
        self._run_steps(3)
        yield num_seqs
        num_running = self._scheduler.stats().running
        if num_running != num_requests:
            raise RuntimeError(f"only {num_running} of {num_requests} requests were running")
        for request in requests:
            self._scheduler.cancel(request.id)
        self._run_until_idle()

    def step_ms(self, num_seqs: int) -> float:
        start = time.perf_counter()
        num_generated = self._run_steps(NUM_TIMED_STEPS)
        elapsed = time.perf_counter() - start
        # A sequence skips a step if its grammar's mask is late. Dividing by tokens counts that as lost time.
        return 1000 * elapsed * num_seqs / num_generated

    def add_short_prompt(self) -> None:
        """Run a request of two tokens to its end, beside whatever is running."""
        self._scheduler.submit(Request(id=_new_request_id(), prompt=fresh_prompt(2), max_tokens=1))
        self._run_steps(3)

    def _run_steps(self, num_steps: int) -> int:
        """Return the number of tokens that they generated."""
        before = self._scheduler.counters.tokens_generated
        for _ in range(num_steps):
            self._loop.step()
        return self._scheduler.counters.tokens_generated - before

    def _run_until_idle(self) -> None:
        while self._loop.step():
            pass

    def _report(self, results: Results) -> None:
        for _, report in self._membership.reports(results):
            encode(report)
        if results.failures:
            raise RuntimeError(results.failures[0].reason)


def _new_request_id() -> str:
    return f"bench/{uuid.uuid4().hex}"


def measure(device: torch.device) -> Steps:
    torch.cuda.set_device(device)
    config = WorkerConfig(
        load_format="dummy", max_model_len=17408, num_blocks=128 * (CONTEXT_LEN + 2 * NUM_TIMED_STEPS) // 16
    )
    runner = load_runner(str(LLAMA_8B), config, device)
    gc.freeze()
    grammars = Grammars(byte_level_tokenizer(), runner.config.vocab_size, runner.config.eos_ids)
    timer = StepTimer(runner, grammars)
    floors = Floors(runner.model)
    rows = []
    decode_ms = {}
    for batch_size, context_len in (1, CONTEXT_LEN), (64, CONTEXT_LEN), (128, CONTEXT_LEN), (8, 16384):
        decode_ms[batch_size] = timer.decode_ms(batch_size, context_len)
        floor_ms = floors.decode_ms(batch_size, context_len)
        work = f"decode, batch {batch_size}, context {context_len}"
        rows.append(against(work, decode_ms[batch_size], "floor", floor_ms))
    for work, (num_requests, request_fields) in SAMPLING_CASES.items():
        ms = timer.decode_ms(num_requests, CONTEXT_LEN, **request_fields)
        rows.append(against(work, ms, "greedy", decode_ms[64]))
    prefill_ms = {}
    for prompt_len in 1024, 8192:
        prefill_ms[prompt_len] = timer.prefill_ms(prompt_len)
        floor_ms = floors.prefill_ms(prompt_len)
        rows.append(against(f"prefill, {prompt_len} tokens", prefill_ms[prompt_len], "floor", floor_ms))
    return Steps(rows, prefill_1024_ms=prefill_ms[1024], batch_64_ms=decode_ms[64])
