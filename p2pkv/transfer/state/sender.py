"""The sender's state machine. It splits what is both written and accepted into pieces for the link."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Generic, TypeVar

from msgspec import Struct, structs

from p2pkv.protocol.peers import Abandon, Accept, Offer, Receipt, Region, Seal, Segment
from p2pkv.transfer.state.table import TransferState, TransferTable

# A fence tells the link when a region's writes have finished. The state machine only passes it on.
FenceT = TypeVar("FenceT")


class SendPiece(Struct, Generic[FenceT], frozen=True):
    """Put this region on the link, once the fence has passed."""

    key: str
    round: int
    region: Region
    fence: FenceT


@dataclass(slots=True)
class _SendState(TransferState, Generic[FenceT]):
    offered: list[Segment] = field(default_factory=list)
    staged_piece_bytes: Mapping[int, int] = field(default_factory=dict)  # as `offer` takes it
    accepted: list[Segment] | None = None  # None while the receiver has no memory for the transfer
    written_stops: list[list[int]] = field(default_factory=list)  # by segment and layer, a token position
    written_regions: list[tuple[Region, FenceT]] = field(default_factory=list)  # each round sends them all


def split_region(region: Region, max_rows: int, keep_layers_together: bool = False) -> list[Region]:
    """Split a region into parts of at most `max_rows` rows. Each layer's tokens stay in order.

    A part takes all the tokens of a few layers if it can, or with the flag, all the layers of a few tokens.
    """
    if region.layers * region.tokens <= max_rows:
        return [region]
    if keep_layers_together:
        layers_per_part = min(region.layers, max_rows)
        tokens_per_part = max_rows // layers_per_part
    else:
        tokens_per_part = min(region.tokens, max_rows)
        layers_per_part = max_rows // tokens_per_part
    return [
        Region(
            segment=region.segment,
            first_layer=region.first_layer + layer,
            layers=min(layers_per_part, region.layers - layer),
            start=region.start + token,
            tokens=min(tokens_per_part, region.tokens - token),
        )
        for layer in range(0, region.layers, layers_per_part)
        for token in range(0, region.tokens, tokens_per_part)
    ]


def _validation_error(offered: list[Segment], accepted: list[Segment]) -> str | None:
    """An accepted segment must equal the offered one, except that it may start later."""
    if len(offered) != len(accepted):
        return f"the sender has {len(offered)} segments and the receiver {len(accepted)}"
    for ours, theirs in zip(offered, accepted, strict=True):
        same_rows = ours.layers == theirs.layers and ours.row_bytes == theirs.row_bytes
        is_suffix = ours.start <= theirs.start <= theirs.stop == ours.stop
        if not (same_rows and is_suffix):
            return f"the sender has ({ours}) and the receiver wants ({theirs})"
    return None


class Sender(TransferTable[_SendState[FenceT], SendPiece[FenceT]]):
    """Owns the transfers to one peer, and the queue of regions that wait for the link.

    At most a window of pieces is in flight, and they land in the order in which they were sent.
    """

    def __init__(self, timeout_s: float) -> None:
        super().__init__(timeout_s)
        self._piece_bytes = 0
        self._window = 0  # while no link is open
        self._queue: deque[SendPiece[FenceT]] = deque()  # a region is split only when it reaches the front
        self._in_flight: deque[_SendState[FenceT]] = deque()  # the transfer of each piece

    # From our own caller.

    def offer(
        self,
        key: str,
        segments: list[Segment],
        label: bytes,
        now: float,
        staged_piece_bytes: Mapping[int, int] | None = None,
    ) -> None:
        """`staged_piece_bytes` has the largest piece for each segment that every transport stages.

        Host memory is read a block at a time, so these pieces keep a block's layers together.
        """
        transfer = self._claim(key, now)
        if transfer.is_over:
            return
        transfer.offered = segments
        transfer.staged_piece_bytes = staged_piece_bytes or {}
        transfer.written_stops = [[segment.start] * segment.layers for segment in segments]
        self.actions.append(Offer(key=key, segments=segments, label=label))
        self._start_round(transfer)

    def advance(self, key: str, segment: int, stop: int, layers: int, fence: FenceT) -> None:
        """The tokens before `stop` are written in the first `layers` layers, once the fence has passed."""
        transfer = self._active(key)
        if transfer is None:
            return
        written_stops = transfer.written_stops[segment]
        first_layer = 0
        # Neighbouring layers that were written equally far share one region.
        for start, group in groupby(written_stops[:layers]):
            num_layers = len(list(group))
            if start < stop:
                region = Region(segment, first_layer, num_layers, start, tokens=stop - start)
                written_stops[first_layer : first_layer + num_layers] = [stop] * num_layers
                transfer.written_regions.append((region, fence))
                self._enqueue(transfer, region, fence)
            first_layer += num_layers
        self._fill_window()

    def seal(self, key: str, note: bytes, fence: FenceT) -> None:
        if transfer := self._active(key):
            for index, segment in enumerate(transfer.offered):
                self.advance(key, index, segment.stop, segment.layers, fence)
            self.actions.append(Seal(key=key, note=note))

    # From the peer.

    def on_message(self, message: Accept | Receipt, now: float) -> None:
        transfer = self._find_or_add(message.key, now)
        if transfer is None:
            return
        if isinstance(message, Receipt):
            self._end(transfer, message.error)
            return
        transfer.round = message.round
        transfer.accepted = message.segments
        if transfer.is_claimed:
            self._start_round(transfer)

    # From the link.

    def on_link_opened(self, piece_bytes: int, window: int) -> None:
        self._piece_bytes = piece_bytes
        self._window = window
        self._fill_window()

    def on_landed(self) -> None:
        """The oldest piece in flight no longer needs its memory."""
        transfer = self._in_flight.popleft()
        transfer.num_in_flight -= 1
        self._remove_if_finished(transfer)
        self._fill_window()

    def on_link_closed(self) -> None:
        """From now on, regions wait for the next link."""
        self._window = 0

    def on_link_broken(self, reason: str) -> None:
        self.on_link_closed()
        self._queue.clear()
        self.cancel_all(reason)

    def on_link_stopped(self) -> None:
        """The broken link touches no pool any more."""
        while self._in_flight:
            self.on_landed()

    def _start_round(self, transfer: _SendState[FenceT]) -> None:
        if transfer.accepted is None:
            return
        if error := _validation_error(transfer.offered, transfer.accepted):
            self.cancel(transfer.key, error)
            return
        for region, fence in transfer.written_regions:
            self._enqueue(transfer, region, fence)
        self._fill_window()

    def _enqueue(self, transfer: _SendState[FenceT], region: Region, fence: FenceT) -> None:
        """Queue the part of a written region that the receiver has accepted."""
        if transfer.accepted is None:
            return
        num_skipped = transfer.accepted[region.segment].start - region.start
        if num_skipped >= region.tokens:
            return
        if num_skipped > 0:
            region = structs.replace(
                region, start=region.start + num_skipped, tokens=region.tokens - num_skipped
            )
        self._queue.append(SendPiece(transfer.key, transfer.round, region, fence))

    def _fill_window(self) -> None:
        while self._queue and len(self._in_flight) < self._window:
            queued = self._queue.popleft()
            transfer = self._active(queued.key)
            if transfer is None or transfer.round != queued.round:
                continue
            parts = self._split(transfer, queued.region)
            while len(parts) > 1:  # all but the first part go back to the front of the queue
                self._queue.appendleft(structs.replace(queued, region=parts.pop()))
            transfer.num_in_flight += 1
            self._in_flight.append(transfer)
            self.actions.append(structs.replace(queued, region=parts[0]))

    def _split(self, transfer: _SendState[FenceT], region: Region) -> list[Region]:
        row_bytes = transfer.offered[region.segment].row_bytes
        if staged_piece_bytes := transfer.staged_piece_bytes.get(region.segment):
            max_rows = min(self._piece_bytes, staged_piece_bytes) // row_bytes
            return split_region(region, max_rows, keep_layers_together=True)
        return split_region(region, self._piece_bytes // row_bytes)

    def _new_transfer(self, key: str, deadline: float) -> _SendState[FenceT]:
        return _SendState(key, deadline)

    def _cancel_message(self, key: str, reason: str) -> Abandon:
        return Abandon(key=key, reason=reason)
