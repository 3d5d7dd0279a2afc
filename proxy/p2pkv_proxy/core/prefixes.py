"""A guess at what a worker's prefix cache holds: the prompts that we last sent it."""

from collections import OrderedDict
from itertools import takewhile

from p2pkv.protocol.requests import Request

CHUNK_TOKENS = 64


def chunks_of(request: Request) -> list[int]:
    """A name for each whole chunk of the prompt. Two alike by chance would only cost a cache miss."""
    names = [hash(request.cache_salt)]
    for stop in range(CHUNK_TOKENS, len(request.prompt) + 1, CHUNK_TOKENS):
        names.append(hash((names[-1], *request.prompt[stop - CHUNK_TOKENS : stop])))
    return names[1:]


class Prefixes:
    def __init__(self, tokens: int) -> None:
        self._capacity, self._chunks = tokens // CHUNK_TOKENS, OrderedDict[int, None]()

    def cached_tokens(self, chunks: list[int]) -> int:
        return CHUNK_TOKENS * len(list(takewhile(self._chunks.__contains__, chunks)))

    def add(self, chunks: list[int]) -> None:
        for chunk in reversed(chunks):  # as on the worker, a prefix outlives its continuation
            self._chunks[chunk] = None
            self._chunks.move_to_end(chunk)
        while len(self._chunks) > self._capacity:
            self._chunks.popitem(last=False)
