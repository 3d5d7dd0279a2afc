"""The decode worker's side: claims a ticket's blocks, and receives those that it lacks."""

import logging
from contextlib import suppress

from p2pkv.integrations.vllm.pages import Pages
from p2pkv.integrations.vllm.peers import Peers
from p2pkv.integrations.vllm.planner import Load
from p2pkv.integrations.vllm.tickets import Claim, Endpoint, Ticket
from p2pkv.transfer import Incoming, TransferEngine, TransferError

log = logging.getLogger(__name__)


class Loader:
    def __init__(
        self, engine: TransferEngine, pages: Pages, peers: Peers, own: Endpoint, answer_s: float
    ) -> None:
        self._engine, self._pages, self._peers = engine, pages, peers
        self._own, self._answer_s = own, answer_s
        self._loads: dict[str, tuple[Incoming, float]] = {}  # with the deadline for the holder's answer
        self._ended: dict[str, str] = {}

    def load(self, request_id: str, load: Load, now: float) -> None:
        ticket, span = load.ticket, self._pages.span(load.blocks, load.cached_blocks)
        try:
            self._peers.send(Claim(ticket=ticket, receiver=self._own))
            transfer = self._engine.receive(ticket.holder.name, str(ticket.number), [span])
        except (TransferError, ValueError) as error:  # the holder is gone, or the key is used
            self._fail(request_id, error)
        else:
            self._loads[request_id] = transfer, now + self._answer_s

    def refuse(self, request_id: str) -> None:
        self._ended[request_id] = "refused"

    def release(self, ticket: Ticket) -> None:
        with suppress(TransferError):  # a holder that was restarted holds nothing
            self._peers.send(Claim(ticket=ticket, receiver=None))

    def poll(self, now: float) -> dict[str, str]:
        """The requests whose blocks are no longer being written, each with its outcome."""
        for request_id, (transfer, deadline) in list(self._loads.items()):
            if now >= deadline and not transfer.offered.done():
                # The engine would go on waiting for a peer that it has never heard from.
                transfer.cancel(f"the prefill server did not answer within {self._answer_s:g} s")
            if transfer.done.done():
                del self._loads[request_id]
                if error := transfer.done.exception():
                    self._fail(request_id, error)
                else:
                    self._ended[request_id] = "loaded"
        ended, self._ended = self._ended, {}
        return ended

    def _fail(self, request_id: str, error: BaseException) -> None:
        log.warning("could not load the KV of %r: %s", request_id, error)
        self._ended[request_id] = "failed"
