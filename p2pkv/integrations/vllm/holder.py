"""The prefill worker's side: holds each ticket's blocks until they are sent, released or expired."""

import logging
import threading
from dataclasses import dataclass

from p2pkv.integrations.vllm.pages import Pages
from p2pkv.integrations.vllm.peers import Peers
from p2pkv.integrations.vllm.tickets import Claim
from p2pkv.transfer import Outgoing, TransferEngine

log = logging.getLogger(__name__)


@dataclass
class _Hold:
    claimed: bool = False
    transfer: Outgoing | None = None


class Holder:
    """Thread-safe. Blocks are held from the moment their ticket is issued until `poll` names them.

    We hear of a ticket with the scheduler's next step, and its claim may come sooner. Tickets are
    numbered in order, so a number beyond the last one heard of is certainly held, and is served at once.
    """

    def __init__(self, engine: TransferEngine, pages: Pages, peers: Peers, hold_s: float) -> None:
        self._engine, self._pages, self._peers, self._hold_s = engine, pages, peers, hold_s
        self._lock = threading.Lock()
        self._holds: dict[int, _Hold] = {}
        self._requests: dict[int, tuple[str, float]] = {}  # id and deadline, for the holds heard of
        self._last_number = 0

    def hold(self, request_id: str, number: int, now: float) -> None:
        with self._lock:
            assert number == self._last_number + 1
            self._last_number = number
            self._holds.setdefault(number, _Hold())
            self._requests[number] = request_id, now + self._hold_s

    def serve(self, claim: Claim) -> None:
        ticket, receiver = claim.ticket, claim.receiver
        if ticket.holder.name != self._engine.name:
            return  # it is for a server that had this address before us
        if receiver:
            self._peers.meet(receiver)
        key, spans = str(ticket.number), [self._pages.span(ticket.blocks)]
        with self._lock:
            if ticket.number > self._last_number:
                self._holds.setdefault(ticket.number, _Hold())
            hold = self._holds.get(ticket.number)
            if hold and not hold.claimed:
                hold.transfer = self._engine.send(receiver.name, key, spans) if receiver else None
                hold.claimed = True
            elif receiver:
                # An offer that is never advanced reads nothing. It only carries the reason.
                refusal = self._engine.offer(receiver.name, key, spans)
                refusal.cancel("the ticket was already used, or expired")

    def poll(self, now: float) -> dict[str, str]:
        """The requests whose blocks are free again, each with its outcome."""
        ended = {}
        with self._lock:
            for number, (request_id, deadline) in list(self._requests.items()):
                if outcome := _outcome(self._holds[number], request_id, now >= deadline):
                    ended[request_id] = outcome
                    del self._holds[number], self._requests[number]
        return ended


def _outcome(hold: _Hold, request_id: str, overdue: bool) -> str | None:
    if hold.transfer is None:
        if hold.claimed:
            return "released"
        if overdue:
            log.warning("nobody claimed the KV of %r within hold_timeout", request_id)
            return "expired"
        return None
    if not hold.transfer.done.done():
        return None  # the engine's deadlines apply now
    if error := hold.transfer.done.exception():
        log.warning("could not send the KV of %r: %s", request_id, error)
        return "failed"
    return "sent"
