"""What passes over the pipe between the leader and each follower. A follower acts on it in order."""

from p2pkv.protocol.codec import Decoder, Message
from p2pkv.protocol.control import LinkStatus
from p2pkv.scheduling.runner_io import ForwardInput
from p2pkv.transfer.stats import TransferStats
from p2pkv.worker.kv_transfer.messages import RankCommand, RankEvent


class RankHeartbeat(Message, tag=True):
    address: str  # of the rank's transfer engine
    stats: TransferStats
    links: list[LinkStatus]


class RankLoaded(Message, tag=True):
    """The rank has its weights and all its memory, and now acts on the leader's messages."""


class RankFailed(Message, tag=True):
    reason: str


ToFollower = ForwardInput | RankCommand
ToLeader = RankEvent | RankHeartbeat | RankLoaded | RankFailed

decode_to_follower = Decoder[ToFollower](ToFollower)
decode_to_leader = Decoder[ToLeader](ToLeader)
