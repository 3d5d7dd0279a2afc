"""Sizes the KV pool, and runs every kernel once, before any request or link can wait for one."""

import logging
from dataclasses import replace

import numpy as np
import torch
from msgspec import structs

from p2pkv.models.llama import Llama
from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.logprobs import MAX_TOP_LOGPROBS
from p2pkv.protocol.requests import MAX_WIDTH, Beams, Penalties, Request
from p2pkv.runner.host import upload
from p2pkv.runner.runner import Runner
from p2pkv.runner.sampler import SCORED_ROWS
from p2pkv.scheduling.choice import Choice, Rules
from p2pkv.scheduling.limits import Limits
from p2pkv.scheduling.plan import Chunk

log = logging.getLogger(__name__)

GIB = 1 << 30
CPU_POOL_BYTES = GIB
# What torch's allocator does not count or has not met yet: the CUDA context, kernels, graphs, and
# the staging and NCCL buffers of a few links.
GPU_HEADROOM_BYTES = 5 * GIB // 2


def blocks_that_fit(model: Llama, limits: Limits, gpu_share: float) -> int:
    block_bytes = model.new_cache(1, limits.block_size).nbytes
    most_usable = limits.max_num_seqs * limits.blocks_for(limits.max_model_len)
    if model.device.type == "cpu":
        return max(1, min(most_usable, CPU_POOL_BYTES // block_bytes))

    torch.cuda.empty_cache()
    largest_step(Runner(model, replace(limits, num_blocks=1)))
    needed = torch.cuda.memory_reserved() + GPU_HEADROOM_BYTES
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    pool_bytes = int(total * gpu_share) - needed
    if pool_bytes < block_bytes:
        raise SetupError(
            f"the model needs {needed / GIB:.1f} GiB before any KV, and --gpu-memory-utilization "
            f"{gpu_share:g} allows {total * gpu_share / GIB:.1f} GiB"
        )
    blocks = min(most_usable, pool_bytes // block_bytes)
    if blocks * block_bytes > free:
        raise SetupError(
            f"--gpu-memory-utilization {gpu_share:g} asks for {blocks * block_bytes / GIB:.1f} GiB of KV, "
            f"but only {free / GIB:.1f} GiB are free. Lower it if other processes share this GPU."
        )
    return blocks


def warm_up(runner: Runner) -> None:
    """While NCCL waits for a peer, loading a kernel blocks."""
    if runner.model.device.type == "cpu":
        return
    log.info("warming kernels and capturing CUDA graphs")
    largest_step(runner)  # first, so that its memory serves the rest
    smaller_steps(runner)
    runner.capture_graphs()
    every_size(runner)
    torch.cuda.synchronize()


def every_size(runner: Runner) -> None:
    """cuBLAS picks its kernels by shape."""
    model, layer = runner.model, runner.model.layers[0]
    most = runner.limits.max_num_batched_tokens
    for projection in layer.projections:
        x = torch.zeros(most, projection.weight.shape[1], dtype=model.dtype, device=model.device)
        for tokens in (*range(1, min(most, 512)), *range(512, most, 32)):
            projection(x[:tokens])
    hidden = model.embedding.new_zeros(max(SCORED_ROWS, runner.limits.max_num_seqs), model.config.hidden_size)
    logits = hidden.new_empty(len(hidden), model.config.vocab_size)
    for rows in range(1, len(hidden) + 1):
        model.logits(hidden[:rows], out=logits[:rows])
    for power in range(24):  # torch keeps pinned memory by powers of two
        upload(np.zeros(1 << power, np.uint8), model.device)


def largest_step(runner: Runner) -> None:
    _step(runner, runner.limits.max_num_batched_tokens, runner.limits.max_num_seqs, MAX_WIDTH)


def smaller_steps(runner: Runner) -> None:
    """torch picks its top-k, sort and softmax kernels by the number of rows and of winners."""
    limits = runner.limits
    for rows in 1, 8, 64:
        for width in 1, 16, 64:
            _step(runner, 1, min(rows, limits.max_num_seqs), width)
    for tokens in min(2, limits.max_num_batched_tokens), 1:
        _step(runner, tokens, 1, None)


def _step(runner: Runner, tokens: int, rows: int, width: int | None) -> None:
    """Run one step all in block 0, and leave the block as it was. With a beam width, use every option."""
    limits, request, masks = runner.limits, Request(id="warm-up", prompt=[0], max_tokens=1), None
    if width:
        penalties, beams = Penalties(repetition=2.0), Beams(widths=[width])
        request = structs.replace(request, penalties=penalties, logprobs=MAX_TOP_LOGPROBS, beams=beams)
        masks = np.full((rows, -(-limits.vocab_size // 32)), -1, np.int32)
    longest = min(tokens, limits.max_model_len)
    blocks = [0] * limits.blocks_for(longest)
    lengths = [min(longest, tokens - start) for start in range(0, tokens, longest)][: limits.max_num_seqs]
    plan = [Chunk(request, 0, [0] * length, blocks, []) for length in sorted(lengths)]
    plan[-1].choices = [Choice.first(Rules(request, limits.eos_ids))] * rows
    if width:
        plan[-1].targets, plan[-1].copies = plan[-1].tokens[1:], [(0, 0)]
    runner.forward(plan)
    runner.sample(masks)
    runner.collect()
    runner.cache[:, 0] = torch.nan
