"""`p2pkv bench quality`: what fp8 weights and fp8 KV cost a model in perplexity.

Activations are quantized on every device. A CPU does that with the reference operations, which round as the
kernels do.
"""

import logging
import math
import statistics
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import torch

from p2pkv.bench.report import Row, against
from p2pkv.models.checkpoint import locate
from p2pkv.models.config import ModelConfig, read_config
from p2pkv.models.loading.arithmetic import Arithmetic
from p2pkv.models.sublayer_configs import AttentionConfig
from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.logprobs import unpack
from p2pkv.protocol.requests import Output, Request
from p2pkv.runner.runner import ModelRunner
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.loading import check_fp8_kv, load_runner, load_tokenizer
from p2pkv.worker.loop import Inbox, StepLoop

log = logging.getLogger(__name__)

WINDOW_TOKENS = 1024  # each window of the text is scored by itself
_CONFIG = WorkerConfig(
    dtype="bfloat16",
    max_model_len=WINDOW_TOKENS + 1,
    max_num_batched_tokens=WINDOW_TOKENS,
    max_num_seqs=1,
    enforce_eager=True,
)


def run(device: torch.device, model: str, text_path: Path | None, num_windows: int) -> list[Row]:
    model_config = read_config(locate(model, revision=None, weights=False))
    variants = _variants(model_config)
    baseline_name = "as stored" if model_config.quantization else "bf16"
    windows = _windows(model, text_path, num_windows)
    arithmetic = Arithmetic.FP8 if device.type == "cpu" else None

    def perplexity(name: str, config: WorkerConfig) -> float:
        log.info("measuring %s", name)
        runner = load_runner(model, config, device, arithmetic=arithmetic)
        return math.exp(-statistics.fmean(_logprobs(runner, windows)))

    baseline = perplexity(baseline_name, _CONFIG)
    return [
        against(name, perplexity(name, config), baseline_name, baseline, "perplexity")
        for name, config in variants.items()
    ]


def _variants(model_config: ModelConfig) -> dict[str, WorkerConfig]:
    """Those that apply to this model."""
    variants = {}
    if not model_config.quantization:
        variants["fp8 weights and activations"] = replace(_CONFIG, quantization="fp8")
    if any(isinstance(each, AttentionConfig) for each in model_config.sublayers):
        check_fp8_kv(model_config)
        variants["fp8 KV"] = replace(_CONFIG, kv_cache_dtype="fp8")
    if len(variants) == 2:
        variants["both"] = replace(_CONFIG, quantization="fp8", kv_cache_dtype="fp8")
    if not variants:
        raise SetupError("the model is already quantized and has no KV, so there is nothing to compare")
    return variants


def _windows(model: str, text_path: Path | None, num_windows: int) -> list[list[int]]:
    """They are spread evenly over the text."""
    tokenizer = load_tokenizer(model, _CONFIG)
    if tokenizer is None:
        raise SetupError(f"{model} has no tokenizer")
    try:
        text = text_path.read_text(encoding="utf-8-sig") if text_path else "\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        raise SetupError(f"--text must be a file of UTF-8: {error}") from error
    tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    start_tokens = tokenizer.encode("")  # such as BOS, without which some models are lost
    length = WINDOW_TOKENS - len(start_tokens)
    stride = len(tokens) // num_windows
    if stride < length:
        raise SetupError(
            f"the text has {len(tokens)} tokens, and --windows {num_windows} needs {num_windows * length}"
        )
    return [start_tokens + tokens[index * stride :][:length] for index in range(num_windows)]


def _logprobs(runner: ModelRunner, windows: list[list[int]]) -> list[float]:
    scheduler = Scheduler(runner.config)
    outputs: list[Output] = []
    loop = StepLoop(scheduler, runner, Inbox(), lambda results: outputs.extend(results.outputs))
    for index, window in enumerate(windows):
        scheduler.submit(
            Request(id=f"bench/{index}", prompt=window, max_tokens=1, logprobs=0, score_prompt=True)
        )
    while loop.step():
        pass
    if len(outputs) < len(windows):
        raise SetupError(f"the model overflowed in {len(windows) - len(outputs)} of the windows")
    return [unpack(record)[0][1] for output in outputs for record in output.prompt_logprobs or ()]
