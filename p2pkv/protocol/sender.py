"""The sending end: cuts what is both written and wanted into pieces, a window of them at a time."""

from collections import deque
from dataclasses import dataclass, field
from itertools import groupby
from typing import Generic, TypeVar

from msgspec import Struct, structs

from p2pkv.protocol.peers import Abandon, Accept, Offer, Receipt, Region, Seal, Segment
from p2pkv.protocol.transfers import Transfer, Transfers

F = TypeVar("F")  # a fence: whatever tells a link that a region's writes have finished


class Transmit(Struct, Generic[F], frozen=True):
    key: str
    round: int
    region: Region
    fence: F


@dataclass(slots=True)
class _Outgoing(Transfer, Generic[F]):
    segments: list[Segment] = field(default_factory=list)
    wanted: list[Segment] | None = None
    written: list[list[int]] = field(default_factory=list)  # by segment and layer, up to which token
    regions: list[tuple[Region, F]] = field(default_factory=list)


def cut(region: Region, max_rows: int) -> list[Region]:
    """Split a region into as few pieces as fit, keeping each layer's tokens in order."""
    if region.layers * region.tokens <= max_rows:
        return [region]
    tokens = min(region.tokens, max_rows)
    layers = max_rows // tokens
    return [
        Region(
            segment=region.segment,
            first_layer=region.first_layer + layer,
            layers=min(layers, region.layers - layer),
            start=region.start + token,
            tokens=min(tokens, region.tokens - token),
        )
        for layer in range(0, region.layers, layers)
        for token in range(0, region.tokens, tokens)
    ]


def _mismatch(offered: list[Segment], wanted: list[Segment]) -> str | None:
    if len(offered) != len(wanted):
        return f"the sender has {len(offered)} segments and the receiver {len(wanted)}"
    for ours, theirs in zip(offered, wanted, strict=True):
        same_rows = (ours.layers, ours.row_bytes) == (theirs.layers, theirs.row_bytes)
        if not (same_rows and ours.start <= theirs.start <= theirs.stop == ours.stop):
            return f"the sender has ({ours}) and the receiver wants ({theirs})"
    return None


class Sender(Transfers[_Outgoing[F], Transmit[F]]):
    def __init__(self, timeout_s: float) -> None:
        super().__init__(timeout_s)
        self._piece_bytes = 0
        self._window = 0  # stays shut until a link is open
        self._queued: deque[Transmit[F]] = deque()
        self._in_flight: deque[_Outgoing[F]] = deque()

    def offer(self, key: str, segments: list[Segment], label: bytes, now: float) -> None:
        transfer = self._claim(key, now)
        if not transfer.over:
            transfer.segments = segments
            transfer.written = [[segment.start] * segment.layers for segment in segments]
            self.actions.append(Offer(key=key, segments=segments, label=label))
            self._start_round(transfer)

    def advance(self, key: str, segment: int, stop: int, layers: int, fence: F) -> None:
        """Tokens before `stop` are written in the first `layers` layers, once the fence has passed."""
        if transfer := self._active(key):
            written, first = transfer.written[segment], 0
            for start, run in groupby(written[:layers]):
                count = len(list(run))
                if start < stop:
                    region = Region(
                        segment=segment, first_layer=first, layers=count, start=start, tokens=stop - start
                    )
                    written[first : first + count] = [stop] * count
                    transfer.regions.append((region, fence))
                    self._queue(transfer, region, fence)
                first += count
            self._pump()

    def seal(self, key: str, note: bytes, fence: F) -> None:
        if transfer := self._active(key):
            for index, segment in enumerate(transfer.segments):
                self.advance(key, index, segment.stop, segment.layers, fence)
            self.actions.append(Seal(key=key, note=note))

    def handle(self, message: Accept | Receipt, now: float) -> None:
        transfer = self._mentioned(message.key, now)
        if transfer is None:
            return
        if isinstance(message, Receipt):
            self._end(transfer, message.error)
        else:
            transfer.round, transfer.wanted = message.round, message.segments
            if transfer.claimed:
                self._start_round(transfer)

    def link_opened(self, piece_bytes: int, window: int) -> None:
        self._piece_bytes, self._window = piece_bytes, window
        self._pump()

    def landed(self) -> None:
        transfer = self._in_flight.popleft()
        transfer.in_flight -= 1
        self._settle(transfer)
        self._pump()

    def link_broke(self, reason: str) -> None:
        self._window = 0
        self._queued.clear()
        self.cancel_all(reason)

    def link_stopped(self) -> None:
        """The broken link has let go of every pool."""
        while self._in_flight:
            self.landed()

    def _start_round(self, transfer: _Outgoing[F]) -> None:
        if transfer.wanted is None:
            return
        if problem := _mismatch(transfer.segments, transfer.wanted):
            self.cancel(transfer.key, problem)
            return
        for region, fence in transfer.regions:
            self._queue(transfer, region, fence)
        self._pump()

    def _queue(self, transfer: _Outgoing[F], region: Region, fence: F) -> None:
        if transfer.wanted is None:
            return
        unwanted = transfer.wanted[region.segment].start - region.start
        if unwanted >= region.tokens:
            return
        if unwanted > 0:
            region = structs.replace(region, start=region.start + unwanted, tokens=region.tokens - unwanted)
        self._queued.append(Transmit(transfer.key, transfer.round, region, fence))

    def _pump(self) -> None:
        while self._queued and len(self._in_flight) < self._window:
            head = self._queued.popleft()
            transfer = self._active(head.key)
            if transfer is None or transfer.round != head.round:
                continue
            row_bytes = transfer.segments[head.region.segment].row_bytes
            regions = cut(head.region, self._piece_bytes // row_bytes)
            while len(regions) > 1:
                self._queued.appendleft(structs.replace(head, region=regions.pop()))
            transfer.in_flight += 1
            self._in_flight.append(transfer)
            self.actions.append(structs.replace(head, region=regions[0]))

    def _new(self, key: str, deadline: float) -> _Outgoing[F]:
        return _Outgoing(key, deadline)

    def _farewell(self, key: str, reason: str) -> Abandon:
        return Abandon(key=key, reason=reason)
