"""Runs every kernel once at start-up.

While an NCCL receive is pending, loading a kernel blocks, whichever stream it is for. So no kernel may be
new once the worker has peers.
"""

import logging
from array import array

import numpy as np
import torch

from p2pkv.ops.quantized import format_of
from p2pkv.ops.rows import FAULT_WORDS, Rows
from p2pkv.protocol.logprobs import MAX_TOP_LOGPROBS
from p2pkv.protocol.requests import MAX_SEQS_PER_REQUEST, Sampling
from p2pkv.runner.graphs import MAX_GRAPH_TOKENS, GraphCapturer
from p2pkv.runner.host import upload
from p2pkv.runner.inputs import max_tokens_per_step
from p2pkv.runner.runner import ModelRunner
from p2pkv.runner.sampler import PROMPT_LOGITS_ROWS
from p2pkv.scheduling.runner_io import (
    Chunk,
    ChunkBlocks,
    ForwardInput,
    PenaltyArrays,
    SampleParams,
    SampleRow,
    SamplingInput,
    new_block_table,
)

log = logging.getLogger(__name__)


def warm_up(runner: ModelRunner, captures_graphs: bool) -> None:
    if runner.model.device.type == "cpu":
        return
    log.info("warming kernels and capturing CUDA graphs" if captures_graphs else "warming kernels")
    run_largest_step(runner)  # first, so that the memory it leaves in torch's allocator serves the rest
    run_smaller_steps(runner)
    run_state_copies(runner)
    run_fp8_conversions(runner)
    run_experts(runner)
    for power in range(MAX_GRAPH_TOKENS.bit_length()):
        runner.run_padding(min(1 << power, max_tokens_per_step(runner.config)))
    if captures_graphs:
        runner.capture_graphs(GraphCapturer(has_several_ranks=runner.model.tp_group.size > 1))
    run_every_size(runner)
    torch.cuda.synchronize()


def run_largest_step(runner: ModelRunner) -> None:
    config = runner.config
    num_tokens = config.max_num_batched_tokens
    max_length = config.max_model_len
    lengths = [min(max_length, num_tokens - start) for start in range(0, num_tokens, max_length)]
    _run_step(runner, lengths[: config.max_num_seqs], config.max_num_seqs, beam_width=MAX_SEQS_PER_REQUEST)


def run_smaller_steps(runner: ModelRunner) -> None:
    """torch picks its top-k, sort and softmax kernels by the number of rows and by k."""
    config = runner.config
    for num_rows in 1, 8, 64:
        for beam_width in 1, 16, 64:
            _run_step(runner, [1], min(num_rows, config.max_num_seqs), beam_width)
    for num_tokens in min(2, config.max_num_batched_tokens, config.max_model_len), 1:
        _run_step(runner, [num_tokens], num_rows=1, beam_width=None)


def run_state_copies(runner: ModelRunner) -> None:
    """The state copy is compiled for a ladder of counts. It runs here on a pool of its own."""
    if not runner.config.num_state_slots:
        return
    device = runner.model.device
    max_num_seqs = runner.config.max_num_seqs
    pool = torch.zeros(1, 1, 4, dtype=torch.int32, device=device)
    state_table = torch.zeros(1, 1, dtype=torch.int32, device=device)
    for power in range(max_num_seqs.bit_length() + 1):
        count = min(max_num_seqs, 1 << power)
        copies = torch.zeros(count, 3, dtype=torch.int32, device=device)
        faults = torch.zeros(FAULT_WORDS + count, dtype=torch.int64, device=device)
        runner.model.ops.copy_states(pool, state_table, copies, 0, faults)


def run_fp8_conversions(runner: ModelRunner) -> None:
    """A peer with fp8 KV may join at any time. These copies run on pools of their own."""
    model = runner.model
    table = torch.zeros(1, 1, dtype=torch.int32, device=model.device)
    faults = torch.zeros(FAULT_WORDS, dtype=torch.int64, device=model.device)
    for view in filter(None, map(model.fp8_view, model.cache_groups)):
        num_words = view.head_dim // 2  # of one head in fp8
        in_fp8 = Rows.packed(table.new_zeros(num_words), layers=1, tokens=1, words=num_words)
        unquantized = Rows(table.new_zeros(1, 1, 1, num_words * view.dtype.itemsize), 0, 0, 1, 0, 1, view)
        model.ops.copy_rows(unquantized, in_fp8, table, faults)
        model.ops.copy_rows(in_fp8, unquantized, table, faults)
        model.ops.checksum_rows(unquantized, table, faults, faults.new_zeros(1))


def run_experts(runner: ModelRunner) -> None:
    """The grouped products pick their tiles by the number of tokens. Each choice spans a factor of 2."""
    model = runner.model
    max_tokens = max_tokens_per_step(runner.config)
    x = torch.zeros(max_tokens, model.config.hidden_size, dtype=model.dtype, device=model.device)
    distinct = {
        (each.config, format_of(each.experts.gate_up), format_of(each.experts.down)): each
        for each in model.mixtures
    }
    for mixture in distinct.values():
        for power in range(max_tokens.bit_length()):
            mixture.forward(x[: max_tokens >> power], None)


def run_every_size(runner: ModelRunner) -> None:
    """cuBLAS picks its kernels by shape, and NCCL its algorithms by size."""
    model = runner.model
    max_tokens = max_tokens_per_step(runner.config)
    every_size_up_to = min(max_tokens, max(512, runner.config.max_num_seqs))
    sizes = *range(1, every_size_up_to + 1), *range(512, max_tokens, 32)
    for attention in {type(each): each for each in model.attention_modules().values()}.values():
        attention.run_own_products(sizes)
    linears = {
        (each.matrix.kind, format_of(each.matrix.weight), each.bias is None): each for each in model.linears
    }
    for linear in linears.values():
        x = torch.zeros(
            max_tokens, linear.matrix.inputs.length, dtype=linear.matrix.dtype, device=model.device
        )
        for num_tokens in sizes:
            linear(x[:num_tokens])
    embedding = model.vocabulary.embedding
    for power in range(max_tokens.bit_length()):
        model.tp_group.all_reduce(embedding.new_zeros(max_tokens >> power, model.config.hidden_size))

    max_rows = max(PROMPT_LOGITS_ROWS, runner.config.max_num_seqs)
    hidden = embedding.new_zeros(max_rows, model.config.hidden_size)
    logits = hidden.new_empty(max_rows, model.config.vocab_size)
    for num_rows in range(1, max_rows + 1):
        model.vocabulary.logits(hidden[:num_rows], out=logits[:num_rows])

    for power in range(24):  # torch caches pinned memory by powers of two
        upload(np.zeros(1 << power, np.uint8), model.device)


def _run_step(runner: ModelRunner, lengths: list[int], num_rows: int, beam_width: int | None) -> None:
    """Run chunks of these lengths in block 0 of each cache group. A beam width turns every option on."""
    config = runner.config
    block_table = new_block_table([0] * config.blocks_for(max(lengths)))
    blocks = [ChunkBlocks(block_table)] * len(config.cache_groups)
    chunks = [Chunk(0, [0] * length, blocks) for length in sorted(lengths)]
    last_chunk = chunks[-1]
    last_chunk.num_samples = num_rows

    samples = [SampleParams(Sampling(), choice_index=0, position=1)] * num_rows
    row = SampleRow()
    grammar_bitmask = None
    if beam_width:
        last_chunk.blocks = [ChunkBlocks(block_table, (0, 0), (0, 0))] * len(config.cache_groups)
        last_chunk.logprob_targets = last_chunk.token_ids[1:]
        row.num_logprobs = MAX_TOP_LOGPROBS
        row.num_beam_candidates = 2 * beam_width + len(config.eos_ids)
        row.penalties = PenaltyArrays(array("i", [0]), array("f", [0, 2, 0]))
        grammar_bitmask = np.full((num_rows, -(-config.vocab_size // 32)), -1, np.int32)

    # The logits are saved and restored as if every mask were late, so that their memory is counted too.
    rows = [row] * num_rows
    runner.forward(ForwardInput(chunks, MAX_TOP_LOGPROBS), samples)
    runner.sample(SamplingInput(rows, grammar_bitmask, logits_to_save={0: range(num_rows)}))
    runner.read_output()
    runner.forward(ForwardInput([]), [])
    runner.sample(SamplingInput([], logits_to_restore=[0]))
    runner.read_output()
    for cache in runner.caches:
        cache.tensor[:, :1] = torch.nan
