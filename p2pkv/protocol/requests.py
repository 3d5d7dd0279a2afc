"""A request, what comes out of it, and the handoff that lets another worker continue it."""

import hashlib
from itertools import pairwise
from typing import Annotated, Literal

from msgspec import Meta, field

from p2pkv.protocol.codec import Count, Decoder, Message, Name, Positive, encode
from p2pkv.protocol.logprobs import MAX_TOP_LOGPROBS, Record

MAX_SEQS_PER_REQUEST = 128  # samples or beams of one prompt
BAN = -100  # the bias that rules a token out

FinishReason = Literal["stop", "length"]
TokenId = Annotated[int, Meta(ge=0, lt=1 << 31)]
Width = Annotated[int, Meta(ge=1, le=MAX_SEQS_PER_REQUEST)]


class Sampling(Message):
    temperature: Annotated[float, Meta(ge=0)] = 0.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=0, lt=1 << 31)] = 0  # 0 keeps every token
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: Annotated[int, Meta(ge=0)] = 0  # msgpack holds 64 bits


class Bias(Message):
    token: TokenId
    value: Annotated[float, Meta(ge=BAN, le=100)]


class Penalties(Message):
    biases: list[Bias] = field(default_factory=list)
    repetition: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    frequency: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    presence: Annotated[float, Meta(ge=-2, le=2)] = 0.0


class Beams(Message):
    widths: Annotated[list[Width], Meta(min_length=1)]  # at each step; the last one holds from then on
    length_penalty: Annotated[float, Meta(ge=0, le=32)] = 1.0
    early_stopping: bool | Literal["never"] = False
    diversity_rate: Annotated[float, Meta(ge=-1e30, le=1e30)] = 0.0

    def __post_init__(self) -> None:
        if any(later < earlier for earlier, later in pairwise(self.widths)):
            raise ValueError("the widths narrow")


class Request(Message):
    id: Name  # minted by the proxy for one attempt at one prompt
    prompt: Annotated[list[TokenId], Meta(min_length=1)]
    max_tokens: Positive
    min_tokens: Count = 0
    n: Width = 1
    sampling: Sampling = Sampling()
    penalties: Penalties | None = None
    beams: Beams | None = None
    grammar: str | None = None  # as llguidance takes it
    ignore_eos: bool = False
    stop_strings: list[Annotated[str, Meta(min_length=1)]] | None = None
    stop_special_texts: dict[TokenId, str] | None = None  # of the special tokens that a stop string names
    stop_tokens: list[TokenId] | None = None
    logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] | None = None  # how many alternatives
    score_prompt: bool = False  # log-probs for the prompt too
    prompt_only: bool = False  # the proxy drops the one token that is sampled, so that token needs no room
    cache_salt: str = ""

    @property
    def num_seqs(self) -> int:
        """The most sequences that it has at once."""
        return self.beams.widths[-1] if self.beams else self.n

    @property
    def biased_tokens(self) -> list[int]:
        return [bias.token for bias in self.penalties.biases] if self.penalties else []

    def digest(self) -> bytes:
        """Alike for all who decoded one request. Equal ones that were built apart may encode otherwise."""
        return hashlib.sha256(encode(self)).digest()


class ChoiceState(Message):
    """A sample or a beam. Its grammar, penalties and stop matching are rebuilt from the tokens."""

    tokens: Annotated[list[TokenId], Meta(min_length=1)]
    delivered: Count = 0  # the proxy is known to have this many, and `logprobs` begin after them
    logprobs: list[Record] | None = None
    score: float = 0.0
    cumulative_logprob: float = 0.0
    finish_reason: FinishReason | None = None


class Handoff(Message):
    """All that is needed to continue a request, besides the request itself, which the proxy gave both ends.

    The KV beside it covers the prompt, or every token but the last of each choice that goes on.
    """

    request: Name
    digest: bytes  # of the request: sending a long prompt again would delay the next token by a millisecond
    choices: list[ChoiceState]  # every sample, or the live beams
    cached_tokens: Count
    finished_beams: list[ChoiceState] | None = None  # best first
    prompt_logprobs: list[Record] | None = None


class BeamScores(Message):
    beam_score: float
    cumulative_logprob: float


class Output(Message):
    """New tokens of one choice. They reach the proxy from several workers, so each names its place.

    A beam search has no tokens to give until it ends. An empty output says who has it meanwhile.
    """

    request: Name
    position: Count
    tokens: list[TokenId]
    choice: Count = 0
    logprobs: list[Record] | None = None
    finish_reason: FinishReason | None = None
    stop: str | TokenId | None = None  # the stop string or stop token that ended it
    scores: BeamScores | None = None
    cached_tokens: Count = 0
    prompt_logprobs: list[Record] | None = None  # from the second token on; in each worker's first output
    last: bool = False  # of the whole request


class Failure(Message):
    request: Name
    reason: str
    refused: bool = False  # the request itself is the cause, so another try would fail too
    unrelated: bool = False  # another request is the cause, so trying again costs this one no attempt


class Migrated(Message):
    """A request has moved to another worker, and every output of ours came before this."""

    request: Name
    attempt: Name  # its name there


decode_handoff = Decoder[Handoff](Handoff)
