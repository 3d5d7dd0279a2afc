"""Runs every kernel once, before any request or link can wait for one."""

import logging
from functools import partial

import numpy as np
import torch
from msgspec import structs

from p2pkv.ops.rows import FAULT_WORDS
from p2pkv.protocol.logprobs import MAX_TOP_LOGPROBS
from p2pkv.protocol.requests import MAX_WIDTH, Beams, Penalties, Request
from p2pkv.runner.host import upload
from p2pkv.runner.runner import Runner
from p2pkv.runner.sampler import SCORED_ROWS
from p2pkv.scheduling.choice import Choice, Rules
from p2pkv.scheduling.plan import Chunk, Slots

log = logging.getLogger(__name__)


def warm_up(runner: Runner) -> None:
    """While NCCL waits for a peer, loading a kernel blocks."""
    if runner.model.device.type == "cpu":
        return
    log.info("warming kernels and capturing CUDA graphs")
    largest_step(runner)  # first, so that its memory serves the rest
    smaller_steps(runner)
    state_copies(runner)
    runner.capture_graphs()
    every_size(runner)
    torch.cuda.synchronize()


def every_size(runner: Runner) -> None:
    """cuBLAS picks its kernels by shape, and NCCL its algorithms by size."""
    model, most = runner.model, runner.limits.max_num_batched_tokens
    for projection in {(each.weight.shape, each.bias is None): each for each in model.projections}.values():
        x = torch.zeros(most, projection.weight.shape[1], dtype=model.dtype, device=model.device)
        for tokens in (*range(1, min(most, 512)), *range(512, most, 32)):
            projection(x[:tokens])
    for tokens in (most >> power for power in range(most.bit_length())):
        model.group.sum(model.norm.new_zeros(tokens, model.config.hidden_size))
    hidden = model.norm.new_zeros(max(SCORED_ROWS, runner.limits.max_num_seqs), model.config.hidden_size)
    logits = hidden.new_empty(len(hidden), model.config.vocab_size)
    for rows in range(1, len(hidden) + 1):
        model.vocabulary.logits(hidden[:rows], out=logits[:rows])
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


def state_copies(runner: Runner) -> None:
    """The kernel is compiled for a ladder of counts. It runs here on a pool of its own."""
    if not runner.limits.num_state_slots:
        return
    seqs = runner.limits.max_num_seqs
    zeros = partial(torch.zeros, dtype=torch.int32, device=runner.model.device)
    for count in (min(seqs, 1 << power) for power in range(seqs.bit_length() + 1)):
        faults = zeros(FAULT_WORDS + count, dtype=torch.int64)
        runner.model.ops.copy_states(zeros(1, 1, 4), zeros(1, 1), zeros(count, 3), 0, faults)


def _step(runner: Runner, tokens: int, rows: int, width: int | None) -> None:
    """Run one step in block and slot 0, and leave them as they were. With a beam width, use every option."""
    limits, request, masks = runner.limits, Request(id="warm-up", prompt=[0], max_tokens=1), None
    if width:
        penalties, beams = Penalties(repetition=2.0), Beams(widths=[width])
        request = structs.replace(request, penalties=penalties, logprobs=MAX_TOP_LOGPROBS, beams=beams)
        masks = np.full((rows, -(-limits.vocab_size // 32)), -1, np.int32)
    longest = min(tokens, limits.max_model_len)
    blocks = [0] * limits.blocks_for(longest)
    lengths = [min(longest, tokens - start) for start in range(0, tokens, longest)][: limits.max_num_seqs]
    slots = Slots(0, 0, 0) if limits.num_state_slots else None
    plan = [Chunk(request, 0, [0] * length, blocks, [], slots=slots) for length in sorted(lengths)]
    plan[-1].choices = [Choice.first(Rules(request, limits.eos_ids))] * rows
    if width:
        plan[-1].targets, plan[-1].copies = plan[-1].tokens[1:], [(0, 0)]
    runner.forward(plan)
    # As if every row's masks were late, so that the memory for their logits is counted.
    deferred = Chunk(request, 1, [], [], plan[-1].choices, logits=runner.keep_logits(0, rows))
    runner.sample(masks)
    runner.collect()
    runner.forward([deferred])
    runner.cache[:, :1] = runner.states[:, :1] = torch.nan
