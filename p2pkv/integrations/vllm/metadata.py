"""The data that passes between the connector's parts.

A `Ticket` goes from the prefill server to the decode server, through the router. A `Claim` brings it back
over a socket. `ConnectorMetadata` goes from one server's scheduler side to its worker side.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from p2pkv.protocol.codec import Count, Message, Name


class ServerInfo(Message):
    """How to reach one vLLM server. A server that restarts gets a new name."""

    name: Name  # of its transfer engine
    address: Name  # of its transfer engine
    claim_address: Name | None  # None if the server never sends
    started_at: float  # compared only between servers at one address, which therefore share a clock


class Ticket(Message):
    """Names the blocks that a prefill server keeps pinned for one prompt."""

    sender: ServerInfo
    number: Count  # counts the sender's tickets from 1, and is the key of the transfer
    block_ids: list[Count]
    prompt_digest: bytes
    compatibility: dict[str, str]  # the properties that must be equal on both servers
    expires_at: float


class Claim(Message):
    """Has the prefill server send a ticket's blocks to the receiver. With no receiver, it frees them."""

    ticket: Ticket
    receiver: ServerInfo | None


class RecvMetadata(NamedTuple):
    ticket: Ticket
    local_block_ids: list[int]  # one for each of the ticket's blocks
    num_cached_blocks: int  # the first blocks, which this server has already


@dataclass
class ConnectorMetadata:
    """What the worker side must start in one step."""

    reqs_to_send: dict[str, int] = field(default_factory=dict)  # request id to ticket number, in order
    reqs_to_recv: dict[str, RecvMetadata] = field(default_factory=dict)
    reqs_to_refuse: list[str] = field(default_factory=list)
    tickets_to_release: list[Ticket] = field(default_factory=list)
