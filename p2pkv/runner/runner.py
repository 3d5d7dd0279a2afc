"""Runs plans on the device. `forward` and `sample` only launch work; `collect` alone waits."""

from collections.abc import Callable

import torch
from torch import Tensor

from p2pkv.models.llama import Llama
from p2pkv.runner.inputs import Inputs
from p2pkv.scheduling.plan import Plan
from p2pkv.scheduling.scheduler import Limits


class Runner:
    def __init__(self, model: Llama, limits: Limits) -> None:
        self.model, self.limits = model, limits
        self.cache = model.new_cache(limits.num_blocks, limits.block_size)
        device, seqs = model.device, limits.max_num_seqs
        self._inputs = Inputs(limits, device)
        self._logits = torch.empty(seqs, model.config.vocab_size, dtype=model.dtype, device=device)
        self._samples = torch.zeros(seqs, dtype=torch.int32, device=device)
        self._host_samples = torch.zeros(seqs, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._sampled = torch.cuda.Event() if device.type == "cuda" else None
        self._count = 0
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def forward(self, plan: Plan, stored: Callable[[int], None] | None = None) -> None:
        """Launch a step up to its logits. `stored(n)` is called once n layers' KV writes are launched."""
        inputs = self._inputs
        only_decodes = all(len(chunk.tokens) == 1 and chunk.sampling for chunk in plan)
        size = min((size for size in self._graphs if size >= len(plan)), default=0) if only_decodes else 0
        inputs.load(plan, padded=size)
        if size:
            self._graphs[size].replay()
            if stored:
                stored(self.model.config.layers)
            return
        hidden = self._hidden(inputs.tokens, inputs.decodes, inputs.tiles, stored)
        if inputs.samples:
            self.model.logits(hidden[inputs.last_tokens()], out=self._logits[: inputs.samples])

    def sample(self) -> None:
        """Launch the sampling of the last `forward`. The step before it must have been collected."""
        self._count = count = self._inputs.samples
        if count:
            self.model.ops.sample(self._logits[:count], self._inputs.sample_rows(), self._samples[:count])
            self._host_samples.copy_(self._samples, non_blocking=True)
        if self._sampled:
            self._sampled.record()

    def finished(self) -> bool:
        """Whether `collect` would return at once."""
        return self._sampled is None or self._sampled.query()

    def collect(self) -> list[int]:
        if self._sampled:
            self._sampled.synchronize()
        return self._host_samples[: self._count].tolist()

    def capture_graphs(self) -> None:
        """Capture the decode step at a ladder of batch sizes. Its kernels must have run before."""
        seqs = self.limits.max_num_seqs
        sizes = {size for size in (1, 2, 4, *range(8, 128, 8), *range(128, seqs, 16)) if size < seqs} | {seqs}
        self._inputs.load([], padded=seqs)
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._decode(seqs)  # cuBLAS allocates a workspace on a stream's first use
            for size in sorted(sizes, reverse=True):  # the smaller ones fit in the largest one's memory
                self._graphs[size] = graph = torch.cuda.CUDAGraph()
                graph.capture_begin(memory)
                self._decode(size)
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        for graph in self._graphs.values():
            graph.replay()  # the first replay uploads the graph

    def _decode(self, size: int) -> None:
        self.model.logits(self._hidden(size, size, 0), out=self._logits[:size])

    def _hidden(
        self, tokens: int, decodes: int, tiles: int, stored: Callable[[int], None] | None = None
    ) -> Tensor:
        token_ids = self._inputs.token_ids(tokens, self._samples)
        return self.model.forward(token_ids, self._inputs.batch(tokens, decodes, tiles), self.cache, stored)
