"""Encodes typed messages as msgpack frames of the form `[protocol version, message]`.

A message is validated when it is decoded. Constructing one validates nothing, and so is very cheap.
"""

from array import array
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeVar, dataclass_transform

from msgspec import DecodeError, Meta, Raw, Struct, field, msgpack

PROTOCOL_VERSION = 11
MAX_FRAME_BYTES = 64 << 20

Count = Annotated[int, Meta(ge=0, lt=1 << 62)]
Positive = Annotated[int, Meta(ge=1, lt=1 << 62)]
Name = Annotated[str, Meta(min_length=1, max_length=256)]

# An array("i"). It travels as its bytes, so that it costs a copy and not a loop over its items.
if TYPE_CHECKING:
    IntArray = array[int]
else:
    IntArray = array  # Python 3.11 cannot subscript it


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Message(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """The base of all messages, which are immutable.

    A type that shares a socket with other types has `tag=True`, which puts its class name in the frame.
    """


class BadFrame(Exception):
    """The peer sent bytes that are not a valid message."""


class WrongVersion(BadFrame):
    def __init__(self, version: int) -> None:
        super().__init__(f"protocol differs: {PROTOCOL_VERSION} here, {version} at the peer")


def _array_from_bytes(_: type, data: bytes) -> IntArray:
    values = array("i")
    values.frombytes(data)
    return values


_encode = msgpack.Encoder(enc_hook=array.tobytes).encode
# This leaves the message undecoded, so that a frame of another version is reported as that.
_split_frame = msgpack.Decoder(tuple[int, Raw]).decode


def encode(message: Message) -> bytes:
    return _encode((PROTOCOL_VERSION, message))


T = TypeVar("T")


class Decoder(Generic[T]):
    """Decodes the messages that one kind of socket may carry, and nothing else."""

    def __init__(self, message_types: Any) -> None:
        self._decode = msgpack.Decoder(message_types, dec_hook=_array_from_bytes).decode

    def __call__(self, frame: bytes) -> T:
        try:
            version, body = _split_frame(frame)
            if version != PROTOCOL_VERSION:
                raise WrongVersion(version)
            message: T = self._decode(body)
        except (DecodeError, UnicodeDecodeError, RecursionError) as error:
            # The error's own text can quote the frame, which may hold a prompt.
            raise BadFrame(f"malformed message ({type(error).__name__})") from error
        return message
