"""What a caller's handle and the engine share about one transfer."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from p2pkv.transfer.cuda import Fence
from p2pkv.transfer.pool import Span

Callback = Callable[[], object]  # to run once the engine's lock is released


class TransferError(Exception):
    """A transfer failed or was cancelled. Its memory is free again, and holds nothing to rely on."""


def new_future() -> Future[Any]:
    """A future that its holder cannot cancel."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


@dataclass(slots=True, eq=False)
class TransferRecord:
    """The memory and the futures of one transfer. Its `Peer` writes the record, and its handle reads it."""

    key: str
    spans: list[Span]
    done: Future[bytes] = field(default_factory=new_future)
    is_worth_polling: bool = False
    # After the end, a restarted peer may use the key again. The old handle must not reach that transfer.
    has_ended: bool = False

    def end(self, error: str | None, note: bytes) -> Callback:
        """Returns the call that tells the caller."""
        self.has_ended = True
        if error is None:
            return partial(self.done.set_result, note)
        return partial(self.done.set_exception, TransferError(error))


@dataclass(slots=True, eq=False)
class OutgoingRecord(TransferRecord):
    stream_bytes: int = 0  # as the link's endpoint gives it


@dataclass(slots=True, eq=False)
class IncomingRecord(TransferRecord):
    offered: Future[bytes] = field(default_factory=new_future)
    is_offered: bool = False
    withdrawn: Future[bool] | None = None  # while a withdrawal is under way
    fence: Fence = None  # the spans may be overwritten once it has passed
