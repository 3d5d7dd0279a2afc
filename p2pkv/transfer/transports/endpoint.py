"""What a link needs from a transport. The link's thread makes every call, unless a method says otherwise."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from p2pkv.protocol.peers import Open, Opened, PeerInfo, Piece
from p2pkv.transfer.copier import Location
from p2pkv.transfer.cuda import StreamPool
from p2pkv.transfer.pool import PagedPool
from p2pkv.transfer.staging import StagingPool


class LinkError(Exception):
    """A link can no longer be used. The message tells the operator why."""


@dataclass(frozen=True)
class LinkConfig:
    """What one side of a link knows of its own engine and of the peer."""

    device: torch.device
    streams: StreamPool
    host: str  # as the peer knows it
    info: PeerInfo
    peer_host: str
    peer_info: PeerInfo
    timeout_s: float
    now: Callable[[], float]
    start_thread: Callable[[Callable[[], None]], threading.Thread]
    staging: StagingPool | None = None  # None if this side never stages a piece


class Arrival(Struct, frozen=True):
    """Where a received piece can be read, once it is ready."""

    location: Location
    is_ready: Callable[[], bool] = lambda: True


class Endpoint(ABC):
    piece_bytes: int  # the largest piece
    stream_bytes: int  # while later layers still compute, a piece takes as many layers as fit in this
    window: int  # the most pieces in flight
    is_worth_polling = False  # whether a transfer can take less time than waking the threads for it

    def can_transfer_in_place(self, pool: PagedPool) -> bool:
        """Whether this pool's pieces should skip the staging buffer."""
        return False

    def transfer_in_place(self, runs: list[memoryview]) -> None:
        """Send from these buffers, or receive into them, with no copy. `interrupt` must always end this."""
        raise NotImplementedError

    def interrupt(self) -> None:  # noqa: B027
        """From another thread: make any call that waits for the peer return."""

    def revoke(self) -> None:  # noqa: B027
        """From another thread: make the peer discard whatever it reads from our pools from now on."""

    @abstractmethod
    def close(self) -> None: ...


class SendEndpoint(Endpoint):
    reads_staging_until_landed = True  # or else only until `send` returns

    def invite(self, pools: list[PagedPool]) -> dict[str, Any]:
        """This transport's fields of `Open`."""
        return {}

    @abstractmethod
    def connect(self, invitation: Open, answer: Opened) -> None:
        """Connect to the other endpoint. This may wait for it."""

    def needs_staging(self, pool: PagedPool) -> bool:
        """Whether this pool's pieces must be gathered, because the receiver cannot read the pool itself."""
        return True

    def is_mapped_by_peer(self, pool: PagedPool) -> bool:
        """From any thread: whether the receiver can already read this pool itself."""
        return False

    def describe(self, source: Location) -> dict[str, Any]:
        """This transport's fields of `Piece`."""
        return {}

    def send(self, staging: Tensor, nbytes: int) -> None:
        """Send the start of a staging buffer, unless the receiver reads it by itself."""


class ReceiveEndpoint(Endpoint):
    def answer(self, invitation: Open) -> dict[str, Any]:
        """This transport's fields of `Opened`. Raises `LinkError` to refuse the link."""
        return {}

    @abstractmethod
    def connect(self, invitation: Open) -> None:
        """Connect to the other endpoint. This may wait for it."""

    @abstractmethod
    def receive(self, piece: Piece, is_last: bool, staging: Tensor | None) -> Arrival:
        """Begin to receive a piece, into a staging buffer if this side has any.

        `is_last` marks the piece that completes a span, so someone is likely to be waiting for it.
        """

    def try_receive(self, piece: Piece) -> Arrival | None:
        """From any thread: a piece's arrival, if it can be read with no wait and no set-up."""
        return None

    def after_copy(self, stream: int) -> None:
        """Queue whatever must follow the copy out of an arrival, on the copy's stream."""

    def check_copy(self) -> None:
        """Once that stream is done: raise if the sender had revoked what was copied."""
