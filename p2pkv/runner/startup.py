"""Sizes the KV pool, and runs every kernel once, before any request or link can wait for one."""

import logging
from dataclasses import replace

import torch

from p2pkv.models.llama import Llama
from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.requests import Sampling
from p2pkv.runner.runner import Runner
from p2pkv.scheduling.plan import Chunk
from p2pkv.scheduling.scheduler import Limits

log = logging.getLogger(__name__)

GIB = 1 << 30
CPU_POOL_BYTES = GIB
# What torch's allocator does not count or has not met yet: the CUDA context, kernels, graphs, and
# the staging and NCCL buffers of a few links.
GPU_HEADROOM_BYTES = 5 * GIB // 2


def blocks_that_fit(model: Llama, limits: Limits, gpu_share: float) -> int:
    block_bytes = model.new_cache(1, limits.block_size).nbytes
    most_usable = limits.max_num_seqs * -(-limits.max_model_len // limits.block_size)
    if model.device.type == "cpu":
        return max(1, min(most_usable, CPU_POOL_BYTES // block_bytes))

    torch.cuda.empty_cache()
    _step(Runner(model, replace(limits, num_blocks=1)), limits.max_num_batched_tokens)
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
    """While NCCL waits for a peer, loading a kernel blocks. cuBLAS picks by shape, so we try many."""
    if runner.model.device.type == "cpu":
        return
    log.info("warming kernels and capturing CUDA graphs")
    _step(runner, runner.limits.max_num_batched_tokens)  # first, so that its memory serves the rest
    _step(runner, min(2, runner.limits.max_num_batched_tokens))
    _step(runner, 1)
    runner.capture_graphs()
    model, layer = runner.model, runner.model.layers[0]
    most = runner.limits.max_num_batched_tokens
    for projection in layer.qkv, layer.output, layer.gate_up, layer.down:
        x = torch.zeros(most, projection.weight.shape[1], dtype=model.dtype, device=model.device)
        for tokens in (*range(1, min(most, 512)), *range(512, most, 32)):
            projection(x[:tokens])
    torch.cuda.synchronize()


def _step(runner: Runner, tokens: int) -> None:
    """Run one step of this many tokens, all in block 0, and leave the block as it was."""
    limits = runner.limits
    longest = min(tokens, limits.max_model_len)
    blocks = [0] * -(-longest // limits.block_size)
    lengths = [min(longest, tokens - start) for start in range(0, tokens, longest)][: limits.max_num_seqs]
    runner.forward([Chunk("warm-up", 0, [0] * length, blocks, Sampling()) for length in sorted(lengths)])
    runner.sample()
    runner.collect()
    runner.cache[:, 0] = torch.nan
