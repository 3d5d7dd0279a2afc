"""Runs plans on the device. `forward` and `sample` only launch work; `collect` alone waits."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from p2pkv.models.model import Model
from p2pkv.runner.copies import Copies, Launch
from p2pkv.runner.host import Readback
from p2pkv.runner.inputs import Inputs
from p2pkv.runner.sampler import sample, score_prompts
from p2pkv.scheduling.limits import Limits
from p2pkv.scheduling.plan import CANDIDATE, Plan, Results

log = logging.getLogger(__name__)


class Runner:
    def __init__(self, model: Model, limits: Limits) -> None:
        self.model, self.limits = model, limits
        self.cache = model.new_cache(limits.num_blocks, limits.block_size)
        self.states = model.new_states(limits.num_state_slots + limits.num_state_snapshots)
        device, seqs = model.device, limits.max_num_seqs
        self._inputs = Inputs(limits, device)
        self._copies = Copies(model.ops, self.cache, self.states, self._inputs.state_table)
        self._logits = torch.empty(seqs, model.config.vocab_size, dtype=model.dtype, device=device)
        self._samples = torch.zeros(seqs, dtype=torch.int32, device=device)
        # One value of each token's final hidden state. The norm before it spreads a NaN over the whole row.
        most_tokens = max(limits.max_num_batched_tokens, seqs)
        self._probes = torch.zeros(most_tokens, dtype=torch.float32, device=device)
        self._readback = Readback(device)
        self._plan: Plan = []
        self._results: dict[str, Tensor] = {}  # of the last `forward`, on the device
        self._copied: list[Launch] = []  # by the last `forward`
        self._unread: list[Launch] = []  # by the step that `collect` will read
        self._unread_lengths: list[int] = []  # of that step's chunks
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def forward(self, plan: Plan, stored: Callable[[int], None] | None = None) -> None:
        """Launch a step up to its logits. `stored(n)` is called once n layers' KV writes are launched."""
        inputs, self._plan, self._results = self._inputs, plan, {}
        computed = [chunk for chunk in plan if chunk.tokens]
        size = self._graph_size(computed)
        inputs.load(plan, padded=size)
        self._copied = self._copies.before(computed)
        if size:
            self._graphs[size].replay()
            if stored:
                stored(len(self.cache))
        elif computed:
            hidden = self._hidden(inputs.tokens, inputs.decodes, inputs.tiles, stored)
            if inputs.computed_samples:
                logits = self._logits[: inputs.computed_samples]
                self.model.vocabulary.logits(hidden[inputs.last_tokens()], out=logits)
            if any(chunk.targets for chunk in plan):
                self._results["prompt_logprobs"] = score_prompts(self.model, hidden, plan)
        self._copied += self._copies.after(computed)
        row = inputs.computed_samples
        for chunk in plan[len(computed) :]:
            assert isinstance(chunk.logits, Tensor)
            self._logits[row : row + len(chunk.choices)].copy_(chunk.logits)
            row += len(chunk.choices)

    def keep_logits(self, start: int, stop: int) -> Tensor:
        """Copy some rows of the last `forward`'s logits, for a later plan to sample."""
        return self._logits[start:stop].clone()

    def sample(self, masks: NDArray[np.int32] | None = None) -> None:
        """Launch the sampling of the last `forward`. The step before it must have been committed."""
        count = self._inputs.samples
        self._results["tokens"] = tokens = self._samples[:count]
        if count:
            choices = [choice for chunk in self._plan for choice in chunk.choices]
            rows = self._inputs.sample_rows()
            self._results |= sample(self.model.ops, self._logits[:count], rows, choices, masks, tokens)
        self._results["probes"] = self._probes[: self._inputs.tokens].view(torch.int32)
        self._unread = self._copied
        self._unread_lengths = [len(chunk.tokens) for chunk in self._plan if chunk.tokens]
        self._plan = []
        faults = {f"faults {at}": each.faults.view(torch.int32) for at, each in enumerate(self._unread)}
        self._readback.launch(self._results | faults)

    def finished(self) -> bool:
        """Whether `collect` would return at once."""
        return self._readback.arrived()

    def collect(self) -> Results:
        """Its arrays are valid until the next `sample`."""
        arrays = self._readback.wait()
        results = Results(
            tokens=arrays["tokens"].tolist(),
            logprobs=arrays.get("logprobs"),
            prompt_logprobs=arrays.get("prompt_logprobs"),
            candidates=arrays["candidates"].view(CANDIDATE)[..., 0] if "candidates" in arrays else None,
        )
        finite = np.isfinite(arrays["probes"].view(np.float32))
        if not finite.all():
            last_tokens = np.cumsum(self._unread_lengths) - 1
            results.not_finite = set(np.flatnonzero(~finite[last_tokens]).tolist())
        for at, launch in enumerate(self._unread):
            count, spoiled = launch.refusals(arrays[f"faults {at}"])
            results.copy_violations += count
            results.spoiled |= spoiled
        for why in set(results.spoiled.values()):
            log.error("a copy was refused: %s", why)
        return results

    def capture_graphs(self) -> None:
        """Capture the decode step at a ladder of batch sizes. Its kernels must have run before."""
        seqs = self.limits.max_num_seqs
        sizes = {size for size in (1, 2, 4, *range(8, 128, 8), *range(128, seqs, 16)) if size < seqs} | {seqs}
        self._inputs.load([], padded=seqs)
        # With several ranks, a thread of torch's polls the collectives meanwhile.
        mode = "thread_local" if self.model.group.size > 1 else "global"
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._decode(seqs)  # cuBLAS allocates a workspace on a stream's first use
            for size in sorted(sizes, reverse=True):  # the smaller ones fit in the largest one's memory
                self._graphs[size] = graph = torch.cuda.CUDAGraph()
                graph.capture_begin(memory, capture_error_mode=mode)
                self._decode(size)
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        for graph in self._graphs.values():
            graph.replay()  # the first replay uploads the graph

    def _graph_size(self, chunks: Plan) -> int:
        """The smallest captured graph that can run these chunks, or 0 if none can."""
        if not chunks or not all(len(chunk.tokens) == len(chunk.choices) == 1 for chunk in chunks):
            return 0
        return min((size for size in self._graphs if size >= len(chunks)), default=0)

    def _decode(self, size: int) -> None:
        self.model.vocabulary.logits(self._hidden(size, size, 0), out=self._logits[:size])

    def _hidden(
        self, tokens: int, decodes: int, tiles: int, stored: Callable[[int], None] | None = None
    ) -> Tensor:
        # Only rank 0 has the last step's samples.
        token_ids = self.model.group.leaders(self._inputs.token_ids(tokens, self._samples))
        batch = self._inputs.batch(tokens, decodes, tiles)
        hidden = self.model.forward(token_ids, batch, self.cache, self.states, stored)
        self._probes[:tokens].copy_(hidden[:, 0])
        return hidden
