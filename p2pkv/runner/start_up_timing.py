"""Times some made-up steps at start-up, so that a worker knows the cost of work that it has not had yet."""

import logging
import math
import time
from collections.abc import Iterator

import torch

from p2pkv.protocol.costs import StepShape
from p2pkv.protocol.requests import Sampling
from p2pkv.runner.runner import ModelRunner
from p2pkv.scheduling.runner_io import (
    Chunk,
    ChunkBlocks,
    ForwardInput,
    SampleParams,
    SampleRow,
    SamplingInput,
    new_block_table,
)

log = logging.getLogger(__name__)

NUM_STREAMS = 16
CHUNK_TOKENS = 128  # of the chunk that follows a context
CONTEXT_LENS = {"cuda": (64, 512, 4096), "cpu": (64, 512)}
# A CPU's large steps take seconds. So it goes on only while a step takes at most this many times its first.
MAX_CPU_SLOWDOWN = 3

Extents = list[tuple[int, int]]  # the start and the stop of each of a step's chunks


def time_steps(runner: ModelRunner) -> list[tuple[StepShape, float]]:
    """All ranks call this together, while the caches are still empty."""
    log.info("timing a few steps")
    config = runner.config
    max_tokens = min(config.max_num_batched_tokens, config.max_num_seqs * config.max_model_len)
    token_counts = [min(1 << power, max_tokens) for power in range((max_tokens - 1).bit_length() + 1)]
    context_lens = [
        length for length in CONTEXT_LENS[runner.model.device.type] if length < config.max_model_len
    ]
    num_streams = min(NUM_STREAMS, config.max_num_seqs, max_tokens)
    chunk_tokens = min(CHUNK_TOKENS, max_tokens)

    steps = list(_climb(runner, [_prompts(count, config.max_model_len) for count in token_counts]))
    largest, largest_s = steps[-1]
    for count in token_counts[len(steps) :]:
        steps.append((StepShape(count, 1), largest_s * count / largest.num_tokens))
    steps += _climb(runner, [[(length, length + 1)] * num_streams for length in context_lens])
    chunks = [(length, min(length + chunk_tokens, config.max_model_len)) for length in context_lens]
    steps += _climb(runner, [[chunk] for chunk in chunks])
    return steps


def _prompts(num_tokens: int, max_length: int) -> Extents:
    return sorted((0, min(max_length, num_tokens - start)) for start in range(0, num_tokens, max_length))


def _climb(runner: ModelRunner, ladder: list[Extents]) -> Iterator[tuple[StepShape, float]]:
    limit_s = math.inf
    for index, extents in enumerate(ladder):
        seconds = _time_step(runner, extents)
        yield StepShape.of_chunks(extents), seconds
        if index == 0 and runner.model.device.type == "cpu":
            limit_s = MAX_CPU_SLOWDOWN * seconds
        if seconds > limit_s:
            return


def _time_step(runner: ModelRunner, extents: Extents) -> float:
    """The better of two runs, on the slowest rank. The blocks hold zeros meanwhile, and NaN afterwards."""
    config = runner.config
    pool_sizes = [cache.tensor.shape[1] for cache in runner.caches]
    tokens = torch.Generator().manual_seed(0)  # equal tokens would all go to the same experts
    chunks = []
    num_blocks = 0
    for start, stop in extents:
        blocks = range(num_blocks, num_blocks + config.blocks_for(stop))
        num_blocks = blocks.stop
        tables = [ChunkBlocks(new_block_table(block % size for block in blocks)) for size in pool_sizes]
        token_ids = torch.randint(config.vocab_size, (stop - start,), generator=tokens).tolist()
        chunks.append(Chunk(start, token_ids, tables, num_samples=1))

    for cache in runner.caches:
        cache.tensor[:, :num_blocks] = 0
    times = []
    for _ in range(2):
        started_at = time.perf_counter()
        runner.forward(ForwardInput(chunks), [SampleParams(Sampling(), 0, 1)] * len(chunks))
        runner.sample(SamplingInput([SampleRow()] * len(chunks)))
        runner.read_output()
        times.append(time.perf_counter() - started_at)
    for cache in runner.caches:
        cache.tensor[:, :num_blocks] = torch.nan
    return float(runner.model.tp_group.all_reduce_max(torch.tensor([min(times)], device=runner.model.device)))
