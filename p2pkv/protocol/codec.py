"""Typed messages as msgpack frames: `[protocol version, message]`."""

import struct
from typing import Annotated, Any, Generic, TypeVar

import msgpack
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    TypeAdapter,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

PROTOCOL_VERSION = 1
MAX_FRAME_BYTES = 64 << 20

Count = Annotated[int, Field(ge=0, lt=1 << 62)]
Name = Annotated[str, Field(min_length=1, max_length=256)]


def _unpack(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    if isinstance(value, bytes) and len(value) % 4 == 0:
        return list(struct.unpack(f"<{len(value) // 4}I", value))
    return validate(value)


# A prompt's ids travel as packed little-endian words, many times faster than as a list.
Ids = Annotated[
    list[Annotated[int, Field(ge=0, lt=1 << 32)]],
    WrapValidator(_unpack),
    PlainSerializer(lambda ids: struct.pack(f"<{len(ids)}I", *ids)),
    Field(min_length=1),
]


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")


class BadFrame(Exception):
    """The peer sent bytes that are no message of ours."""


class WrongVersion(BadFrame):
    def __init__(self, version: int) -> None:
        super().__init__(f"protocol differs: {PROTOCOL_VERSION} here, {version} at the peer")


def encode(message: Message) -> bytes:
    frame: bytes = msgpack.packb((PROTOCOL_VERSION, message.model_dump(exclude_none=True)), buf_size=4096)
    return frame


T = TypeVar("T")


class Decoder(Generic[T]):
    """Decodes the messages that one kind of socket may carry, and nothing else."""

    def __init__(self, messages: Any) -> None:
        self._adapter: TypeAdapter[T] = TypeAdapter(messages)

    def __call__(self, frame: bytes) -> T:
        try:
            match msgpack.unpackb(frame):
                case [int(version), body] if version == PROTOCOL_VERSION:
                    return self._adapter.validate_python(body)
                case [int(version), dict()]:
                    raise WrongVersion(version)
        except (ValueError, TypeError) as error:
            # The error's own text quotes the frame, which may hold a prompt.
            raise BadFrame(f"malformed message ({type(error).__name__})") from error
        raise BadFrame("not a p2pkv frame")
