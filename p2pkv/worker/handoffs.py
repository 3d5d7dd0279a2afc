"""The scheduler's transfers. Each has a leg for each pair of ranks that share heads, and ends with them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import structs

from p2pkv.protocol.codec import BadFrame, encode
from p2pkv.protocol.control import LinkStatus
from p2pkv.protocol.requests import Handoff, decode_handoff
from p2pkv.scheduling.plan import (
    AcceptKv,
    CancelKv,
    Chunk,
    ExpectKv,
    OfferKv,
    Plan,
    SendHandoff,
    TransferAction,
)
from p2pkv.worker.orders import (
    Feed,
    ForgetKv,
    Forward,
    LegEnded,
    LegWithdrawn,
    Order,
    SealKv,
    SetPeers,
    TransferOrder,
    worker_of,
)
from p2pkv.worker.transfers import Stored, Transfers


@dataclass(frozen=True, slots=True)
class KvWithdrawn:
    request: str


@dataclass(frozen=True, slots=True)
class KvEnded:
    request: str
    handoff: Handoff | None = None
    error: str | None = None


@dataclass(slots=True)
class _Tally:
    legs: int
    incoming: bool
    accepted: AcceptKv | None = None
    withdrawn: set[tuple[int, int]] = field(default_factory=set)
    ended: set[tuple[int, int]] = field(default_factory=set)
    note: bytes = b""
    error: str | None = None


class Handoffs:
    """Called from the step loop, but for `links`. `tell` passes an order to any other ranks."""

    def __init__(
        self, own: Transfers, tell: Callable[[Order], None] | None, emit: Callable[[KvEnded], None]
    ) -> None:
        self._own, self._tell, self._emit = own, tell, emit
        self._tallies: dict[str, _Tally] = {}

    def set_peers(self, addresses: dict[str, list[str]], receivers: frozenset[str]) -> None:
        self._order(SetPeers(addresses, receivers))

    def launch(self, plan: Plan, forward: Callable[[Plan, Stored | None], None]) -> None:
        # A chunk of no tokens only samples, which concerns neither the other ranks nor any transfer.
        computed = [chunk for chunk in plan if chunk.tokens]
        if self._tell and computed:
            self._tell(Forward([_feed(chunk) for chunk in computed]))
        self._own.launch(computed, lambda _, stored: forward(plan, stored))

    def perform(self, action: TransferAction) -> None:
        match action:
            case OfferKv(request, peer) | ExpectKv(request, peer) if peer not in self._own.sizes:
                self._emit(KvEnded(request, error=f"{peer!r} is not a peer"))
            case OfferKv(request, peer) | ExpectKv(request, peer):
                incoming = isinstance(action, ExpectKv)
                legs = self._own.legs(self._own.sizes[peer], sending=not incoming)
                self._tallies[request] = _Tally(len(legs), incoming)
                self._order(action)
            case SendHandoff(handoff):
                if handoff.request in self._tallies:
                    self._own.perform(SealKv(handoff.request, encode(handoff)))
                    if self._tell:
                        self._tell(SealKv(handoff.request))
            case _ if tally := self._tallies.get(action.request):
                tally.accepted = action if isinstance(action, AcceptKv) else tally.accepted
                self._order(action)

    def hear(self, event: LegWithdrawn | LegEnded) -> KvWithdrawn | KvEnded | None:
        """What the scheduler must know, once every leg has let go of the blocks."""
        request, tally = event.request, self._tallies.get(event.request)
        if tally is None:
            return None
        if isinstance(event, LegWithdrawn):
            tally.withdrawn.add(event.ranks)
        else:
            tally.ended.add(event.ranks)
            tally.note = tally.note or event.note
            if event.error and not tally.error:
                tally.error = event.error
                self._order(CancelKv(request, event.error))
            if len(tally.ended) == tally.legs:
                return self._end(request)
        if tally.withdrawn and len(tally.withdrawn | tally.ended) == tally.legs and not tally.error:
            tally.withdrawn.clear()
            if not tally.ended:
                return KvWithdrawn(request)
            # Too late: a complete leg cannot come again. But the sender has it all, so the rest can follow.
            assert tally.accepted
            self._order(tally.accepted)
        return None

    def links(self, legs: list[LinkStatus]) -> list[LinkStatus]:
        """From all our ranks' links, one for each worker. It is as good as its worst."""
        by_peer, sizes, links = defaultdict[str, list[LinkStatus]](list), self._own.sizes, []
        for leg in legs:
            by_peer[worker_of(leg.peer)].append(leg)
        for peer in (peer for peer in by_peer if peer in sizes):
            ours = by_peer[peer]
            if len(ours) < len(self._own.legs(sizes[peer], sending=True)):
                ours.append(LinkStatus(peer, "opening", "waiting for the other ranks"))
            worst = min(ours, key=lambda leg: ("failed", "opening", "open").index(leg.state))
            transports = "+".join(sorted({leg.transport for leg in ours if leg.transport}))
            links.append(
                structs.replace(
                    worst,
                    peer=peer,
                    transport=worst.transport and transports,
                    sent_bytes=sum(leg.sent_bytes for leg in ours),
                    busy_seconds=max(leg.busy_seconds for leg in ours),  # they run side by side
                    breaks=sum(leg.breaks for leg in ours),
                )
            )
        return links

    def _end(self, request: str) -> KvEnded:
        tally = self._tallies.pop(request)
        self._order(ForgetKv(request))
        try:
            handoff = decode_handoff(tally.note) if tally.incoming and not tally.error else None
        except BadFrame as error:
            return KvEnded(request, error=str(error))
        return KvEnded(request, handoff, tally.error)

    def _order(self, order: TransferOrder) -> None:
        if self._tell:
            self._tell(order)
        self._own.perform(order)


def _feed(chunk: Chunk) -> Feed:
    samples = len(chunk.choices)
    return Feed(
        chunk.request.id, chunk.start, chunk.tokens, chunk.blocks, samples, chunk.targets, chunk.copies
    )
