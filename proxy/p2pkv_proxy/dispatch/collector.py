"""One slot per HTTP request between the control socket and the task that writes to the client."""

import asyncio
from dataclasses import dataclass, field

from p2pkv.protocol.requests import BeamScores, FinishReason, Output


@dataclass(slots=True)
class Delta:
    """All that one choice has gained since the last read."""

    tokens: list[int]
    finish_reason: FinishReason | None
    logprobs: list[bytes] = field(default_factory=list)
    stop: str | int | None = None
    scores: BeamScores | None = None


class Collector:
    """A new output merges into the unread one, so a slow client costs no queue and holds nobody up."""

    def __init__(self, prompts: int = 1, n: int = 1) -> None:
        self.n = n
        self.cached_tokens = [0] * prompts
        self.prompt_logprobs: list[list[bytes]] = [[] for _ in range(prompts)]
        self.unfinished = prompts
        self._unheard = set(range(prompts))
        self._nudged = False
        self._slot: dict[int, Delta] | Exception = {}
        self._reader: asyncio.Future[None] | None = None

    def put(self, output: Output, prompt: int = 0) -> None:
        if isinstance(self._slot, Exception):
            return
        if self._unheard and prompt in self._unheard:  # a failover's cache hit is not the client's
            self._unheard.remove(prompt)
            self.cached_tokens[prompt] = output.cached_tokens
        if output.prompt_logprobs:
            self.prompt_logprobs[prompt] = output.prompt_logprobs
        if not output.tokens:
            return
        index = prompt * self.n + output.choice
        unread = self._slot.get(index) or self._slot.setdefault(index, Delta([], None))
        unread.tokens += output.tokens
        if output.logprobs:
            unread.logprobs += output.logprobs
        if output.finish_reason:
            unread.finish_reason = output.finish_reason
            unread.stop, unread.scores = output.stop, output.scores
            self.unfinished -= output.last
        self._wake()

    def fail(self, error: Exception) -> None:
        """The error takes the slot for good, and what was unread is dropped."""
        if not isinstance(self._slot, Exception):
            self._slot = error
            self._wake()

    def nudge(self) -> None:
        """Make a waiting `get` return, even with nothing."""
        self._nudged = True
        self._wake()

    async def get(self, whole: bool = False) -> dict[int, Delta]:
        """What is unread, by choice. Waits if there is nothing, and with `whole`, for the last output."""
        while not (self._slot or self._nudged) or (
            whole and self.unfinished and isinstance(self._slot, dict)
        ):
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        if isinstance(self._slot, Exception):
            raise self._slot
        unread, self._slot, self._nudged = self._slot, {}, False
        return unread

    def _wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)
