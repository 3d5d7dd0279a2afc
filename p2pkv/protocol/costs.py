"""How long a worker's step takes. The scheduler, the router, the balancer and the planner all ask this."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from typing import Annotated, NamedTuple

from msgspec import Meta

from p2pkv.protocol.codec import Message

Seconds = Annotated[float, Meta(ge=0, le=1e6)]

# A stream's steps aim at this share of the TPOT target on average. The rest is for the handoff.
STEP_SHARE_OF_TARGET = 0.97
# One step aims at this share of the target for the gaps. The rest is for the model's errors.
GAP_SHARE_OF_TARGET = 0.9
MAX_GAP_IN_TPOTS = 8  # if there is no target for the gaps
# If the streams alone are too slow, prompts may still make a step this much longer, so that none starves.
MIN_SLOWDOWN = 1.1
MIN_PROMPT_TOKENS = 16
# The gap after a handoff can span the step that is running, the one that is launched, and the stream's own.
STEPS_IN_A_HANDOFF = 3


def longest_step_s(tpot_s: float, itl_s: float) -> float:
    """For a step with streams that have these targets. One that is not stated is infinite."""
    return GAP_SHARE_OF_TARGET * itl_s if math.isfinite(itl_s) else MAX_GAP_IN_TPOTS * tpot_s


def attention_pairs(start: float, stop: float) -> float:
    """The pairs of a query and a key that it takes to compute a sequence's tokens from `start` to `stop`."""
    return (stop * stop - start * start) / 2


class StepShape(NamedTuple):
    """What a step's time depends on. It may be the mean of several steps."""

    num_tokens: float = 0
    num_chunks: float = 0
    num_context_tokens: float = 0  # whose KV is read
    num_attention_pairs: float = 0  # in the chunks of prompts

    @staticmethod
    def of_chunks(chunks: Iterable[tuple[int, int]]) -> "StepShape":
        """Each chunk is given by its start and its stop."""
        num_tokens = 0
        num_chunks = 0
        num_context_tokens = 0
        num_pairs = 0.0
        for start, stop in chunks:
            num_tokens += stop - start
            num_chunks += 1
            num_context_tokens += start
            if stop - start > 1:
                num_pairs += attention_pairs(start, stop)
        return StepShape(num_tokens, num_chunks, num_context_tokens, num_pairs)

    @staticmethod
    def of_streams(num_streams: float, num_context_tokens: float) -> "StepShape":
        return StepShape(num_streams, num_streams, num_context_tokens)

    def with_chunk(self, start: float, num_tokens: float) -> "StepShape":
        return StepShape(
            self.num_tokens + num_tokens,
            self.num_chunks + 1,
            self.num_context_tokens + start,
            self.num_attention_pairs + attention_pairs(start, start + num_tokens),
        )

    def with_prompts(self, depth: float, num_tokens: float) -> "StepShape":
        """Adds a typical chunk of several prompts, whose tokens attend to `depth` keys on average."""
        return StepShape(
            self.num_tokens + num_tokens,
            self.num_chunks + 1,
            self.num_context_tokens + depth,
            self.num_attention_pairs + num_tokens * depth,
        )


class CostModel(Message):
    """A step takes the time of its matrix products, plus a time for each of its other counts.

    The products' time is a curve and not a line. A small step only reads the weights, and with experts it
    reads more of them as it grows.
    """

    products_s: Annotated[tuple[Seconds, ...], Meta(min_length=2, max_length=64)]  # for 1, 2, 4, ... tokens
    per_chunk_s: Seconds
    per_context_token_s: Seconds
    per_attention_pair_s: Seconds

    def step_s(self, shape: StepShape) -> float:
        num_tokens, num_chunks, num_context_tokens, num_attention_pairs = shape
        index = min(int(num_tokens / 2).bit_length(), len(self.products_s) - 2)
        lower_s = self.products_s[index]
        upper_s = self.products_s[index + 1]
        return (
            lower_s
            + (upper_s - lower_s) * max(0, num_tokens / (1 << index) - 1)
            + self.per_chunk_s * num_chunks
            + self.per_context_token_s * num_context_tokens
            + self.per_attention_pair_s * num_attention_pairs
        )

    def prompts_s(self, streams: StepShape, depth: float, num_tokens: float, chunk_tokens: int) -> float:
        """The time of the steps that compute these prompt tokens, in chunks of at most `chunk_tokens`."""
        num_steps = math.ceil(num_tokens / chunk_tokens)
        return num_steps * self.step_s(streams.with_prompts(depth, num_tokens / num_steps))

    def max_chunk_tokens(
        self,
        streams: StepShape,
        start: float,
        limit_s: float,
        at_most: int,
        other_chunks: Iterable[tuple[int, int]] = (),
    ) -> int:
        """The longest chunk of a prompt, from its token `start`, that fits a step with these streams.

        Each of the step's other chunks is a start and a length. Together they always get a few tokens.
        """
        limit_s = max(limit_s, MIN_SLOWDOWN * self.step_s(streams))
        others = streams
        at_least = MIN_PROMPT_TOKENS
        for other_start, length in other_chunks:
            others = others.with_chunk(other_start, length)
            at_least -= length
        num_in_time = bisect_right(
            range(1, at_most + 1), limit_s, key=lambda length: self.step_s(others.with_chunk(start, length))
        )
        return min(at_most, max(at_least, num_in_time))
