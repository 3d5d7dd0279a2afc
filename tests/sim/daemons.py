"""Workers and proxies made of the real loop, scheduler, membership and hub, around a pretend model."""

from collections import defaultdict
from functools import partial

from p2pkv.models.shards import Cut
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
from p2pkv.scheduling.plan import AcceptKv
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.transfer import Span
from p2pkv.worker.follower import chunk_of
from p2pkv.worker.handoffs import Handoffs
from p2pkv.worker.loop import Inbox, StepLoop
from p2pkv.worker.orders import Forward, decode_order
from p2pkv.worker.transfers import Holding, Transfers
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.core.hub import Hub
from p2pkv_proxy.core.ledger import Deliver, Send
from tests.sim.device import STATE_ROWS, Pool, Runner
from tests.sim.engine import LAYERS, Engine
from tests.sim.grammars import Grammars
from tests.sim.world import Process
from tests.support.pretend import VOCAB, limits_of

TIMEOUT_S = 1
KV_HEADS = 2
IDENTITY = {"tokenizer": "pretend"}  # without one, a worker gets no grammars
LARGEST_REQUEST = {2: 36, 4: 22, 8: 15}  # in blocks, by their size


class _Rank(Transfers):
    """Has a pool for each of its heads. An accept claims their blocks, until its leg lets go."""

    layers = LAYERS

    def __init__(self, worker, rank, size, block_size, states, streaming, emit):
        held = Cut.share(KV_HEADS, rank, size)
        self.pools = {head: Pool(block_size) for head in range(held.start, held.stop)}
        self.engine = Engine(worker, rank, TIMEOUT_S)
        super().__init__(self.engine, Holding(rank, size, KV_HEADS, self, states), streaming, emit)

    def pool_for(self, peer_size):
        pass

    def spans(self, stretch, heads, peer_size):
        return [Span(self.pools[head], *stretch[:3]) for head in heads]

    def perform(self, order):
        transfer = isinstance(order, AcceptKv) and self._transfers[order.request]
        for incoming, leg in transfer.incoming.items() if transfer else []:
            for span in self._spans(order.stretches, leg, None) if not incoming.done.done() else []:
                span.pool.claim(order.request, span.blocks, span.start, span.stop)
        super().perform(order)

    def follow(self, order):
        if isinstance(order, Forward):  # the leader's runner has already written our pools
            self.launch(list(map(chunk_of, order.feeds)), lambda _, stored: stored and stored(LAYERS))
        else:
            self.perform(order)

    def _withdrawn(self, request, leg, done):
        self._let_go(request, leg)
        super()._withdrawn(request, leg, done)

    def _ended(self, request, leg, done):
        self._let_go(request, leg)
        super()._ended(request, leg, done)

    def _let_go(self, request, leg):
        for pool in filter(None, (self._holding.states, *(self.pools[head] for head in leg.heads))):
            pool.release(request)


class Worker(Process):
    def __init__(self, world, name, role, proxies, recurrent):
        super().__init__(world, f"{name}:1")
        chance, self.id, self._stepping = world.chance, self.address, False
        size, seqs = chance.choice([2, 4, 8]), chance.randint(4, 16)
        blocks = LARGEST_REQUEST[size] * chance.choice([1, 1, 3])
        snapshots = chance.choice([0, 2, 20]) if recurrent else None
        limits = limits_of(blocks, size, seqs, chance.randint(3, 24), snapshots)
        self.scheduler, self._inbox = Scheduler(limits), Inbox()
        states, streaming = Pool(STATE_ROWS) if recurrent else None, chance.random() < 0.8
        count = 1 if recurrent else chance.choice([1, 1, 1, 2, 2, 4])
        self.ranks = [
            _Rank(self, rank, count, size, states, streaming, partial(self._news, rank))
            for rank in range(count)
        ]
        self.membership = Membership(self.id, role, proxies, drain_timeout_s=chance.choice([0.5, 5]))
        self._handoffs = Handoffs(self.ranks[0], self._tell if count > 1 else None, self._inbox.put)
        runner = Runner([pool for rank in self.ranks for pool in rank.pools.values()], states, chance)
        self.grammars = Grammars(self)
        self.loop = StepLoop(self.scheduler, runner, self._handoffs, self.grammars, self._inbox, self._report)
        self._info = WorkerInfo(
            *(
                self.id,
                role,
                1,
                "sim",
                "none",
                IDENTITY,
                VOCAB,
                256,
                seqs,
                size,
                limits.num_blocks,
                self.address,
            ),
            follower_addresses=tuple(rank.engine.address for rank in self.ranks[1:]),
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
        held = stats.running, stats.waiting, stats.blocks_in_use, stats.state_slots_in_use, self.grammars.open
        return not (any(held) or any(rank.engine.open_handles() or rank._transfers for rank in self.ranks))

    def _step(self):
        self._stepping = self.loop.step()
        self.alive = not self.loop.stopped
        if self._stepping:
            self.world.after(self._step_s * self.world.chance.random(), partial(self.do, self._step))

    def _tell(self, order):
        frame = encode(order)
        for rank in self.ranks[1:]:
            self.world.in_line(rank, partial(self.do, partial(rank.follow, decode_order(frame))))

    def _news(self, rank, event):
        put = partial(self._inbox.put, event)
        self.world.in_line((self, rank), partial(self.do, put)) if rank else put()

    def _beat(self):
        stats = self.scheduler.stats()
        for rank in self.ranks:
            rank.engine.tick(self.world.now)
        links = self._handoffs.links([link for rank in self.ranks for link in rank.engine.links()])
        self.membership.tick(self.world.now, idle=not (stats.running or stats.waiting))
        self._send(self.membership.heartbeats(Heartbeat(self._info, stats, links)))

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
