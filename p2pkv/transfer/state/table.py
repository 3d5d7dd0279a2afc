"""What the sender and the receiver have in common: the transfers by key, and how a transfer ends."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

from msgspec import Struct

from p2pkv.protocol.peers import PeerMessage

# For each peer and direction, this bounds the ended keys that are remembered. It also bounds the transfers
# that the peer's messages can add.
MAX_TRANSFERS = 16384


class Ended(Struct, frozen=True):
    """The transfer is over, and nothing reads or writes its memory any more."""

    key: str
    error: str | None
    note: bytes = b""


@dataclass(slots=True)
class TransferState:
    key: str
    deadline: float
    is_claimed: bool = False  # whether our own caller has begun it; the peer's messages may come first
    round: int = 0
    num_in_flight: int = 0  # pieces that may still touch its memory
    is_over: bool = False
    error: str | None = None
    note: bytes | None = None


State = TypeVar("State", bound=TransferState)
Action = TypeVar("Action")


class TransferTable(ABC, Generic[State, Action]):
    """Owns the transfers with one peer in one direction. One thread at a time may call it.

    Each claimed transfer gives exactly one `Ended`, and only once none of its pieces is in flight.
    """

    def __init__(self, timeout_s: float) -> None:
        self.actions: list[Action | Ended | PeerMessage] = []
        self._timeout_s = timeout_s
        self._transfers: dict[str, State] = {}
        # The recently ended keys. The value is the error that a late `_claim` must report, or None.
        self._ended: dict[str, str | None] = {}

    @abstractmethod
    def _new_transfer(self, key: str, deadline: float) -> State: ...

    @abstractmethod
    def _cancel_message(self, key: str, reason: str) -> PeerMessage:
        """The message that tells the peer that this side has ended a transfer with an error."""

    def take_actions(self) -> list[Action | Ended | PeerMessage]:
        actions = self.actions
        self.actions = []
        return actions

    def cancel(self, key: str, reason: str) -> None:
        if transfer := self._active(key):
            self.actions.append(self._cancel_message(key, reason))
            self._end(transfer, reason)

    def cancel_all(self, reason: str) -> None:
        for key in list(self._transfers):
            self.cancel(key, reason)

    def forget_ended_keys(self) -> None:
        """Call this when a new process has the peer's name, because it may use the old one's keys."""
        self._ended.clear()

    def tick(self, now: float) -> None:
        # The deadlines are in the order of insertion, so the scan stops at the first that has time left.
        expired: list[str] = []
        for transfer in self._transfers.values():
            if transfer.deadline > now:
                break
            expired.append(transfer.key)
        for key in expired:
            self.cancel(key, f"the transfer was not complete after {self._timeout_s:g} s")

    def _claim(self, key: str, now: float) -> State:
        """The transfer that our own caller begins. The peer may have named it already, or even ended it."""
        transfer = self._transfers.get(key)
        early_error = self._ended.get(key)
        was_used = key in self._ended and not early_error
        if was_used or (transfer and transfer.is_claimed):
            raise ValueError(f"the key {key!r} was already used with this peer")
        if transfer is None:
            transfer = self._new_transfer(key, now + self._timeout_s)
            self._transfers[key] = transfer
        transfer.is_claimed = True
        if early_error:
            self._end(transfer, early_error)
        return transfer

    def _find_or_add(self, key: str, now: float) -> State | None:
        """The transfer that a peer's message names. None if it is over, or if there is no room for it."""
        if key not in self._transfers and key not in self._ended:
            if len(self._transfers) >= MAX_TRANSFERS:
                self.actions.append(self._cancel_message(key, f"over {MAX_TRANSFERS} transfers are waiting"))
                return None
            self._transfers[key] = self._new_transfer(key, now + self._timeout_s)
        return self._active(key)

    def _active(self, key: str) -> State | None:
        transfer = self._transfers.get(key)
        if transfer is None or transfer.is_over:
            return None
        return transfer

    def _end(self, transfer: State, error: str | None) -> None:
        transfer.is_over = True
        transfer.error = error
        self._remove_if_finished(transfer)

    def _remove_if_finished(self, transfer: State) -> None:
        """This is the only place where a transfer leaves the table, and where its end is reported."""
        if not transfer.is_over or transfer.num_in_flight:
            return
        del self._transfers[transfer.key]
        self._ended[transfer.key] = None if transfer.is_claimed else transfer.error
        if len(self._ended) > MAX_TRANSFERS:
            oldest_key = next(iter(self._ended))
            del self._ended[oldest_key]
        if transfer.is_claimed:
            self.actions.append(Ended(transfer.key, transfer.error, transfer.note or b""))
