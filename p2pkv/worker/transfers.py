"""One rank's legs of its worker's transfers: carries out orders on its engine, and reports how each ends."""

import logging
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from p2pkv.protocol.codec import BadFrame, Count, Decoder, Message, encode
from p2pkv.scheduling.plan import AcceptKv, CancelKv, ExpectKv, OfferKv, Plan, Stretch, WithdrawKv
from p2pkv.transfer import Incoming, Outgoing, PagedPool, SetupError, Span, TransferEngine, TransferError
from p2pkv.worker.heads import Heads, Leg, legs
from p2pkv.worker.orders import (
    ForgetKv,
    KvOffered,
    LegEnded,
    LegEvent,
    LegWithdrawn,
    SealKv,
    SetPeers,
    TransferOrder,
    engine_name,
)

log = logging.getLogger(__name__)

Stored = Callable[[int], None]


class _Label(Message):
    lengths: list[Count]


_decode_label = Decoder[_Label](_Label)


@dataclass(slots=True)
class _Transfer:
    peer_size: int
    tokens: int = 0  # of the first sequence offered
    outgoing: dict[Outgoing, list[Span]] = field(default_factory=dict)
    incoming: dict[Incoming, Leg] = field(default_factory=dict)


@dataclass(frozen=True)
class Holding:
    """What a rank has to send. A model may lack either pool."""

    rank: int
    size: int
    kv_heads: int
    heads: Heads | None
    states: PagedPool | None


class Transfers:
    """Called from the thread that launches steps. `emit` is also called from the engine's threads."""

    def __init__(
        self, engine: TransferEngine, holding: Holding, streaming: bool, emit: Callable[[LegEvent], None]
    ) -> None:
        self.sizes: dict[str, int] = {}  # of the peers
        self._engine, self._holding, self._streaming, self._emit = engine, holding, streaming, emit
        self._transfers: dict[str, _Transfer] = {}

    def legs(self, peer_size: int, sending: bool) -> tuple[Leg, ...]:
        """Those of all our ranks."""
        sizes = self._holding.size, peer_size
        return legs(self._holding.kv_heads, *(sizes if sending else sizes[::-1]))

    def perform(self, order: TransferOrder) -> None:
        if isinstance(order, SetPeers):
            return self._set_peers(order)
        if isinstance(order, OfferKv | ExpectKv):
            return self._begin(order)
        request, transfer = order.request, self._transfers[order.request]
        match order:
            case SealKv(_, note):
                for number, outgoing in enumerate(transfer.outgoing):
                    try:
                        outgoing.seal(b"" if number else note)
                    except ValueError as error:  # too large
                        outgoing.cancel(str(error))
            case AcceptKv(_, stretches):
                for incoming, leg in transfer.incoming.items():
                    incoming.accept(self._spans(stretches, leg, transfer.peer_size))
            case WithdrawKv():
                for incoming, leg in transfer.incoming.items():
                    incoming.withdraw().add_done_callback(partial(self._withdrawn, request, leg))
            case CancelKv(_, reason):
                for handle in *transfer.outgoing, *transfer.incoming:
                    handle.cancel(reason)
            case ForgetKv():
                del self._transfers[request]

    def launch(self, plan: Plan, forward: Callable[[Plan, Stored | None], None]) -> None:
        """Run `forward`, and let each chunk's layers leave as it stores them, a message at a time."""
        heads, states = self._holding.heads, self._holding.states
        marks = defaultdict[int, list[tuple[Outgoing, int, int]]](list)
        complete: list[tuple[Outgoing, int]] = []
        for chunk in plan:
            if (transfer := self._transfers.get(chunk.request.id)) is None:
                continue
            last = chunk.stop == transfer.tokens
            for outgoing, spans in transfer.outgoing.items():
                for index, span in enumerate(spans):
                    if span.pool is states and last:
                        complete.append((outgoing, index))
                    elif span.pool is not states and heads and (self._streaming or last):
                        streamed = self._streaming and outgoing.layers_per_piece(len(chunk.tokens), index)
                        stride = streamed or heads.layers
                        for count in (*range(stride, heads.layers, stride), heads.layers):
                            marks[count].append((outgoing, index, chunk.stop))
        due = sorted(marks, reverse=True)

        def stored(count: int) -> None:
            while due and due[-1] <= count:
                for outgoing, index, stop in marks[due.pop()]:
                    outgoing.advance(stop, count, index)

        forward(plan, stored if marks else None)
        # A state leaves after its prompt's last chunk. Left to the seal, it would wait for a later step too.
        for outgoing, index in complete:
            assert states
            outgoing.advance(states.block_size, span=index)

    def _set_peers(self, order: SetPeers) -> None:
        addresses, receivers = dict[str, str](), set[str]()
        for peer, ranks in order.addresses.items():
            targets, sources = (self._ours(len(ranks), sending) for sending in (True, False))
            addresses |= {engine_name(peer, rank): ranks[rank] for _, rank in targets + sources}
            if peer in order.receivers:
                receivers |= {engine_name(peer, rank) for _, rank in targets}
            if self._holding.heads:
                self._holding.heads.pool_for(len(ranks))  # a link that opens later maps it in advance
        for gone in sorted(self._engine.peers() - addresses.keys()):
            self._engine.remove_peer(gone)
        for name, address in addresses.items():
            try:
                self._engine.add_peer(name, address)
            except SetupError as error:  # that worker's mistake must not end this one
                log.error("cannot reach %r: %s", name, error)
                continue
            if name in receivers:
                self._engine.open_link(name)
        self.sizes = {peer: len(ranks) for peer, ranks in order.addresses.items()}

    def _ours(self, peer_size: int, sending: bool) -> list[tuple[Leg, int]]:
        """This rank's legs, each with the peer's rank."""
        everyones, rank = self.legs(peer_size, sending), self._holding.rank
        if sending:
            return [(leg, leg.receiver) for leg in everyones if leg.sender == rank]
        return [(leg, leg.sender) for leg in everyones if leg.receiver == rank]

    def _begin(self, order: OfferKv | ExpectKv) -> None:
        transfer = self._transfers[order.request] = _Transfer(self.sizes[order.peer])
        for leg, rank in self._ours(transfer.peer_size, sending=isinstance(order, OfferKv)):
            peer = engine_name(order.peer, rank)
            try:
                if isinstance(order, OfferKv):
                    done = self._offer(order, peer, leg, transfer).done
                else:
                    done = self._expect(order, peer, leg, transfer).done
            except (TransferError, ValueError) as error:  # a peer that we cannot reach, or a replayed id
                self._emit(LegEnded(order.request, leg.ranks, error=str(error)))
            else:
                done.add_done_callback(partial(self._ended, order.request, leg))

    def _offer(self, order: OfferKv, peer: str, leg: Leg, transfer: _Transfer) -> Outgoing:
        spans = self._spans(order.stretches, leg, transfer.peer_size)
        label = _Label([each.stop for each in order.stretches])
        outgoing = self._engine.offer(peer, order.request, spans, encode(label))
        transfer.outgoing[outgoing], transfer.tokens = spans, label.lengths[0]
        for index, span in enumerate(spans):
            if order.cached and self._streaming and span.pool is not self._holding.states:
                outgoing.advance(order.cached, span=index)
        return outgoing

    def _expect(self, order: ExpectKv, peer: str, leg: Leg, transfer: _Transfer) -> Incoming:
        incoming = self._engine.expect(peer, order.request)
        transfer.incoming[incoming] = leg
        if leg.ranks == (0, 0):
            incoming.offered.add_done_callback(partial(self._offered, incoming))
        return incoming

    def _spans(self, stretches: list[Stretch], leg: Leg, peer_size: int) -> list[Span]:
        """Each sequence's KV, then each one's state. No cache stands in for a state, so it moves whole."""
        heads, states = self._holding.heads, self._holding.states
        spans = [span for each in stretches if heads for span in heads.spans(each, leg.heads, peer_size)]
        slots = [each.slot for each in stretches if each.slot is not None]
        return spans + [Span(states, [slot], 0, states.block_size) for slot in slots if states]

    def _offered(self, incoming: Incoming, label: Future[bytes]) -> None:
        try:
            self._emit(KvOffered(incoming.key, _decode_label(label.result()).lengths))
        except (TransferError, BadFrame) as error:
            incoming.cancel(str(error))

    def _withdrawn(self, request: str, leg: Leg, _: Future[bool]) -> None:
        self._emit(LegWithdrawn(request, leg.ranks))

    def _ended(self, request: str, leg: Leg, done: Future[bytes]) -> None:
        try:
            self._emit(LegEnded(request, leg.ranks, done.result()))
        except TransferError as error:
            self._emit(LegEnded(request, leg.ranks, error=str(error)))
