"""The best possible hit rate: that of a cache which keeps every earlier prompt and answer, token by token.

A server must compute a prompt's last token to get its logits, so that token is never a hit.
"""

import bisect
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from p2pkv.bench.serve.traces import Chunk, TracePrompt

_TOKEN_TYPE = np.dtype(np.int32)


class Exchange(NamedTuple):
    """One request's token ids."""

    prompt: Sequence[int]
    answer: Sequence[int]


def of_exchanges(exchanges: Iterable[Exchange]) -> float | None:
    """The rate for these requests, in the order sent. It is None if there are none."""
    # Sorted, so that the entry which shares the most with a prompt is next to the prompt's own place.
    cache: list[bytes] = []
    num_hits = 0
    num_tokens = 0
    for exchange in exchanges:
        prompt = _to_bytes(exchange.prompt)
        place = bisect.bisect(cache, prompt)
        neighbours = cache[max(0, place - 1) : place + 1]
        num_shared = max((_num_shared_tokens(prompt, other) for other in neighbours), default=0)
        num_hits += min(num_shared, max(0, len(exchange.prompt) - 1))
        num_tokens += len(exchange.prompt)

        history = prompt + _to_bytes(exchange.answer)
        place = bisect.bisect(cache, history)
        if place and history.startswith(cache[place - 1]):  # a later turn takes the place of the one before
            cache[place - 1] = history
        else:
            cache.insert(place, history)
    return num_hits / num_tokens if num_tokens else None


def of_trace(prompts: Iterable[TracePrompt]) -> float | None:
    """The same rate, from a trace's chunks. No prompt of a trace contains an answer."""
    # A tree of chunks. A node's key is its parent's number and its own chunk, and the root's number is -1.
    node_numbers: dict[tuple[int, Chunk], int] = {}
    cached_lengths: dict[int, int] = {}  # a prompt may end inside a chunk
    num_hits = 0
    num_tokens = 0
    for prompt in prompts:
        node = -1
        num_shared = 0
        for chunk, length in prompt.chunks_with_lengths():
            node = node_numbers.setdefault((node, chunk), len(node_numbers))
            cached_length = cached_lengths.get(node, 0)
            num_shared += min(length, cached_length)
            cached_lengths[node] = max(length, cached_length)
        num_hits += min(num_shared, prompt.num_tokens - 1)
        num_tokens += prompt.num_tokens
    return num_hits / num_tokens if num_tokens else None


def _to_bytes(token_ids: Sequence[int]) -> bytes:
    return np.array(token_ids, _TOKEN_TYPE).tobytes()


def _num_shared_tokens(first: bytes, second: bytes) -> int:
    count = min(len(first), len(second)) // _TOKEN_TYPE.itemsize
    differs = np.frombuffer(first, _TOKEN_TYPE, count) != np.frombuffer(second, _TOKEN_TYPE, count)
    return int(differs.argmax()) if differs.any() else count
