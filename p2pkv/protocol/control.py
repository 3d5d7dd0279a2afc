"""Messages between a proxy and its workers, and an operator's commands.

ZMQ reconnects silently and loses what was on the way. So both directions count their messages, and a
count that does not add up ends the worker's registration, as a silence does.
"""

import hashlib
import json
from typing import Annotated, Any, Literal

from msgspec import Meta, structs

from p2pkv.protocol.codec import Count, Decoder, Message, Name, Positive
from p2pkv.protocol.requests import ChoiceState, Failure, Migrated, Output, Request

Role = Literal["prefill", "decode", "colocated"]
LinkState = Literal["opening", "open", "failed"]

HEARTBEAT_INTERVAL_S = 0.25
MAX_RANKS = 16  # of one worker
# A worker reads orders on a socket named by its id. The one that it writes to has this added.
UPLINK = b">"


def attempt_name(proxy: str, request: str, number: int) -> str:
    """What workers call one attempt at a request."""
    return f"{proxy}/{request}.{number}"


def attempt_fields(name: str) -> dict[str, object]:
    """For a log line, which then carries the id that the client was given."""
    request, _, number = name.partition("/")[2].rpartition(".")
    return {"request": request, "attempt": number}


def owner_of(name: str) -> str:
    """The proxy process that minted a request id or a registration."""
    return name.partition("/")[0]


def fingerprint(value: object) -> str:
    """A short digest of plain data, for the fields that a fleet must agree on."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class WorkerInfo(Message):
    id: Name  # new at each start
    role: Role
    pid: int
    device: Name
    metrics_address: Name
    identity: dict[Name, Name]  # what must equal the rest of the fleet's
    vocab_size: Count
    max_model_len: Count
    max_num_seqs: Positive
    block_size: Positive
    blocks_total: Positive
    kv_address: Name
    prefix_caching: bool = True
    state_slots_total: Count = 0  # snapshots included
    follower_addresses: Annotated[tuple[Name, ...], Meta(max_length=MAX_RANKS - 1)] = ()

    @property
    def kv_addresses(self) -> list[str]:
        """One for each rank."""
        return [self.kv_address, *self.follower_addresses]


class LinkStatus(Message):
    """The way from a sender to one peer, and why it was chosen or why there is none."""

    peer: Name
    state: LinkState
    reason: str
    transport: Name | None = None
    # Totals of all links that there have been to this peer.
    sent_bytes: Count = 0
    busy_seconds: float = 0  # with a piece under way
    breaks: Count = 0


class WorkerStats(Message):
    running: Count = 0
    waiting: Count = 0
    blocks_in_use: Count = 0
    blocks_cached: Count = 0  # in use or not
    blocks_wanted: Count = 0  # by the prompts of those that wait
    state_slots_in_use: Count = 0
    sequences: Count = 0  # of the requests that stay here, waiting or not
    queued_prompt_tokens: Count = 0
    steps: Count = 0
    prompt_tokens_computed: Count = 0
    tokens_recomputed: Count = 0
    tokens_generated: Count = 0
    cached_tokens: Count = 0
    preemptions: Count = 0
    requests_moved: Count = 0
    dead_ends: Count = 0
    kv_bytes_sent: Count = 0
    kv_bytes_received: Count = 0
    staging_bytes: Count = 0
    checksum_mismatches: Count = 0
    copy_violations: Count = 0
    links_broken: Count = 0
    bad_frames: Count = 0

    @property
    def is_idle(self) -> bool:
        """A transfer can pin blocks after its request has gone, so the blocks count too."""
        return not (self.running or self.waiting or self.blocks_in_use)


class Heartbeat(Message, tag=True):
    """Also the registration, so that daemons may start and restart in any order."""

    info: WorkerInfo
    stats: WorkerStats
    links: list[LinkStatus]
    reports: Count = 0  # sent before this
    drain: Count = 0  # which of the worker's drains is under way; 0 while it takes requests
    renounced: Name | None = None  # a registration whose requests it has dropped
    lost_orders: bool = False  # whether that was because some of its orders never came

    def describe(self) -> dict[str, Any]:
        """A worker as `/status` shows it."""
        return {
            **structs.asdict(self.info),
            "tensor_parallel_size": len(self.info.kv_addresses),
            "state": "draining" if self.drain else "ready",
            **structs.asdict(self.stats),
            "links": [structs.asdict(link) for link in self.links],
        }


class Report(Message, tag=True):
    """What one turn of a worker's loop produced, in this order."""

    worker: Name
    number: Count
    outputs: list[Output]
    failures: list[Failure]
    migrated: list[Migrated]


class PeerList(Message, tag=True):
    """The proxy's heartbeat. A new `registration` means that it has forgotten the worker's requests."""

    registration: Name
    orders: Count  # sent before this, in this registration
    peers: dict[Name, Annotated[list[Name], Meta(min_length=1, max_length=MAX_RANKS)]]  # their KV addresses
    receivers: list[Name]  # the peers to keep a link open to
    timeout_s: Annotated[float, Meta(gt=0)]
    released: Count = 0  # a drain for which the proxy has nothing left on this worker


class Rejection(Message, tag=True):
    reason: str


class Submit(Message, tag=True):
    """Compute this prompt. With `decode`, hand the request to that worker after its first token.

    After a failover, `resume` has the tokens that the client already has. Nothing is then sampled first.
    """

    request: Request
    decode: Name | None = None
    resume: list[ChoiceState] | None = None


class Reserve(Message, tag=True):
    """Make room for a request that `sender` will hand over: from prefill, or `moving` in mid-stream."""

    request: Request
    sender: Name
    migrating: bool = False


class Migrate(Message, tag=True):
    """Hand a running request to `target`, where it is called `attempt`. If that fails, go on with it."""

    request: Name
    attempt: Name
    target: Name
    delivered: list[Count]  # the tokens of each sample that the proxy has
    max_tokens: Positive  # there


class Cancel(Message, tag=True):
    request: Name


class Drain(Message, tag=True):
    """Get rid of all requests. Then take up `role`, or without one, exit."""

    role: Role | None = None


class Command(Message, tag=True):
    """From an operator: drain this worker, if one is named. The answer is a `Survey` or a `Rejection`."""

    worker: Name | None = None
    role: Role | None = None


class Survey(Message, tag=True):
    workers: list[Heartbeat]
    drained: list[Name]  # the last workers that exited in a drain


Order = Submit | Reserve | Migrate | Cancel | Drain
ToProxy = Heartbeat | Report | Command
ToWorker = PeerList | Rejection | Order

decode_to_proxy = Decoder[ToProxy](ToProxy)
decode_to_worker = Decoder[ToWorker](ToWorker)
decode_to_operator = Decoder[Survey | Rejection](Survey | Rejection)
