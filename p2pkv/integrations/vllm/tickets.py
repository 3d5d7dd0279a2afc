"""A ticket names the blocks that a prefill server holds for one prompt. It travels through HTTP, signed."""

import base64
import hashlib
import hmac
from typing import Any

from msgspec import msgpack

from p2pkv.net.keys import derive
from p2pkv.protocol.codec import BadFrame, Count, Decoder, Message, Name, encode


class Refused(Exception):
    """A request's `kv_transfer_params` cannot be honoured."""


class Endpoint(Message):
    """One start of one server."""

    name: Name
    address: Name  # of its transfer engine
    claims: Name | None  # where it takes claims, if it sends
    started_at: float  # compared only between two starts at one address, and so on one clock


class Ticket(Message):
    holder: Endpoint
    number: Count  # counts the holder's tickets from 1, and is the transfer's key
    blocks: list[Count]
    prompt: bytes  # its digest
    traits: dict[str, str]  # what both servers must agree on
    expires_at: float


class Claim(Message):
    """Send the ticket's blocks to the receiver. With no receiver, free them."""

    ticket: Ticket
    receiver: Endpoint | None


_decode_ticket: Decoder[Ticket] = Decoder(Ticket)


class Signer:
    def __init__(self, cluster_key: str) -> None:
        keys = derive(cluster_key)
        assert keys
        self._key = hmac.digest(keys.secret, b"p2pkv vllm ticket", "sha256")

    def sign(self, ticket: Ticket) -> str:
        """As one string, which no router's JSON library will reorder or round."""
        body = base64.urlsafe_b64encode(encode(ticket)).decode()
        return f"{body}.{self._signature(body)}"

    def verify(self, text: object) -> Ticket:
        if not isinstance(text, str):
            raise Refused("kv_transfer_params has no ticket")
        body, _, signature = text.rpartition(".")
        if not (text.isascii() and hmac.compare_digest(signature, self._signature(body))):
            raise Refused("the ticket was altered, or signed with another cluster key")
        try:
            return _decode_ticket(base64.urlsafe_b64decode(body))
        except BadFrame as error:
            raise Refused(f"the ticket is from another version of p2pkv: {error}") from None

    def _signature(self, body: str) -> str:
        return hmac.digest(self._key, body.encode(), "sha256").hex()


def prompt_digest(request: Any) -> bytes:
    """Covers what vLLM's prefix cache keys on, since loaded blocks are cached under the loader's keys."""
    lora = request.lora_request
    texts = [request.cache_salt or "", *([lora.lora_name, lora.lora_path] if lora else [])]
    media = [
        (each.identifier, each.mm_position.offset, each.mm_position.length) for each in request.mm_features
    ]
    # `ascii`, because JSON can carry a lone surrogate and msgpack cannot.
    return hashlib.sha256(msgpack.encode([request.prompt_token_ids, ascii([texts, media])])).digest()
