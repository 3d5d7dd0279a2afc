"""The step loop with a hybrid of 3B parameters: 36 Mamba2 layers and 4 of attention."""

import gc
import statistics
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from p2pkv.bench.engine.floors import Floors
from p2pkv.bench.engine.steps import CONTEXT, STEPS, Loop
from p2pkv.bench.models import HYBRID_3B, fresh_prompt
from p2pkv.bench.report import Row, against
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.loading import load_runner

BATCH, PROMPT = 64, 4096


def measure(device: torch.device) -> list[Row]:
    torch.cuda.set_device(device)
    config = WorkerConfig(
        load_format="dummy",
        max_model_len=2 * PROMPT,
        num_blocks=BATCH * (CONTEXT + 2 * STEPS) // 16,
        max_num_seqs=BATCH,
        num_state_slots=BATCH,
        num_state_snapshots=BATCH,
    )
    runner = load_runner(str(HYBRID_3B), config, device)
    gc.freeze()
    loop, floor = Loop(runner, None), Floors(runner.model).decode_ms(BATCH, CONTEXT)
    decode, prefill = loop.decode_ms(BATCH, CONTEXT), loop.prefill_ms(PROMPT)
    return [
        against(f"hybrid decode, batch {BATCH}, context {CONTEXT}", decode, "floor", floor),
        against(f"hybrid prefill, {PROMPT} tokens", prefill, "transformers", _transformers_ms(device)),
    ]


@torch.inference_mode()
def _transformers_ms(device: torch.device) -> float:
    """To the first token. This is its torch path, unless mamba_ssm is installed."""
    with device:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(HYBRID_3B), dtype=torch.bfloat16)
    model.eval()
    times = []
    for _ in range(7):
        ids, start = torch.tensor([fresh_prompt(PROMPT)], device=device), time.perf_counter()
        int(model(ids, use_cache=True, logits_to_keep=1).logits.argmax())
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[2:])
