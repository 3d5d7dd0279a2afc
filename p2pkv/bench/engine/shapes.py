"""`--only shapes`: the step loop on the shapes that chat and agent traffic has."""

import gc
import statistics
from collections.abc import Iterator
from dataclasses import replace

import torch

from p2pkv.bench.engine.floors import Floors
from p2pkv.bench.engine.step_timer import NUM_TIMED_STEPS, StepTimer
from p2pkv.bench.models import LLAMA_8B, QWEN3_0_6B, fresh_prompt
from p2pkv.bench.report import Row, against, figure
from p2pkv.protocol.requests import Penalties, Sampling
from p2pkv.runner.runner import ModelRunner
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.loading import load_runner

SHORT_CONTEXT = 300
LONG_CONTEXT = 65536
CACHED_LEN = 32768
SHARED_LEN = 8192
LLAMA_CONFIG = WorkerConfig(load_format="dummy", max_model_len=LONG_CONTEXT + 1024, num_blocks=8192)
SMALL_MODEL_CONFIG = WorkerConfig(load_format="dummy", max_model_len=4096, num_blocks=1024)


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


def decode_rows(runner: ModelRunner) -> Iterator[Row]:
    timer = StepTimer(runner, grammars=None)
    floors = Floors(runner.model)
    short_len = SHORT_CONTEXT - NUM_TIMED_STEPS // 2 - 8  # it grows before and during the timed steps

    def row(work: str, prompts: list[list[int]], num_distinct_tokens: int) -> Row:
        with timer.decoding_prompts(prompts) as num_seqs:
            ms = timer.step_ms(num_seqs)
        floor_ms = floors.products_ms(num_seqs, num_seqs) + floors.reading_kv_ms(num_distinct_tokens)
        return against(work, ms, "floor", floor_ms)

    yield row(
        f"decode, one context of {LONG_CONTEXT} among 63 of {SHORT_CONTEXT}",
        [fresh_prompt(LONG_CONTEXT), *(fresh_prompt(short_len) for _ in range(63))],
        LONG_CONTEXT + 63 * SHORT_CONTEXT,
    )
    shared = fresh_prompt(SHARED_LEN)
    timer.cache_prefix(shared)
    yield row(
        f"decode, 64 requests that share {SHARED_LEN} tokens and have {SHORT_CONTEXT} more",
        [shared + fresh_prompt(short_len) for _ in range(64)],
        SHARED_LEN + 64 * SHORT_CONTEXT,
    )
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
