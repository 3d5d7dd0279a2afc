"""Workers and proxies made of the real loop, scheduler, membership and hub, around a pretend model."""

from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import numpy as np

from p2pkv.protocol.codec import encode
from p2pkv.protocol.control import (
    HEARTBEAT_INTERVAL_S,
    Heartbeat,
    Move,
    WorkerInfo,
    decode_to_proxy,
    decode_to_worker,
)
from p2pkv.protocol.membership import Membership
from p2pkv.scheduling.plan import CANDIDATE, AcceptKv, Results
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.worker.handoffs import Handoffs, KvEnded, KvWithdrawn
from p2pkv.worker.loop import Inbox, StepLoop
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.core.hub import Hub
from p2pkv_proxy.core.ledger import Deliver, Send
from tests.sim.engine import CPU, LAYERS, ROW_BYTES, Engine
from tests.sim.world import Process
from tests.support.pretend import VOCAB, limits_of, next_logprobs, next_token

TIMEOUT_S = 1
STATE_ROWS = 2
LARGEST_REQUEST = {2: 36, 4: 22, 8: 15}  # in blocks, by their size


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

    def __init__(self, pool, states, chance):
        self._pool, self._states, self._chance, self._launched, self._samples = pool, states, chance, [], []

    def forward(self, plan, stored):
        pool, previous, self._samples, candidates = self._pool, self._samples, [], []
        claimed = set()
        for chunk in plan:
            claimed |= pool.claim(chunk.request.id + " step", chunk.blocks, chunk.start, chunk.stop)
            if chunk.slots and chunk.slots.source is not None:
                claimed |= self._put_state(chunk, chunk.slots.own, self._state(chunk.slots.source))
            for source, target in chunk.copies:
                for layer, offset in np.ndindex(LAYERS, pool.block_size):
                    pool.memory[layer, target, offset] = pool.memory.get((layer, source, offset))
        for chunk in plan:
            kv = [pool.read(token % LAYERS, chunk.blocks, token) for token in range(chunk.start)]
            assert not (chunk.slots and kv) or self._state(chunk.slots.own) == kv[-1], "a wrong state"
            for token in chunk.tokens:
                kv.append(hash((tuple(kv), previous[~token] if token < 0 else token)))
                for layer in range(LAYERS):
                    pool.write(chunk.request.id + " step", layer, chunk.blocks, len(kv) - 1, kv[-1])
            for slot in {*chunk.slots[1:]} - {None} if chunk.slots else []:
                claimed |= self._put_state(chunk, slot, kv[-1])
            for choice in chunk.choices:
                self._samples.append(next_token(kv, choice.index))
                candidates.append(np.zeros(VOCAB, CANDIDATE))
                if chunk.request.beams:
                    logprobs = next_logprobs(kv)
                    order = candidates[-1]["token"] = np.argsort(-logprobs)
                    candidates[-1]["score"] = candidates[-1]["logprob"] = logprobs[order]
        # Each record names its token, so that one in the wrong place shows.
        records = np.array([[[token, 0]] for token in self._samples], np.int32)
        results = Results(self._samples, records, candidates=np.array(candidates, CANDIDATE))
        self._launched.append((claimed, results))
        for layers in range(1, LAYERS + 1) if stored else []:
            stored(layers)

    def sample(self, masks):
        pass

    def finished(self):
        return self._chance.random() < 0.3

    def collect(self):
        claimed, results = self._launched.pop(0)
        for pool, block in claimed.difference(*(later for later, _ in self._launched)):
            del pool.writers[block]
        return results

    def _state(self, slot):
        parts = {self._states.read(layer, [slot], row) for layer, row in np.ndindex(LAYERS, STATE_ROWS)}
        assert len(parts) == 1, "a torn state"
        return parts.pop()

    def _put_state(self, chunk, slot, value):
        claimed = self._states.claim(writer := chunk.request.id + " step", [slot], 0, STATE_ROWS)
        for layer, row in np.ndindex(LAYERS, STATE_ROWS):
            self._states.write(writer, layer, [slot], row, value)
        return claimed


class _WatchedHandoffs(Handoffs):
    def perform(self, action):
        transfer = isinstance(action, AcceptKv) and self._incoming.get(action.request)
        if transfer and not transfer.done.done():
            for span in self._spans(action.stretches):
                span.pool.claim(action.request, span.blocks, span.start, span.stop)
        super().perform(action)


class Worker(Process):
    def __init__(self, world, name, role, proxies, recurrent):
        super().__init__(world, f"{name}:1")
        chance, self.id, self._stepping = world.chance, self.address, False
        size, seqs = chance.choice([2, 4, 8]), chance.randint(4, 16)
        blocks = LARGEST_REQUEST[size] * chance.choice([1, 1, 3])
        snapshots = chance.choice([0, 2, 20]) if recurrent else None
        limits = limits_of(blocks, size, seqs, chance.randint(3, 24), snapshots)
        self.scheduler, self._inbox = Scheduler(limits), Inbox()
        self._pools = Pool(size), Pool(STATE_ROWS) if recurrent else None
        self.engine = Engine(self, TIMEOUT_S)
        self.membership = Membership(self.id, role, proxies, drain_timeout_s=chance.choice([0.5, 5]))
        handoffs = _WatchedHandoffs(self.engine, *self._pools, chance.random() < 0.8, self._transfer_event)
        self.loop = StepLoop(
            self.scheduler, Runner(*self._pools, chance), handoffs, None, self._inbox, self._report
        )
        self._info = WorkerInfo(
            self.id, role, 1, "sim", "none", {}, VOCAB, 256, seqs, size, limits.num_blocks, self.address
        )
        self._step_s = chance.choice([0.02, 0.1, 0.2])
        self.every(HEARTBEAT_INTERVAL_S, self._beat)

    def hear(self, proxy, frame):
        self.membership.hear(proxy, decode_to_worker(frame), self.world.now)

    def settle(self):
        for event in self.membership.events:
            self._inbox.put(event)
        self.membership.events.clear()
        if not self._stepping and not self._inbox.empty():
            self._stepping = True
            self.world.after(0, partial(self.do, self._step))

    def is_free(self):
        stats = self.scheduler.stats()
        held = stats.running, stats.waiting, stats.blocks_in_use, stats.state_slots_in_use
        return not (any(held) or self.engine.open_handles())

    def _step(self):
        self._stepping = self.loop.step()
        self.alive = not self.loop.stopped
        if self._stepping:
            self.world.after(self._step_s * self.world.chance.random(), partial(self.do, self._step))

    def _transfer_event(self, event):
        if isinstance(event, KvEnded | KvWithdrawn):
            for pool in filter(None, self._pools):
                pool.release(event.request)
        self._inbox.put(event)

    def _beat(self):
        stats = self.scheduler.stats()
        self.engine.tick(self.world.now)
        self.membership.tick(self.world.now, idle=not (stats.running or stats.waiting))
        self._send(self.membership.heartbeats(Heartbeat(self._info, stats, self.engine.links())))

    def _report(self, *news):
        self._send(self.membership.reports(*news))

    def _send(self, messages):
        for proxy, message in messages:
            self.world.send(self, proxy, partial(Proxy.hear, frame=encode(message)))


class Proxy(Process):
    def __init__(self, world, address, name, policy, moving):
        super().__init__(world, address)
        self.hub, self._moving = Hub(name, {}, policy), moving
        self.open = {}  # each request's tokens, by choice
        self.answers = {}  # None for a client that hung up
        self.every(HEARTBEAT_INTERVAL_S, lambda: self.hub.tick(world.now))

    def submit(self, request):
        try:
            route = self.hub.router.choose(request, self.world.now)
        except ApiError as error:
            assert error.status == 503, error.message
            return self.world.after(0.2, partial(self.do, partial(self.submit, request)))
        self.open[request.id] = request, defaultdict(list)
        self.hub.ledger.open(request, route)

    def hang_up(self, request):
        if self.open.pop(request, None):
            self.answers[request] = None
            self.hub.ledger.close(request)

    def hear(self, frame):
        message = decode_to_proxy(frame)
        (self.hub.heartbeat if isinstance(message, Heartbeat) else self.hub.report)(message, self.world.now)

    def settle(self):
        while actions := self.hub.ledger.take_actions():
            for action in actions:
                if isinstance(action, Send):
                    self._send(action.worker, encode(action.message))
                    if isinstance(action.message, Move):
                        self._moving()
                elif isinstance(action, Deliver):
                    self._deliver(action.request, action.output)
                else:
                    raise AssertionError(f"{action.request} was lost: {action.error.message}")

    def is_free(self):
        ledger, workers = self.hub.ledger, self.hub.fleet.workers.values()
        counted = any(each.attempts or each.ours != type(each.ours)() for each in workers)
        return not (ledger._entries or ledger._attempts or counted)

    def _send(self, worker, frame):
        if self.world.at[worker.id].alive or self.world.chance.random() < 0.5:  # ZMQ may not know yet
            self.world.send(self, worker.id, lambda receiver: receiver.hear(self.address, frame))
        else:
            self.hub.disconnected(worker, self.world.now)

    def _deliver(self, name, output):
        assert name in self.open, f"{name} has output after its end"
        request, choices = self.open[name]
        if output.tokens:
            assert output.position == len(choices[output.choice]), f"{name} has a gap or a repeat"
            choices[output.choice] += output.tokens
            scored = [int.from_bytes(record[:4], "little") for record in output.logprobs or []]
            assert scored == output.tokens * (request.logprobs is not None), f"{name} has the wrong log-probs"
        if output.last:
            self.answers[name] = [tokens for _, tokens in sorted(self.open.pop(name)[1].items())]
