"""A worker made of the real step loop, scheduler, membership and transfers, around the fake model."""

import itertools
import math
from dataclasses import replace
from functools import partial

from p2pkv.models.shards import ShardRange
from p2pkv.protocol.cache_specs import STATE_ROWS
from p2pkv.protocol.codec import encode
from p2pkv.protocol.control import HEARTBEAT_INTERVAL_S, Heartbeat, decode_to_worker
from p2pkv.protocol.costs import CostModel
from p2pkv.protocol.membership import Membership
from p2pkv.scheduling.reuse.commands import PullPrefix
from p2pkv.scheduling.runner_io import ForwardInput
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.scheduling.transfers import AcceptKV, ExpectKV
from p2pkv.transfer import Span
from p2pkv.worker.info import describe_worker
from p2pkv.worker.kv_transfer.coordinator import TransferCoordinator
from p2pkv.worker.kv_transfer.messages import RankTransferEnded, RankTransferWithdrawn
from p2pkv.worker.kv_transfer.rank_transfers import HostTierAccess, RankTransferRunner
from p2pkv.worker.loop import Inbox, StepLoop, with_hashes
from p2pkv.worker.ranks.messages import decode_to_follower
from tests.sim.engine import SimulatedEngine
from tests.sim.grammars import FakeGrammars
from tests.sim.world import Process
from tests.support.fake_model import (
    FakePool,
    FakeRunner,
    bytes_of_token,
    report_layers_written,
    scheduler_config,
)

TIMEOUT_S = 1
HOST_COPY_FAILURE_ODDS = 0.02
IDENTITY = {"tokenizer": "fake"}  # a worker without one gets no grammars or stop strings
BLOCKS_OF_LARGEST_REQUEST = {2: 36, 4: 22, 8: 15}  # by the block size


class _FakeShardedPool:
    """One rank's memory for one cache group, as a `FakePool` for each of its heads."""

    def __init__(self, group, block_size, rank, tp_size):
        (self.num_heads,) = group.spec.head_counts
        heads = ShardRange.share(self.num_heads, rank, tp_size)
        self.spec = group.spec
        self.num_layers = group.num_layers
        self.rows_per_block = block_size
        self.by_head = {head: FakePool(block_size) for head in range(heads.start, heads.stop)}

    def prepare_for(self, peer):
        pass

    def spans(self, block_table, rows, heads, peer):
        return [
            Span(self.by_head[head], block_table, rows.start, rows.stop) for head in heads[self.num_heads]
        ]


class _FakeCopier:
    """Copies at the latest moment, so a block that is reused too early shows. Now and then it fails."""

    def __init__(self, worker, device_pools, host_pools):
        self._worker = worker
        self._pools = {"device": (host_pools, device_pools), "host": (device_pools, host_pools)}

    def submit(self, command, on_done):
        for _, target, _, target_blocks in self._parts(command):
            target.claim(command.transfer_id, target_blocks, range(len(target_blocks) * target.block_size))
        finish = partial(self._worker.do, partial(self._finish, command, on_done))
        self._worker.world.in_order((self, command.target), finish)

    def _finish(self, command, on_done):
        fails = self._worker.world.rng.random() < HOST_COPY_FAILURE_ODDS
        for source, target, source_blocks, target_blocks in self._parts(command):
            rows = range(len(target_blocks) * target.block_size)
            for layer, row in itertools.product(range(target.layers), rows):
                value = None if fails else source.read(layer, source_blocks, row)
                target.write(command.transfer_id, layer, target_blocks, row, value)
            target.release(lambda writer: writer == command.transfer_id)
        on_done("a planted fault" if fails else None)

    def _parts(self, command):
        for source, target, pairs in zip(*self._pools[command.target], command.groups, strict=True):
            blocks = pairs if command.target == "host" else pairs[::-1]
            for head in source.by_head:
                yield source.by_head[head], target.by_head[head], *blocks


class _ErraticCosts:
    """Now and then it draws another model, so that balancers keep changing their minds."""

    def __init__(self, rng, max_step_s):
        self._rng = rng
        self._max_step_s = max_step_s
        self._draw()

    def add_step(self, shape, seconds):
        if self._rng.random() < 0.05:
            self._draw()

    def _draw(self):
        rises_s = [self._max_step_s * self._rng.random() ** 2 for _ in range(5)]
        self.model = CostModel(tuple(itertools.accumulate(rises_s)), 0, self._rng.random() / 1000, 0)


class _Rank:
    """One rank, with the real engine and rank transfers.

    An accept claims its blocks in the fake pools until its rank transfer is withdrawn or has ended. A pool
    fails the run if anyone else writes to them meanwhile.
    """

    def __init__(self, worker, rank, tp_size, config, streaming, emit):
        block_sizes = [config.block_size, STATE_ROWS if config.num_state_slots else config.block_size]
        groups = list(zip(config.cache_groups, block_sizes, strict=False))
        self.pools = [_FakeShardedPool(group, size, rank, tp_size) for group, size in groups]
        host_pools = [_FakeShardedPool(group, size, rank, tp_size) for group, size in groups]
        host_tier = HostTierAccess(dict(enumerate(host_pools)), _FakeCopier(worker, self.pools, host_pools))
        self.engine = SimulatedEngine(worker, rank, TIMEOUT_S)
        pools = dict(enumerate(self.pools))
        self.transfers = RankTransferRunner(
            self.engine, pools, rank, tp_size, streaming, self._on_event, host_tier
        )
        self._rank = rank
        self._emit = emit
        self._incoming = {}  # the heads of each rank transfer that has not ended, by transfer id and ranks

    def observe(self, command):
        """Call this just before the rank runs a command."""
        if isinstance(command, ExpectKV | PullPrefix) and command.peer in self.transfers.peer_layouts:
            for each in self.transfers.plan(self.transfers.peer_layouts[command.peer].tp_size, sending=False):
                if each.receiver == self._rank:
                    self._incoming[command.transfer_id, each.ranks] = each.heads
        if isinstance(command, AcceptKV | PullPrefix):
            for (transfer_id, _), heads in self._incoming.items():
                if transfer_id == command.transfer_id:
                    self._claim(command, heads)

    def follow(self, message):
        if not isinstance(message, ForwardInput):
            self.observe(message)
            self.transfers.run(message)
        elif on_written := self.transfers.stream_callback(message.chunks):
            report_layers_written(on_written)  # the leader's runner has already written this rank's pools

    def _claim(self, command, heads):
        for group, pool in enumerate(self.pools):
            if isinstance(command, PullPrefix):
                claims = [(command.blocks[group], range(len(command.blocks[group]) * pool.rows_per_block))]
            else:
                claims = [
                    (each.block_tables[group], pool.spec.rows_to_transfer(each.start, each.stop))
                    for each in command.sequences
                ]
            for head, (blocks, rows) in itertools.product(heads[pool.num_heads], claims):
                pool.by_head[head].claim(command.transfer_id, blocks, rows)

    def _on_event(self, event):
        if isinstance(event, RankTransferWithdrawn | RankTransferEnded):
            self._release(event)
        self._emit(event)

    def _release(self, event):
        heads = self._incoming.get((event.transfer_id, event.ranks))
        if heads is None:
            return
        for pool in self.pools:
            for head in heads[pool.num_heads]:
                pool.by_head[head].release(lambda writer: writer == event.transfer_id)
        if isinstance(event, RankTransferEnded):
            del self._incoming[event.transfer_id, event.ranks]


class Worker(Process):
    """A worker whose sizes and speed are drawn from the seed. Its followers run in the same fake process."""

    def __init__(self, world, name, role, proxies, is_recurrent, window):
        super().__init__(world, f"{name}:1")
        rng = world.rng
        block_size = rng.choice([2, 4, 8])
        config = scheduler_config(
            num_blocks=BLOCKS_OF_LARGEST_REQUEST[block_size] * rng.choice([1, 1, 3]),
            block_size=block_size,
            max_num_seqs=rng.randint(4, 16),
            token_budget=rng.randint(3, 24),
            num_snapshots=rng.choice([0, 2, 20]) if is_recurrent else None,
            num_host_blocks=rng.choice([0, 3, 20, 200]),
            window=window,
        )
        if window:  # the smallest pool that takes a request of four sequences, or a larger one
            num_needed = min(
                BLOCKS_OF_LARGEST_REQUEST[block_size],
                config.window_blocks_to_prefill + 5 * config.blocks_per_window,
            )
            config = replace(config, num_window_blocks=num_needed * rng.choice([1, 1, 2]))
        self.corrupts_pieces_until = 0
        self.has_lied = False  # whether it has dropped blocks without telling its proxies
        streaming = rng.random() < 0.8
        tp_size = 1 if is_recurrent else rng.choice([1, 1, 1, 2, 2, 4])
        self._inbox = Inbox()
        self.ranks = [
            _Rank(self, rank, tp_size, config, streaming, partial(self._send_to_leader, rank))
            for rank in range(tp_size)
        ]
        kv_pools = [pool for rank in self.ranks for pool in rank.pools[0].by_head.values()]
        window_pools = (
            [pool for rank in self.ranks for pool in rank.pools[1].by_head.values()] if window else []
        )
        state_pool = self.ranks[0].pools[1].by_head[0] if is_recurrent else None

        self.scheduler = Scheduler(config, bytes_of_token)
        self.membership = Membership(self.address, role, proxies, drain_timeout_s=rng.choice([0.5, 5]))
        self.grammars = FakeGrammars(self)
        self._coordinator = TransferCoordinator(self.ranks[0].transfers, self._broadcast, self._inbox.put)
        self._max_step_s = rng.choice([0.02, 0.1, 0.2])
        self._costs = _ErraticCosts(rng, self._max_step_s)
        self._loop = StepLoop(
            self.scheduler,
            FakeRunner(config, kv_pools, state_pool, rng, window_pools),
            self._inbox,
            self._report,
            coordinator=self._coordinator,
            costs=self._costs,
            grammars=self.grammars,
            broadcast=self._broadcast,
            clock=lambda: world.now,
        )
        self._info = describe_worker(
            self.address,
            role,
            config,
            bytes_per_token=[0] * len(config.cache_groups),
            kv_addresses=[self.address, *(rank.engine.address for rank in self.ranks[1:])],
            identity=IDENTITY,
            takes_priorities=True,
        )
        self._is_stepping = False
        self._wake_at = math.inf
        self.every(HEARTBEAT_INTERVAL_S, self._send_heartbeats)

    def on_message(self, proxy, frame):
        self.membership.on_message(proxy, decode_to_worker(frame), self.world.now)

    def after_event(self):
        for event in self.membership.events:
            self._inbox.put(with_hashes(event, self.scheduler.config))
        self.membership.events.clear()
        has_work = not self._inbox.empty() or self.world.now >= self._wake_at
        if has_work and not self._is_stepping:
            self._is_stepping = True
            self.world.after(0, partial(self.do, self._step))

    def is_free(self):
        stats = self.scheduler.stats()
        has_transfers = any(
            rank.engine.has_transfers() or rank.transfers.num_transfers for rank in self.ranks
        )
        has_pins = any(group.host.num_in_use for group in self.scheduler.kv_cache.groups)
        return stats.is_idle and not (
            stats.state_slots_in_use
            or stats.window_blocks_in_use
            or self.grammars.open
            or has_transfers
            or has_pins
        )

    def forget_blocks_silently(self):
        """Drop some cached blocks, and leave every proxy's index as it is."""
        self.has_lied = True
        for group in self.scheduler.kv_cache.groups:
            for pool in group.cache, group.host:
                pool.drop(each for each in pool.cached_hashes() if self.world.rng.random() < 0.3)
                pool.take_changes()

    def _step(self):
        self._is_stepping = self._loop.step()
        self.alive = not self._loop.stopped
        self._wake_at = self.scheduler.prefixes.transfers.next_deadline()
        if self._is_stepping:
            self.world.after(self._max_step_s * self.world.rng.random(), partial(self.do, self._step))

    def _broadcast(self, message):
        self.ranks[0].observe(message)
        for rank in self.ranks[1:]:
            decoded = decode_to_follower(encode(message))
            self.world.in_order(rank, partial(self.do, partial(rank.follow, decoded)))

    def _send_to_leader(self, rank, event):
        if rank == 0:
            self._inbox.put(event)
        else:
            self.world.in_order((self, rank), partial(self.do, partial(self._inbox.put, event)))

    def _send_heartbeats(self):
        stats = self.scheduler.stats()
        for rank in self.ranks:
            rank.engine.runtime.tick()
        links = self._coordinator.merge_links([link for rank in self.ranks for link in rank.engine.links()])
        self.membership.tick(self.world.now, idle=stats.is_idle)
        self._send(self.membership.heartbeats(Heartbeat(self._info, stats, links, costs=self._costs.model)))

    def _report(self, results):
        self._send(self.membership.reports(results))

    def _send(self, messages):
        for address, message in messages:
            frame = encode(message)
            self.world.send(self, address, lambda proxy, frame=frame: proxy.on_message(frame))
