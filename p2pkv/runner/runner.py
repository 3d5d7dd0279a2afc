"""Runs steps on the device. `forward` and `sample` only launch work, and `read_output` alone waits."""

import logging
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from p2pkv.models.model import HiddenStates, Model, OnWritten
from p2pkv.runner.caches import GROUP_CACHES, AttentionCache, LaunchedCopy
from p2pkv.runner.graphs import GraphCapturer, StepGraphs, decode_sizes, mixed_sizes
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
        self._buffer = InputBuffer()
        self.caches = [
            GROUP_CACHES[group.spec.kind](model, config, index, self._buffer)
            for index, group in enumerate(config.cache_groups)
        ]
        self._inputs = TokenInputs(config, self._buffer)
        self._sampler = Sampler(model.ops, self._buffer, config.max_num_seqs, device)
        max_table_entries = len(self.caches) * config.max_num_seqs * config.blocks_for(config.max_model_len)
        self._buffer.allocate(max_table_entries, device)
        self._readback = Readback(device)
        # A decode graph goes as far as the logits. A mixed graph takes chunks and shared prefixes too, and
        # leaves its result in `_graph_output`.
        self._decode_graphs = StepGraphs({})
        self._mixed_graphs = StepGraphs({})
        self._graph_output = model.new_hidden_states(0)

        self._logits = torch.empty(
            config.max_num_seqs, model.config.vocab_size, dtype=model.dtype, device=device
        )
        self._saved_logits: dict[int, Tensor] = {}
        # The samples and the probes are neighbours, so that one copy reads both back.
        self._samples_and_probes = torch.zeros(
            config.max_num_seqs + max_tokens_per_step(config), dtype=torch.int32, device=device
        )
        self._samples = self._samples_and_probes[: config.max_num_seqs]
        # The first element of each token's hidden state. The norm before it spreads any NaN over the whole
        # row, so this one element shows whether the token overflowed.
        self._nan_probes = self._samples_and_probes[config.max_num_seqs :].view(torch.float32)

        self._forwarded = _LaunchedStep()  # the step that `sample` will take
        self._sampled = _LaunchedStep()  # the step that `read_output` will read

    def forward(
        self, forward_input: ForwardInput, samples: list[SampleParams], on_written: OnWritten | None = None
    ) -> None:
        """Launch a step up to its logits. Only rank 0 has `samples`.

        `on_written` is called for every cache group at the end, and for some of the layers before that.
        """
        chunks = forward_input.chunks
        step = _LaunchedStep(
            [len(chunk.token_ids) for chunk in chunks], sum(chunk.num_samples for chunk in chunks)
        )
        self._forwarded = step
        shape = self._load(chunks, samples)
        is_plain_decode = self._is_plain_decode(chunks)
        graphs = self._decode_graphs if is_plain_decode else self._mixed_graphs
        graph_size = graphs.size_for(shape.num_tokens)
        self._upload(shape.num_tokens, graph_size)
        if not chunks:
            return

        step.copies += filter(None, (cache.copy_before(chunks) for cache in self.caches))
        if not graph_size:
            self._finish(self._run_model(shape, on_written), forward_input, step)
        elif is_plain_decode:
            graphs.replay(graph_size, on_written)
        else:
            graphs.replay(graph_size, on_written)
            self._finish(self._graph_output.select(slice(shape.num_tokens)), forward_input, step)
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

    def run_padding(self, num_tokens: int) -> None:
        """Launch a step of nothing but padding. Unlike a real one, it runs all of attention's kernels."""
        self._load_padding()
        self._run_model(BatchShape.of_mixed_graph(num_tokens), None)

    def capture_graphs(self, capturer: GraphCapturer) -> None:
        """Their kernels must have run before."""
        config = self.config
        sizes = mixed_sizes(min(max_tokens_per_step(config), config.max_num_seqs * config.max_model_len))
        self._graph_output = self.model.new_hidden_states(sizes[-1])
        self._load_padding()
        num_attention_layers = sum(
            len(each.tensor) for each in self.caches if isinstance(each, AttentionCache)
        )
        self._mixed_graphs = capturer.capture(self._run_mixed_step, sizes, num_attention_layers)
        self._decode_graphs = capturer.capture(self._run_decode_step, decode_sizes(config.max_num_seqs))

    def _load(self, chunks: list[Chunk], samples: list[SampleParams]) -> BatchShape:
        shape = self._inputs.load(chunks)
        for cache in self.caches:
            cache.load(chunks, shape)
        self._sampler.load(samples)
        return shape

    def _load_padding(self) -> None:
        """Inputs that suit a graph of any size."""
        self._load([], [])
        self._inputs.pad(0, max_tokens_per_step(self.config))
        self._buffer.upload()

    def _is_plain_decode(self, chunks: list[Chunk]) -> bool:
        """Whether a decode graph can run the chunks that were loaded."""
        return all(cache.fits_decode_graph for cache in self.caches) and all(
            len(chunk.token_ids) == chunk.num_samples == 1 and not chunk.logprob_targets for chunk in chunks
        )

    def _upload(self, num_tokens: int, graph_size: int | None) -> None:
        if graph_size:
            self._inputs.pad(num_tokens, graph_size)
            for cache in self.caches:
                cache.pad(graph_size)
        self._buffer.upload()

    def _run_decode_step(self, size: int, on_written: OnWritten | None) -> None:
        """It ignores `on_written`, since one token's KV is too little to send a few layers at a time."""
        hidden = self.model.finish(self._run_model(BatchShape.of_decode_graph(size), None))
        self.model.vocabulary.logits(hidden, out=self._logits[:size])

    def _run_mixed_step(self, size: int, on_written: OnWritten | None) -> None:
        hidden_states = self._run_model(BatchShape.of_mixed_graph(size), on_written)
        self._graph_output.select(slice(size)).copy_(hidden_states)

    def _run_model(self, shape: BatchShape, on_written: OnWritten | None) -> HiddenStates:
        # Only rank 0 has the previous step's samples.
        token_ids = self.model.tp_group.broadcast(self._inputs.token_ids(shape, self._samples))
        positions = self._inputs.positions(shape)
        metadata = [cache.metadata(shape, positions, self._inputs.tiles()) for cache in self.caches]
        tensors = [cache.tensor for cache in self.caches]
        hidden_states = self.model.forward(token_ids, tensors, metadata, on_written)
        self._nan_probes[: shape.num_tokens].copy_(hidden_states.normed[:, 0])
        return hidden_states

    def _finish(self, hidden_states: HiddenStates, forward_input: ForwardInput, step: _LaunchedStep) -> None:
        """Only the tokens that need logits go through the rest of the model."""
        if step.num_logits_rows:
            hidden = self.model.finish(
                hidden_states.select(self._inputs.sampled_tokens(step.num_logits_rows))
            )
            self.model.vocabulary.logits(hidden, out=self._logits[: step.num_logits_rows])
        if any(chunk.logprob_targets for chunk in forward_input.chunks):
            hidden = self.model.finish(hidden_states)
            # No sampler sees these logits, so only the probes can tell if they have overflowed.
            self._nan_probes[: len(hidden)].copy_(hidden[:, 0])
            step.results["prompt_logprobs"] = prompt_logprobs(self.model, hidden, forward_input)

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
