"""The worker side of a prefill server. It keeps blocks pinned until they are sent, released or expired."""

import logging
import threading
from dataclasses import dataclass
from typing import Literal, NamedTuple

from p2pkv.integrations.vllm.kv_cache import KVCacheView
from p2pkv.integrations.vllm.metadata import Claim
from p2pkv.integrations.vllm.peers import PeerConnections
from p2pkv.transfer import Outgoing, TransferEngine

log = logging.getLogger(__name__)

SendOutcome = Literal["sent", "released", "expired", "failed"]


@dataclass
class _Send:
    is_claimed: bool = False
    transfer: Outgoing | None = None  # stays None if the claim only releases the blocks


class _PinnedRequest(NamedTuple):
    request_id: str
    deadline: float  # for a claim


class KVSender:
    """Owns the prompts that wait for a decode server. vLLM's worker and the claims thread share it by a lock.

    A prompt's blocks are pinned from the moment its ticket is issued until `get_finished` names its request.

    The sender learns of a ticket only with the next step's metadata, and the claim may arrive before that.
    Tickets are numbered in order, so a number above the last known one is certainly still pinned, and its
    claim is served at once.
    """

    def __init__(
        self, engine: TransferEngine, kv_cache: KVCacheView, peers: PeerConnections, hold_timeout_s: float
    ) -> None:
        self._engine = engine
        self._kv_cache = kv_cache
        self._peers = peers
        self._hold_timeout_s = hold_timeout_s
        self._lock = threading.Lock()
        # The key of both is the ticket's number. A send has no request yet if its claim came first.
        self._sends: dict[int, _Send] = {}
        self._requests: dict[int, _PinnedRequest] = {}
        self._last_ticket_number = 0

    def add_request(self, request_id: str, ticket_number: int, now: float) -> None:
        with self._lock:
            assert ticket_number == self._last_ticket_number + 1
            self._last_ticket_number = ticket_number
            self._sends.setdefault(ticket_number, _Send())
            self._requests[ticket_number] = _PinnedRequest(request_id, now + self._hold_timeout_s)

    def on_claim(self, claim: Claim) -> None:
        ticket = claim.ticket
        receiver = claim.receiver
        if ticket.sender.name != self._engine.name:
            return  # the claim is for an earlier server that had this address
        if receiver:
            self._peers.add(receiver)
        key = str(ticket.number)
        spans = [self._kv_cache.span(ticket.block_ids)]
        with self._lock:
            if ticket.number > self._last_ticket_number:
                self._sends.setdefault(ticket.number, _Send())
            send = self._sends.get(ticket.number)
            if send and not send.is_claimed:
                if receiver:
                    send.transfer = self._engine.send(receiver.name, key, spans)
                send.is_claimed = True
            elif receiver:
                # An offer that is never advanced reads no block. It only carries the reason to the receiver.
                refusal = self._engine.offer(receiver.name, key, spans)
                refusal.cancel("the ticket was already used, or expired")

    def get_finished(self, now: float) -> dict[str, SendOutcome]:
        """The ids of the requests whose blocks vLLM may now free, each with its outcome."""
        finished = {}
        with self._lock:
            for number, request in list(self._requests.items()):
                if outcome := _outcome(self._sends[number], request, now):
                    finished[request.request_id] = outcome
                    del self._sends[number]
                    del self._requests[number]
        return finished


def _outcome(send: _Send, request: _PinnedRequest, now: float) -> SendOutcome | None:
    """None while the blocks must stay pinned."""
    if send.transfer is None:
        if send.is_claimed:
            return "released"
        if now >= request.deadline:
            log.warning("nobody claimed the KV of %r within hold_timeout", request.request_id)
            return "expired"
        return None
    if not send.transfer.done.done():
        return None  # a transfer has the engine's own deadlines
    if error := send.transfer.done.exception():
        log.warning("could not send the KV of %r: %s", request.request_id, error)
        return "failed"
    return "sent"
