"""Times GPU work on the GPU's own clock."""

import itertools
import statistics
from collections.abc import Callable

import torch
from torch import Tensor


def graph_ms(work: Callable[[], object]) -> float:
    """Time the work in a CUDA graph, so that there are no gaps between its kernels."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return _median_ms(graph.replay, 7)


def device_copy_ms(source: Tensor) -> float:
    """Time a copy within the GPU. It is not put in a CUDA graph, where a copy takes a slower path."""
    target = torch.empty_like(source)
    return _median_ms(lambda: target.copy_(source), 20)


def _median_ms(work: Callable[[], object], repeats: int) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:  # the first run is not timed: it keeps the GPU busy while the rest are launched
        work()
        event.record()
    events[-1].synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events)))
