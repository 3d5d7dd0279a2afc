"""What one engine shares with its code for each peer."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from p2pkv.net.keys import Keys
from p2pkv.protocol.peers import Card
from p2pkv.transfer.cuda import Streams
from p2pkv.transfer.mailbox import Mailbox
from p2pkv.transfer.pool import PagedPool
from p2pkv.transfer.stats import TransferStats
from p2pkv.transfer.transports.tcp import DataPort


@dataclass
class Site:
    name: str
    host: str  # as peers know it
    keys: Keys | None
    device: torch.device
    card: Card
    mailbox: Mailbox
    data_port: DataPort
    streams: Streams
    timeout_s: float
    queue_timeout_s: float
    pools: list[PagedPool] = field(default_factory=list)
    stats: TransferStats = field(default_factory=TransferStats)
    on_offer: Callable[[str, str], None] | None = None
    # Guards every state machine and sending socket. Nothing that waits runs under it, and no callback.
    lock: threading.Lock = field(default_factory=threading.Lock)
