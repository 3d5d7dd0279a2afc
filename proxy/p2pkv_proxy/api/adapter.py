"""What an HTTP API must supply, so that the proxy can serve it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from p2pkv_proxy.api.sampling import SamplingBody
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.generation.events import ChoiceUpdate, Usage
from p2pkv_proxy.generation.request import GenerationRequest, Json

B = TypeVar("B", bound=SamplingBody)
DescribeToken = Callable[[int], tuple[str, bytes]]  # gives a token's name and its token bytes


@dataclass(frozen=True, kw_only=True)
class ReplyContext:
    reply_id: str  # without the API's prefix
    model: str
    describe: DescribeToken


class Reply(ABC):
    """Builds the JSON objects that answer one HTTP request. One thread at a time may call it.

    In a stream, an object that has a `type` is sent as an event of that name.
    """

    last_stream_data: ClassVar[bytes | None] = None

    @abstractmethod
    def whole(self, choices: list[ChoiceUpdate], usage: Usage) -> Json:
        """The reply without a stream. Each update is all of its choice."""

    @abstractmethod
    def events(self, update: ChoiceUpdate, usage: Usage) -> list[Json]: ...

    @abstractmethod
    def final_events(self, usage: Usage) -> list[Json]: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> list[Json]: ...


@dataclass(frozen=True)
class Adapter(Generic[B]):
    body_type: type[B]
    read_request: Callable[[B], GenerationRequest]  # it raises a 400 for fields that contradict each other
    start_reply: Callable[[B, ReplyContext], Reply]
    default_max_tokens: int | None = None  # None for the rest of the context
