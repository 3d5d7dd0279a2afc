"""The fields that every generating route takes, and the workers' request that they come to."""

from functools import partial
from typing import Annotated

from pydantic import BeforeValidator, Field

from p2pkv.protocol.requests import Bias, Penalties, Request, Sampling
from p2pkv_proxy.api.validation import Body, RequestId, limit_entries
from p2pkv_proxy.core.errors import ApiError

MAX_BIASES = 1 << 14
MAX_ALLOWED_TOKENS = 1 << 17

StopString = Annotated[str, Field(max_length=1024)]
StopStrings = Annotated[list[StopString], Field(max_length=64)]
TokenId = Annotated[int, Field(ge=0, lt=1 << 31)]
Length = Annotated[int, Field(ge=0, lt=1 << 64)]
PositiveLength = Annotated[int, Field(ge=1, lt=1 << 64)]
Biases = Annotated[
    dict[str, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(partial(limit_entries, MAX_BIASES))
]


class SamplingBody(Body):
    min_tokens: int = Field(default=0, ge=0, lt=1 << 31)
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=1 << 31)
    min_p: float = Field(default=0.0, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(1 << 63), lt=1 << 64)
    logit_bias: Biases = Field(default={})
    allowed_token_ids: list[TokenId] | None = Field(
        default=None, min_length=1, max_length=MAX_ALLOWED_TOKENS, fail_fast=True
    )
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    ignore_eos: bool = False
    stop_token_ids: list[TokenId] = Field(default=[], max_length=256)
    cache_salt: str = Field(default="", max_length=1024)
    priority: int = Field(default=0, ge=-(1 << 63), lt=1 << 63)
    stream: bool = False
    request_id: RequestId | None = None


def read_sampling(body: SamplingBody, stop_strings: list[str], stop_field: str) -> Request:
    """The template of a request for one sample."""
    if "" in stop_strings:
        raise ApiError(400, f"{stop_field} holds an empty string", stop_field)
    sampling = Sampling(
        temperature=body.temperature if body.top_p else 0.0,  # a top_p of 0 keeps only the likeliest token
        top_p=body.top_p or 1.0,
        top_k=max(body.top_k, 0),
        min_p=body.min_p,
    )
    return Request(
        id="template",
        prompt=[0],
        max_tokens=1,
        min_tokens=body.min_tokens,
        sampling=sampling,
        penalties=_penalties(body),
        allowed_tokens=body.allowed_token_ids,
        ignore_eos=body.ignore_eos,
        stop_strings=stop_strings or None,
        stop_tokens=body.stop_token_ids or None,
        cache_salt=body.cache_salt,
        priority=body.priority,
    )


def _penalties(body: SamplingBody) -> Penalties | None:
    for key in body.logit_bias:
        if not (key.isascii() and key.isdigit() and len(key) < 10):
            raise ApiError(400, f"logit_bias: {key[:64]!r} is not a token id", "logit_bias")
    penalties = Penalties(
        biases=[Bias(token=int(key), value=value) for key, value in body.logit_bias.items()],
        repetition=body.repetition_penalty,
        frequency=body.frequency_penalty,
        presence=body.presence_penalty,
    )
    has_effect = penalties.biases or penalties.repetition != 1 or penalties.frequency or penalties.presence
    return penalties if has_effect else None
