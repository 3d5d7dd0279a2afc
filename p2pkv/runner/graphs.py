"""Captures steps as CUDA graphs, so that the host need not launch each kernel."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import torch

from p2pkv.models.model import OnWritten

MAX_GRAPH_TOKENS = 2048  # with more, even a small model's kernels take longer than their launches
MAX_CUTS = 8  # between a graph's segments

# Launches a step of the given number of tokens.
RunStep = Callable[[int, OnWritten | None], None]


def decode_sizes(max_num_seqs: int) -> list[int]:
    return _up_to(max_num_seqs, [1, 2, 4, *range(8, 128, 8), *range(128, max_num_seqs, 16)])


def mixed_sizes(max_tokens: int) -> list[int]:
    """Padding costs little: small products are bound by their weights, and large ones work in tiles."""
    ladder = [2, 4, 8, 16, 32, 48, *range(64, 512, 32), *range(512, MAX_GRAPH_TOKENS, 64)]
    return _up_to(min(max_tokens, MAX_GRAPH_TOKENS), ladder)


def _up_to(max_size: int, ladder: list[int]) -> list[int]:
    return [*(size for size in ladder if size < max_size), max_size]


class _Segment(NamedTuple):
    graph: torch.cuda.CUDAGraph
    num_layers_written: dict[int, int]  # by its end, for each cache group that it writes to


class GraphCapturer:
    """Owns the stream and the memory that all of a runner's graphs share. No two of them run at once."""

    def __init__(self, has_several_ranks: bool) -> None:
        # With several ranks, a thread of torch's polls the collectives during the capture.
        self._error_mode = "thread_local" if has_several_ranks else "global"
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def capture(self, run_step: RunStep, sizes: list[int], num_reported_layers: int = 0) -> "StepGraphs":
        """The input buffer must hold only padding. `run_step` calls its `OnWritten` for that many layers."""
        layers_per_segment = max(1, -(-num_reported_layers // MAX_CUTS))
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            run_step(sizes[0], None)  # cuBLAS allocates a workspace when a stream is first used
            # The smaller graphs fit in the largest one's memory.
            segments = {size: self._capture(run_step, size, layers_per_segment) for size in reversed(sizes)}
        torch.cuda.current_stream().wait_stream(self._stream)
        graphs = StepGraphs(segments)
        for size in sizes:
            graphs.replay(size, None)  # the first replay uploads a graph
        return graphs

    def _capture(self, run_step: RunStep, size: int, layers_per_segment: int) -> list[_Segment]:
        segments: list[_Segment] = []
        num_layers = 0

        def begin_segment() -> None:
            segments.append(_Segment(torch.cuda.CUDAGraph(), {}))
            segments[-1].graph.capture_begin(self._memory_pool, capture_error_mode=self._error_mode)

        def on_written(group: int, num_layers_written: int) -> None:
            nonlocal num_layers
            num_layers += 1
            segments[-1].num_layers_written[group] = num_layers_written
            if num_layers % layers_per_segment == 0:
                segments[-1].graph.capture_end()
                begin_segment()

        begin_segment()
        run_step(size, on_written)
        segments[-1].graph.capture_end()
        return segments


class StepGraphs:
    """One kind of step, at a ladder of sizes.

    Each size is a few graphs in a row. Between two of them, the host can send the KV that is written so far.
    """

    def __init__(self, segments_by_size: dict[int, list[_Segment]]) -> None:
        self._segments_by_size = segments_by_size
        self._sizes = sorted(segments_by_size)

    def size_for(self, num_tokens: int) -> int | None:
        """The smallest size that has room for these tokens."""
        index = bisect_left(self._sizes, num_tokens)
        return self._sizes[index] if index < len(self._sizes) else None

    def replay(self, size: int, on_written: OnWritten | None) -> None:
        for graph, num_layers_written in self._segments_by_size[size]:
            graph.replay()
            if on_written:
                for group, num_layers in num_layers_written.items():
                    on_written(group, num_layers)
