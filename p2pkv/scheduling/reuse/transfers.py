"""The transfers of prefixes that are under way, and the blocks that each one pins."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from p2pkv.scheduling.kv_cache.block_pool import BlockPool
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
    brings: Collection[bytes] = ()  # the blocks that it will put in a prefix cache
    # A copy within this worker has neither of these.
    peer: str | None = None
    timeout_s: float = math.inf

    deadline: float = math.inf
    pins: list[tuple[BlockPool, list[int]]] = field(default_factory=list)
    id: str = ""
    is_void: bool = False  # one of the blocks that it brings has been dropped, so it must cache nothing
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

    def __init__(self) -> None:
        self.now = 0.0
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
        transfer.deadline = self.now + transfer.timeout_s
        self._transfers[transfer.id] = transfer
        self._callbacks[transfer.id] = on_ended
        self._commands.append(command)

    def cancel(self, transfer: PrefixTransfer, reason: str) -> None:
        if transfer.cancelled_at is None:
            transfer.cancelled_at = self.now
            self._commands.append(CancelKV(transfer.id, reason))

    def on_dropped(self, hashes: list[bytes] | None) -> None:
        """Keep the transfers that are under way from bringing these blocks back, or with None, any blocks."""
        dropped = set(hashes or ())
        for transfer in self._transfers.values():
            if hashes is None or not dropped.isdisjoint(transfer.brings):
                transfer.is_void = True

    def on_ended(self, transfer_id: str, outcome: Outcome) -> None:
        transfer = self._transfers[transfer_id]
        if transfer.peer and not outcome.error:
            self._restart_timeouts_behind(transfer)
        del self._transfers[transfer_id]
        on_ended = self._callbacks.pop(transfer_id)
        on_ended(transfer, outcome)
        transfer.unpin_all()

    def overdue(self) -> list[PrefixTransfer]:
        return [
            transfer
            for transfer in self._transfers.values()
            if transfer.cancelled_at is None and transfer.deadline <= self.now
        ]

    def will_unpin_soon(self) -> bool:
        """Whether there is a host copy, which is always short, or a transfer that was cancelled just now."""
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

    def _restart_timeouts_behind(self, ended: PrefixTransfer) -> None:
        """Pulls take turns on a link, as their prompts would on the GPU. So each has its time in its turn."""
        for transfer in reversed(self._transfers.values()):
            if transfer is ended:
                break
            if (transfer.kind, transfer.peer) == (ended.kind, ended.peer):
                transfer.deadline = self.now + transfer.timeout_s

    def _is_letting_go(self, transfer: PrefixTransfer) -> bool:
        return transfer.cancelled_at is not None and self.now < transfer.cancelled_at + LET_GO_S
