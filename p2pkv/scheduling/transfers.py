"""The scheduler's side of KV transfers: which blocks each one pins, and the commands that drive it.

A transfer pins its blocks by itself. It needs no request, and may outlive the one that started it.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from p2pkv.protocol.codec import Message
from p2pkv.protocol.requests import Handoff
from p2pkv.scheduling.kv_cache.manager import KVCacheManager
from p2pkv.scheduling.runner_io import BlockTable


class SequenceKV(NamedTuple):
    """The tokens from `start` to `stop` of the sequence that has these block tables."""

    block_tables: list[BlockTable]  # one for each cache group
    start: int
    stop: int


class OfferKV(Message, tag=True):
    """Begin to send. The KV leaves as it is computed, and the rest follows `SendHandoff`."""

    transfer_id: str
    peer: str
    sequences: list[SequenceKV]
    num_computed_tokens: int = 0  # these can leave at once


class SendHandoff(Message, tag=True):
    """All the KV is computed. Send what is left of it, and then the handoff."""

    transfer_id: str
    handoff: Handoff


class ExpectKV(Message, tag=True):
    """Listen for a peer's offer. No blocks are needed yet."""

    transfer_id: str
    peer: str


class AcceptKV(Message, tag=True):
    """Let the peer write to these blocks."""

    transfer_id: str
    sequences: list[SequenceKV]


class WithdrawKV(Message, tag=True):
    """Take the accepted blocks back. Others may be accepted later."""

    transfer_id: str


class CancelKV(Message, tag=True):
    transfer_id: str
    reason: str = "cancelled"


TransferCommand = OfferKV | SendHandoff | ExpectKV | AcceptKV | WithdrawKV | CancelKV


@dataclass(slots=True)
class KVTransfer:
    pinned: list[SequenceKV] = field(default_factory=list)  # what the transfer engine may read or write
    is_offered: bool = False  # on the receiver: whether the sender has begun


class KVTransfers:
    """Owns this worker's transfers. Only the step loop may call it.

    A command only starts something. Blocks stay pinned until the transfer engine reports, through
    `on_withdrawn` or `on_ended`, that nothing touches them any more.
    """

    def __init__(self, kv_cache: KVCacheManager) -> None:
        self._kv_cache = kv_cache
        self._transfers: dict[str, KVTransfer] = {}
        self._commands: list[TransferCommand] = []

    def __contains__(self, transfer_id: str) -> bool:
        return transfer_id in self._transfers

    def is_offered(self, transfer_id: str) -> bool:
        return self._transfers[transfer_id].is_offered

    def take_commands(self) -> list[TransferCommand]:
        commands = self._commands
        self._commands = []
        return commands

    # Sending.

    def offer(
        self, transfer_id: str, peer: str, sequences: list[SequenceKV], num_computed_tokens: int
    ) -> None:
        transfer = KVTransfer()
        self._transfers[transfer_id] = transfer
        self._pin(transfer, sequences)
        self._commands.append(OfferKV(transfer_id, peer, transfer.pinned, num_computed_tokens))

    def send_handoff(self, transfer_id: str, handoff: Handoff) -> None:
        self._commands.append(SendHandoff(transfer_id, handoff))

    # Receiving.

    def expect(self, transfer_id: str, peer: str) -> None:
        self._transfers[transfer_id] = KVTransfer()
        self._commands.append(ExpectKV(transfer_id, peer))

    def accept(self, transfer_id: str, sequences: list[SequenceKV]) -> None:
        transfer = self._transfers[transfer_id]
        self._pin(transfer, sequences)
        self._commands.append(AcceptKV(transfer_id, transfer.pinned))

    def withdraw(self, transfer_id: str) -> None:
        self._commands.append(WithdrawKV(transfer_id))

    # Either direction.

    def cancel(self, transfer_id: str, reason: str | None = None) -> None:
        if transfer_id in self._transfers:
            self._commands.append(CancelKV(transfer_id, reason) if reason else CancelKV(transfer_id))

    # Reports from the transfer engine.

    def on_offered(self, transfer_id: str) -> None:
        if transfer := self._transfers.get(transfer_id):
            transfer.is_offered = True

    def on_withdrawn(self, transfer_id: str) -> None:
        self._unpin(self._transfers[transfer_id])

    def on_ended(self, transfer_id: str) -> list[SequenceKV]:
        """Forget a transfer, whether it succeeded or failed. Returns what it had pinned."""
        transfer = self._transfers.pop(transfer_id)
        sequences = transfer.pinned
        self._unpin(transfer)
        return sequences

    def _pin(self, transfer: KVTransfer, sequences: list[SequenceKV]) -> None:
        assert not transfer.pinned
        transfer.pinned = [
            SequenceKV(self._kv_cache.tables_to_transfer(block_tables, stop), start, stop)
            for block_tables, start, stop in sequences
        ]
        for sequence in transfer.pinned:
            self._kv_cache.pin(sequence.block_tables)

    def _unpin(self, transfer: KVTransfer) -> None:
        for sequence in transfer.pinned:
            self._kv_cache.unpin(sequence.block_tables)
        transfer.pinned = []
