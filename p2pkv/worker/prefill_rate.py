"""Measures how fast this worker computes prompts. The router weighs a pull against that."""

from p2pkv.protocol.costs import StepShape

DECAY = 0.9  # the weight that the earlier steps keep at each new one


class PrefillRate:
    """Owns sums over the recent steps that had a prompt chunk. The step loop writes, and any thread reads.

    Tokens and seconds are summed apart. So large steps count the most, as they do when a long prefix has to
    be computed.
    """

    def __init__(self) -> None:
        self.tokens_per_s = 0.0
        self._num_tokens = 0.0
        self._seconds = 0.0

    def add_step(self, shape: StepShape, seconds: float) -> None:
        if seconds <= 0 or shape.num_tokens == shape.num_chunks:
            return
        self._num_tokens = DECAY * self._num_tokens + shape.num_tokens
        self._seconds = DECAY * self._seconds + seconds
        self.tokens_per_s = self._num_tokens / self._seconds
