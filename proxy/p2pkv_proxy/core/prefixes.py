"""An estimate of a worker's prefix cache, made from the prompts that this proxy has sent it."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence

from p2pkv.protocol.requests import Request

TOKENS_PER_HASH = 64


def hash_prefixes(request: Request) -> list[int]:
    """The hashes of the prompt's first 64 tokens, its first 128, and so on.

    Python's own hash is enough, because a collision can only cause a cache miss.
    """
    hashes = []
    prefix_hash = hash(request.cache_salt)
    for stop in range(TOKENS_PER_HASH, len(request.prompt) + 1, TOKENS_PER_HASH):
        prefix_hash = hash((prefix_hash, *request.prompt[stop - TOKENS_PER_HASH : stop]))
        hashes.append(prefix_hash)
    return hashes


class PrefixCacheEstimate:
    """Owns the hashes of the prefixes that one worker was sent most recently. Only the event loop calls it.

    As on the worker, a prefix is evicted after the longer prefixes that continue it. So the hashes of a
    prompt are present up to some point, and absent from there on.
    """

    def __init__(self, num_tokens: int) -> None:
        self._max_hashes = num_tokens // TOKENS_PER_HASH
        self._hashes = OrderedDict[int, None]()  # in eviction order

    def num_cached_tokens(self, prefix_hashes: Sequence[int]) -> int:
        if not prefix_hashes or prefix_hashes[0] not in self._hashes:
            return 0
        first_absent = bisect_left(prefix_hashes, True, lo=1, key=self._is_absent)
        return first_absent * TOKENS_PER_HASH

    def add(self, prefix_hashes: Sequence[int]) -> None:
        for prefix_hash in reversed(prefix_hashes):
            self._hashes[prefix_hash] = None
            self._hashes.move_to_end(prefix_hash)
        while len(self._hashes) > self._max_hashes:
            self._hashes.popitem(last=False)

    def _is_absent(self, prefix_hash: int) -> bool:
        return prefix_hash not in self._hashes
