"""What a caller's handle and the engine share about one transfer."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from p2pkv.transfer.cuda import Fence
from p2pkv.transfer.pool import Span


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


@dataclass(slots=True, eq=False)
class OutgoingRecord(TransferRecord):
    stream_bytes: int = 0  # as the link's endpoint gives it


@dataclass(slots=True, eq=False)
class IncomingRecord(TransferRecord):
    offered: Future[bytes] = field(default_factory=new_future)
    is_offered: bool = False
    withdrawn: Future[bool] | None = None  # of the latest withdrawal
    fence: Fence = None  # the spans may be overwritten once it has passed
