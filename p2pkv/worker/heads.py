"""Which KV heads go from which rank to which, when two workers split them differently."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from p2pkv.models.shards import Cut
from p2pkv.scheduling.plan import Stretch
from p2pkv.transfer import PagedPool, Span, TransferEngine


class Leg(NamedTuple):
    """The part of a transfer that goes between two ranks."""

    sender: int
    receiver: int
    heads: range

    @property
    def ranks(self) -> tuple[int, int]:
        return self.sender, self.receiver


@cache
def legs(kv_heads: int, senders: int, receivers: int) -> tuple[Leg, ...]:
    """Each receiver gets each of its heads once. The first leg always joins the two ranks 0."""
    holdings, found = [Cut.share(kv_heads, rank, senders) for rank in range(senders)], []
    for receiver in range(receivers):
        needed = Cut.share(kv_heads, receiver, receivers)
        for held in dict.fromkeys(holdings):
            if heads := range(max(held.start, needed.start), min(held.stop, needed.stop)):
                holders = [rank for rank, each in enumerate(holdings) if each == held]
                found.append(Leg(holders[receiver % len(holders)], receiver, heads))
    return tuple(found)


class Heads:
    """One rank's KV pool, as spans that cover some of its heads."""

    def __init__(self, engine: TransferEngine, pool: PagedPool, kv_heads: int, rank: int, size: int) -> None:
        self.layers = pool.layers
        self._engine, self._pool, self._ours = engine, pool, Cut.share(kv_heads, rank, size)
        self._by_width = {self._ours.length: pool}

    def pool_for(self, peer_size: int) -> tuple[PagedPool, int]:
        """The pool in rows as wide as the peer's will be, and their width in heads.

        A narrower view has one row to a block, so a span can pick rows out with no help from the engine.
        """
        width = math.gcd(self._ours.length, Cut.share(self._ours.whole, 0, peer_size).length)
        if width not in self._by_width:
            words = self._pool.words
            narrow = words.view(self.layers, -1, 1, words.shape[3] * width // self._ours.length)
            self._by_width[width] = self._engine.register(narrow)
        return self._by_width[width], width

    def spans(self, stretch: Stretch, heads: range, peer_size: int) -> list[Span]:
        (pool, width), size = self.pool_for(peer_size), self._pool.block_size
        if pool is self._pool:
            return [Span(pool, stretch.blocks, stretch.start, stretch.stop)]
        slots = (np.array(stretch.blocks)[:, None] * size + np.arange(size)).ravel()
        rows = (slots * self._ours.length + head - self._ours.start for head in heads[::width])
        return [Span(pool, (each // width).tolist(), stretch.start, stretch.stop) for each in rows]
