"""The receiver's state machine. It decides which pieces may touch memory, and when a transfer is complete."""

from collections import deque
from dataclasses import dataclass, field

from msgspec import Struct

from p2pkv.protocol.peers import Abandon, Accept, Offer, Piece, Receipt, Seal, Segment
from p2pkv.transfer.state.table import TransferState, TransferTable

MAX_RETRIES = 2  # after a checksum mismatch
_CHECKSUM_ERROR = f"the checksum differed in {MAX_RETRIES + 1} attempts"


def is_checksum_error(reason: str) -> bool:
    """Whether a transfer failed on its checksum. Both ends get the reason, and may add words around it."""
    return _CHECKSUM_ERROR in reason


class ReceivePiece(Struct, frozen=True):
    """Take a piece off the link. One that is not kept must still be read, or it would block the next."""

    piece: Piece
    keep: bool


class Offered(Struct, frozen=True):
    """The sender has begun a transfer, which our caller may not expect yet."""

    offer: Offer


class Withdrawn(Struct, frozen=True):
    """The memory of the last accept is free again, and the transfer waits for another accept."""

    key: str


@dataclass(slots=True)
class _ReceiveState(TransferState):
    offer: Offer | None = None
    accepted: list[Segment] | None = None  # None while there is no memory for the transfer
    announced_stops: list[list[int]] = field(default_factory=list)  # by segment and layer, a token position
    num_missing_bytes: int = 0
    is_withdrawing: bool = False
    num_retries: int = 0


class Receiver(TransferTable[_ReceiveState, ReceivePiece | Offered | Withdrawn]):
    """Owns the transfers from one peer.

    A piece is kept only if it belongs to the current round and lies within the accepted segments. A
    transfer is complete once it is sealed and every accepted byte has landed.
    """

    def __init__(self, timeout_s: float) -> None:
        super().__init__(timeout_s)
        self._in_flight: deque[tuple[Piece, _ReceiveState | None]] = deque()  # None if the piece is not kept

    # From our own caller.

    def expect(self, key: str, now: float) -> None:
        transfer = self._claim(key, now)
        if transfer.offer and not transfer.is_over:
            self.actions.append(Offered(transfer.offer))

    def repeat_unexpected_offers(self) -> None:
        for transfer in self._transfers.values():
            if transfer.offer and not transfer.is_claimed:
                self.actions.append(Offered(transfer.offer))

    def accept(self, key: str, segments: list[Segment]) -> None:
        if transfer := self._active(key):
            if transfer.accepted is not None or transfer.is_withdrawing:
                raise ValueError(f"the transfer {key!r} already has memory")
            self._start_round(transfer, segments)
            self._check_progress(transfer)

    def withdraw(self, key: str) -> None:
        if transfer := self._active(key):
            transfer.is_withdrawing = True
            self._start_round(transfer, None)
            self._check_progress(transfer)

    # From the peer.

    def on_message(self, message: Offer | Seal | Abandon, now: float) -> None:
        transfer = self._find_or_add(message.key, now)
        if transfer is None:
            return
        if isinstance(message, Abandon):
            self._end(transfer, message.reason)
        elif isinstance(message, Seal):
            transfer.note = message.note
            self._check_progress(transfer)
        elif transfer.offer is None:
            transfer.offer = message
            self.actions.append(Offered(message))

    def on_piece(self, piece: Piece) -> None:
        transfer = self._active(piece.key)
        if transfer is None or transfer.accepted is None or transfer.round != piece.round:
            transfer = None
        elif _record_if_contiguous(transfer, piece):
            transfer.num_in_flight += 1
        else:
            self.cancel(piece.key, f"a piece is out of place ({piece.region})")
            transfer = None
        self._in_flight.append((piece, transfer))
        self.actions.append(ReceivePiece(piece, keep=transfer is not None))

    # From the link.

    def on_landed(self, error: str | None = None, is_corrupt: bool = False) -> None:
        """The link has finished with the oldest piece in flight."""
        piece, transfer = self._in_flight.popleft()
        if transfer is None:
            return
        if not transfer.is_over and transfer.round == piece.round:
            if is_corrupt and transfer.num_retries == MAX_RETRIES:
                error = _CHECKSUM_ERROR
            if error:
                self.cancel(piece.key, error)
            elif is_corrupt:
                transfer.num_retries += 1
                self._start_round(transfer, transfer.accepted)
            else:
                transfer.num_missing_bytes -= piece.nbytes
        transfer.num_in_flight -= 1
        self._check_progress(transfer)

    def on_link_stopped(self, reason: str) -> None:
        """The broken link touches no pool any more."""
        while self._in_flight:
            self.on_landed(reason)

    def _start_round(self, transfer: _ReceiveState, segments: list[Segment] | None) -> None:
        transfer.round += 1
        transfer.accepted = segments
        transfer.announced_stops = []
        transfer.num_missing_bytes = 0
        for segment in segments or []:
            transfer.announced_stops.append([segment.start] * segment.layers)
            transfer.num_missing_bytes += segment.layers * (segment.stop - segment.start) * segment.row_bytes
        self.actions.append(Accept(key=transfer.key, round=transfer.round, segments=segments))

    def _check_progress(self, transfer: _ReceiveState) -> None:
        """Once no piece is in flight, finish a withdrawal, or complete the transfer if it lacks nothing."""
        if not transfer.is_over and not transfer.num_in_flight:
            has_all_data = transfer.accepted is not None and not transfer.num_missing_bytes
            if transfer.is_withdrawing:
                transfer.is_withdrawing = False
                self.actions.append(Withdrawn(transfer.key))
            elif has_all_data and transfer.note is not None:
                transfer.is_over = True
                transfer.error = _length_error(transfer)
                self.actions.append(Receipt(key=transfer.key, error=transfer.error))
        self._remove_if_finished(transfer)

    def _new_transfer(self, key: str, deadline: float) -> _ReceiveState:
        return _ReceiveState(key, deadline)

    def _cancel_message(self, key: str, reason: str) -> Receipt:
        return Receipt(key=key, error=reason)


def _record_if_contiguous(transfer: _ReceiveState, piece: Piece) -> bool:
    """Record a piece if it starts where each of its layers stopped.

    Pieces then neither overlap nor leave gaps, so counting bytes shows when a transfer is complete.
    """
    region = piece.region
    if transfer.accepted is None or region.segment >= len(transfer.accepted):
        return False
    segment = transfer.accepted[region.segment]
    layers = slice(region.first_layer, region.first_layer + region.layers)
    stop = region.start + region.tokens
    if piece.row_bytes != segment.row_bytes or stop > segment.stop or layers.stop > segment.layers:
        return False
    announced_stops = transfer.announced_stops[region.segment]
    if announced_stops[layers] != [region.start] * region.layers:
        return False
    announced_stops[layers] = [stop] * region.layers
    return True


def _length_error(transfer: _ReceiveState) -> str | None:
    """Check that the accepted lengths are the offered ones.

    The sender checks that too, but a transfer that needs no data can end before it sees the accept.
    """
    offered = [segment.stop for segment in transfer.offer.segments] if transfer.offer else None
    accepted = [segment.stop for segment in transfer.accepted or []]
    if offered == accepted:
        return None
    return f"the sender has {offered} tokens and the receiver wants {accepted}"
