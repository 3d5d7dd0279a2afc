"""`--only fp8`, `mxfp4` and `delta-net`: the step loop with quantized weights, and fp8 KV beside fp8."""

import gc
import json
from dataclasses import replace

import torch

from p2pkv.bench.engine import experts
from p2pkv.bench.engine.floors import Floors
from p2pkv.bench.engine.step_timer import NUM_TIMED_STEPS, StepTimer
from p2pkv.bench.engine.steps import CONTEXT_LEN
from p2pkv.bench.models import GPT_OSS_20B, LLAMA_8B, QWEN3_5_35B_A3B, QWEN3_30B_A3B
from p2pkv.bench.report import Row, against, figure
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.loading import load_runner

BATCH_SIZES = 1, 64, 128
CONFIG = WorkerConfig(
    load_format="dummy",
    max_model_len=max(experts.PROMPT_LENS) + 1,
    num_blocks=max(BATCH_SIZES) * (CONTEXT_LEN + 2 * NUM_TIMED_STEPS) // 16,
    max_num_seqs=max(BATCH_SIZES),
)
_FP8_NUMBERS = {"type": "float", "num_bits": 8}
# Dummy weights are quantized as the config says.
QUANTIZATION_CONFIGS = {
    "tensor": {"quant_method": "fp8"},
    "channel": {
        "quant_method": "compressed-tensors",
        "config_groups": {
            "all": {"weights": _FP8_NUMBERS | {"strategy": "channel"}, "input_activations": _FP8_NUMBERS}
        },
    },
    "block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


def llama_rows(scaling: str, device: torch.device) -> list[Row]:
    torch.cuda.set_device(device)
    runner = load_runner(str(LLAMA_8B), _fp8_config(scaling), device)
    gc.freeze()
    timer = StepTimer(runner, grammars=None)
    floors = Floors(runner.model)
    name = f"fp8 by {scaling}"
    rows = []
    for batch_size in BATCH_SIZES:
        ms = timer.decode_ms(batch_size, CONTEXT_LEN)
        floor_ms = floors.reading_ms(batch_size, CONTEXT_LEN, num_experts_used=0)
        rows.append(
            against(f"{name}, decode, batch {batch_size}, context {CONTEXT_LEN}", ms, "floor", floor_ms)
        )
    for num_tokens in experts.PROMPT_LENS:
        rows.append(figure(f"{name}, prefill, {num_tokens} tokens", timer.prefill_ms(num_tokens), "ms"))
    return rows


def qwen_rows(device: torch.device) -> list[Row]:
    torch.cuda.set_device(device)
    runner = load_runner(str(QWEN3_30B_A3B), _fp8_config("block"), device)
    gc.freeze()
    return experts.decode_rows("fp8 experts", runner, BATCH_SIZES) + experts.prefill_rows(
        "fp8 experts", runner
    )


def delta_net_rows(device: torch.device) -> list[Row]:
    torch.cuda.set_device(device)
    num_states = max(BATCH_SIZES)
    config = replace(_fp8_config("block"), num_state_slots=num_states, num_state_snapshots=num_states)
    runner = load_runner(str(QWEN3_5_35B_A3B), config, device)
    gc.freeze()
    return experts.decode_rows("delta net", runner, BATCH_SIZES) + experts.prefill_rows("delta net", runner)


def gpt_oss_rows(device: torch.device) -> list[Row]:
    torch.cuda.set_device(device)
    runner = load_runner(str(GPT_OSS_20B), CONFIG, device)
    gc.freeze()
    return experts.decode_rows("MXFP4", runner, BATCH_SIZES) + experts.prefill_rows("MXFP4", runner)


def _fp8_config(scaling: str) -> WorkerConfig:
    overrides = json.dumps({"quantization_config": QUANTIZATION_CONFIGS[scaling]})
    return replace(CONFIG, hf_overrides=overrides, kv_cache_dtype="fp8")
