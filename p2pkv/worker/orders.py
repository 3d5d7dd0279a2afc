"""What passes between a worker's ranks. Rank 0 leads: it decides, and each rank does as it says, in order."""

from p2pkv.protocol.codec import Decoder, Message
from p2pkv.protocol.control import LinkStatus
from p2pkv.scheduling.plan import AcceptKv, CancelKv, ExpectKv, OfferKv, WithdrawKv
from p2pkv.transfer.site import TransferStats


def engine_name(worker: str, rank: int) -> str:
    return f"{worker}/{rank}" if rank else worker


def worker_of(engine: str) -> str:
    return engine.partition("/")[0]


class SetPeers(Message, tag=True):
    addresses: dict[str, list[str]]  # of each worker's ranks
    receivers: frozenset[str]


class SealKv(Message, tag=True):
    request: str
    note: bytes = b""  # for the first leg


class ForgetKv(Message, tag=True):
    request: str


class Feed(Message, array_like=True):
    """As much of a chunk as a forward pass needs."""

    request: str
    start: int
    tokens: list[int]
    blocks: list[int]
    samples: int
    targets: list[int]
    copies: list[tuple[int, int]]


class Forward(Message, tag=True):
    feeds: list[Feed]


class KvOffered(Message, tag=True):
    request: str
    lengths: list[int]


class LegWithdrawn(Message, tag=True):
    request: str
    ranks: tuple[int, int]


class LegEnded(Message, tag=True):
    request: str
    ranks: tuple[int, int]
    note: bytes = b""
    error: str | None = None


class RankStatus(Message, tag=True):
    """A follower's heartbeat."""

    address: str
    stats: TransferStats
    links: list[LinkStatus]


class RankFailed(Message, tag=True):
    reason: str


TransferOrder = SetPeers | OfferKv | ExpectKv | AcceptKv | WithdrawKv | CancelKv | SealKv | ForgetKv
LegEvent = KvOffered | LegWithdrawn | LegEnded
Order = TransferOrder | Forward
News = LegEvent | RankStatus | RankFailed

decode_order = Decoder[Order](Order)
decode_news = Decoder[News](News)
