"""The tokens of one request, as the router looks them up."""

from functools import cached_property

from p2pkv.protocol.prefixes import PrefixHashes
from p2pkv.protocol.requests import Request


class RequestPrefix:
    """Owns the hashes of a request's prompt, and of its delivered tokens if it has only one sequence.

    It lasts through all of the request's attempts, and hashes nothing until a lookup asks for a name. Only
    the event loop calls it.
    """

    def __init__(self, request: Request) -> None:
        self.prompt_len = len(request.prompt)
        self.is_tainted = False  # its KV may have been damaged, so its attempts reuse nothing
        self.cache_salt = request.cache_salt
        self.tokens = request.prompt

    def set_delivered(self, delivered: list[int]) -> None:
        """The delivered tokens only ever grow."""
        self.tokens = self.tokens[: self.prompt_len] + delivered

    @property
    def hashes(self) -> PrefixHashes:
        hashes = self._hashes
        if hashes.num_tokens < len(self.tokens):
            hashes.extend(self.tokens[hashes.num_tokens :])
        return hashes

    @cached_property
    def _hashes(self) -> PrefixHashes:
        return PrefixHashes(self.cache_salt, self.tokens)
