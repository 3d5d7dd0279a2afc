"""Gives the scheduler's transfer commands to every rank, and reports a transfer's end when all have ended."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import structs

from p2pkv.models.model import OnWritten
from p2pkv.protocol.codec import BadFrame, encode
from p2pkv.protocol.control import LinkStatus
from p2pkv.protocol.membership import Peers
from p2pkv.protocol.prefixes import decode_pull_answer
from p2pkv.protocol.requests import Handoff, decode_handoff
from p2pkv.scheduling.reuse.commands import CopyBlocks, PullPrefix, ReuseCommand, ServePrefix
from p2pkv.scheduling.runner_io import Chunk
from p2pkv.scheduling.transfers import AcceptKV, CancelKV, ExpectKV, OfferKV, SendHandoff, TransferCommand
from p2pkv.transfer.state.receiver import is_checksum_error
from p2pkv.worker.kv_transfer.messages import (
    ForgetKV,
    RankCommand,
    RankPair,
    RankTransferEnded,
    RankTransferWithdrawn,
    SealKV,
    SetPeers,
)
from p2pkv.worker.kv_transfer.rank_transfers import RankTransferRunner
from p2pkv.worker.kv_transfer.sharding import worker_of

_LINK_STATES_WORST_FIRST = ("failed", "opening", "open")


@dataclass(frozen=True, slots=True)
class TransferWithdrawn:
    transfer_id: str


@dataclass(frozen=True, slots=True)
class TransferEnded:
    transfer_id: str
    handoff: Handoff | None = None  # if it was received
    error: str | None = None
    pulled_stop: int = 0  # where the prefix ends, if it was a pull

    @property
    def is_corrupt(self) -> bool:
        return self.error is not None and is_checksum_error(self.error)


_FirstCommand = OfferKV | ExpectKV | ReuseCommand


@dataclass(slots=True)
class _Progress:
    num_rank_transfers: int
    first_command: _FirstCommand
    accept: AcceptKV | None = None  # the latest one
    withdrawn: set[RankPair] = field(default_factory=set)
    ended: set[RankPair] = field(default_factory=set)
    note: bytes = b""
    error: str | None = None  # the first one


class TransferCoordinator:
    """Owns the progress of each transfer over all ranks. It lives on rank 0.

    Only the step loop may call it, except for `merge_links`.
    """

    def __init__(
        self,
        own_rank: RankTransferRunner,
        broadcast: Callable[[RankCommand], None],
        emit: Callable[[TransferEnded], None],
    ) -> None:
        """`broadcast` gives a command to the other ranks, if there are any."""
        self._own_rank = own_rank
        self._broadcast = broadcast
        self._emit = emit
        self._progress: dict[str, _Progress] = {}

    def set_peers(self, peers: Peers) -> None:
        self._run_on_all_ranks(SetPeers(peers.addresses, peers.receivers, peers.fp8_peers))

    def stream_callback(self, chunks: list[Chunk]) -> OnWritten | None:
        return self._own_rank.stream_callback(chunks)

    def run(self, command: TransferCommand | ReuseCommand) -> None:
        if isinstance(command, _FirstCommand):
            self._begin(command)
            return
        progress = self._progress.get(command.transfer_id)
        if progress is None:
            return  # the transfer has ended, and the scheduler is about to hear of it
        if isinstance(command, SendHandoff):
            self._own_rank.run(SealKV(command.transfer_id, encode(command.handoff)))
            self._broadcast(SealKV(command.transfer_id))
            return
        if isinstance(command, AcceptKV):
            progress.accept = command
        self._run_on_all_ranks(command)

    def on_rank_event(
        self, event: RankTransferWithdrawn | RankTransferEnded
    ) -> TransferWithdrawn | TransferEnded | None:
        """Returns an event for the scheduler, once no rank touches the transfer's blocks any more."""
        transfer_id = event.transfer_id
        progress = self._progress.get(transfer_id)
        if progress is None:
            return None
        if isinstance(event, RankTransferWithdrawn):
            progress.withdrawn.add(event.ranks)
        else:
            progress.ended.add(event.ranks)
            progress.note = progress.note or event.note
            if event.error and not progress.error:
                progress.error = event.error
                self._run_on_all_ranks(CancelKV(transfer_id, event.error))
            if len(progress.ended) == progress.num_rank_transfers:
                return self._end(transfer_id)

        all_have_answered = len(progress.withdrawn | progress.ended) == progress.num_rank_transfers
        if not all_have_answered or progress.error:
            return None
        progress.withdrawn.clear()
        if not progress.ended:
            return TransferWithdrawn(transfer_id)
        # One rank transfer completed before the withdrawal reached it, and it cannot be sent again. So the
        # withdrawal is undone. The sender has computed everything, and the rest will follow at once.
        assert progress.accept
        self._run_on_all_ranks(progress.accept)
        return None

    def merge_links(self, rank_links: list[LinkStatus]) -> list[LinkStatus]:
        """From the links of all ranks, make one status for each peer worker. It is that of the worst link."""
        layouts = self._own_rank.peer_layouts
        links_by_peer = defaultdict[str, list[LinkStatus]](list)
        for link in rank_links:
            links_by_peer[worker_of(link.peer)].append(link)

        merged = []
        for peer, links in links_by_peer.items():
            if peer not in layouts:
                continue
            if len(links) < len(self._own_rank.plan(layouts[peer].tp_size, sending=True)):
                links.append(LinkStatus(peer, "opening", "waiting for the other ranks"))
            worst = min(links, key=lambda link: _LINK_STATES_WORST_FIRST.index(link.state))
            transports = "+".join(sorted({link.transport for link in links if link.transport}))
            status = structs.replace(
                worst,
                peer=peer,
                transport=transports if worst.transport else None,
                sent_bytes=sum(link.sent_bytes for link in links),
                busy_seconds=max(link.busy_seconds for link in links),  # the links run side by side
                bytes_per_s=len(links) * min(link.bytes_per_s for link in links),
                breaks=sum(link.breaks for link in links),
            )
            merged.append(status)
        return merged

    def _begin(self, command: _FirstCommand) -> None:
        if isinstance(command, CopyBlocks):
            num_rank_transfers = self._own_rank.tp_size  # each rank copies its own heads
        elif layout := self._own_rank.peer_layouts.get(command.peer):
            sending = isinstance(command, OfferKV | ServePrefix)
            num_rank_transfers = len(self._own_rank.plan(layout.tp_size, sending))
        else:
            self._emit(TransferEnded(command.transfer_id, error=f"{command.peer!r} is not a peer"))
            return
        self._progress[command.transfer_id] = _Progress(num_rank_transfers, command)
        self._run_on_all_ranks(command)

    def _end(self, transfer_id: str) -> TransferEnded:
        progress = self._progress.pop(transfer_id)
        self._run_on_all_ranks(ForgetKV(transfer_id))
        if progress.error:
            return TransferEnded(transfer_id, error=progress.error)
        try:
            if isinstance(progress.first_command, ExpectKV):
                return TransferEnded(transfer_id, decode_handoff(progress.note))
            if isinstance(progress.first_command, PullPrefix):
                return TransferEnded(transfer_id, pulled_stop=decode_pull_answer(progress.note).stop)
        except BadFrame as error:
            return TransferEnded(transfer_id, error=str(error))
        return TransferEnded(transfer_id)

    def _run_on_all_ranks(self, command: RankCommand) -> None:
        self._broadcast(command)
        self._own_rank.run(command)
