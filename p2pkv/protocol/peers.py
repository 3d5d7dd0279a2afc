"""The control messages between transfer engines. They describe data, and a link carries the data itself.

Two types describe a range of KV. A `Segment` is all that one span of a transfer holds, and a `Region` is
the part of a segment that one piece carries. Neither names a block, so block sizes need not agree.
"""

from typing import Annotated, Literal

from msgspec import Meta

from p2pkv.protocol.codec import Count, Decoder, Message, Name, Positive

MAX_LAYERS = 4096

Transport = Literal["cuda-ipc", "nccl", "tcp"]
TransportChoice = Literal["auto", "nccl", "cuda-ipc", "tcp"]


class PeerInfo(Message):
    """What an engine tells its peers about itself, so that each pair can choose a transport."""

    machine: Name
    gpu: Name | None = None  # the GPU's UUID, which is the same in every process and container
    cupy: bool = False  # whether CuPy is installed
    transport: TransportChoice = "auto"
    verify: bool = False
    data_port: Annotated[int, Meta(ge=0, lt=1 << 16)] = 0
    unix_socket: Name | None = None  # it takes envelopes too, as ZMQ does


class Segment(Message):
    """The tokens from `start` to `stop` of one sequence, in every layer: a span without its memory."""

    layers: Annotated[int, Meta(ge=1, le=MAX_LAYERS)]
    row_bytes: Positive  # of one token in one layer
    start: Count
    stop: Count


class Region(Message):
    """Some consecutive layers of some consecutive tokens of a segment."""

    segment: Count  # its index in the transfer
    first_layer: Count
    layers: Positive
    start: Count
    tokens: Positive


class IpcTensor(Message):
    """A GPU tensor of 32-bit words that another process on this machine can map."""

    handle: Annotated[bytes, Meta(min_length=64, max_length=64)]  # of the whole allocation
    offset: Count  # in bytes, within that allocation
    shape: list[Count]


# About the peer as a whole.


class Ping(Message, tag=True):
    info: PeerInfo


class Reset(Message, tag=True):
    """Some messages were lost, and nobody can tell which transfers they were about. All of them must end."""


class Notice(Message, tag=True):
    """A message from one engine's caller to the other's. It needs no link, and nothing answers it."""

    payload: bytes


# About a link.


class Open(Message, tag=True):
    """The sender proposes a link. The optional fields are what its transport needs."""

    link: Name
    transport: Transport
    nccl_version: Name | None = None
    nccl_settings: dict[Name, str] | None = None
    pools: list[IpcTensor] | None = None
    lease: IpcTensor | None = None


class Opened(Message, tag=True):
    """The receiver agrees to the link."""

    link: Name
    nccl_id: bytes | None = None


class Close(Message, tag=True):
    """Either end gives the link up."""

    link: Name
    reason: str
    is_idle: bool = False  # the sender has no more use for it, which is no failure


class Piece(Message, tag=True):
    """The sender announces the next data on the link. Piece 0 is the probe that tests a new link."""

    link: Name
    number: Count
    key: Name
    round: Count
    region: Region
    row_bytes: Positive
    checksum: int | None = None
    # Over CUDA IPC, the receiver reads these blocks of the sender's pool. Without blocks, `pool` is a
    # staging buffer that holds the piece.
    pool: IpcTensor | None = None
    blocks: bytes | None = None  # 32-bit ids

    @property
    def nbytes(self) -> int:
        return self.region.layers * self.region.tokens * self.row_bytes


class Landed(Message, tag=True):
    """The receiver has stored or dropped the oldest piece that was in flight on the link."""

    link: Name


class Waiting(Message, tag=True):
    """The receiver's other links hold its staging memory. The delay is no fault of this link's."""

    link: Name


# About a transfer.


class Offer(Message, tag=True):
    """The sender holds memory for these segments."""

    key: Name
    segments: list[Segment]
    label: bytes = b""


class Accept(Message, tag=True):
    """The receiver has memory for these segments. Without segments, it takes its memory back.

    Each accept starts a new round. The sender starts over, and pieces of earlier rounds are dropped.
    """

    key: Name
    round: Count
    segments: list[Segment] | None = None


class Seal(Message, tag=True):
    """The sender has written everything. The receiver's caller gets the note once all the data has come."""

    key: Name
    note: bytes


class Abandon(Message, tag=True):
    """The sender ends a transfer with an error."""

    key: Name
    reason: str


class Receipt(Message, tag=True):
    """The receiver ends a transfer. Without an error, the transfer is complete."""

    key: Name
    error: str | None = None


PeerMessage = (
    Ping
    | Reset
    | Notice
    | Open
    | Opened
    | Close
    | Piece
    | Landed
    | Waiting
    | Offer
    | Accept
    | Seal
    | Abandon
    | Receipt
)


class Envelope(Message):
    """One frame of messages.

    An incarnation is a random name that an engine takes each time that it adds a peer. It tells a
    restarted process from the one that had the same name and address before.
    """

    sender: Name
    incarnation: Name
    number: Count  # of the earlier messages to the incarnation `to`, without pings; a gap shows a loss
    messages: list[PeerMessage]
    to: Name | None = None  # the receiver's incarnation, once the sender knows it
    num_zmq_frames: Count = 0  # sent so far, with this frame if it takes ZMQ


decode_envelope = Decoder[Envelope](Envelope)
