"""The connector's scheduler side. It issues and checks tickets, and builds each step's connector metadata.

A `request` is vLLM's `Request`. Its id means something only in this server, and is never sent to another.
"""

import logging
import re
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple

from p2pkv.integrations.vllm.kv_transfer_params import (
    TICKET_KEY,
    ParamsRefused,
    TicketSigner,
    has_flag,
    params_for_decode,
    prompt_digest,
)
from p2pkv.integrations.vllm.metadata import ConnectorMetadata, RecvMetadata, ServerInfo, Ticket
from p2pkv.integrations.vllm.settings import Settings

log = logging.getLogger(__name__)


@dataclass
class _PendingLoad:
    """A request that wants KV from a prefill server, or that is refused, until it runs or ends."""

    ticket: Ticket | None = None  # set while this request must still claim or release it
    refusal: str | None = None
    loading_sibling_id: str | None = None  # another sample of the same request, which loads for all
    has_started: bool = False


class _TicketUse(NamedTuple):
    ticket: Ticket
    request_id: str


class ConnectorScheduler:
    """Owns the tickets that this server has issued or used. Only vLLM's scheduler may call it.

    Every ticket that it accepts is either claimed or released, exactly once. Its methods are named after
    those of vLLM's connector interface, and `now` is the wall clock, by which tickets expire.
    """

    def __init__(
        self, settings: Settings, server: ServerInfo, compatibility: dict[str, str], block_size: int
    ) -> None:
        self._settings = settings
        self._server = server
        self._compatibility = compatibility
        self._block_size = block_size
        self._signer = TicketSigner(settings.cluster_key)
        self._metadata = ConnectorMetadata()
        # As a prefill server. The key of a shared ticket is the parent request's id and the prompt's digest.
        self._num_tickets_issued = 0
        self._shared_tickets: OrderedDict[object, _TicketUse] = OrderedDict()
        # As a decode server. The key of a used ticket is its sender's name and its number.
        self._pending_loads: dict[str, _PendingLoad] = {}
        self._used_tickets: OrderedDict[object, _TicketUse] = OrderedDict()

    def on_new_request(self, request: Any, now: float) -> None:
        load = _PendingLoad()
        try:
            if has_flag(request, "do_remote_decode") and not self._settings.is_kv_producer:
                raise ParamsRefused("do_remote_decode was sent to a server whose kv_role is kv_consumer")
            if not has_flag(request, "do_remote_prefill"):
                return
            if not self._settings.is_kv_consumer:
                raise ParamsRefused("do_remote_prefill was sent to a server whose kv_role is kv_producer")
            self._accept_ticket(request, load, now)
        except ParamsRefused as error:
            load.refusal = str(error)
        self._pending_loads[request.request_id] = load

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> int | None:
        """The number of tokens to load. None means that vLLM should ask again later."""
        load = self._pending_loads.get(request.request_id)
        if load is None or load.has_started:
            return 0
        if load.refusal:
            return 1  # a connector can fail a request only by failing a load
        if load.loading_sibling_id:
            # Once the sibling's load is over, this request finds the blocks in the prefix cache.
            return None if load.loading_sibling_id in self._pending_loads else 0
        return max(0, _num_tokens_to_transfer(request) - num_computed_tokens)

    def update_state_after_alloc(self, request: Any, block_ids: list[int], num_external_tokens: int) -> None:
        """vLLM calls this before a load, and again with no external tokens when the request starts to run."""
        load = self._pending_loads.get(request.request_id)
        if load is None:
            return
        if load.refusal and not load.has_started:
            # This is not logged on arrival. vLLM reports a request that it has rejected as one with a dummy
            # prompt, and aborts it before it gets here.
            log.warning("refused to load KV for %r: %s", request.request_id, load.refusal)
        if not num_external_tokens:
            self._drop_pending_load(request.request_id)
            return
        load.has_started = True
        if load.refusal:
            self._metadata.reqs_to_refuse.append(request.request_id)
            return
        ticket = load.ticket
        assert ticket
        load.ticket = None  # the worker side claims it
        num_cached_blocks = (_num_tokens_to_transfer(request) - num_external_tokens) // self._block_size
        self._metadata.reqs_to_recv[request.request_id] = RecvMetadata(
            ticket, block_ids[: len(ticket.block_ids)], num_cached_blocks
        )

    def request_finished(
        self, request: Any, block_ids: list[int], completed: bool, now: float
    ) -> tuple[bool, dict[str, Any] | None]:
        """Returns whether vLLM must delay freeing the blocks, and the response's `kv_transfer_params`."""
        self._drop_pending_load(request.request_id)
        if not (completed and self._settings.is_kv_producer and has_flag(request, "do_remote_decode")):
            return False, None
        # A response has room for one ticket. It is the first prompt's, and that prompt's samples share it.
        if _is_later_prompt(request.request_id):
            return False, None
        _drop_expired(self._shared_tickets, now)
        parent_id = _parent_id(request.request_id)
        digest = prompt_digest(request)
        if shared := self._shared_tickets.get((parent_id, digest)):
            return False, params_for_decode(self._signer.sign(shared.ticket))

        self._num_tickets_issued += 1
        ticket = Ticket(
            sender=self._server,
            number=self._num_tickets_issued,
            block_ids=block_ids[: self._num_blocks_to_transfer(request)],
            prompt_digest=digest,
            compatibility=self._compatibility,
            expires_at=now + self._settings.options.hold_timeout,
        )
        if parent_id:
            self._shared_tickets[parent_id, digest] = _TicketUse(ticket, request.request_id)
        self._metadata.reqs_to_send[request.request_id] = ticket.number
        return True, params_for_decode(self._signer.sign(ticket))

    def build_connector_meta(self) -> ConnectorMetadata:
        """Return what has collected since the last call."""
        metadata = self._metadata
        self._metadata = ConnectorMetadata()
        return metadata

    def _accept_ticket(self, request: Any, load: _PendingLoad, now: float) -> None:
        """Fill in the load from the request's ticket, or raise `ParamsRefused`."""
        if _is_later_prompt(request.request_id):
            raise ParamsRefused("of a list of prompts, only the first has a ticket")
        ticket = self._signer.verify(request.kv_transfer_params.get(TICKET_KEY))
        if now >= ticket.expires_at:
            raise ParamsRefused(
                f"the ticket expired {now - ticket.expires_at:.1f} s ago, by this machine's clock"
            )

        _drop_expired(self._used_tickets, now)
        key = (ticket.sender.name, ticket.number)
        first_use = self._used_tickets.get(key)
        if first_use is None:
            self._used_tickets[key] = _TicketUse(ticket, request.request_id)
            load.ticket = ticket  # set before the checks, so that a ticket that fails them is released
        self._check_ticket_fits(ticket, request)
        if first_use is not None:
            if not _are_siblings(request.request_id, first_use.request_id):
                raise ParamsRefused("the ticket was already used")
            load.loading_sibling_id = first_use.request_id

    def _check_ticket_fits(self, ticket: Ticket, request: Any) -> None:
        for name, ours in self._compatibility.items():
            theirs = ticket.compatibility.get(name)
            if theirs != ours:
                raise ParamsRefused(f"{name} differs: {ours} here, {theirs} on the prefill server")
        if ticket.prompt_digest != prompt_digest(request):
            raise ParamsRefused("the ticket is for another prompt, cache salt or adapter")
        if len(ticket.block_ids) != self._num_blocks_to_transfer(request):
            raise ParamsRefused(
                f"the ticket has {len(ticket.block_ids)} blocks, which do not hold this prompt"
            )

    def _drop_pending_load(self, request_id: str) -> None:
        """Every load ends here. A full cache hit, a refusal or an abort leaves its ticket to release."""
        load = self._pending_loads.pop(request_id, None)
        if load and load.ticket:
            self._metadata.tickets_to_release.append(load.ticket)

    def _num_blocks_to_transfer(self, request: Any) -> int:
        return (_num_tokens_to_transfer(request) + self._block_size - 1) // self._block_size


def _num_tokens_to_transfer(request: Any) -> int:
    """The decode server computes the last prompt token in any case, because it needs that token's logits."""
    return int(request.num_prompt_tokens) - 1


def _parent_id(request_id: str) -> str | None:
    """vLLM splits a request with n > 1 into samples named `INDEX_PARENT`, which all have the same params."""
    match = re.fullmatch(r"\d+_(.+)", request_id, re.DOTALL)
    return match[1] if match else None


def _are_siblings(request_id: str, other_id: str) -> bool:
    """Whether these are two different samples of one request."""
    parent_id = _parent_id(request_id)
    return request_id != other_id and parent_id is not None and parent_id == _parent_id(other_id)


def _is_later_prompt(request_id: str) -> bool:
    """vLLM splits a list of prompts into requests named `cmpl-ID-INDEX-RANDOM`. Is the index above 0?"""
    return bool(re.fullmatch(r"(\d+_)?cmpl-.*-[1-9]\d*-[0-9a-f]{8}", request_id, re.DOTALL))


def _drop_expired(uses: OrderedDict[object, _TicketUse], now: float) -> None:
    while uses:
        oldest = next(iter(uses.values()))
        if oldest.ticket.expires_at > now:
            return
        uses.popitem(last=False)
