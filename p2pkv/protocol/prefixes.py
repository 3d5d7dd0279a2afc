"""The fleet's names for prefixes, and the messages through which workers share them."""

import hashlib
import struct
from typing import Annotated, Literal

from msgspec import Meta

from p2pkv.protocol.codec import Count, Decoder, Message, Name, Positive

HASH_BYTES = 16
# The chain of hashes has a link at each multiple of this many tokens, whatever a worker's block size is.
CHAIN_TOKENS = 256

PrefixHash = Annotated[bytes, Meta(min_length=HASH_BYTES, max_length=HASH_BYTES)]
Tier = Literal["device", "host"]
MAX_PULL_TIMEOUT_S = 3600
Seconds = Annotated[float, Meta(gt=0, le=MAX_PULL_TIMEOUT_S)]


class PrefixHashes:
    """Names the prefixes of one sequence of tokens. One thread at a time may call it.

    KV depends on every token before it, so a block is named after the whole prefix that ends with it. The
    name depends only on the salt and those tokens. It is the same in every process, for every block size.
    """

    def __init__(self, cache_salt: str, token_ids: list[int]) -> None:
        self._tokens = token_ids[:]
        self._packed = bytearray()  # the tokens as int32, only as far as names have been asked for
        self._hashes = {0: hashlib.blake2s(cache_salt.encode(), digest_size=HASH_BYTES).digest()}
        self._chain_stop = 0  # the links up to here are in `_hashes`

    @property
    def num_tokens(self) -> int:
        return len(self._tokens)

    def extend(self, token_ids: list[int]) -> None:
        self._tokens.extend(token_ids)

    def at(self, num_tokens: int) -> bytes:
        """The name of the first `num_tokens` tokens. Each name is computed once, when it is first needed."""
        if known := self._hashes.get(num_tokens):
            return known
        assert 0 < num_tokens <= len(self._tokens)
        while self._chain_stop + CHAIN_TOKENS < num_tokens:
            self._chain_stop += CHAIN_TOKENS
            self._compute(self._chain_stop)
        return self._compute(num_tokens)

    def of_blocks(self, block_size: int, first_block: int = 0, num_tokens: int | None = None) -> list[bytes]:
        """The names of the full blocks within the first `num_tokens` tokens, or within all of them."""
        stop = len(self._tokens) if num_tokens is None else num_tokens
        ends = range((first_block + 1) * block_size, stop + 1, block_size)
        # The step loop asks again for thousands of known names, so those are found without a call.
        return [self._hashes.get(end) or self.at(end) for end in ends]

    def _compute(self, stop: int) -> bytes:
        start = (stop - 1) // CHAIN_TOKENS * CHAIN_TOKENS
        if len(self._packed) < 4 * stop:
            unpacked = self._tokens[len(self._packed) // 4 : start + CHAIN_TOKENS]
            self._packed += struct.pack(f"{len(unpacked)}i", *unpacked)
        digest = hashlib.sha256(self._hashes[start] + self._packed[4 * start : 4 * stop]).digest()
        self._hashes[stop] = digest[:HASH_BYTES]
        return self._hashes[stop]


# From a worker to its proxies.


class CacheUpdate(Message):
    """What has entered and left one tier of one cache group. No hash is in both lists.

    A recurrent group's blocks are snapshots, each named after the prefix that it has taken in.
    """

    group: Count
    tier: Tier
    stored: list[PrefixHash]
    evicted: list[PrefixHash]
    starts_over: bool = False  # whether to forget all that was reported of this tier before


# From a proxy to a worker.


class PrefixSource(Message):
    """A peer that, as far as the proxy knows, holds more of a request's prefix than this worker does."""

    worker: Name
    block_size: Positive
    num_tokens: Positive  # where its prefix ends
    timeout_s: Seconds  # after this long, the worker computes the prefix instead
    # Whether another host tier is about to keep the prefix. The source's tier then evicts its copy first.
    gives_up_host_copy: bool = False


class Reuse(Message):
    """What the router tells one worker about a request's prefix. The worker checks every hint for itself."""

    enabled: bool = True  # False in the retry of an attempt whose KV may have been damaged
    source: PrefixSource | None = None
    num_expected_tokens: Count = 0  # of the prompt, that will probably not have to be computed
    # Of a request's two workers, only one keeps the prompt in its host tier. An answer is always kept.
    offloads_prompt: bool = True
    # The fleet's largest block size. What is kept of an answer is aligned to it, so any worker can use that.
    fleet_block_size: Count = 0


# Between two workers.


class PullRequest(Message):
    """Asks a peer for as much of a prefix as it has. The peer answers with a transfer, which may be empty."""

    transfer_id: Name
    starts: list[Count]  # for each cache group, the token from which the puller lacks it
    first_block: Count  # the index of the first of `hashes`, which are for the source's block size
    hashes: list[PrefixHash]
    block_size: Positive  # the puller's; the prefix must end at a multiple of it
    timeout_s: Seconds
    gives_up_host_copy: bool = False


class TokenRun(Message):
    """Some consecutive tokens of one cache group, which the source holds in one tier."""

    group: Count
    start: Count
    stop: Count


class PullAnswer(Message):
    """The label of a pull's transfer. A miss has no runs."""

    stop: Count
    runs: list[TokenRun]

    def fits(self, request: PullRequest, starts: list[int], max_stop: int) -> bool:
        """Whether the runs cover exactly each group's tokens from its start to `stop`."""
        stops = list(starts)
        for run in self.runs:
            if run.group >= len(stops) or not stops[run.group] == run.start < run.stop:
                return False
            stops[run.group] = run.stop
        is_whole = stops == [max(start, self.stop) for start in starts]
        return is_whole and self.stop <= max_stop and not self.stop % request.block_size


decode_pull_request = Decoder[PullRequest](PullRequest)
decode_pull_answer = Decoder[PullAnswer](PullAnswer)
