"""Carries out the scheduler's transfer actions on the engine, and turns their results into events."""

import logging
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from p2pkv.protocol.codec import BadFrame, Count, Decoder, Message, encode
from p2pkv.protocol.requests import Handoff, decode_handoff
from p2pkv.scheduling.plan import (
    AcceptKv,
    CancelKv,
    ExpectKv,
    OfferKv,
    Plan,
    SendHandoff,
    Stretch,
    TransferAction,
    WithdrawKv,
)
from p2pkv.transfer import Incoming, Outgoing, PagedPool, SetupError, Span, TransferEngine, TransferError

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class KvOffered:
    request: str
    lengths: list[int]


@dataclass(frozen=True, slots=True)
class KvWithdrawn:
    request: str


@dataclass(frozen=True, slots=True)
class KvEnded:
    request: str
    handoff: Handoff | None = None
    error: str | None = None


TransferEvent = KvOffered | KvWithdrawn | KvEnded


class _Label(Message):
    lengths: list[Count]


_decode_label = Decoder[_Label](_Label)


class Handoffs:
    """Called from the step loop. `emit` is also called from the engine's threads."""

    def __init__(
        self,
        engine: TransferEngine,
        cache: PagedPool | None,
        states: PagedPool | None,
        streaming: bool,
        emit: Callable[[TransferEvent], None],
    ) -> None:
        self._engine, self._cache, self._states, self._emit = engine, cache, states, emit
        self._streaming = streaming
        self._peers: set[str] = set()
        self._outgoing: dict[str, Outgoing] = {}
        self._incoming: dict[str, Incoming] = {}

    def set_peers(self, addresses: dict[str, str], receivers: frozenset[str]) -> None:
        for gone in sorted(self._peers - addresses.keys()):
            self._engine.remove_peer(gone)
        for name, address in addresses.items():
            try:
                self._engine.add_peer(name, address)
            except SetupError as error:  # that worker's mistake must not end this one
                log.error("cannot reach %r: %s", name, error)
                continue
            if name in receivers:
                self._engine.open_link(name)
        self._peers = set(addresses)

    def perform(self, action: TransferAction) -> None:
        match action:
            case OfferKv() | ExpectKv():
                try:
                    self._offer(action) if isinstance(action, OfferKv) else self._expect(action)
                except (TransferError, ValueError) as error:  # an unknown peer, or a replayed id
                    self._emit(KvEnded(action.request, error=str(error)))
            case SendHandoff(handoff) if handoff.request.id in self._outgoing:
                try:
                    self._outgoing[handoff.request.id].seal(encode(handoff))
                except ValueError as error:  # too large
                    self._outgoing[handoff.request.id].cancel(str(error))
            case AcceptKv(request, stretches) if request in self._incoming:
                self._incoming[request].accept(self._spans(stretches))
            case WithdrawKv(request) if request in self._incoming:
                self._incoming[request].withdraw().add_done_callback(
                    lambda _: self._emit(KvWithdrawn(request))
                )
            case CancelKv(request) if transfer := self._outgoing.get(request) or self._incoming.get(request):
                transfer.cancel()

    def forget(self, request: str) -> None:
        self._outgoing.pop(request, None)
        self._incoming.pop(request, None)

    def streamer(self, plan: Plan) -> Callable[[int], None] | None:
        """The runner's `stored` callback for a plan: each chunk's layers leave, a message at a time."""
        if not self._cache:
            return None
        layers = self._cache.layers
        marks: defaultdict[int, list[tuple[Outgoing, int]]] = defaultdict(list)
        for chunk in plan:
            transfer = self._outgoing.get(chunk.request.id)
            if transfer and (self._streaming or chunk.stop == len(chunk.request.prompt)):
                stride = transfer.layers_per_piece(len(chunk.tokens)) if self._streaming else layers
                for count in (*range(stride, layers, stride), layers):
                    marks[count].append((transfer, chunk.stop))
        due = sorted(marks, reverse=True)

        def stored(count: int) -> None:
            while due and due[-1] <= count:
                for transfer, stop in marks[due.pop()]:
                    transfer.advance(stop, count)

        return stored if marks else None

    def launched(self, plan: Plan) -> None:
        """A state leaves after its prompt's last chunk. The handoff's fence would wait for a later step."""
        if not self._states:
            return
        for chunk in plan:
            if chunk.stop == len(chunk.request.prompt) and (transfer := self._outgoing.get(chunk.request.id)):
                transfer.advance(self._states.block_size, span=int(bool(self._cache)))

    def _spans(self, stretches: list[Stretch]) -> list[Span]:
        """Each sequence's KV, then each one's state. No cache stands in for a state, so it moves whole."""
        cache, states = self._cache, self._states
        spans = [Span(cache, each.blocks, each.start, each.stop) for each in stretches if cache]
        slots = [each.slot for each in stretches if each.slot is not None]
        return spans + [Span(states, [slot], 0, states.block_size) for slot in slots if states]

    def _offer(self, action: OfferKv) -> None:
        spans, label = self._spans(action.stretches), encode(_Label([each.stop for each in action.stretches]))
        self._outgoing[action.request] = transfer = self._engine.offer(
            action.peer, action.request, spans, label
        )
        transfer.done.add_done_callback(partial(self._ended, action.request, False))
        if action.cached and self._streaming and self._cache:
            transfer.advance(action.cached)

    def _expect(self, action: ExpectKv) -> None:
        self._incoming[action.request] = transfer = self._engine.expect(action.peer, action.request)
        transfer.offered.add_done_callback(partial(self._offered, transfer))
        transfer.done.add_done_callback(partial(self._ended, action.request, True))

    def _offered(self, transfer: Incoming, label: Future[bytes]) -> None:
        try:
            self._emit(KvOffered(transfer.key, _decode_label(label.result()).lengths))
        except (TransferError, BadFrame) as error:
            transfer.cancel(str(error))

    def _ended(self, request: str, incoming: bool, done: Future[bytes]) -> None:
        try:
            note = done.result()
            self._emit(KvEnded(request, decode_handoff(note) if incoming else None))
        except (TransferError, BadFrame) as error:
            self._emit(KvEnded(request, error=str(error)))
