"""The scheduler's half: issues and checks tickets, and plans what the worker holds, loads and releases.

A `request` is vLLM's `Request`. Its id means something only in this server, and never leaves it.
"""

import logging
import re
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from p2pkv.integrations.vllm.settings import Settings
from p2pkv.integrations.vllm.tickets import Endpoint, Refused, Signer, Ticket, prompt_digest

log = logging.getLogger(__name__)

TICKET = "p2pkv_ticket"


class Load(NamedTuple):
    ticket: Ticket
    blocks: list[int]  # ours, one for each of the ticket's
    cached_blocks: int  # the first of them, which we have already


@dataclass
class Plan:
    """One step's work, by request id."""

    holds: dict[str, int] = field(default_factory=dict)  # the tickets' numbers, in order
    loads: dict[str, Load] = field(default_factory=dict)
    refusals: list[str] = field(default_factory=list)
    releases: list[Ticket] = field(default_factory=list)


@dataclass
class _Arrival:
    ticket: Ticket | None = None  # until it is claimed or released
    refusal: str | None = None
    follows: str | None = None  # the sample of the same request that loads for all
    loading: bool = False


class _Use(NamedTuple):
    ticket: Ticket
    request_id: str


class Planner:
    """Times are the wall clock's."""

    def __init__(self, settings: Settings, own: Endpoint, traits: dict[str, str], block_size: int) -> None:
        self._settings, self._own, self._traits, self._block_size = settings, own, traits, block_size
        self._signer = Signer(settings.cluster_key)
        self._plan = Plan()
        self._issued = 0
        self._arrivals: dict[str, _Arrival] = {}
        self._shared: OrderedDict[object, _Use] = OrderedDict()  # issued, by the parent of several samples
        self._spent: OrderedDict[object, _Use] = OrderedDict()  # by holder and number

    def arrive(self, request: Any, now: float) -> None:
        arrival = _Arrival()
        try:
            if _asks(request, "do_remote_decode") and not self._settings.sends:
                raise Refused("do_remote_decode was sent to a server whose kv_role is kv_consumer")
            if not _asks(request, "do_remote_prefill"):
                return
            if not self._settings.loads:
                raise Refused("do_remote_prefill was sent to a server whose kv_role is kv_producer")
            self._admit(request, arrival, now)
        except Refused as error:
            arrival.refusal = str(error)
        self._arrivals[request.request_id] = arrival

    def tokens_to_load(self, request: Any, cached_tokens: int) -> int | None:
        """None means that vLLM should ask again later."""
        arrival = self._arrivals.get(request.request_id)
        if arrival is None or arrival.loading:
            return 0
        if arrival.refusal:
            return 1  # a connector can fail a request only by failing a load
        if arrival.follows:
            return None if arrival.follows in self._arrivals else 0  # by then the prefix cache has the blocks
        return max(0, _moved_tokens(request) - cached_tokens)

    def allocated(self, request: Any, blocks: list[int], tokens_to_load: int) -> None:
        """vLLM calls this before a load, and again with no tokens when the request starts to run."""
        arrival = self._arrivals.get(request.request_id)
        if arrival and arrival.refusal and not arrival.loading:
            # Not on arrival: vLLM reports a rejected request as one with a dummy prompt, and aborts that.
            log.warning("refused to load KV for %r: %s", request.request_id, arrival.refusal)
        if arrival is None or not tokens_to_load:
            self._forget(request.request_id)
            return
        arrival.loading = True
        if arrival.refusal:
            self._plan.refusals.append(request.request_id)
            return
        ticket, arrival.ticket = arrival.ticket, None
        assert ticket
        cached_blocks = (_moved_tokens(request) - tokens_to_load) // self._block_size
        self._plan.loads[request.request_id] = Load(ticket, blocks[: len(ticket.blocks)], cached_blocks)

    def finish(
        self, request: Any, blocks: list[int], completed: bool, now: float
    ) -> tuple[bool, dict[str, Any] | None]:
        """Whether the request's blocks stay held, and the `kv_transfer_params` of its response."""
        self._forget(request.request_id)
        if not (completed and self._settings.sends and _asks(request, "do_remote_decode")):
            return False, None
        # A response has room for one ticket. It is the first prompt's, and that prompt's samples share it.
        if _is_later_prompt(request.request_id):
            return False, None
        _drop_expired(self._shared, now)
        parent, prompt = _parent(request.request_id), prompt_digest(request)
        if shared := self._shared.get((parent, prompt)):
            return False, self._params(shared.ticket)
        self._issued += 1
        ticket = Ticket(
            holder=self._own,
            number=self._issued,
            blocks=blocks[: self._moved_blocks(request)],
            prompt=prompt,
            traits=self._traits,
            expires_at=now + self._settings.options.hold_timeout,
        )
        if parent:
            self._shared[parent, prompt] = _Use(ticket, request.request_id)
        self._plan.holds[request.request_id] = ticket.number
        return True, self._params(ticket)

    def take_plan(self) -> Plan:
        plan, self._plan = self._plan, Plan()
        return plan

    def _admit(self, request: Any, arrival: _Arrival, now: float) -> None:
        if _is_later_prompt(request.request_id):
            raise Refused("of a list of prompts, only the first has a ticket")
        ticket = self._signer.verify(request.kv_transfer_params.get(TICKET))
        if now >= ticket.expires_at:
            raise Refused(f"the ticket expired {now - ticket.expires_at:.1f} s ago, by this machine's clock")
        _drop_expired(self._spent, now)
        use = _Use(ticket, request.request_id)
        first = self._spent.setdefault((ticket.holder.name, ticket.number), use)
        if first is use:
            arrival.ticket = ticket  # if it is refused below, it is ours to release
        for name, ours in self._traits.items():
            if (theirs := ticket.traits.get(name)) != ours:
                raise Refused(f"{name} differs: {ours} here, {theirs} on the prefill server")
        if ticket.prompt != prompt_digest(request):
            raise Refused("the ticket is for another prompt, cache salt or adapter")
        if len(ticket.blocks) != self._moved_blocks(request):
            raise Refused(f"the ticket has {len(ticket.blocks)} blocks, which do not hold this prompt")
        if first is not use:
            parent = _parent(request.request_id)
            same_parent = parent is not None and parent == _parent(first.request_id)
            if not same_parent or request.request_id == first.request_id:
                raise Refused("the ticket was already used")
            arrival.follows = first.request_id

    def _forget(self, request_id: str) -> None:
        """The one way out: a full cache hit, a refusal and an abort all release the holder here."""
        if (arrival := self._arrivals.pop(request_id, None)) and arrival.ticket:
            self._plan.releases.append(arrival.ticket)

    def _moved_blocks(self, request: Any) -> int:
        return -(-_moved_tokens(request) // self._block_size)

    def _params(self, ticket: Ticket) -> dict[str, Any]:
        return {"do_remote_prefill": True, "do_remote_decode": False, TICKET: self._signer.sign(ticket)}


def _asks(request: Any, flag: str) -> bool:
    return isinstance(request.kv_transfer_params, dict) and bool(request.kv_transfer_params.get(flag))


def _moved_tokens(request: Any) -> int:
    """vLLM computes the last prompt token on the decode server in any case, for its logits."""
    return int(request.num_prompt_tokens) - 1


def _parent(request_id: str) -> str | None:
    """vLLM splits a request with n > 1 into samples named `INDEX_PARENT`, each with the same params."""
    return match[1] if (match := re.fullmatch(r"\d+_(.+)", request_id, re.DOTALL)) else None


def _is_later_prompt(request_id: str) -> bool:
    """vLLM splits a list of prompts into requests named `cmpl-ID-INDEX-RANDOM`."""
    return bool(re.fullmatch(r"(\d+_)?cmpl-.*-[1-9]\d*-[0-9a-f]{8}", request_id, re.DOTALL))


def _drop_expired(uses: OrderedDict[object, _Use], now: float) -> None:
    while uses and next(iter(uses.values())).ticket.expires_at <= now:
        uses.popitem(last=False)
