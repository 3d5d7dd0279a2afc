"""`--only hybrid`: the step loop with a 3B model that has 36 Mamba2 layers and 4 attention layers."""

import gc
import statistics
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from p2pkv.bench.engine.floors import Floors
from p2pkv.bench.engine.step_timer import NUM_TIMED_STEPS, StepTimer
from p2pkv.bench.engine.steps import CONTEXT_LEN
from p2pkv.bench.models import HYBRID_3B, fresh_prompt
from p2pkv.bench.report import Row, against
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.loading import load_runner

BATCH_SIZE = 64
PROMPT_LEN = 4096


def measure(device: torch.device) -> list[Row]:
    torch.cuda.set_device(device)
    config = WorkerConfig(
        load_format="dummy",
        max_model_len=2 * PROMPT_LEN,
        num_blocks=BATCH_SIZE * (CONTEXT_LEN + 2 * NUM_TIMED_STEPS) // 16,
        max_num_seqs=BATCH_SIZE,
        num_state_slots=BATCH_SIZE,
        num_state_snapshots=BATCH_SIZE,
    )
    runner = load_runner(str(HYBRID_3B), config, device)
    gc.freeze()
    timer = StepTimer(runner, grammars=None)
    floor_ms = Floors(runner.model).decode_ms(BATCH_SIZE, CONTEXT_LEN)
    decode_ms = timer.decode_ms(BATCH_SIZE, CONTEXT_LEN)
    prefill_ms = timer.prefill_ms(PROMPT_LEN)
    return [
        against(f"hybrid decode, batch {BATCH_SIZE}, context {CONTEXT_LEN}", decode_ms, "floor", floor_ms),
        against(f"hybrid prefill, {PROMPT_LEN} tokens", prefill_ms, "transformers", _transformers_ms(device)),
    ]


@torch.inference_mode()
def _transformers_ms(device: torch.device) -> float:
    """transformers' time to the first token. It uses plain torch operations unless mamba_ssm is installed."""
    with device:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(HYBRID_3B), dtype=torch.bfloat16)
    model.eval()
    times = []
    for _ in range(7):
        input_ids = torch.tensor([fresh_prompt(PROMPT_LEN)], device=device)
        start = time.perf_counter()
        int(model(input_ids, use_cache=True, logits_to_keep=1).logits.argmax())  # `int` waits for the GPU
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[2:])  # the first two runs warm up
