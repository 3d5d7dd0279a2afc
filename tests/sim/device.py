"""Pools that know who may write each block, and a runner that fills them for all of a worker's ranks."""

from itertools import product
from types import SimpleNamespace

import numpy as np

from p2pkv.scheduling.plan import CANDIDATE, Results
from tests.sim.engine import CPU, LAYERS, ROW_BYTES
from tests.support.pretend import VOCAB, next_logprobs, next_token

STATE_ROWS = 2


class Pool:
    """Knows who may write each block: a transfer from its accept to its end, or a step until it is read."""

    layers, row_bytes, words = LAYERS, ROW_BYTES, SimpleNamespace(device=CPU)

    def __init__(self, block_size):
        self.block_size, self.memory, self.writers = block_size, {}, {}

    def claim(self, writer, blocks, start, stop):
        claimed = {blocks[token // self.block_size] for token in range(start, stop)}
        for block in claimed:
            assert self.writers.setdefault(block, writer) == writer, f"block {block} has two writers"
        return {(self, block) for block in claimed}

    def release(self, writer):
        self.writers = {block: each for block, each in self.writers.items() if each != writer}

    def read(self, layer, blocks, token):
        return self.memory.get((layer, blocks[token // self.block_size], token % self.block_size))

    def write(self, writer, layer, blocks, token, value):
        block = blocks[token // self.block_size]
        assert self.writers.get(block) == writer, f"block {block} was written by one who does not hold it"
        self.memory[layer, block, token % self.block_size] = value


class Runner:
    """A slot's KV is a hash of all before it, so any wrong, early or stale slot changes the answer."""

    def __init__(self, pools, states, chance):
        self._pools, self._states, self._chance, self._launched, self._samples = pools, states, chance, [], []

    def forward(self, plan, stored):
        pools = self._pools
        previous = self._samples
        claimed = set()
        self._plan = plan
        self._logits = []  # for each row, the KV that its sample depends on
        for chunk in plan:
            for pool in pools:
                claimed |= pool.claim(chunk.request.id + " step", chunk.blocks, chunk.start, chunk.stop)
            if chunk.slots and chunk.slots.source is not None:
                claimed |= self._put_state(chunk, chunk.slots.own, self._state(chunk.slots.source))
            for pool, (source, target) in product(pools, chunk.copies):
                for layer, offset in np.ndindex(LAYERS, pool.block_size):
                    pool.memory[layer, target, offset] = pool.memory.get((layer, source, offset))
        for chunk in plan:
            if not chunk.tokens:
                self._logits += chunk.logits
                continue
            kv = [
                pools[at // LAYERS % len(pools)].read(at % LAYERS, chunk.blocks, at)
                for at in range(chunk.start)
            ]
            assert not (chunk.slots and kv) or self._state(chunk.slots.own) == kv[-1], "a wrong state"
            for token in chunk.tokens:
                kv.append(hash((tuple(kv), previous[~token] if token < 0 else token)))
                for pool, layer in product(pools, range(LAYERS)):
                    pool.write(chunk.request.id + " step", layer, chunk.blocks, len(kv) - 1, kv[-1])
            for slot in {*chunk.slots[1:]} - {None} if chunk.slots else []:
                claimed |= self._put_state(chunk, slot, kv[-1])
            self._logits += [kv] * len(chunk.choices)
        self._launched.append(claimed)
        for layers in range(1, LAYERS + 1) if stored else []:
            stored(layers)

    def keep_logits(self, start, stop):
        return self._logits[start:stop]

    def sample(self, masks):
        self._samples = []
        candidates = []
        rows = [(chunk, choice) for chunk in self._plan for choice in chunk.choices]
        for (chunk, choice), kv in zip(rows, self._logits, strict=True):
            if chunk.deferred:
                kv = [*kv, 0]  # a sample without its mask is wrong, so any use of it shows
            self._samples.append(next_token(kv, choice.index))
            candidates.append(np.zeros(VOCAB, CANDIDATE))
            if chunk.request.beams:
                logprobs = next_logprobs(kv)
                order = candidates[-1]["token"] = np.argsort(-logprobs)
                candidates[-1]["score"] = candidates[-1]["logprob"] = logprobs[order]
        # Each record names its token, so that one in the wrong place shows.
        records = np.array([[[token, 0]] for token in self._samples], np.int32)
        self._results = Results(self._samples, records, candidates=np.array(candidates, CANDIDATE))

    def finished(self):
        return self._chance.random() < 0.3

    def collect(self):
        claimed = self._launched.pop(0)
        for pool, block in claimed.difference(*self._launched):
            del pool.writers[block]
        return self._results

    def _state(self, slot):
        parts = {self._states.read(layer, [slot], row) for layer, row in np.ndindex(LAYERS, STATE_ROWS)}
        assert len(parts) == 1, "a torn state"
        return parts.pop()

    def _put_state(self, chunk, slot, value):
        claimed = self._states.claim(writer := chunk.request.id + " step", [slot], 0, STATE_ROWS)
        for layer, row in np.ndindex(LAYERS, STATE_ROWS):
            self._states.write(writer, layer, [slot], row, value)
        return claimed
