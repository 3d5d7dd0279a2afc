"""`--only shapes`: the step loop on the shapes that chat and agent traffic has."""

import gc
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from p2pkv.bench.engine.experts import RANDOM_TOKENS
from p2pkv.bench.engine.floors import Floors
from p2pkv.bench.engine.step_timer import NUM_TIMED_STEPS, StepTimer
from p2pkv.bench.models import GPT_OSS_20B, HYBRID_3B, LLAMA_8B, QWEN3_0_6B, fresh_prompt
from p2pkv.bench.report import Row, against, figure
from p2pkv.protocol.requests import Penalties, Sampling
from p2pkv.runner.runner import ModelRunner
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.loading import load_runner

SHORT_CONTEXT = 300
SHORT_PROMPT = SHORT_CONTEXT - NUM_TIMED_STEPS // 2 - 8  # it grows before and during the timed steps
LONG_CONTEXT = 65536
CACHED_LEN = 32768
SHARED_LEN = 8192
LLAMA_CONFIG = WorkerConfig(load_format="dummy", max_model_len=LONG_CONTEXT + 1024, num_blocks=8192)
SMALL_MODEL_CONFIG = WorkerConfig(load_format="dummy", max_model_len=4096, num_blocks=1024)


# The first has windows, sinks and experts, and the second has recurrent layers.
OTHER_MODELS = {"gpt-oss-20b": GPT_OSS_20B, "Hybrid": HYBRID_3B}


def measure(device: torch.device) -> list[Row]:
    torch.cuda.set_device(device)
    small_runner = load_runner(str(QWEN3_0_6B), SMALL_MODEL_CONFIG, device)
    runner = load_runner(str(LLAMA_8B), LLAMA_CONFIG, device)
    gc.freeze()
    return [
        *prefill_rows(runner),
        *decode_rows(runner),
        *overtaking_rows(runner),
        *small_model_rows(small_runner),
    ]


def prefill_rows(runner: ModelRunner) -> Iterator[Row]:
    timer = StepTimer(runner, grammars=None)
    floors = Floors(runner.model)
    for prompt_len in 32, 128, 256, 512, CACHED_LEN:
        yield against(
            f"prefill, {prompt_len} tokens",
            timer.prefill_ms(prompt_len),
            "floor",
            floors.prefill_ms(prompt_len),
        )
    cached = fresh_prompt(CACHED_LEN)
    for num_new, floor_ms in (
        (64, floors.products_ms(64, num_sampled=1) + floors.reading_kv_ms(CACHED_LEN)),
        (2048, floors.prefill_ms(2048, CACHED_LEN)),
    ):
        work = f"{num_new} new tokens after {CACHED_LEN} cached"
        yield against(work, timer.prefill_ms(num_new, cached), "floor", floor_ms)


class UnevenBatch(NamedTuple):
    work: str
    prompts: list[list[int]]
    num_distinct_tokens: int


def uneven_batches(timer: StepTimer) -> Iterator[UnevenBatch]:
    yield UnevenBatch(
        f"decode, one context of {LONG_CONTEXT} among 63 of {SHORT_CONTEXT}",
        [fresh_prompt(LONG_CONTEXT), *(fresh_prompt(SHORT_PROMPT) for _ in range(63))],
        LONG_CONTEXT + 63 * SHORT_CONTEXT,
    )
    shared = fresh_prompt(SHARED_LEN)
    timer.cache_prefix(shared)
    yield UnevenBatch(
        f"decode, 64 requests that share {SHARED_LEN} tokens and have {SHORT_CONTEXT} more",
        [shared + fresh_prompt(SHORT_PROMPT) for _ in range(64)],
        SHARED_LEN + 64 * SHORT_CONTEXT,
    )


def decode_rows(runner: ModelRunner) -> Iterator[Row]:
    timer = StepTimer(runner, grammars=None)
    floors = Floors(runner.model)
    for work, prompts, num_distinct_tokens in uneven_batches(timer):
        with timer.decoding_prompts(prompts) as num_seqs:
            ms = timer.step_ms(num_seqs)
        floor_ms = floors.products_ms(num_seqs, num_seqs) + floors.reading_kv_ms(num_distinct_tokens)
        yield against(work, ms, "floor", floor_ms)
    sampling = Sampling(temperature=0.8, top_p=0.9, top_k=50, seed=1)
    penalties = Penalties(biases=[], repetition=1.1, frequency=0.1, presence=0.1)
    yield against(
        f"decode, batch 256, context {SHORT_CONTEXT}, with top-p, top-k and penalties",
        timer.decode_ms(256, SHORT_CONTEXT, sampling=sampling, penalties=penalties),
        "floor",
        floors.decode_ms(256, SHORT_CONTEXT),
    )


def overtaking_rows(runner: ModelRunner) -> Iterator[Row]:
    for budget in 2048, 8192:
        timer = StepTimer(runner, None, replace(runner.config, max_num_batched_tokens=budget))
        work = f"first token of 128 beside a prompt of {LONG_CONTEXT}, {budget} tokens a step"
        yield figure(work, statistics.median(timer.first_tokens_beside_ms(128, LONG_CONTEXT)), "ms")


def small_model_rows(runner: ModelRunner) -> Iterator[Row]:
    timer = StepTimer(runner, grammars=None)
    floors = Floors(runner.model)
    for prompt_len in 32, 128, 512, 1024:
        work = f"Qwen3-0.6B, prefill, {prompt_len} tokens"
        yield against(work, timer.prefill_ms(prompt_len), "floor", floors.prefill_ms(prompt_len))


def other_model_rows(name: str, device: torch.device) -> list[Row]:
    """Each shape is compared with a plain decode step of the same model that reads as much KV."""
    torch.cuda.set_device(device)
    runner = load_runner(str(OTHER_MODELS[name]), replace(LLAMA_CONFIG, max_num_seqs=64), device)
    gc.freeze()
    timer = StepTimer(runner, grammars=None)

    def row(work: str, ms: float, num_distinct_tokens: int) -> Row:
        even_ms = timer.decode_ms(64, num_distinct_tokens // 64, sampling=RANDOM_TOKENS)
        return against(f"{name}, {work}", ms, "an even batch of 64", even_ms)

    cached = fresh_prompt(CACHED_LEN)
    rows = [row(f"64 new tokens after {CACHED_LEN} cached", timer.prefill_ms(64, cached), CACHED_LEN)]
    for work, prompts, num_distinct_tokens in uneven_batches(timer):
        with timer.decoding_prompts(prompts, sampling=RANDOM_TOKENS) as num_seqs:
            ms = timer.step_ms(num_seqs)
        rows.append(row(work, ms, num_distinct_tokens))
    return rows
