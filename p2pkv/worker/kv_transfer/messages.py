"""The commands that the coordinator gives every rank, and the events that the ranks send back."""

from p2pkv.protocol.codec import Message
from p2pkv.protocol.prefixes import PullRequest
from p2pkv.scheduling.reuse.commands import ReuseCommand
from p2pkv.scheduling.transfers import AcceptKV, CancelKV, ExpectKV, OfferKV, WithdrawKV

RankPair = tuple[int, int]  # the sender's rank and the receiver's


class SetPeers(Message, tag=True):
    addresses: dict[str, list[str]]  # for each peer worker, the address of each of its ranks
    receivers: frozenset[str]  # the peers to keep links open to
    fp8_peers: frozenset[str] = frozenset()


class SealKV(Message, tag=True):
    """Send all that is left. Only the rank transfer between the two ranks 0 carries the handoff."""

    transfer_id: str
    encoded_handoff: bytes = b""


class ForgetKV(Message, tag=True):
    transfer_id: str


class TransferOffered(Message, tag=True):
    transfer_id: str
    lengths: list[int]  # of the sequences that the sender has


class PullRequested(Message, tag=True):
    peer: str
    request: PullRequest


class RankTransferWithdrawn(Message, tag=True):
    transfer_id: str
    ranks: RankPair


class RankTransferEnded(Message, tag=True):
    transfer_id: str
    ranks: RankPair
    note: bytes = b""  # the encoded handoff, or a pull's answer
    error: str | None = None


RankCommand = (
    SetPeers | OfferKV | ExpectKV | AcceptKV | WithdrawKV | CancelKV | SealKV | ForgetKV | ReuseCommand
)
RankEvent = TransferOffered | PullRequested | RankTransferWithdrawn | RankTransferEnded
