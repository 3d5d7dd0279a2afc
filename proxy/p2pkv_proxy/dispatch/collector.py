"""Passes one HTTP request's outputs from the control socket to the task that writes its reply."""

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
    """Owns the unread output of all the prompts of one HTTP request. Only the event loop calls it.

    A new output is merged into its choice's unread delta. So a slow client needs no queue, and holds up
    nobody else. Choices are numbered as in the reply: `n` for the first prompt, then `n` for the next.
    """

    def __init__(self, num_prompts: int = 1, n: int = 1) -> None:
        self.n = n
        self.cached_tokens = [0] * num_prompts
        self.prompt_logprobs: list[list[bytes]] = [[] for _ in range(num_prompts)]
        self.num_unfinished_prompts = num_prompts
        self._prompts_without_output = set(range(num_prompts))
        self._unread: dict[int, Delta] = {}
        self._error: Exception | None = None
        self._keep_alive_is_due = False
        self._waiter: asyncio.Future[None] | None = None

    def put(self, output: Output, prompt_index: int = 0) -> None:
        if self._error is not None:
            return
        # Only the first output's cache hit is reported. A later one may be a failover's.
        if prompt_index in self._prompts_without_output:
            self._prompts_without_output.remove(prompt_index)
            self.cached_tokens[prompt_index] = output.cached_tokens
        if output.prompt_logprobs:
            self.prompt_logprobs[prompt_index] = output.prompt_logprobs
        if not output.tokens:
            return

        choice_index = prompt_index * self.n + output.choice
        delta = self._unread.get(choice_index)
        if delta is None:
            delta = Delta([], None)
            self._unread[choice_index] = delta
        delta.tokens += output.tokens
        if output.logprobs:
            delta.logprobs += output.logprobs
        if output.finish_reason:
            delta.finish_reason = output.finish_reason
            delta.stop = output.stop
            delta.scores = output.scores
            if output.last:
                self.num_unfinished_prompts -= 1
        self._wake_reader()

    def fail(self, error: Exception) -> None:
        """Drop what is unread. Every read from now on raises the first such error."""
        if self._error is None:
            self._error = error
            self._unread = {}
            self._wake_reader()

    def request_keep_alive(self) -> None:
        """Make `get` return even if nothing is unread."""
        self._keep_alive_is_due = True
        self._wake_reader()

    async def get(self, until_finished: bool = False) -> dict[int, Delta]:
        """Wait for output, or for the last output, and take all that is unread, by choice."""
        while self._error is None:
            has_news = self._unread or self._keep_alive_is_due
            if has_news and not (until_finished and self.num_unfinished_prompts):
                unread = self._unread
                self._unread = {}
                self._keep_alive_is_due = False
                return unread
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        raise self._error

    def _wake_reader(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
