"""The router's choice for one attempt at a request."""

from typing import NamedTuple

from p2pkv.protocol.requests import Request
from p2pkv_proxy.core.lookup import Hit
from p2pkv_proxy.core.prefixes import RequestPrefix
from p2pkv_proxy.core.worker import Worker


class Pair(NamedTuple):
    """Where a request's prompt is computed, and where it is decoded. One worker may do both."""

    prefill: Worker
    decode: Worker


class Placement(NamedTuple):
    """A pair, and all that `Router.record` needs to know about how it was chosen."""

    prefill: Worker
    decode: Worker
    prefix: RequestPrefix
    hit: Hit  # on the prefill worker
    may_reuse: bool
    unlinked_pair: Pair | None  # it would have been better, but its link is not open
    chosen_at: float

    def max_output_tokens(self, request: Request) -> int:
        """How many tokens can follow the prompt in each of the request's sequences."""
        if len(request.prompt) > self.prefill.capacity.context_len:
            return 0
        return self.decode.capacity.max_output_tokens(request)

    @property
    def reuses_output(self) -> bool:
        """Whether the hit reaches into the tokens that an earlier attempt generated."""
        return self.hit.num_tokens > self.prefix.prompt_len
