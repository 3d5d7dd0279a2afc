"""The transfers of prefixes that are under way, and the blocks that each one pins."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from p2pkv.scheduling.kv_cache.block_pool import BlockPool
from p2pkv.scheduling.kv_cache.manager import KVCacheManager
from p2pkv.scheduling.reuse.commands import ReuseCommand
from p2pkv.scheduling.transfers import CancelKV

# A cancelled transfer lets go of its blocks within this time, unless its peer is frozen.
LET_GO_S = 0.25

Kind = Literal["write-back", "load", "pull", "serve"]


class Outcome(NamedTuple):
    error: str | None = None
    is_corrupt: bool = False  # whether the error is a bad checksum
    stop: int = 0  # where a pulled prefix ends


@dataclass(slots=True, eq=False)
class PrefixTransfer:
    kind: Kind
    deadline: float = math.inf  # a copy within this worker has none
    pins: list[tuple[BlockPool, list[int]]] = field(default_factory=list)
    id: str = ""
    epoch: int = 0  # of the KV cache manager, when the transfer began
    cancelled_at: float | None = None

    def pin(self, pool: BlockPool, blocks: list[int]) -> None:
        pool.pin(blocks)
        self.pins.append((pool, blocks))

    def unpin_all(self) -> None:
        for pool, blocks in self.pins:
            pool.unpin(blocks)
        self.pins = []


# It runs while the transfer's blocks are still pinned.
OnEnded = Callable[[PrefixTransfer, Outcome], None]


class PrefixTransfers:
    """Owns the transfers of prefixes, and the time as they know it. Only the step loop may call it.

    As with a handoff, a cancel frees nothing. Blocks stay pinned until every rank has reported the end.
    """

    def __init__(self, kv_cache: KVCacheManager) -> None:
        self.now = 0.0
        self._kv_cache = kv_cache
        self._transfers: dict[str, PrefixTransfer] = {}
        self._callbacks: dict[str, OnEnded] = {}
        self._commands: list[ReuseCommand | CancelKV] = []

    def __contains__(self, transfer_id: str) -> bool:
        return transfer_id in self._transfers

    def of_kind(self, kind: Kind) -> list[PrefixTransfer]:
        """The oldest comes first."""
        return [transfer for transfer in self._transfers.values() if transfer.kind == kind]

    def take_commands(self) -> list[ReuseCommand | CancelKV]:
        commands = self._commands
        self._commands = []
        return commands

    def begin(self, transfer: PrefixTransfer, command: ReuseCommand, on_ended: OnEnded) -> None:
        transfer.id = command.transfer_id
        transfer.epoch = self._kv_cache.epoch
        self._transfers[transfer.id] = transfer
        self._callbacks[transfer.id] = on_ended
        self._commands.append(command)

    def cancel(self, transfer: PrefixTransfer, reason: str) -> None:
        if transfer.cancelled_at is None:
            transfer.cancelled_at = self.now
            self._commands.append(CancelKV(transfer.id, reason))

    def may_cache(self, transfer: PrefixTransfer) -> bool:
        """False if blocks have been dropped since the transfer began, since it might bring them back."""
        return transfer.epoch == self._kv_cache.epoch

    def on_ended(self, transfer_id: str, outcome: Outcome) -> None:
        transfer = self._transfers.pop(transfer_id)
        on_ended = self._callbacks.pop(transfer_id)
        on_ended(transfer, outcome)
        transfer.unpin_all()

    def overdue(self) -> list[PrefixTransfer]:
        return [
            transfer
            for transfer in self._transfers.values()
            if transfer.cancelled_at is None and transfer.deadline <= self.now
        ]

    def are_letting_go(self) -> bool:
        """Whether some transfer is about to unpin its blocks."""
        return any(
            transfer.kind in ("write-back", "load") or self._is_letting_go(transfer)
            for transfer in self._transfers.values()
        )

    def next_deadline(self) -> float:
        """When the passing of time alone can next change something."""
        deadline = math.inf
        for transfer in self._transfers.values():
            if transfer.cancelled_at is None:
                deadline = min(deadline, transfer.deadline)
            elif self._is_letting_go(transfer):
                deadline = min(deadline, transfer.cancelled_at + LET_GO_S)
        return deadline

    def _is_letting_go(self, transfer: PrefixTransfer) -> bool:
        return transfer.cancelled_at is not None and self.now < transfer.cancelled_at + LET_GO_S
