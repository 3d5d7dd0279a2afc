"""A request, what comes out of it, and the handoff that lets another worker continue it."""

from typing import Annotated, Literal

from pydantic import Field

from p2pkv.protocol.codec import Count, Decoder, Ids, Message, Name

FinishReason = Literal["stop", "length"]
TokenId = Annotated[int, Field(ge=0, lt=1 << 31)]


class Sampling(Message):
    temperature: float = Field(default=0.0, ge=0)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=0, lt=1 << 31)  # 0 keeps every token
    seed: int = Field(default=0, ge=0, lt=1 << 64)


class Request(Message):
    id: Name  # minted by the proxy for one attempt at one prompt
    prompt: Ids
    max_tokens: int = Field(ge=1)
    sampling: Sampling = Sampling()
    ignore_eos: bool = False
    cache_salt: str = ""


class Handoff(Message):
    """All that is needed to continue a request. The KV beside it covers every token but the last."""

    request: Request
    output: list[TokenId] = Field(min_length=1)
    finish_reason: FinishReason | None = None
    cached_tokens: Count


class Output(Message):
    """New tokens of one choice. They reach the proxy from several workers, so each names its place."""

    request: Name
    choice: Count = 0
    position: Count
    tokens: list[TokenId]
    finish_reason: FinishReason | None = None
    cached_tokens: Count = 0


class Failure(Message):
    request: Name
    reason: str


decode_handoff = Decoder[Handoff](Handoff)
