"""The worker side of a decode server. It claims a ticket's blocks, and receives those that are not cached."""

import logging
from contextlib import suppress
from typing import Literal, NamedTuple

from p2pkv.integrations.vllm.kv_cache import KVCacheView
from p2pkv.integrations.vllm.metadata import Claim, RecvMetadata, ServerInfo, Ticket
from p2pkv.integrations.vllm.peers import PeerConnections
from p2pkv.transfer import Incoming, TransferEngine, TransferError

log = logging.getLogger(__name__)

LoadOutcome = Literal["loaded", "refused", "failed"]


class _Load(NamedTuple):
    transfer: Incoming
    deadline: float  # for the prefill server to answer the claim


class KVReceiver:
    """Owns the loads that are under way. Only vLLM's worker may call it.

    `get_finished` reports each load once, and only when nothing writes to its blocks any more.
    """

    def __init__(
        self,
        engine: TransferEngine,
        kv_cache: KVCacheView,
        peers: PeerConnections,
        server: ServerInfo,
        answer_timeout_s: float,
    ) -> None:
        self._engine = engine
        self._kv_cache = kv_cache
        self._peers = peers
        self._server = server
        self._answer_timeout_s = answer_timeout_s
        # The key of both is the request's id.
        self._loads: dict[str, _Load] = {}
        self._finished: dict[str, LoadOutcome] = {}

    def start_load(self, request_id: str, recv: RecvMetadata, now: float) -> None:
        ticket = recv.ticket
        span = self._kv_cache.span(recv.local_block_ids, num_skipped_blocks=recv.num_cached_blocks)
        try:
            self._peers.send_claim(Claim(ticket=ticket, receiver=self._server))
            transfer = self._engine.receive(ticket.sender.name, str(ticket.number), [span])
        except (TransferError, ValueError) as error:  # the sender is gone, or the key is already in use
            self._fail(request_id, error)
        else:
            self._loads[request_id] = _Load(transfer, now + self._answer_timeout_s)

    def refuse(self, request_id: str) -> None:
        self._finished[request_id] = "refused"

    def release(self, ticket: Ticket) -> None:
        """Tell the prefill server to free the ticket's blocks."""
        with suppress(TransferError):  # a server that has restarted has nothing to free
            self._peers.send_claim(Claim(ticket=ticket, receiver=None))

    def get_finished(self, now: float) -> dict[str, LoadOutcome]:
        """The ids of the requests whose loads have ended since the last call, each with its outcome."""
        for request_id, (transfer, deadline) in list(self._loads.items()):
            if now >= deadline and not transfer.offered.done():
                # The engine has no deadline for a peer that it has never heard from.
                transfer.cancel(f"the prefill server did not answer within {self._answer_timeout_s:g} s")
            if transfer.done.done():
                del self._loads[request_id]
                if error := transfer.done.exception():
                    self._fail(request_id, error)
                else:
                    self._finished[request_id] = "loaded"
        finished = self._finished
        self._finished = {}
        return finished

    def _fail(self, request_id: str, error: BaseException) -> None:
        log.warning("could not load the KV of %r: %s", request_id, error)
        self._finished[request_id] = "failed"
