"""A request, its outputs, and the handoff that lets another worker continue it."""

import hashlib
from itertools import pairwise
from typing import Annotated, Literal

from msgspec import Meta, field

from p2pkv.protocol.codec import Count, Decoder, Message, Name, Positive, encode
from p2pkv.protocol.logprobs import MAX_TOP_LOGPROBS, Record

MAX_SEQS_PER_REQUEST = 128  # samples or beams of one prompt
MAX_BRANCH_POINTS = 8
BAN = -100  # the bias that rules a token out

FinishReason = Literal["stop", "length"]
TokenId = Annotated[int, Meta(ge=0, lt=1 << 31)]
NumSeqs = Annotated[int, Meta(ge=1, le=MAX_SEQS_PER_REQUEST)]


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
    # The beam width for each output token. The last entry also holds for all later tokens.
    widths: Annotated[list[NumSeqs], Meta(min_length=1)]
    length_penalty: Annotated[float, Meta(ge=0, le=32)] = 1.0
    early_stopping: bool | Literal["never"] = False
    diversity_rate: Annotated[float, Meta(ge=-1e30, le=1e30)] = 0.0

    def __post_init__(self) -> None:
        if any(later < earlier for earlier, later in pairwise(self.widths)):
            raise ValueError("the widths narrow")


class Request(Message):
    """One prompt with its generation options, as workers see it."""

    id: Name  # chosen by the proxy, and new for each attempt at each prompt
    prompt: Annotated[list[TokenId], Meta(min_length=1)]
    max_tokens: Positive
    min_tokens: Count = 0
    n: NumSeqs = 1
    sampling: Sampling = Sampling()
    penalties: Penalties | None = None
    allowed_tokens: Annotated[list[TokenId], Meta(min_length=1)] | None = None  # all others are banned
    beams: Beams | None = None
    grammar: str | None = None  # in the form that llguidance compiles
    ignore_eos: bool = False
    stop_strings: list[Annotated[str, Meta(min_length=1)]] | None = None
    # The text of each special token that a stop string contains. Stop matching skips other special tokens.
    stop_special_texts: dict[TokenId, str] | None = None
    stop_tokens: list[TokenId] | None = None
    logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] | None = None  # the number of alternatives
    score_prompt: bool = False  # return log-probs for the prompt too
    prompt_only: bool = False  # the proxy drops the one token that is sampled, so that token needs no room
    cache_salt: str = ""
    # How many tokens later prompts are likely to share with this one. A worker keeps what resumes them.
    branch_points: Annotated[list[Count], Meta(max_length=MAX_BRANCH_POINTS)] | None = None
    priority: int = 0  # a lower number goes first

    @property
    def num_seqs(self) -> int:
        """The most sequences that it has at once."""
        return self.beams.widths[-1] if self.beams else self.n

    @property
    def biased_tokens(self) -> list[int]:
        return [bias.token for bias in self.penalties.biases] if self.penalties else []

    def digest(self) -> bytes:
        """A hash that is equal in all processes that decoded the same frame.

        Two equal requests that were constructed separately may encode differently, and so hash differently.
        """
        return hashlib.sha256(encode(self)).digest()


class ChoiceState(Message):
    """A sample or a beam. The receiver rebuilds its grammar, penalty and stop state from the tokens."""

    tokens: Annotated[list[TokenId], Meta(min_length=1)]
    delivered: Count = 0  # the proxy is known to have this many tokens, and `logprobs` begin after them
    logprobs: list[Record] | None = None
    score: float = 0.0
    cumulative_logprob: float = 0.0
    finish_reason: FinishReason | None = None


class Handoff(Message):
    """What a worker needs to continue a request, apart from the `Request`, which it gets from the proxy.

    The KV that is sent with it covers either the prompt, or every token but the last of each unfinished
    choice.
    """

    request_id: Name
    # The digest shows that both workers have the same request. Sending a long prompt would cost 1 ms.
    digest: bytes
    choices: list[ChoiceState]  # every sample, or the live beams
    cached_tokens: Count
    finished_beams: list[ChoiceState] | None = None  # best first
    prompt_logprobs: list[Record] | None = None
    was_fp8: bool = False  # whether some of the KV has been in fp8, on the sender or before


class BeamScores(Message):
    beam_score: float
    cumulative_logprob: float


class Output(Message):
    """New tokens of one choice. Outputs reach the proxy from several workers, so each has its position.

    A beam search has no tokens to report until it ends. Meanwhile, an output with no tokens tells the proxy
    which worker has the request.
    """

    request_id: Name
    position: Count
    tokens: list[TokenId]
    choice: Count = 0
    logprobs: list[Record] | None = None
    finish_reason: FinishReason | None = None
    stop: str | TokenId | None = None  # the stop string or stop token that ended it
    scores: BeamScores | None = None
    cached_tokens: Count = 0
    # These begin at the prompt's second token, and come with each worker's first output.
    prompt_logprobs: list[Record] | None = None
    last: bool = False  # whether this is the last output of the whole request


class Failure(Message):
    request_id: Name
    reason: str
    refused: bool = False  # the request itself is the cause, so another try would fail too
    unrelated: bool = False  # another request or a peer's cache is the cause, so a retry costs no attempt
    tainted: bool = False  # its KV may be damaged, so no worker should use that prefix again


class Migrated(Message):
    """A request has migrated to another worker. This follows all of its outputs from the old worker."""

    request_id: Name
    target_request_id: Name


decode_handoff = Decoder[Handoff](Handoff)
