"""One rank's part in its worker's transfers: it runs commands on its engine, and reports how each ends."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

from p2pkv.models.model import OnWritten
from p2pkv.protocol.codec import BadFrame, Count, Decoder, Message, encode
from p2pkv.protocol.prefixes import decode_pull_request
from p2pkv.scheduling.reuse.commands import CopyBlocks, PullPrefix, ServePrefix
from p2pkv.scheduling.runner_io import Chunk
from p2pkv.scheduling.transfers import AcceptKV, CancelKV, ExpectKV, OfferKV, SequenceKV, WithdrawKV
from p2pkv.transfer import Incoming, Outgoing, SetupError, Span, TransferError
from p2pkv.transfer.worker_engine import WorkerEngine
from p2pkv.worker.kv_transfer.messages import (
    ForgetKV,
    PullRequested,
    RankCommand,
    RankEvent,
    RankTransferEnded,
    RankTransferWithdrawn,
    SealKV,
    SetPeers,
    TransferOffered,
)
from p2pkv.worker.kv_transfer.rank_pulls import RankPulls
from p2pkv.worker.kv_transfer.sharding import (
    PeerLayout,
    RankTransferPlan,
    ShardedPool,
    engine_name,
    plan_rank_transfers,
)

log = logging.getLogger(__name__)


class _OfferLabel(Message):
    lengths: list[Count]


_decode_label = Decoder[_OfferLabel](_OfferLabel)


class BlockCopier(Protocol):
    """What a rank needs of `HostCopier`. The simulator has one without threads."""

    def submit(self, command: CopyBlocks, on_done: Callable[[str | None], None]) -> None: ...


class HostTierAccess(NamedTuple):
    pools: dict[int, ShardedPool]  # for the same cache groups as the device's
    copier: BlockCopier


class _GroupSpan(NamedTuple):
    group: int  # the index of its cache group
    span: Span


@dataclass(slots=True)
class _Transfer:
    layout: PeerLayout
    num_tokens: int = 0  # of the first sequence that is offered
    outgoing: dict[Outgoing, list[_GroupSpan]] = field(default_factory=dict)
    incoming: dict[Incoming, RankTransferPlan] = field(default_factory=dict)


@dataclass(slots=True)
class _LayerStream:
    """The rows of one span that a step writes. They leave a few layers at a time, as those are written."""

    outgoing: Outgoing
    span_index: int
    group: int
    stop: int
    num_layers: int
    layers_per_piece: int
    num_layers_sent: int = 0

    def advance(self, num_layers_written: int) -> None:
        num_ready = num_layers_written
        if num_ready < self.num_layers:
            num_ready -= num_ready % self.layers_per_piece
        if num_ready > self.num_layers_sent:
            self.num_layers_sent = num_ready
            self.outgoing.advance(self.stop, num_ready, self.span_index)


class RankTransferRunner:
    """Owns this rank's handles on the transfer engine.

    The thread that launches steps calls it. `emit` is also called from the engine's threads.
    """

    def __init__(
        self,
        engine: WorkerEngine,
        pools: dict[int, ShardedPool],
        rank: int,
        tp_size: int,
        streaming: bool,
        emit: Callable[[RankEvent], None],
        host_tier: HostTierAccess | None = None,
    ) -> None:
        """`pools` has each cache group that has layers, by its index."""
        self.peer_layouts: dict[str, PeerLayout] = {}
        self.tp_size = tp_size
        self._engine = engine
        self._pools = pools
        self._host_tier = host_tier
        self._pulls = RankPulls(engine, {"device": pools, "host": host_tier.pools if host_tier else {}})
        self._head_counts = tuple(
            sorted({count for pool in pools.values() for count in pool.spec.head_counts})
        )
        self._rank = rank
        self._streaming = streaming
        self._emit = emit
        self._transfers: dict[str, _Transfer] = {}
        if rank == 0:
            engine.on_notice(self._on_pull_request)

    @property
    def num_transfers(self) -> int:
        return len(self._transfers)

    def plan(self, peer_tp_size: int, sending: bool) -> tuple[RankTransferPlan, ...]:
        """The rank transfers of all of this worker's ranks, for one transfer with such a peer."""
        if sending:
            return plan_rank_transfers(self._head_counts, self.tp_size, peer_tp_size)
        return plan_rank_transfers(self._head_counts, peer_tp_size, self.tp_size)

    def run(self, command: RankCommand) -> None:
        match command:
            case SetPeers():
                self._set_peers(command)
            case OfferKV() | ExpectKV() | ServePrefix() | PullPrefix():
                self._begin(command)
            case CopyBlocks(transfer_id):
                assert self._host_tier
                # It has no parts, so a cancel finds nothing to stop.
                self._transfers[transfer_id] = _Transfer(PeerLayout(self.tp_size))
                self._host_tier.copier.submit(command, partial(self._on_copied, transfer_id))
            case SealKV(transfer_id, encoded_handoff):
                self._seal(self._transfers[transfer_id], encoded_handoff)
            case AcceptKV(transfer_id, sequences):
                transfer = self._transfers[transfer_id]
                for incoming, rank_transfer in transfer.incoming.items():
                    spans = self._spans(sequences, rank_transfer, transfer.layout)
                    incoming.accept([each.span for each in spans])
            case WithdrawKV(transfer_id):
                for incoming, rank_transfer in self._transfers[transfer_id].incoming.items():
                    incoming.withdraw().add_done_callback(
                        partial(self._on_withdrawn, transfer_id, rank_transfer)
                    )
            case CancelKV(transfer_id, reason):
                transfer = self._transfers[transfer_id]
                for handle in *transfer.outgoing, *transfer.incoming:
                    handle.cancel(reason)
            case ForgetKV(transfer_id):
                del self._transfers[transfer_id]

    def stream_callback(self, chunks: list[Chunk]) -> OnWritten | None:
        """A callback for these chunks' forward pass, which sends their KV while later layers compute."""
        streams = []
        for chunk in chunks:
            if chunk.transfer_id and (transfer := self._transfers.get(chunk.transfer_id)):
                streams += self._layer_streams(transfer, chunk)
        if not streams:
            return None

        def on_written(group: int, num_layers: int) -> None:
            for stream in streams:
                if stream.group == group:
                    stream.advance(num_layers)

        return on_written

    def _layer_streams(self, transfer: _Transfer, chunk: Chunk) -> list[_LayerStream]:
        is_last_chunk = chunk.stop == transfer.num_tokens
        if not self._streaming and not is_last_chunk:
            return []
        streams = []
        for outgoing, spans in transfer.outgoing.items():
            for index, (group, span) in enumerate(spans):
                pool = self._pools[group]
                stop = pool.spec.num_final_rows(span.stop, chunk.stop, transfer.num_tokens)
                if stop <= span.start:
                    continue
                layers_per_piece = pool.num_layers
                if self._streaming:
                    num_rows = min(len(chunk.token_ids), stop - span.start)
                    layers_per_piece = outgoing.layers_per_piece(num_rows, index)
                streams.append(_LayerStream(outgoing, index, group, stop, pool.num_layers, layers_per_piece))
        return streams

    def _set_peers(self, command: SetPeers) -> None:
        addresses: dict[str, str] = {}
        receivers: set[str] = set()
        layouts = {}
        for peer, rank_addresses in command.addresses.items():
            peer_tp_size = len(rank_addresses)
            layouts[peer] = PeerLayout(peer_tp_size, has_fp8_kv=peer in command.fp8_peers)
            targets = self._own_rank_transfers(peer_tp_size, sending=True)
            sources = self._own_rank_transfers(peer_tp_size, sending=False)
            for peer_rank in *targets, *sources:
                addresses[engine_name(peer, peer_rank)] = rank_addresses[peer_rank]
            if peer in command.receivers:
                receivers.update(engine_name(peer, peer_rank) for peer_rank in targets)
            for pool in self._pools.values():
                pool.prepare_for(layouts[peer])

        for name in sorted(self._engine.peers() - addresses.keys()):
            self._engine.remove_peer(name)
        for name, address in addresses.items():
            try:
                self._engine.add_peer(name, address)
            except SetupError as error:  # another worker's bad address must not end this one
                log.error("cannot reach %r: %s", name, error)
        self._engine.keep_links(receivers)
        self.peer_layouts = layouts

    def _own_rank_transfers(self, peer_tp_size: int, sending: bool) -> dict[int, RankTransferPlan]:
        """The rank transfers in which this rank takes part, by the peer's rank."""
        plan = self.plan(peer_tp_size, sending)
        if sending:
            return {each.receiver: each for each in plan if each.sender == self._rank}
        return {each.sender: each for each in plan if each.receiver == self._rank}

    def _begin(self, command: OfferKV | ExpectKV | ServePrefix | PullPrefix) -> None:
        transfer_id = command.transfer_id
        transfer = _Transfer(self.peer_layouts[command.peer])
        self._transfers[transfer_id] = transfer
        sending = isinstance(command, OfferKV | ServePrefix)
        for peer_rank, rank_transfer in self._own_rank_transfers(transfer.layout.tp_size, sending).items():
            peer = engine_name(command.peer, peer_rank)
            try:
                if isinstance(command, OfferKV):
                    done = self._offer(command, peer, rank_transfer, transfer).done
                elif isinstance(command, ExpectKV):
                    done = self._expect(transfer_id, peer, rank_transfer, transfer).done
                elif isinstance(command, ServePrefix):
                    outgoing = self._pulls.serve(command, peer, rank_transfer, transfer.layout)
                    transfer.outgoing[outgoing] = []
                    done = outgoing.done
                else:
                    incoming = self._pulls.pull(command, peer, rank_transfer, transfer.layout)
                    transfer.incoming[incoming] = rank_transfer
                    done = incoming.done
            except (TransferError, ValueError) as error:  # an unreachable peer, a reused id or a refused pull
                self._emit(RankTransferEnded(transfer_id, rank_transfer.ranks, error=str(error)))
            else:
                done.add_done_callback(partial(self._on_ended, transfer_id, rank_transfer))

    def _offer(
        self, command: OfferKV, peer: str, rank_transfer: RankTransferPlan, transfer: _Transfer
    ) -> Outgoing:
        spans = self._spans(command.sequences, rank_transfer, transfer.layout)
        label = _OfferLabel([sequence.stop for sequence in command.sequences])
        outgoing = self._engine.offer(peer, command.transfer_id, [each.span for each in spans], encode(label))
        transfer.outgoing[outgoing] = spans
        transfer.num_tokens = label.lengths[0]
        if self._streaming:
            for index, (group, span) in enumerate(spans):
                spec = self._pools[group].spec
                if stop := spec.num_final_rows(span.stop, command.num_computed_tokens, transfer.num_tokens):
                    outgoing.advance(stop, span=index)
        return outgoing

    def _expect(
        self, transfer_id: str, peer: str, rank_transfer: RankTransferPlan, transfer: _Transfer
    ) -> Incoming:
        incoming = self._engine.expect(peer, transfer_id)
        transfer.incoming[incoming] = rank_transfer
        if rank_transfer.ranks == (0, 0):
            incoming.offered.add_done_callback(partial(self._on_offered, incoming))
        return incoming

    def _seal(self, transfer: _Transfer, encoded_handoff: bytes) -> None:
        for index, outgoing in enumerate(transfer.outgoing):
            try:
                outgoing.seal(b"" if index else encoded_handoff)
            except ValueError as error:  # the handoff is too large
                outgoing.cancel(str(error))

    def _spans(
        self, sequences: list[SequenceKV], rank_transfer: RankTransferPlan, layout: PeerLayout
    ) -> list[_GroupSpan]:
        """Both ends list a transfer's spans in this order: by cache group, then by sequence, then by head."""
        spans = []
        for group, pool in self._pools.items():
            for sequence in sequences:
                rows = pool.spec.rows_to_transfer(sequence.start, sequence.stop)
                for span in pool.spans(sequence.block_tables[group], rows, rank_transfer.heads, layout):
                    spans.append(_GroupSpan(group, span))
        return spans

    # On the threads of the engine and of the host copier.

    def _on_pull_request(self, peer: str, frame: bytes) -> None:
        try:
            self._emit(PullRequested(peer, decode_pull_request(frame)))
        except BadFrame as error:  # the puller computes the prefix once its deadline has passed
            log.warning("dropping a pull from %r: %s", peer, error)

    def _on_copied(self, transfer_id: str, error: str | None) -> None:
        self._emit(RankTransferEnded(transfer_id, (self._rank, self._rank), error=error))

    def _on_offered(self, incoming: Incoming, label: Future[bytes]) -> None:
        try:
            self._emit(TransferOffered(incoming.key, _decode_label(label.result()).lengths))
        except (TransferError, BadFrame) as error:
            incoming.cancel(str(error))

    def _on_withdrawn(self, transfer_id: str, rank_transfer: RankTransferPlan, _: Future[bool]) -> None:
        self._emit(RankTransferWithdrawn(transfer_id, rank_transfer.ranks))

    def _on_ended(self, transfer_id: str, rank_transfer: RankTransferPlan, done: Future[bytes]) -> None:
        try:
            self._emit(RankTransferEnded(transfer_id, rank_transfer.ranks, done.result()))
        except TransferError as error:
            self._emit(RankTransferEnded(transfer_id, rank_transfer.ranks, error=str(error)))
