"""`--only steps`: the step loop with Llama-3.1-8B's shape, on uniform batches."""

import gc
import json
from dataclasses import dataclass
from typing import Any

import torch

from p2pkv.bench.engine.floors import Floors
from p2pkv.bench.engine.step_timer import NUM_TIMED_STEPS, StepTimer
from p2pkv.bench.models import LLAMA_8B, byte_level_tokenizer
from p2pkv.bench.report import Row, against
from p2pkv.grammar.grammars import Grammars
from p2pkv.protocol.requests import Beams, Sampling
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.loading import load_runner

CONTEXT_LEN = 1536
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
