"""`--only experts`: the step loop with Qwen3-30B-A3B's shape, and its expert layers alone."""

import gc
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from p2pkv.bench.engine.floors import Floors
from p2pkv.bench.engine.step_timer import NUM_TIMED_STEPS, StepTimer
from p2pkv.bench.engine.steps import CONTEXT_LEN
from p2pkv.bench.models import QWEN3_30B_A3B, fresh_prompt
from p2pkv.bench.report import Row, against, figure
from p2pkv.bench.timing import graph_ms
from p2pkv.models.model import Model
from p2pkv.ops.reference.experts import route
from p2pkv.protocol.requests import Sampling
from p2pkv.runner.graphs import StepGraphs
from p2pkv.runner.runner import ModelRunner
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.loading import load_runner

PROMPT_LENS = 1024, 8192
_BATCH_128_BYTES = 100 << 30  # a smaller GPU has no room for that batch's KV beside the weights
_TOKENS_PER_FORWARD = 8192  # for transformers' prefill
# Greedy sequences of a dummy model fall into the same few tokens, and so into the same experts.
RANDOM_TOKENS = Sampling(temperature=100, seed=1)
# The tokens of one prompt have similar attention outputs, which send them to the same experts. With an
# embedding that outweighs those, each token goes its own way.
_EMBEDDING_GAIN = 1024


def measure(device: torch.device) -> list[Row]:
    torch.cuda.set_device(device)
    is_large = torch.cuda.get_device_properties(device).total_memory >= _BATCH_128_BYTES
    batch_sizes = (1, 64, 128) if is_large else (1, 64)
    rows = _our_rows(device, batch_sizes)
    gc.collect()
    torch.cuda.empty_cache()
    compared_rows = rows[: -len(PROMPT_LENS)]  # the whole prefills have no time from transformers
    for row, transformers_ms in zip(compared_rows, _transformers_times(device, batch_sizes), strict=True):
        row["transformers"] = transformers_ms
    return rows


def _our_rows(device: torch.device, batch_sizes: tuple[int, ...]) -> list[Row]:
    max_batch_size = max(batch_sizes)
    config = WorkerConfig(
        load_format="dummy",
        max_model_len=max(PROMPT_LENS) + 1,
        num_blocks=max_batch_size * (CONTEXT_LEN + 2 * NUM_TIMED_STEPS) // 16,
        max_num_seqs=max_batch_size,
    )
    runner = load_runner(str(QWEN3_30B_A3B), config, device)
    return (
        decode_rows("experts", runner, batch_sizes)
        + _layer_rows(runner.model)
        + prefill_rows("experts", runner)
    )


def decode_rows(name: str, runner: ModelRunner, batch_sizes: tuple[int, ...]) -> list[Row]:
    timer = StepTimer(runner, grammars=None)
    floors = Floors(runner.model)
    rows = []
    for batch_size in batch_sizes:
        with timer.decoding(batch_size, CONTEXT_LEN, sampling=RANDOM_TOKENS):
            decode_ms = timer.step_ms(batch_size)
            num_used = _num_experts_used(runner.model, timer.run_step)
        floor_ms = floors.reading_ms(batch_size, CONTEXT_LEN, num_used)
        row = against(
            f"{name}, decode, batch {batch_size}, context {CONTEXT_LEN}", decode_ms, "floor", floor_ms
        )
        rows.append(row | {"experts_used": num_used})
    return rows


def prefill_rows(name: str, runner: ModelRunner) -> list[Row]:
    """It changes the model's embedding, so these rows come last."""
    timer = StepTimer(runner, grammars=None)
    runner.model.vocabulary.embedding.mul_(_EMBEDDING_GAIN)
    rows = []
    for num_tokens in PROMPT_LENS:
        row = figure(f"{name}, prefill, {num_tokens} tokens", timer.prefill_ms(num_tokens), "ms")
        num_used = _num_experts_used(runner.model, partial(timer.cache_prefix, fresh_prompt(num_tokens)))
        rows.append(row | {"experts_used": num_used})
    return rows


def _layer_rows(model: Model) -> list[Row]:
    floors = Floors(model)
    rows = []
    for num_tokens in PROMPT_LENS:
        x = torch.randn(num_tokens, model.config.hidden_size, dtype=model.dtype, device=model.device)
        layers_ms = graph_ms(partial(_run_expert_layers, model, x))
        products_ms = floors.grouped_products_ms(num_tokens)
        rows.append(
            against(f"expert layers, {num_tokens} tokens", layers_ms, "torch._grouped_mm", products_ms)
        )
    return rows


def _run_expert_layers(model: Model, x: Tensor) -> None:
    for mixture in model.mixtures:
        mixture.forward(x, None)


def _num_experts_used(model: Model, work: Callable[[], None]) -> float:
    """The mean over the layers. The work runs without graphs, which would hide the router's logits."""
    with (
        mock.patch.object(StepGraphs, "size_for", return_value=None),
        mock.patch.object(model.ops, "mixture_of_experts", wraps=model.ops.mixture_of_experts) as spy,
    ):
        work()
    routings = [route(*call.args[1:4])[0] for call in spy.call_args_list]
    # In a prefill, the last layer and a step after a snapshot get only a few tokens.
    num_tokens = max(map(len, routings))
    return statistics.fmean(
        len(expert_ids.unique()) for expert_ids in routings if len(expert_ids) == num_tokens
    )


@torch.inference_mode()
def _transformers_times(device: torch.device, batch_sizes: tuple[int, ...]) -> list[float]:
    """In the order of our rows."""
    with device:
        model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(QWEN3_30B_A3B), dtype=torch.bfloat16
        )
    model.eval()
    times = [_transformers_decode_ms(model, batch_size) for batch_size in batch_sizes]

    def run_expert_layers(x: Tensor) -> None:
        for layer in model.model.layers:
            layer.mlp(x)

    for num_tokens in PROMPT_LENS:
        x = torch.randn(1, num_tokens, model.config.hidden_size, dtype=torch.bfloat16, device=device)
        times.append(_wall_ms(partial(run_expert_layers, x)))
    return times


def _transformers_decode_ms(model: Any, batch_size: int) -> float:
    """The time between the logits of two steps of `generate`."""
    times = []

    def note_time(input_ids: Tensor, scores: Tensor) -> Tensor:
        torch.cuda.synchronize()
        times.append(time.perf_counter())
        return torch.rand_like(scores)  # as in our steps, every sequence gets other tokens

    prompts = torch.randint(model.config.vocab_size, (batch_size, CONTEXT_LEN), device=model.device)
    model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=12,
        do_sample=False,
        eos_token_id=[],
        pad_token_id=0,
        logits_processor=[note_time],
        prefill_chunk_size=_TOKENS_PER_FORWARD // batch_size,
    )
    return 1000 * statistics.median(later - earlier for earlier, later in pairwise(times))


def _wall_ms(work: Callable[[], None]) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[2:])  # the first two runs warm up
