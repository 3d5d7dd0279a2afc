"""Reads and writes `kv_transfer_params`. They travel through HTTP, so the ticket in them is signed."""

import base64
import hashlib
import hmac
from typing import Any

from msgspec import msgpack

from p2pkv.integrations.vllm.metadata import Ticket
from p2pkv.net.keys import derive
from p2pkv.protocol.codec import BadFrame, Decoder, encode

TICKET_KEY = "p2pkv_ticket"

_decode_ticket: Decoder[Ticket] = Decoder(Ticket)


class ParamsRefused(Exception):
    """A request's `kv_transfer_params` cannot be honoured."""


class TicketSigner:
    def __init__(self, cluster_key: str) -> None:
        keys = derive(cluster_key)
        assert keys
        self._key = hmac.digest(keys.secret, b"p2pkv vllm ticket", "sha256")

    def sign(self, ticket: Ticket) -> str:
        """The result is one string, so that no router's JSON library can reorder or round its fields."""
        body = base64.urlsafe_b64encode(encode(ticket)).decode()
        return f"{body}.{self._signature(body)}"

    def verify(self, signed_ticket: object) -> Ticket:
        if not isinstance(signed_ticket, str):
            raise ParamsRefused("kv_transfer_params has no ticket")
        body, _, signature = signed_ticket.rpartition(".")
        if not (signed_ticket.isascii() and hmac.compare_digest(signature, self._signature(body))):
            raise ParamsRefused("the ticket was altered, or signed with another cluster key")
        try:
            return _decode_ticket(base64.urlsafe_b64decode(body))
        except BadFrame as error:
            raise ParamsRefused(f"the ticket is from another version of p2pkv: {error}") from None

    def _signature(self, body: str) -> str:
        return hmac.digest(self._key, body.encode(), "sha256").hex()


def has_flag(request: Any, flag: str) -> bool:
    """The client chooses a request's `kv_transfer_params`, so they may be of any type."""
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get(flag))


def params_for_decode(signed_ticket: str) -> dict[str, Any]:
    """The `kv_transfer_params` of a prefill server's response, which the router passes on."""
    return {"do_remote_prefill": True, "do_remote_decode": False, TICKET_KEY: signed_ticket}


def prompt_digest(request: Any) -> bytes:
    """Hash all that vLLM's prefix cache keys on, because the decode server caches what it loads."""
    texts = [request.cache_salt or ""]
    if lora := request.lora_request:
        texts += [lora.lora_name, lora.lora_path]
    media = [
        (feature.identifier, feature.mm_position.offset, feature.mm_position.length)
        for feature in request.mm_features
    ]
    # `ascii` escapes a lone surrogate, which JSON can carry and msgpack cannot.
    return hashlib.sha256(msgpack.encode([request.prompt_token_ids, ascii([texts, media])])).digest()
