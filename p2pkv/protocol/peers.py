"""Messages between transfer engines. They describe data; the bytes themselves take a link."""

from typing import Annotated, Literal

from pydantic import Field

from p2pkv.protocol.codec import Count, Decoder, Message, Name

Transport = Literal["cuda-ipc", "nccl", "tcp"]
TransportChoice = Literal["auto", "nccl", "cuda-ipc", "tcp"]
Int32 = Annotated[int, Field(ge=-(1 << 31), lt=1 << 31)]


class Card(Message):
    """What an engine tells its peers about itself, so that each pair can choose a transport."""

    machine: Name
    gpu: Name | None = None  # the UUID, which is the same in every process and container
    cupy: bool = False
    transport: TransportChoice = "auto"
    verify: bool = False
    data_port: int = Field(default=0, ge=0, lt=1 << 16)


class Segment(Message):
    """Tokens `start` to `stop` of one sequence, in every layer. Block sizes never reach the wire."""

    layers: int = Field(ge=1, le=4096)
    row_bytes: int = Field(ge=1)  # one token in one layer
    start: Count
    stop: Count


class Region(Message):
    """A rectangle of layers and tokens within a transfer's segment."""

    segment: Count
    first_layer: Count
    layers: int = Field(ge=1)
    start: Count
    tokens: int = Field(ge=1)


class Export(Message):
    """A tensor of 32-bit words that another process on this machine can map."""

    handle: bytes = Field(min_length=64, max_length=64)
    offset: Count
    shape: list[Count]


class Ping(Message):
    kind: Literal["ping"] = "ping"
    card: Card


class Open(Message):
    """The sender proposes a link. The other fields are what its transport needs."""

    kind: Literal["open"] = "open"
    link: Name
    transport: Transport
    nccl_id: bytes | None = None
    nccl_settings: dict[Name, str] | None = None
    pools: list[Export] | None = None
    lease: Export | None = None


class Opened(Message):
    kind: Literal["opened"] = "opened"
    link: Name


class Close(Message):
    kind: Literal["close"] = "close"
    link: Name
    reason: str


class Offer(Message):
    """The sender holds memory for these segments."""

    kind: Literal["offer"] = "offer"
    key: Name
    segments: list[Segment]
    label: bytes = b""


class Accept(Message):
    """The receiver has room for these segments, or with none, takes its room back.

    Each accept starts a new round. The sender starts over, and pieces of earlier rounds are dropped.
    """

    kind: Literal["accept"] = "accept"
    key: Name
    round: Count
    segments: list[Segment] | None = None


class Piece(Message):
    """Announces the link's next message. Number 0 is the probe that opens it."""

    kind: Literal["piece"] = "piece"
    link: Name
    number: Count
    key: Name
    round: Count
    region: Region
    row_bytes: int = Field(ge=1)
    checksum: int | None = None
    pool: Export | None = None  # with `blocks`: where a cuda-ipc receiver reads
    blocks: list[Int32] | None = None

    @property
    def nbytes(self) -> int:
        return self.region.layers * self.region.tokens * self.row_bytes


class Landed(Message):
    """The receiver is through with the link's oldest piece."""

    kind: Literal["landed"] = "landed"
    link: Name


class Seal(Message):
    """The sender has written everything. The note is delivered with the data, never without it."""

    kind: Literal["seal"] = "seal"
    key: Name
    note: bytes


class Abandon(Message):
    """The sender ends a transfer."""

    kind: Literal["abandon"] = "abandon"
    key: Name
    reason: str


class Receipt(Message):
    """The receiver ends a transfer: complete, or with an error."""

    kind: Literal["receipt"] = "receipt"
    key: Name
    error: str | None = None


PeerMessage = Ping | Open | Opened | Close | Offer | Accept | Piece | Landed | Seal | Abandon | Receipt


class Envelope(Message):
    sender: Name
    incarnation: Name  # new at each start: a peer is a process, not an address
    to: Name | None = None  # the incarnation that it is meant for, once one is known
    messages: list[Annotated[PeerMessage, Field(discriminator="kind")]]


decode_envelope = Decoder[Envelope](Envelope)
