"""One slot per request between the control socket and the task that writes to the client."""

import asyncio
from dataclasses import dataclass

from p2pkv.protocol.requests import FinishReason, Output


@dataclass(slots=True)
class Delta:
    """All that one choice has gained since the last read."""

    tokens: list[int]
    finish_reason: FinishReason | None


class Collector:
    """A new output merges into the unread one, so a slow client costs no queue and holds nobody up."""

    def __init__(self) -> None:
        self.cached_tokens = 0
        self._slot: dict[int, Delta] | Exception = {}
        self._reader: asyncio.Future[None] | None = None

    def put(self, output: Output) -> None:
        if isinstance(self._slot, Exception):
            return
        self.cached_tokens = output.cached_tokens
        if unread := self._slot.get(output.choice):
            unread.tokens += output.tokens
            unread.finish_reason = output.finish_reason or unread.finish_reason
        else:
            self._slot[output.choice] = Delta(list(output.tokens), output.finish_reason)
        self._wake()

    def fail(self, error: Exception) -> None:
        """The error takes the slot for good, and what was unread is dropped."""
        if not isinstance(self._slot, Exception):
            self._slot = error
            self._wake()

    async def get(self) -> dict[int, Delta]:
        """What is unread, by choice. Waits if there is nothing."""
        while not self._slot:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        if isinstance(self._slot, Exception):
            raise self._slot
        unread, self._slot = self._slot, {}
        return unread

    def _wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)
