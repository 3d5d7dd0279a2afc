"""What every rank must do to move a prefix. Each command begins a transfer, which ends as any other does."""

from typing import NamedTuple

from p2pkv.protocol.codec import Message
from p2pkv.protocol.prefixes import PullRequest, Tier, TokenRun


class BlockPairs(NamedTuple):
    """The n-th of one cache group's device blocks is copied to or from the n-th of its host blocks."""

    device_blocks: list[int]
    host_blocks: list[int]


class CopyBlocks(Message, tag=True):
    """Copy whole blocks between the device and the host tier."""

    transfer_id: str
    target: Tier
    groups: list[BlockPairs]


class PullPrefix(Message, tag=True):
    """Ask a peer for a prefix, and accept as much of it as the peer offers."""

    transfer_id: str
    peer: str
    request: PullRequest
    stop: int  # where the prefix ends, if the peer has all of it
    blocks: list[list[int]]  # for each cache group, the blocks to fill with what the answer brings


class HeldRun(NamedTuple):
    tokens: TokenRun
    tier: Tier
    blocks: list[int]  # from the one that holds the run's start


class ServePrefix(Message, tag=True):
    """Answer a peer's pull. A miss has no runs."""

    transfer_id: str
    peer: str
    stop: int
    runs: list[HeldRun]


ReuseCommand = CopyBlocks | PullPrefix | ServePrefix
