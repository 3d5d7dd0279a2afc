"""What the two ends of a transfer share: how an end is remembered, and how it is reached.

`sender.Sender` and `receiver.Receiver` each hold the transfers with one peer in one direction. Events
go in through methods, and messages and actions collect in `actions`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

from msgspec import Struct

from p2pkv.protocol.peers import PeerMessage

# Per peer and direction: ended keys remembered, and transfers that only the peer has spoken of.
MAX_REMEMBERED = 16384


class Ended(Struct, frozen=True):
    """The transfer is over, and nothing reads or writes its memory any more."""

    key: str
    error: str | None
    note: bytes = b""


@dataclass(slots=True)
class Transfer:
    key: str
    deadline: float
    claimed: bool = False  # our own side has asked for it; until then only the peer has
    round: int = 0
    in_flight: int = 0  # pieces that may still touch its memory
    over: bool = False
    error: str | None = None
    note: bytes | None = None


T = TypeVar("T", bound=Transfer)
A = TypeVar("A")


class Transfers(ABC, Generic[T, A]):
    def __init__(self, timeout_s: float) -> None:
        self.actions: list[A | Ended | PeerMessage] = []
        self._timeout_s = timeout_s
        self._live: dict[str, T] = {}
        self._ended: dict[str, str | None] = {}  # with the error, if our own side has yet to hear it

    @abstractmethod
    def _new(self, key: str, deadline: float) -> T: ...

    @abstractmethod
    def _farewell(self, key: str, reason: str) -> PeerMessage: ...

    def cancel(self, key: str, reason: str) -> None:
        transfer = self._live.get(key)
        if transfer and not transfer.over:
            self.actions.append(self._farewell(key, reason))
            self._end(transfer, reason)

    def cancel_all(self, reason: str) -> None:
        for key in list(self._live):
            self.cancel(key, reason)

    def forget_peer(self) -> None:
        """A new process has the peer's name, and it may use the old one's keys."""
        self._ended.clear()

    def tick(self, now: float) -> None:
        # Deadlines are in the order of insertion, so the scan stops at the first that has time left.
        expired: list[str] = []
        for transfer in self._live.values():
            if transfer.deadline > now:
                break
            expired.append(transfer.key)
        for key in expired:
            self.cancel(key, f"the transfer was not complete after {self._timeout_s:g} s")

    def _claim(self, key: str, now: float) -> T:
        unheard = self._ended.get(key)
        if (key in self._ended and not unheard) or (key in self._live and self._live[key].claimed):
            raise ValueError(f"the key {key!r} was already used with this peer")
        transfer = self._live.setdefault(key, self._new(key, now + self._timeout_s))
        transfer.claimed = True
        if unheard:  # the peer's farewell overtook us
            self._end(transfer, unheard)
        return transfer

    def _mentioned(self, key: str, now: float) -> T | None:
        """The transfer that a peer's message names, or None if the message comes too late."""
        if key not in self._live and key not in self._ended:
            if len(self._live) >= MAX_REMEMBERED:
                self.actions.append(self._farewell(key, f"over {MAX_REMEMBERED} transfers are waiting"))
                return None
            self._live[key] = self._new(key, now + self._timeout_s)
        return self._active(key)

    def _active(self, key: str) -> T | None:
        transfer = self._live.get(key)
        return None if transfer is None or transfer.over else transfer

    def _end(self, transfer: T, error: str | None) -> None:
        transfer.over, transfer.error = True, error
        self._settle(transfer)

    def _settle(self, transfer: T) -> None:
        """The one way out: an end is reported only once the last piece has let go of the memory."""
        if transfer.over and not transfer.in_flight:
            self._forget(transfer)
            if transfer.claimed:
                self.actions.append(Ended(transfer.key, transfer.error, transfer.note or b""))

    def _forget(self, transfer: T) -> None:
        del self._live[transfer.key]
        self._ended[transfer.key] = None if transfer.claimed else transfer.error
        if len(self._ended) > MAX_REMEMBERED:
            del self._ended[next(iter(self._ended))]
