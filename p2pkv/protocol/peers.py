"""Messages between transfer engines. They describe data; the bytes themselves take a link."""

from typing import Annotated, Literal

from msgspec import Meta

from p2pkv.protocol.codec import Count, Decoder, Message, Name, Positive

MAX_LAYERS = 4096

Transport = Literal["cuda-ipc", "nccl", "tcp"]
TransportChoice = Literal["auto", "nccl", "cuda-ipc", "tcp"]


class Card(Message):
    """What an engine tells its peers about itself, so that each pair can choose a transport."""

    machine: Name
    gpu: Name | None = None  # the UUID, which is the same in every process and container
    cupy: bool = False
    transport: TransportChoice = "auto"
    verify: bool = False
    data_port: Annotated[int, Meta(ge=0, lt=1 << 16)] = 0
    shortcut: Name | None = None  # a Unix socket that takes envelopes too


class Segment(Message):
    """Tokens `start` to `stop` of one sequence, in every layer. Block sizes never reach the wire."""

    layers: Annotated[int, Meta(ge=1, le=MAX_LAYERS)]
    row_bytes: Positive  # one token in one layer
    start: Count
    stop: Count


class Region(Message):
    """A rectangle of layers and tokens within a transfer's segment."""

    segment: Count
    first_layer: Count
    layers: Positive
    start: Count
    tokens: Positive


class Export(Message):
    """A tensor of 32-bit words that another process on this machine can map."""

    handle: Annotated[bytes, Meta(min_length=64, max_length=64)]
    offset: Count
    shape: list[Count]


class Ping(Message, tag=True):
    card: Card


class Reset(Message, tag=True):
    """Some of your messages never came, so we cannot tell which transfers they were about. End them all."""


class Open(Message, tag=True):
    """The sender proposes a link. The other fields are what its transport needs."""

    link: Name
    transport: Transport
    nccl_version: Name | None = None
    nccl_settings: dict[Name, str] | None = None
    pools: list[Export] | None = None
    lease: Export | None = None


class Opened(Message, tag=True):
    """The receiver agrees to the link."""

    link: Name
    nccl_id: bytes | None = None


class Close(Message, tag=True):
    link: Name
    reason: str


class Offer(Message, tag=True):
    """The sender holds memory for these segments."""

    key: Name
    segments: list[Segment]
    label: bytes = b""


class Accept(Message, tag=True):
    """The receiver has room for these segments, or with none, takes its room back.

    Each accept starts a new round. The sender starts over, and pieces of earlier rounds are dropped.
    """

    key: Name
    round: Count
    segments: list[Segment] | None = None


class Piece(Message, tag=True):
    """Announces the link's next message. Number 0 is the probe that opens it."""

    link: Name
    number: Count
    key: Name
    round: Count
    region: Region
    row_bytes: Positive
    checksum: int | None = None
    pool: Export | None = None  # with `blocks`: where a cuda-ipc receiver reads
    blocks: bytes | None = None  # 32-bit ids

    @property
    def nbytes(self) -> int:
        return self.region.layers * self.region.tokens * self.row_bytes


class Landed(Message, tag=True):
    """The receiver is through with the link's oldest piece."""

    link: Name


class Seal(Message, tag=True):
    """The sender has written everything. The note is delivered with the data, never without it."""

    key: Name
    note: bytes


class Abandon(Message, tag=True):
    """The sender ends a transfer."""

    key: Name
    reason: str


class Receipt(Message, tag=True):
    """The receiver ends a transfer: complete, or with an error."""

    key: Name
    error: str | None = None


PeerMessage = (
    Ping | Reset | Open | Opened | Close | Offer | Accept | Piece | Landed | Seal | Abandon | Receipt
)


class Envelope(Message):
    sender: Name
    incarnation: Name  # new whenever the sender adds us: a peer is a process, not an address
    number: Count  # of earlier messages to that incarnation but pings; a gap shows that some were lost
    messages: list[PeerMessage]
    to: Name | None = None  # the incarnation that it is meant for, once one is known
    posted: Count = 0  # envelopes sent by ZMQ so far, this one included if it is one


decode_envelope = Decoder[Envelope](Envelope)
