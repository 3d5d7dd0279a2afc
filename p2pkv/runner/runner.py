"""Runs steps on the device. `forward` and `sample` only launch work, and `read_output` alone waits."""

import logging
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from p2pkv.models.model import Model, OnWritten
from p2pkv.runner.caches import GROUP_CACHES, LaunchedCopy
from p2pkv.runner.host import InputBuffer, Readback
from p2pkv.runner.inputs import BatchShape, TokenInputs, max_tokens_per_step
from p2pkv.runner.sampler import Sampler, prompt_logprobs
from p2pkv.scheduling.config import SchedulerConfig
from p2pkv.scheduling.runner_io import (
    BEAM_CANDIDATE,
    Chunk,
    ForwardInput,
    RunnerOutput,
    SampleParams,
    SamplingInput,
)

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _LaunchedStep:
    chunk_lengths: list[int] = field(default_factory=list)
    num_logits_rows: int = 0
    num_samples: int = 0  # with those from saved logits
    copies: list[LaunchedCopy] = field(default_factory=list)
    results: dict[str, Tensor] = field(default_factory=dict)  # on the device


class ModelRunner:
    """Owns one rank's caches, input buffers and CUDA graphs. It knows nothing of requests.

    One thread calls it. The next step's `forward` may come before this step's `read_output`, but its
    `sample` may not. Ranks other than rank 0 only call `forward`.
    """

    def __init__(self, model: Model, config: SchedulerConfig) -> None:
        self.model = model
        self.config = config
        device = model.device
        cache_types = [GROUP_CACHES[type(group.spec)] for group in config.cache_groups]
        sizes = TokenInputs.input_sizes(config) | Sampler.input_sizes(config.max_num_seqs)
        for index, cache_type in enumerate(cache_types):
            sizes |= cache_type.input_sizes(config, index)
        max_table_entries = len(cache_types) * config.max_num_seqs * config.blocks_for(config.max_model_len)
        self._buffer = InputBuffer(sizes, max_table_entries, device)
        self.caches = [
            cache_type(model, config, index, self._buffer) for index, cache_type in enumerate(cache_types)
        ]
        self._inputs = TokenInputs(self._buffer)
        self._sampler = Sampler(model.ops, self._buffer, device)
        self._readback = Readback(device)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}  # by their batch size

        self._logits = torch.empty(
            config.max_num_seqs, model.config.vocab_size, dtype=model.dtype, device=device
        )
        self._saved_logits: dict[int, Tensor] = {}
        # The samples and the probes are neighbours, so that one copy reads both back.
        self._samples_and_probes = torch.zeros(
            config.max_num_seqs + max_tokens_per_step(config), dtype=torch.int32, device=device
        )
        self._samples = self._samples_and_probes[: config.max_num_seqs]
        # The first element of each token's final hidden state. The norm before it spreads any NaN over the
        # whole row, so this one element shows whether the token overflowed.
        self._nan_probes = self._samples_and_probes[config.max_num_seqs :].view(torch.float32)

        self._forwarded = _LaunchedStep()  # the step that `sample` will take
        self._sampled = _LaunchedStep()  # the step that `read_output` will read

    def forward(
        self, forward_input: ForwardInput, samples: list[SampleParams], on_written: OnWritten | None = None
    ) -> None:
        """Launch a step up to its logits. Only rank 0 has `samples`.

        `on_written` is called for every cache group at the end, and for single layers before that if the
        step runs without a CUDA graph.
        """
        chunks = forward_input.chunks
        step = _LaunchedStep(
            [len(chunk.token_ids) for chunk in chunks], sum(chunk.num_samples for chunk in chunks)
        )
        self._forwarded = step
        graph_size = self._graph_size(chunks)
        shape = self._load(chunks, samples, graph_size)
        if not chunks:
            return

        step.copies += filter(None, (cache.copy_before(chunks) for cache in self.caches))
        if graph_size:
            self._graphs[graph_size].replay()
        else:
            hidden = self._run_model(shape, on_written)
            if step.num_logits_rows:
                sampled_hidden = hidden[self._inputs.sampled_tokens(step.num_logits_rows)]
                self.model.vocabulary.logits(sampled_hidden, out=self._logits[: step.num_logits_rows])
            if any(chunk.logprob_targets for chunk in chunks):
                step.results["prompt_logprobs"] = prompt_logprobs(self.model, hidden, forward_input)
        step.copies += filter(None, (cache.copy_after(chunks) for cache in self.caches))
        if on_written:
            for index, group in enumerate(self.config.cache_groups):
                on_written(index, group.num_layers)

    def sample(self, sampling: SamplingInput) -> None:
        """Launch the sampling of the last `forward`, and the copy of all its results to the host."""
        step = self._forwarded
        self._sampled = step
        self._exchange_saved_logits(sampling, first_free_row=step.num_logits_rows)
        num_rows = len(sampling.rows)
        step.num_samples = num_rows
        if num_rows:
            logits = self._logits[:num_rows]
            token_ids = self._samples[:num_rows]
            step.results |= self._sampler.sample(logits, sampling.rows, sampling.grammar_bitmask, token_ids)
        num_probes = sum(step.chunk_lengths)
        step.results["samples_and_probes"] = self._samples_and_probes[: len(self._samples) + num_probes]
        for index, copy in enumerate(step.copies):
            step.results[f"faults {index}"] = copy.faults.view(torch.int32)
        self._readback.launch(step.results)

    def output_is_ready(self) -> bool:
        """Whether `read_output` would return at once."""
        return self._readback.is_ready()

    def read_output(self) -> RunnerOutput:
        """Wait for the last sampled step. The output's arrays are valid until the next `sample`."""
        step = self._sampled
        arrays = self._readback.wait()
        token_ids = arrays["samples_and_probes"][: step.num_samples]
        nan_probes = arrays["samples_and_probes"][len(self._samples) :]
        output = RunnerOutput(token_ids.tolist(), arrays.get("logprobs"), arrays.get("prompt_logprobs"))
        if "beam_candidates" in arrays:
            output.beam_candidates = arrays["beam_candidates"].view(BEAM_CANDIDATE)[..., 0]
        is_finite = np.isfinite(nan_probes.view(np.float32))
        if not is_finite.all():
            chunk_of_token = np.repeat(np.arange(len(step.chunk_lengths)), step.chunk_lengths)
            output.not_finite_chunks = set(chunk_of_token[~is_finite].tolist())
        for index, copy in enumerate(step.copies):
            num_violations, errors = copy.errors(arrays[f"faults {index}"])
            output.num_copy_violations += num_violations
            output.copy_errors |= errors
        for error in set(output.copy_errors.values()):
            log.error("a copy was refused: %s", error)
        return output

    def capture_graphs(self) -> None:
        """Capture the decode step at a ladder of batch sizes. Its kernels must have run before."""
        max_size = self.config.max_num_seqs
        ladder = 1, 2, 4, *range(8, 128, 8), *range(128, max_size, 16)
        sizes = [*(size for size in ladder if size < max_size), max_size]
        self._load([], [], graph_size=max_size)
        # With several ranks, a thread of torch's polls the collectives during the capture.
        error_mode = "thread_local" if self.model.tp_group.size > 1 else "global"
        memory_pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._run_decode(max_size)  # cuBLAS allocates a workspace when a stream is first used
            for size in reversed(sizes):  # the smaller graphs fit in the largest one's memory
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(memory_pool, capture_error_mode=error_mode)
                self._run_decode(size)
                graph.capture_end()
                self._graphs[size] = graph
        torch.cuda.current_stream().wait_stream(stream)
        for graph in self._graphs.values():
            graph.replay()  # the first replay uploads the graph

    def _graph_size(self, chunks: list[Chunk]) -> int:
        """The smallest captured graph that can run these chunks, or 0 if none can."""
        if not all(len(chunk.token_ids) == chunk.num_samples == 1 for chunk in chunks):
            return 0
        return min((size for size in self._graphs if size >= len(chunks)), default=0)

    def _load(self, chunks: list[Chunk], samples: list[SampleParams], graph_size: int) -> BatchShape:
        shape = self._inputs.load(chunks, graph_size)
        for cache in self.caches:
            cache.load(chunks, graph_size)
        self._sampler.load(samples)
        self._buffer.upload()
        return shape

    def _run_decode(self, batch_size: int) -> None:
        hidden = self._run_model(BatchShape(num_tokens=batch_size, num_decodes=batch_size))
        self.model.vocabulary.logits(hidden, out=self._logits[:batch_size])

    def _run_model(self, shape: BatchShape, on_written: OnWritten | None = None) -> Tensor:
        # Only rank 0 has the previous step's samples.
        token_ids = self.model.tp_group.broadcast(self._inputs.token_ids(shape, self._samples))
        positions = self._inputs.positions(shape)
        tiles = self._inputs.tiles(shape)
        metadata = [cache.metadata(shape, positions, tiles) for cache in self.caches]
        hidden = self.model.forward(token_ids, [cache.tensor for cache in self.caches], metadata, on_written)
        self._nan_probes[: shape.num_tokens].copy_(hidden[:, 0])
        return hidden

    def _exchange_saved_logits(self, sampling: SamplingInput, first_free_row: int) -> None:
        """Logits are restored before any are saved, since restored ones may be late again."""
        row = first_free_row
        for logits_id in sampling.logits_to_restore:
            saved = self._saved_logits.pop(logits_id)
            self._logits[row : row + len(saved)].copy_(saved)
            row += len(saved)
        for logits_id in sampling.logits_to_drop:
            del self._saved_logits[logits_id]
        for logits_id, rows in sampling.logits_to_save.items():
            self._saved_logits[logits_id] = self._logits[rows.start : rows.stop].clone()
