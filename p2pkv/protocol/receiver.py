"""The receiving end: decides which pieces may touch memory, and when a transfer is complete."""

from collections import deque
from dataclasses import dataclass, field

from msgspec import Struct

from p2pkv.protocol.peers import Abandon, Accept, Offer, Piece, Receipt, Seal, Segment
from p2pkv.protocol.transfers import Transfer, Transfers

MAX_RETRIES = 2  # after a checksum mismatch


class Land(Struct, frozen=True):
    """Take a piece off the link. One that is not kept must still be read, to keep the link in step."""

    piece: Piece
    keep: bool


class Offered(Struct, frozen=True):
    offer: Offer


class Withdrawn(Struct, frozen=True):
    """The memory of the last accept is free again, and the transfer waits for another."""

    key: str


@dataclass(slots=True)
class _Incoming(Transfer):
    offer: Offer | None = None
    wanted: list[Segment] | None = None
    announced: list[list[int]] = field(default_factory=list)  # by segment and layer, up to which token
    missing_bytes: int = 0
    withdrawing: bool = False
    retries: int = 0


class Receiver(Transfers[_Incoming, Land | Offered | Withdrawn]):
    def __init__(self, timeout_s: float) -> None:
        super().__init__(timeout_s)
        self._in_flight: deque[tuple[Piece, _Incoming | None]] = deque()

    def expect(self, key: str, now: float) -> None:
        transfer = self._claim(key, now)
        if transfer.offer and not transfer.over:
            self.actions.append(Offered(transfer.offer))

    def repeat_unexpected(self) -> None:
        """Report again each offer that nobody has taken up."""
        self.actions += [
            Offered(each.offer) for each in self._live.values() if each.offer and not each.claimed
        ]

    def accept(self, key: str, segments: list[Segment]) -> None:
        if transfer := self._active(key):
            if transfer.wanted is not None or transfer.withdrawing:
                raise ValueError(f"the transfer {key!r} already has memory")
            self._start_round(transfer, segments)
            self._settle(transfer)

    def withdraw(self, key: str) -> None:
        if transfer := self._active(key):
            transfer.withdrawing = True
            self._start_round(transfer, None)
            self._settle(transfer)

    def handle(self, message: Offer | Seal | Abandon, now: float) -> None:
        transfer = self._mentioned(message.key, now)
        if transfer is None:
            return
        if isinstance(message, Abandon):
            self._end(transfer, message.reason)
        elif isinstance(message, Seal):
            transfer.note = message.note
            self._settle(transfer)
        elif transfer.offer is None:
            transfer.offer = message
            self.actions.append(Offered(message))

    def announce(self, piece: Piece) -> None:
        transfer = self._active(piece.key)
        if transfer and (transfer.wanted is None or transfer.round != piece.round):
            transfer = None
        if transfer and not _take_place(transfer, piece):
            self.cancel(piece.key, f"a piece is out of place ({piece.region})")
            transfer = None
        if transfer:
            transfer.in_flight += 1
        self._in_flight.append((piece, transfer))
        self.actions.append(Land(piece, keep=transfer is not None))

    def landed(self, error: str | None = None, corrupt: bool = False) -> None:
        """The link is through with its oldest piece."""
        piece, transfer = self._in_flight.popleft()
        if transfer is None:
            return
        if not transfer.over and transfer.round == piece.round:
            if corrupt and transfer.retries == MAX_RETRIES:
                error = f"the checksum differed in {MAX_RETRIES + 1} attempts"
            if error:
                self.cancel(piece.key, error)
            elif corrupt:
                transfer.retries += 1
                self._start_round(transfer, transfer.wanted)
            else:
                transfer.missing_bytes -= piece.nbytes
        transfer.in_flight -= 1
        self._settle(transfer)

    def link_stopped(self, reason: str) -> None:
        """The broken link has let go of every pool."""
        while self._in_flight:
            self.landed(reason)

    def _start_round(self, transfer: _Incoming, segments: list[Segment] | None) -> None:
        transfer.round += 1
        transfer.wanted = segments
        transfer.announced = [[s.start] * s.layers for s in segments or []]
        transfer.missing_bytes = sum(s.layers * (s.stop - s.start) * s.row_bytes for s in segments or [])
        self.actions.append(Accept(key=transfer.key, round=transfer.round, segments=segments))

    def _settle(self, transfer: _Incoming) -> None:
        if not transfer.over and not transfer.in_flight:
            if transfer.withdrawing:
                transfer.withdrawing = False
                self.actions.append(Withdrawn(transfer.key))
            elif transfer.wanted is not None and transfer.note is not None and not transfer.missing_bytes:
                transfer.over, transfer.error = True, _difference(transfer)
                self.actions.append(Receipt(key=transfer.key, error=transfer.error))
        super()._settle(transfer)

    def _new(self, key: str, deadline: float) -> _Incoming:
        return _Incoming(key, deadline)

    def _farewell(self, key: str, reason: str) -> Receipt:
        return Receipt(key=key, error=reason)


def _take_place(transfer: _Incoming, piece: Piece) -> bool:
    """Record a piece if it continues each of its layers exactly, so that bytes can be counted."""
    region = piece.region
    if transfer.wanted is None or region.segment >= len(transfer.wanted):
        return False
    segment, announced = transfer.wanted[region.segment], transfer.announced[region.segment]
    layers, stop = slice(region.first_layer, region.first_layer + region.layers), region.start + region.tokens
    if piece.row_bytes != segment.row_bytes or stop > segment.stop or layers.stop > segment.layers:
        return False
    if announced[layers] != [region.start] * region.layers:
        return False
    announced[layers] = [stop] * region.layers
    return True


def _difference(transfer: _Incoming) -> str | None:
    """An empty transfer can be complete before the sender has seen the accept, so we check it too."""
    offered = [segment.stop for segment in transfer.offer.segments] if transfer.offer else None
    wanted = [segment.stop for segment in transfer.wanted or []]
    return None if offered == wanted else f"the sender has {offered} tokens and the receiver wants {wanted}"
