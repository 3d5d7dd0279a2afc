"""Which heads go from which rank to which, when two workers differ in tensor-parallel size or KV format."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from torch import Tensor

from p2pkv.models.shards import ShardRange
from p2pkv.ops.rows import Fp8View
from p2pkv.protocol.cache_specs import CacheSpec
from p2pkv.transfer import PagedPool, Span
from p2pkv.transfer.pool import BlockMajorPool, PoolAsFp8
from p2pkv.transfer.worker_engine import WorkerEngine
from p2pkv.worker.kv_transfer.messages import RankPair
from p2pkv.worker.kv_transfer.row_parts import MovedHeads, cutter_for


def engine_name(worker: str, rank: int) -> str:
    """Each rank has a transfer engine of its own."""
    return f"{worker}/{rank}" if rank else worker


def worker_of(engine: str) -> str:
    return engine.partition("/")[0]


class PeerLayout(NamedTuple):
    """How another worker keeps its KV."""

    tp_size: int
    has_fp8_kv: bool = False


class RankTransferPlan(NamedTuple):
    """Which heads one pair of ranks moves, as its part of a transfer."""

    sender: int
    receiver: int
    heads: MovedHeads

    @property
    def ranks(self) -> RankPair:
        return self.sender, self.receiver


def assign_heads(num_heads: int, num_senders: int, num_receivers: int) -> dict[RankPair, range]:
    """The heads that each pair of ranks moves, so that each receiver gets each of its heads once."""
    sender_heads = [ShardRange.share(num_heads, rank, num_senders) for rank in range(num_senders)]
    assignment = {}
    for receiver in range(num_receivers):
        needed = ShardRange.share(num_heads, receiver, num_receivers)
        for held in dict.fromkeys(sender_heads):
            heads = range(max(held.start, needed.start), min(held.stop, needed.stop))
            if heads:
                # With more ranks than heads, several senders hold the same one. They share the work.
                senders = [rank for rank, each in enumerate(sender_heads) if each == held]
                assignment[senders[receiver % len(senders)], receiver] = heads
    return assignment


@cache
def plan_rank_transfers(
    head_counts: tuple[int, ...], num_senders: int, num_receivers: int
) -> tuple[RankTransferPlan, ...]:
    """The rank transfers that make up one transfer. The first is always between the two ranks 0."""
    assignments = {count: assign_heads(count, num_senders, num_receivers) for count in head_counts}
    pairs = {pair: None for assignment in assignments.values() for pair in assignment}
    return tuple(
        RankTransferPlan(*pair, {count: each.get(pair, range(0)) for count, each in assignments.items()})
        for pair in pairs
    )


class ShardedPool:
    """One rank's memory for one cache group, registered with its engine. Its spans can cover single heads.

    Between unquantized KV and fp8, the unquantized side converts. So the narrower form crosses the link.
    """

    def __init__(
        self,
        engine: WorkerEngine,
        tensor: Tensor,
        spec: CacheSpec,
        rank: int,
        tp_size: int,
        fp8_view: Fp8View | None = None,
    ) -> None:
        self.spec = spec
        self._engine = engine
        self._fp8_view = fp8_view
        self._pool = self._register(tensor)
        self.num_layers = self._pool.layers
        self.rows_per_block = self._pool.block_size
        self._cutter = cutter_for(spec, self.rows_per_block, rank, tp_size)
        self._views: dict[int | None, PagedPool] = {None: self._pool}  # by the parts that a row is cut into

    def prepare_for(self, peer: PeerLayout) -> None:
        """Register the view that such a peer needs, so that a link which opens later maps it in advance."""
        self._view_for(peer)

    def spans(
        self, block_table: Sequence[int], rows: range, heads: MovedHeads, peer: PeerLayout
    ) -> list[Span]:
        """Some rows of one sequence, for some of this rank's heads."""
        view = self._view_for(peer)
        if peer.has_fp8_kv and self._fp8_view:
            view = PoolAsFp8(view, self._fp8_view)
        selections = self._cutter.select(block_table, rows, heads, peer.tp_size)
        return [Span(view, each.block_table, each.rows.start, each.rows.stop) for each in selections]

    def _view_for(self, peer: PeerLayout) -> PagedPool:
        parts_per_row = self._cutter.parts_per_row(peer.tp_size)
        if parts_per_row and parts_per_row not in self._views:
            self._views[parts_per_row] = self._narrow(parts_per_row)
        return self._views[parts_per_row]

    def _register(self, tensor: Tensor) -> PagedPool:
        return self._engine.register(tensor)

    def _narrow(self, parts_per_row: int) -> PagedPool:
        words = self._pool.words
        return self._engine.register(words.view(self.num_layers, -1, 1, words.shape[3] // parts_per_row))


class ShardedHostPool(ShardedPool):
    """The same for the host tier, whose tensor is [blocks, layers, ...]."""

    _pool: BlockMajorPool

    def spans(
        self, block_table: Sequence[int], rows: range, heads: MovedHeads, peer: PeerLayout
    ) -> list[Span]:
        ids = [block * self.num_layers for block in block_table]
        return super().spans(ids, rows, heads, peer)

    def _register(self, tensor: Tensor) -> PagedPool:
        return self._engine.register_block_major(tensor)

    def _narrow(self, parts_per_row: int) -> PagedPool:
        return self._pool.narrow(parts_per_row)
