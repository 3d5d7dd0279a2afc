"""A model whose KV is a hash, with a runner for it and its answers computed the plain way.

A token's KV is the hash of all tokens up to it, and the next token depends on all the KV that it reads. So
a block that is reused too early, read too soon, shared too long or sent in part changes the answer. A
recurrent state is the last of those hashes, and must match the KV whenever a chunk begins. So must a
sliding window's copy of the latest ones.
"""

import itertools
import random
from dataclasses import dataclass, replace
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import torch
from msgspec import structs

from p2pkv.protocol.cache_specs import (
    STATE_ROWS,
    CacheGroup,
    FullAttentionSpec,
    RecurrentStateSpec,
    SlidingWindowSpec,
    StateSection,
)
from p2pkv.protocol.requests import Beams, Request
from p2pkv.scheduling.config import SchedulerConfig
from p2pkv.scheduling.runner_io import BEAM_CANDIDATE, RunnerOutput
from tests.support.generation import search

EOS = 0
VOCAB = 23
NUM_LAYERS = 2
NUM_KV_HEADS = 2
ROW_BYTES = 16
ATTENTION = CacheGroup(FullAttentionSpec(dtype="float32", num_heads=NUM_KV_HEADS, head_dim=2), NUM_LAYERS)
RECURRENT = CacheGroup(RecurrentStateSpec(dtype="float32", sections=(StateSection(1, 1),)), NUM_LAYERS)


def windowed_group(window):
    spec = SlidingWindowSpec(dtype="float32", num_heads=NUM_KV_HEADS, head_dim=2, window=window, alignment=4)
    return CacheGroup(spec, NUM_LAYERS)


def scheduler_config(
    num_blocks,
    block_size,
    max_num_seqs,
    token_budget,
    num_snapshots=None,
    num_host_blocks=0,
    window=None,
    num_window_blocks=0,
):
    """With any number of snapshots, the model also has recurrent layers. Or it may have a sliding window."""
    is_recurrent = num_snapshots is not None
    groups = (ATTENTION, RECURRENT) if is_recurrent else (ATTENTION,)
    if window:
        groups = ATTENTION, windowed_group(window)
    return SchedulerConfig(
        cache_groups=groups,
        block_size=block_size,
        num_blocks=num_blocks,
        num_window_blocks=num_window_blocks,
        num_state_slots=max_num_seqs if is_recurrent else 0,
        num_state_snapshots=num_snapshots or 0,
        num_host_blocks=(num_host_blocks,) * len(groups) if num_host_blocks else (),
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=token_budget,
        max_model_len=256,
        vocab_size=VOCAB,
        eos_ids=frozenset([EOS]),
    )


# The model, its tokenizer and its one grammar.


def kv_of(tokens):
    kv = []
    for token in tokens:
        kv.append(hash((tuple(kv), token)))
    return kv


def next_token(kv, choice_index, allowed=range(VOCAB)):
    return allowed[hash((*kv, choice_index)) % len(allowed)]


@lru_cache(4096)
def _probabilities(seed):
    return np.random.default_rng(seed).dirichlet([0.3] * VOCAB)


def next_logprobs(kv, allowed=range(VOCAB)):
    probabilities = _probabilities(abs(hash(tuple(kv))))
    logprobs = np.full(VOCAB, -np.inf, np.float32)
    logprobs[allowed] = np.log(probabilities, dtype=np.float32)[allowed]
    return logprobs


def bytes_of_token(token):
    return b"abcde"[token % 5 :][:1]


def text_of(tokens):
    return b"".join(map(bytes_of_token, tokens)).decode()


def allowed_after(output):
    """The grammar bans a third of the tokens. Which third depends on the whole output."""
    return [token for token in range(VOCAB) if (token + hash(tuple(output))) % 3]


@dataclass
class FakeMatcher:
    output: tuple = ()
    eos_ids: frozenset = frozenset()

    def advance(self, tokens):
        self.output += tuple(tokens)

    def fork(self):
        return replace(self)

    def error(self):
        return ""


# Requests, and their answers with no cache, batch or handoff.


def random_request(rng: random.Random, name, max_num_seqs, max_tokens=20):
    prompt = [1] * rng.randint(0, 12) + rng.choices(range(VOCAB), k=rng.randint(1, 12))
    num_seqs = rng.randint(1, max_num_seqs)
    request = Request(name, prompt, max_tokens=rng.randint(2, min(max_tokens, 40 // num_seqs)), n=num_seqs)
    if max_num_seqs > 1 and rng.random() < 0.5:
        widths = [*sorted(rng.choices(range(1, num_seqs + 1), k=rng.randint(0, 2))), num_seqs]
        beams = Beams(widths=widths, early_stopping=rng.choice([False, True, "never"]))
        request = structs.replace(request, beams=beams)
    return request


def expected_tokens(request):
    """The tokens of each choice."""

    def allowed(output):
        return allowed_after(output) if request.grammar else range(VOCAB)

    def is_finished(output):
        has_stop_string = any(stop in text_of(output) for stop in request.stop_strings or [])
        return (
            len(output) == request.max_tokens or has_stop_string or (EOS in output and not request.ignore_eos)
        )

    if request.beams:
        fields = {
            "n": request.n,
            "best_of": request.num_seqs,
            "beam_width_array": request.beams.widths,
            "early_stopping": request.beams.early_stopping,
            "max_tokens": request.max_tokens,
            "ignore_eos": True,
            "stop_token_ids": [EOS],
            "stop": request.stop_strings or [],
        }
        beams = search(
            lambda output: next_logprobs(kv_of(request.prompt + output), allowed(output)).tolist(),
            fields,
            text_of,
        )
        return [beam.tokens for beam in beams]
    outputs = [[] for _ in range(request.n)]
    for index, output in enumerate(outputs):
        while not is_finished(output):
            output.append(next_token(kv_of(request.prompt + output), index, allowed(output)))
    return outputs


# The device.


class FakePool:
    """One head's blocks, or the state slots. It knows who may write each block, and fails on anyone else.

    That is a transfer from its accept to its end, or a chunk until its step has been read.
    """

    # What the transfer engine reads of a `PagedPool`.
    layers = NUM_LAYERS
    row_bytes = ROW_BYTES
    words = SimpleNamespace(device=torch.device("cpu"))

    def __init__(self, block_size):
        self.block_size = block_size
        self._memory = {}
        self._writers = {}

    def claim(self, writer, block_table, rows, may_succeed=lambda other: False):
        for block in {block_table[row // self.block_size] for row in rows}:
            assert block >= 0, "a null block is written"
            other = self._writers.get(block, writer)
            assert other == writer or may_succeed(other), f"block {block} has two writers"
            self._writers[block] = writer

    def release(self, is_leaving):
        self._writers = {block: writer for block, writer in self._writers.items() if not is_leaving(writer)}

    def read(self, layer, block_table, row):
        return self._memory.get((layer, block_table[row // self.block_size], row % self.block_size))

    def write(self, writer, layer, block_table, row, value):
        block = block_table[row // self.block_size]
        assert self._writers.get(block) == writer, f"block {block} was written by one who does not hold it"
        self._memory[layer, block, row % self.block_size] = value


@dataclass(eq=False)
class _ChunkWriter:
    step: int
    start: int
    kv: list  # of its whole sequence

    def continues(self, other):
        """Whether this chunk follows on from one of the step before, and so may write to the same block."""
        if not isinstance(other, _ChunkWriter) or other.step != self.step - 1:
            return False
        return self.start > 0 and other.kv[: self.start] == self.kv[: self.start]


class FakeRunner:
    """Fills the pools of all of a worker's ranks at once."""

    def __init__(self, config, kv_pools, state_pool, rng, window_pools=()):
        self.num_block_copies = 0
        self._config = config
        self._kv_pools = kv_pools
        self._window_pools = window_pools
        self._state_pool = state_pool
        self._rng = rng
        self._num_launched = 0
        self._num_read = 0
        self._sample_params = []
        self._samples = []
        self._logits = []  # for each row, the KV that its sample depends on
        self._saved_logits = {}

    def forward(self, forward_input, samples, on_written=None):
        self._sample_params = samples
        self._num_launched += 1
        # As on the device, every copy reads its source before any chunk writes.
        inputs = [self._read_inputs(chunk) for chunk in forward_input.chunks]
        self._logits = []
        for chunk, kv in zip(forward_input.chunks, inputs, strict=True):
            self._compute(chunk, kv)
            self._logits += [kv] * chunk.num_samples
        if on_written:
            report_layers_written(on_written)

    def sample(self, sampling):
        assert len(sampling.rows) <= self._config.max_num_seqs, "more rows than the real runner has room for"
        for logits_id in sampling.logits_to_restore:
            self._logits += self._saved_logits.pop(logits_id)
        for logits_id in sampling.logits_to_drop:
            del self._saved_logits[logits_id]
        for logits_id, rows in sampling.logits_to_save.items():
            self._saved_logits[logits_id] = self._logits[rows.start : rows.stop]

        self._samples = []
        candidates = np.zeros((len(sampling.rows), VOCAB), BEAM_CANDIDATE)
        rows = zip(self._sample_params, sampling.rows, self._logits, strict=True)
        for index, (params, row, kv) in enumerate(rows):
            assert params.position == len(kv)
            allowed = range(VOCAB)
            if sampling.grammar_bitmask is not None:
                allowed = [token for token in allowed if sampling.grammar_bitmask[index, 0] >> token & 1]
            self._samples.append(next_token(kv, params.choice_index, allowed))
            if row.num_beam_candidates:
                logprobs = next_logprobs(kv, allowed)
                best_first = np.argsort(-logprobs)
                candidates[index]["token"] = best_first
                candidates[index]["score"] = candidates[index]["logprob"] = logprobs[best_first]
        # Each log-prob record names its token, so that one in the wrong place shows.
        records = np.array([[[token, 0]] for token in self._samples], np.int32)
        self._output = RunnerOutput(self._samples, records, beam_candidates=candidates)

    def output_is_ready(self):
        return self._rng.random() < 0.3

    def read_output(self):
        self._num_read += 1
        for pool in filter(None, [*self._kv_pools, *self._window_pools, self._state_pool]):
            pool.release(lambda writer: isinstance(writer, _ChunkWriter) and writer.step == self._num_read)
        return self._output

    def _read_inputs(self, chunk):
        """The KV of the tokens before a chunk."""
        kv = _read_kv(self._kv_pools, chunk.blocks[0], range(chunk.start))
        if self._window_pools:
            first = max(0, chunk.start + 1 - self._config.cache_groups[1].spec.window)
            assert _read_kv(self._window_pools, chunk.blocks[1], range(first, chunk.start)) == kv[first:], (
                "a wrong window"
            )
        if self._state_pool and kv:
            slots = chunk.blocks[1]
            slot = slots.copy_before[0] if slots.copy_before else slots.block_table[0]
            assert self._read_state(slot) == kv[-1], "a wrong state"
        return kv

    def _compute(self, chunk, kv):
        """Extend `kv` by the chunk's tokens, and write them."""
        for token in chunk.token_ids:
            kv.append(hash((tuple(kv), self._samples[~token] if token < 0 else token)))
        writer = _ChunkWriter(self._num_launched, chunk.start, kv)

        self.num_block_copies += bool(chunk.blocks[0].copy_before)
        _write_kv(self._kv_pools, chunk.blocks[0], writer)
        _write_kv(self._window_pools, chunk.blocks[-1], writer)
        if self._state_pool:
            slots = chunk.blocks[1]
            for slot in {slots.block_table[0], *(slots.copy_after or ())}:
                self._state_pool.claim(writer, [slot], [0], writer.continues)
                for layer, row in itertools.product(range(NUM_LAYERS), range(STATE_ROWS)):
                    self._state_pool.write(writer, layer, [slot], row, kv[-1])

    def _read_state(self, slot):
        parts = itertools.product(range(NUM_LAYERS), range(STATE_ROWS))
        values = {self._state_pool.read(layer, [slot], row) for layer, row in parts}
        assert len(values) == 1, "a torn state"
        return values.pop()


def _read_kv(pools, blocks, positions):
    """It comes from all heads and layers in turn."""
    block_table = blocks.block_table
    if blocks.copy_before:
        source, target = blocks.copy_before
        block_table = [source if block == target else block for block in block_table]
    return [
        pools[position // NUM_LAYERS % len(pools)].read(position % NUM_LAYERS, block_table, position)
        for position in positions
    ]


def _write_kv(pools, blocks, writer):
    """A copied block is written from its start."""
    for pool in pools:
        start = writer.start - writer.start % pool.block_size if blocks.copy_before else writer.start
        positions = range(start, len(writer.kv))
        pool.claim(writer, blocks.block_table, positions, writer.continues)
        for layer, position in itertools.product(range(NUM_LAYERS), positions):
            pool.write(writer, layer, blocks.block_table, position, writer.kv[position])


def report_layers_written(on_written):
    """As a forward pass does: the attention layers one by one, and the recurrent layers at the end."""
    for num_layers in range(1, NUM_LAYERS + 1):
        on_written(0, num_layers)
    on_written(1, NUM_LAYERS)
