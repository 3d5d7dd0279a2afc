"""Turns a trace's rows into prompts of token ids, which share just the prefixes that the trace says."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from p2pkv.bench.serve.prompts import Json
from p2pkv.bench.serve.trace_files import HashId, TraceRow

NUM_OFFSETS = 1 << 16


class Chunk(NamedTuple):
    """What one hash id stands for: a first token, and then the random tokens from an offset on."""

    first_token: int
    offset: int


@dataclass(frozen=True, slots=True)
class TracePrompt:
    """Its tokens exist only while it is being sent, because an hour of a real trace has over 100 million."""

    chunks: list[Chunk]
    chunk_size: int  # of all chunks but the last, which has the rest of the tokens
    random_tokens: list[int]  # shared by all the trace's prompts
    num_tokens: int
    num_output_tokens: int

    def chunks_with_lengths(self) -> Iterator[tuple[Chunk, int]]:
        *whole_chunks, last_chunk = self.chunks
        for chunk in whole_chunks:
            yield chunk, self.chunk_size
        yield last_chunk, self.num_tokens - len(whole_chunks) * self.chunk_size

    def body(self, is_chat: bool) -> Json:
        token_ids = []
        for chunk, length in self.chunks_with_lengths():
            token_ids.append(chunk.first_token)
            token_ids += self.random_tokens[chunk.offset : chunk.offset + length - 1]
        return {"prompt": token_ids}


def trace_prompts(
    rows: list[TraceRow], chunk_size: int, vocabulary: list[int], rng: random.Random
) -> list[TracePrompt]:
    """Equal hash ids get equal tokens. The part of a prompt that has no id is its own."""
    maker = _ChunkMaker(vocabulary, rng)
    longest = max(row.input_len for row in rows)
    random_tokens = rng.choices(vocabulary, k=NUM_OFFSETS + longest)
    chunk_by_id: dict[HashId, Chunk] = {}
    prompts = []
    for row in rows:
        chunks = []
        previous = None
        for hash_id in row.hash_ids:
            if hash_id not in chunk_by_id:
                chunk_by_id[hash_id] = maker.new_chunk_after(previous)
            previous = chunk_by_id[hash_id]
            chunks.append(previous)
        if len(chunks) * chunk_size < row.input_len:
            chunks.append(maker.new_chunk_after(previous))
        prompts.append(TracePrompt(chunks, chunk_size, random_tokens, row.input_len, row.output_len))
    return prompts


class _ChunkMaker:
    """Makes prompts part at the first token of the first chunk in which they differ.

    A trace has more chunks than a vocabulary has tokens, so first tokens come round again. One is skipped if
    it already follows the same chunk, for as long as some token does not.
    """

    def __init__(self, vocabulary: list[int], rng: random.Random) -> None:
        self._rng = rng
        self._vocab_size = len(vocabulary)
        self._first_tokens = itertools.cycle(rng.sample(vocabulary, len(vocabulary)))
        self._used: set[tuple[Chunk | None, int]] = set()  # a chunk, and a token that follows it
        self._num_followers: Counter[Chunk | None] = Counter()

    def new_chunk_after(self, previous: Chunk | None) -> Chunk:
        has_unused_token = self._num_followers[previous] < self._vocab_size
        token = next(self._first_tokens)
        while has_unused_token and (previous, token) in self._used:
            token = next(self._first_tokens)
        self._used.add((previous, token))
        self._num_followers[previous] += 1
        return Chunk(token, self._rng.randrange(NUM_OFFSETS))
