"""Typed messages as msgpack frames: `[protocol version, message]`.

A message is checked when it is decoded. Making one checks nothing, and so costs next to nothing.
"""

from typing import Annotated, Any, Generic, TypeVar, dataclass_transform

from msgspec import DecodeError, Meta, Raw, Struct, field, msgpack

PROTOCOL_VERSION = 5
MAX_FRAME_BYTES = 64 << 20

Count = Annotated[int, Meta(ge=0, lt=1 << 62)]
Positive = Annotated[int, Meta(ge=1, lt=1 << 62)]
Name = Annotated[str, Meta(min_length=1, max_length=256)]


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Message(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """One that shares a socket with others has `tag=True`, which puts its name on the wire."""


class BadFrame(Exception):
    """The peer sent bytes that are no message of ours."""


class WrongVersion(BadFrame):
    def __init__(self, version: int) -> None:
        super().__init__(f"protocol differs: {PROTOCOL_VERSION} here, {version} at the peer")


_encode, _open = msgpack.Encoder().encode, msgpack.Decoder(tuple[int, Raw]).decode


def encode(message: Message) -> bytes:
    return _encode((PROTOCOL_VERSION, message))


T = TypeVar("T")


class Decoder(Generic[T]):
    """Decodes the messages that one kind of socket may carry, and nothing else."""

    def __init__(self, messages: Any) -> None:
        self._decode = msgpack.Decoder(messages).decode

    def __call__(self, frame: bytes) -> T:
        try:
            version, body = _open(frame)
            if version != PROTOCOL_VERSION:
                raise WrongVersion(version)
            message: T = self._decode(body)
        except (DecodeError, UnicodeDecodeError, RecursionError) as error:
            # The error's own text can quote the frame, which may hold a prompt.
            raise BadFrame(f"malformed message ({type(error).__name__})") from error
        return message
