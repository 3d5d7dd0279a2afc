"""What a link asks of a transport. All calls come from the link's thread unless they say otherwise."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from p2pkv.protocol.peers import Card, Open, Opened, Piece
from p2pkv.transfer.copier import Place
from p2pkv.transfer.cuda import Streams
from p2pkv.transfer.pool import PagedPool


class LinkError(Exception):
    """A link is beyond use. Its message says why, to the operator."""


@dataclass(frozen=True)
class Pair:
    """The two engines that a link joins, as one of them sees it."""

    device: torch.device
    streams: Streams
    host: str
    card: Card
    peer_host: str
    peer_card: Card
    timeout_s: float


class Arrival(Struct, frozen=True):
    """Where a piece can be read, once `ready` says so."""

    place: Place
    ready: Callable[[], bool] = lambda: True


class End(ABC):
    piece_bytes: int  # the largest message
    stream_bytes: int  # the smallest that is worth sending while the rest is still computed
    window: int  # messages under way at once
    worth_polling = False  # whether a transfer can take less time than waking the threads for it

    def reaches(self, pool: PagedPool) -> bool:
        """Whether this pool's bytes should skip the staging buffer, by `move`."""
        return False

    def move(self, runs: list[memoryview]) -> None:
        """Send a piece from its pool, or receive it there. `interrupt` must end this without fail."""
        raise NotImplementedError

    def interrupt(self) -> None:  # noqa: B027
        """From another thread: make any call that waits for the peer return."""

    @abstractmethod
    def close(self) -> None: ...


class SendEnd(End):
    def invite(self, pools: list[PagedPool]) -> dict[str, Any]:
        """This transport's fields of `Open`."""
        return {}

    @abstractmethod
    def connect(self, invitation: Open, answer: Opened) -> None:
        """Join the other end. This may wait for it."""

    @abstractmethod
    def staging(self) -> Tensor | None:
        """A buffer to gather the next piece into, or None if the receiver reads our pool itself."""

    def is_shared(self, pool: PagedPool) -> bool:
        """From any thread: whether the receiver can already read this pool itself."""
        return False

    def describe(self, place: Place) -> dict[str, Any]:
        """This transport's fields of `Piece`."""
        return {}

    def send(self, staging: Tensor, nbytes: int) -> None:
        raise NotImplementedError

    def revoke(self) -> None:
        """From another thread: ensure that the receiver commits nothing it reads from now on."""


class ReceiveEnd(End):
    def answer(self, invitation: Open) -> dict[str, Any]:
        """This transport's fields of `Opened`. Raises `LinkError` to refuse the link."""
        return {}

    @abstractmethod
    def connect(self, invitation: Open) -> None:
        """Join the other end. This may wait for it."""

    @abstractmethod
    def receive(self, piece: Piece, last: bool) -> Arrival:
        """`last` is for the piece that completes a span, which someone is likely to be waiting for."""

    def at_hand(self, piece: Piece) -> Arrival | None:
        """From any thread: a piece's arrival, if it can be read with no wait and no set-up."""
        return None

    def after_copy(self, stream: int) -> None:
        """Queue what must follow the copy out of an arrival, on its stream."""

    def confirm(self) -> None:
        """Once that stream is done: raise if the sender no longer stood behind the arrival."""
