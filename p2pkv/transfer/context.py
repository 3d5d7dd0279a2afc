"""What an engine shares with each of its `Peer` objects."""

import threading
from collections.abc import Callable, Set
from dataclasses import dataclass, field

from p2pkv.transfer.pool import PagedPool
from p2pkv.transfer.runtime import Runtime
from p2pkv.transfer.stats import TransferStats


@dataclass
class EngineContext:
    """The engine sets these up. Its peers only read them, except that they add to `stats` under the lock."""

    name: str
    runtime: Runtime
    timeout_s: float  # for a peer's silence, and for a link that makes no progress
    queue_timeout_s: float  # for a whole transfer
    pools: list[PagedPool] = field(default_factory=list)
    stats: TransferStats = field(default_factory=TransferStats)
    on_offer: Callable[[str, str], None] | None = None
    on_notice: Callable[[str, bytes], None] | None = None
    idle_link_s: float | None = None  # a send link closes after this long without a transfer, or never
    kept_links: Set[str] = frozenset()  # the peers whose send links stay open even so
    # The engine's lock guards the state of every peer. Nothing waits while holding it, and no callback runs.
    lock: threading.Lock = field(default_factory=threading.Lock)
