"""The names of blocks in the prefix cache."""

import hashlib
from array import array
from collections.abc import Callable


class BlockHashes:
    """The chained hashes of one request's full blocks.

    A block's KV depends on every token up to its end, so its hash includes the hash of the block before
    it. Hashes are computed on demand, and a lookup that misses early needs only a few.
    """

    def __init__(self, cache_salt: str, block_size: int) -> None:
        self._root = hashlib.blake2s(cache_salt.encode()).digest()
        self._block_size = block_size
        self._hashes: list[bytes] = []

    def get(self, index: int, token_ids: Callable[[int, int], list[int]]) -> bytes:
        """`token_ids(start, stop)` gives the request's tokens."""
        while len(self._hashes) <= index:
            parent = self._hashes[-1] if self._hashes else self._root
            start = len(self._hashes) * self._block_size
            tokens = array("i", token_ids(start, start + self._block_size))
            self._hashes.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return self._hashes[index]
