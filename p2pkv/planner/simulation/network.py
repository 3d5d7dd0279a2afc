"""Transfers between simulated workers. Each takes its bytes' time on the sender's and the receiver's port."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from p2pkv.planner.profile import Profile
from p2pkv.planner.simulation.clock import Clock
from p2pkv.protocol.requests import Handoff
from p2pkv.scheduling.reuse.commands import CopyBlocks, PullPrefix, ReuseCommand, ServePrefix
from p2pkv.scheduling.transfers import (
    AcceptKV,
    CancelKV,
    ExpectKV,
    OfferKV,
    SendHandoff,
    TransferCommand,
    WithdrawKV,
)
from p2pkv.worker.kv_transfer.coordinator import TransferEnded, TransferWithdrawn
from p2pkv.worker.kv_transfer.messages import PullRequested, TransferOffered
from p2pkv.worker.loop import Event

LATENCY_S = 0.001  # of a transfer's messages
LAST_PIECE_BYTES = 64 << 20  # the rest of a prompt's KV can leave while it is computed
HOST_BYTES_PER_S = 35e9  # between one GPU and its host tier


@dataclass(slots=True)
class _Transfer:
    sender: str | None = None
    receiver: str | None = None
    lengths: list[int] = field(default_factory=list)
    num_bytes: int | None = None  # None while the receiver has no blocks for it
    ready_at: float = 0  # when both sides had their blocks
    handoff: Handoff | None = None
    is_sealed: bool = False
    is_under_way: bool = False
    pulled_stop: int = 0


class Network:
    """Owns every transfer of the fleet, and when each port is free. It stands in for the transfer engines."""

    def __init__(
        self, clock: Clock, profile: Profile, link_bytes_per_s: float, post: Callable[[str, Event], None]
    ) -> None:
        """`link_bytes_per_s` is that of one GPU. `post` puts an event into a worker's inbox."""
        self.bytes_per_s = link_bytes_per_s * profile.tensor_parallel_size
        self._clock = clock
        self._profile = profile
        self._post = post
        self._transfers: dict[str, _Transfer] = {}
        self._free_at = defaultdict[tuple[str, str], float](float)  # by the worker and its port

    def run(self, worker: str, command: TransferCommand | ReuseCommand) -> None:
        transfer_id = command.transfer_id
        if isinstance(command, CopyBlocks):
            self._copy(worker, command)
            return
        if isinstance(command, OfferKV | ExpectKV | PullPrefix):
            self._transfers.setdefault(transfer_id, _Transfer())
        transfer = self._transfers.get(transfer_id)
        if transfer is None:
            if isinstance(command, ServePrefix):
                self._post(worker, TransferEnded(transfer_id, error="the puller has given up"))
            return
        match command:
            case OfferKV():
                transfer.sender = worker
                transfer.lengths = [sequence.stop for sequence in command.sequences]
                transfer.ready_at = self._clock.now
                self._announce(transfer_id, transfer)
            case ExpectKV():
                transfer.receiver = worker
                self._announce(transfer_id, transfer)
            case AcceptKV():
                transfer.num_bytes = sum(
                    self._num_bytes(each.stop - each.start) for each in command.sequences
                )
                transfer.ready_at = self._clock.now
            case SendHandoff():
                transfer.handoff = command.handoff
                transfer.is_sealed = True
            case WithdrawKV() if not transfer.is_under_way:
                transfer.num_bytes = None
                self._post(worker, TransferWithdrawn(transfer_id))
            case PullPrefix():
                transfer.receiver = worker
                self._post(command.peer, PullRequested(worker, command.request))
            case ServePrefix():
                num_tokens = sum(
                    run.tokens.stop - run.tokens.start for run in command.runs if not run.tokens.group
                )
                transfer.sender = worker
                transfer.num_bytes = self._num_bytes(num_tokens)
                transfer.ready_at = self._clock.now
                transfer.is_sealed = True
                transfer.pulled_stop = command.stop
            case CancelKV():
                self._end(transfer_id, command.reason)
                return
        self._send_if_ready(transfer_id, transfer)

    def _announce(self, transfer_id: str, transfer: _Transfer) -> None:
        if transfer.sender and transfer.receiver:
            self._post(transfer.receiver, TransferOffered(transfer_id, transfer.lengths))

    def _send_if_ready(self, transfer_id: str, transfer: _Transfer) -> None:
        if transfer.is_under_way or not transfer.is_sealed or transfer.num_bytes is None:
            return
        assert transfer.sender and transfer.receiver
        transfer.is_under_way = True
        sent_at = self._occupy(
            (transfer.sender, "out"), transfer.ready_at, transfer.num_bytes / self.bytes_per_s
        )
        received_at = self._occupy(
            (transfer.receiver, "in"), transfer.ready_at, transfer.num_bytes / self.bytes_per_s
        )
        last_piece_at = self._clock.now + min(transfer.num_bytes, LAST_PIECE_BYTES) / self.bytes_per_s
        self._clock.at(max(sent_at, received_at, last_piece_at) + LATENCY_S, self._end, transfer_id, None)

    def _end(self, transfer_id: str, error: str | None) -> None:
        transfer = self._transfers.pop(transfer_id, None)
        if transfer is None:
            return
        if transfer.sender:
            self._post(transfer.sender, TransferEnded(transfer_id, error=error))
        if transfer.receiver and error:
            self._post(transfer.receiver, TransferEnded(transfer_id, error=error))
        elif transfer.receiver:
            self._post(
                transfer.receiver, TransferEnded(transfer_id, transfer.handoff, None, transfer.pulled_stop)
            )

    def _copy(self, worker: str, command: CopyBlocks) -> None:
        profile = self._profile
        num_bytes = self._num_bytes(len(command.groups[0].device_blocks) * profile.block_size)
        seconds = num_bytes / (HOST_BYTES_PER_S * profile.tensor_parallel_size)
        done_at = self._occupy((worker, command.target), self._clock.now, seconds)
        self._clock.at(done_at + LATENCY_S, self._post, worker, TransferEnded(command.transfer_id))

    def _occupy(self, port: tuple[str, str], earliest: float, seconds: float) -> float:
        """Returns when the port is free again."""
        self._free_at[port] = max(self._free_at[port], earliest) + seconds
        return self._free_at[port]

    def _num_bytes(self, num_tokens: int) -> int:
        return num_tokens * self._profile.kv_bytes_per_token + sum(
            min(num_tokens, cache.num_tokens_to_resume) * cache.bytes_per_token
            for cache in self._profile.other_caches
        )
