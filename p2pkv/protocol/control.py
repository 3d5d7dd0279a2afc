"""Messages between a proxy and its workers, and an operator's commands.

ZMQ reconnects silently, and loses the messages that were on the way. So both sides count their messages.
If a count is wrong, the worker's registration ends, just as it does when heartbeats stop.
"""

import hashlib
import json
import math
from typing import Annotated, Any, Literal

from msgspec import Meta, field, structs

from p2pkv.protocol.cache_specs import CacheKind
from p2pkv.protocol.codec import Count, Decoder, Message, Name, Positive
from p2pkv.protocol.costs import CostModel
from p2pkv.protocol.prefixes import CacheUpdate, Reuse
from p2pkv.protocol.requests import ChoiceState, Failure, Migrated, Output, Request, TokenId

Role = Literal["prefill", "decode", "colocated"]
LinkState = Literal["opening", "open", "failed"]

HEARTBEAT_INTERVAL_S = 0.25
MAX_RANKS = 16  # of one worker
# A worker has two sockets to a proxy. The one on which it reads orders has the worker's id as its identity.
# The one on which it writes has this suffix after the id.
UPLINK_SUFFIX = b">"


def attempt_name(proxy: str, request: str, number: int) -> str:
    """The request id that workers see. Each attempt at a client's request has its own."""
    return f"{proxy}/{request}.{number}"


def attempt_fields(name: str) -> dict[str, object]:
    """Split an attempt's name into log fields, so that a log line has the id that the client was given."""
    _, _, request_and_number = name.partition("/")
    request, _, number = request_and_number.rpartition(".")
    return {"request": request, "attempt": number}


def owner_of(name: str) -> str:
    """The proxy process that created a request id or a registration."""
    return name.partition("/")[0]


def fingerprint(value: object) -> str:
    """A short digest of plain data, for the fields that a fleet must agree on."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class GroupInfo(Message):
    """A cache group that needs only the end of a prefix to resume it: a window, or a recurrent state."""

    kind: CacheKind
    num_tokens_to_resume: Count  # a state stands for the whole prefix, so for one this is 1
    blocks_total: Count  # for states, these are the snapshots
    bytes_per_token: Count = 0  # for states, of a whole one
    host_blocks_total: Count = 0


class WorkerInfo(Message):
    id: Name  # new at each start
    role: Role
    pid: int
    device: Name
    metrics_address: Name
    identity: dict[Name, Name]  # the properties that all workers of a fleet must share
    vocab_size: Count
    max_model_len: Count
    max_num_seqs: Positive
    block_size: Positive
    blocks_total: Positive
    kv_address: Name
    prefix_caching: bool = True
    state_slots_total: Count = 0  # snapshots included
    follower_addresses: Annotated[tuple[Name, ...], Meta(max_length=MAX_RANKS - 1)] = ()
    host_blocks_total: Count = 0
    kv_bytes_per_token: Count = 0  # in the first cache group, which is that of full attention
    other_groups: Annotated[tuple[GroupInfo, ...], Meta(max_length=16)] = ()
    window_blocks_total: Count = 0
    # A request with more sequences than this must fit the pool of the windows as if they never moved.
    max_windowed_seqs: Count = 0
    takes_priorities: bool = False  # otherwise it is given only requests of priority 0
    has_fp8_kv: bool = False
    max_num_batched_tokens: Positive = 1

    @property
    def kv_addresses(self) -> list[str]:
        """One for each rank."""
        return [self.kv_address, *self.follower_addresses]


class LinkStatus(Message):
    """A sender's link to one peer. The reason says why it has this transport, or why it has failed."""

    peer: Name
    state: LinkState
    reason: str
    transport: Name | None = None
    # These are totals over every link that there has been to this peer.
    sent_bytes: Count = 0
    busy_seconds: float = 0  # the time during which it was sending
    breaks: Count = 0
    bytes_per_s: float = 0  # the rate of its best recent long burst, or 0 if there has been none lately


PULL_OUTCOMES = "complete", "short", "failed", "late", "cancelled"  # `WorkerStats` counts each


class WorkerStats(Message):
    running: Count = 0
    waiting: Count = 0
    blocks_in_use: Count = 0
    blocks_cached: Count = 0  # in the prefix cache, whether they are in use or not
    blocks_wanted: Count = 0  # by the prompts of the waiting requests
    window_blocks_in_use: Count = 0
    state_slots_in_use: Count = 0
    sequences: Count = 0  # of the requests that will decode here, whether they run or wait
    queued_prompt_tokens: Count = 0
    queued_attention_pairs: Count = 0  # that it takes to compute those
    steps: Count = 0
    prompts_started: Count = 0
    context_tokens_read: Count = 0  # by decodes
    attention_pairs_computed: Count = 0  # for prompts
    prompt_tokens_computed: Count = 0
    tokens_recomputed: Count = 0
    tokens_generated: Count = 0
    cached_tokens: Count = 0  # prompt tokens that were not computed, wherever they came from
    device_tokens: Count = 0  # those of them that were on the device already
    host_tokens: Count = 0  # those that came from the host tier
    peer_tokens: Count = 0  # and those that were pulled from a peer
    host_blocks_in_use: Count = 0  # by a copy or a peer's pull
    host_blocks_cached: Count = 0
    host_copies_failed: Count = 0
    # How this worker's pulls have ended. A short one brought less than was asked for, or nothing.
    pulls_complete: Count = 0
    pulls_short: Count = 0
    pulls_failed: Count = 0
    pulls_late: Count = 0
    pulls_cancelled: Count = 0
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


class RoleState(Message):
    """How a worker came by its role, and who may change it."""

    num_changes: Count = 0
    age_s: Annotated[float, Meta(ge=0)] = 0  # since the last change
    reason: Annotated[str, Meta(max_length=512)] = ""  # for the last change
    is_pinned: bool = False  # an operator has set it, so no balancer may
    lease_holder: Name | None = None  # the one proxy whose balancer it obeys


class Heartbeat(Message, tag=True):
    """A worker's heartbeat. It also registers the worker, so daemons may start and restart in any order."""

    info: WorkerInfo
    stats: WorkerStats
    links: list[LinkStatus]
    reports: Count = 0  # the number of reports that it has sent to this proxy
    drain: Count = 0  # the number of the drain that is under way, counted from 1, or 0 if there is none
    ended_registration: Name | None = None  # the last one that the worker ended, dropping its requests
    lost_orders: bool = False  # whether it ended that registration because orders were lost
    costs: CostModel | None = None
    role_state: RoleState = RoleState()
    was_in_ready_fleet: bool = False  # so that a proxy that restarts can tell an outage from a start-up
    # A proxy fills these in when it shows the heartbeat to an operator.
    indexed_blocks: Count = 0  # of the first cache group, in the proxy's index; each tier's copy counts
    standing_links: list[Name] = field(default_factory=list)  # the peers that it always keeps a link to

    def describe(self) -> dict[str, Any]:
        """A worker as `/status` shows it."""
        return {
            **structs.asdict(self.info),
            "other_groups": [structs.asdict(group) for group in self.info.other_groups],
            "tensor_parallel_size": len(self.info.kv_addresses),
            "state": "draining" if self.drain else "ready",
            "role_changes": self.role_state.num_changes,
            "role_reason": self.role_state.reason,
            "role_is_pinned": self.role_state.is_pinned,
            **structs.asdict(self.stats),
            "costs": structs.asdict(self.costs) if self.costs else None,
            "links": [structs.asdict(link) for link in self.links],
            "standing_links": self.standing_links,
            "indexed_blocks": self.indexed_blocks,
        }


class Report(Message, tag=True):
    """What one step of a worker produced. The proxy handles the lists in the order of the fields."""

    worker: Name
    number: Count
    outputs: list[Output]
    failures: list[Failure]
    migrated: list[Migrated]
    cache_updates: list[CacheUpdate] = field(default_factory=list)  # every proxy gets these
    finished_resets: list[Name] = field(default_factory=list)


class PeerList(Message, tag=True):
    """The proxy's heartbeat. A new `registration` means that it has forgotten the worker's requests."""

    registration: Name
    orders: Count  # the number of orders that the proxy has sent in this registration
    # The KV addresses of the fleet's workers. The list may include the worker that gets it.
    peers: dict[Name, Annotated[list[Name], Meta(min_length=1, max_length=MAX_RANKS)]]
    receivers: list[Name]  # the peers to keep a link open to; any other link closes once it is idle
    timeout_s: Annotated[float, Meta(gt=0)]
    released_drain: Count = 0  # the number of a drain that may end, since the proxy has no request left here
    fp8_peers: list[Name] = field(default_factory=list)  # those that keep their KV in fp8
    fleet_was_ready: bool = False
    balances: bool = False  # whether this proxy asks for the worker's lease
    # A target that the proxy does not state is infinite.
    target_tpot_s: Annotated[float, Meta(gt=0)] = math.inf
    target_itl_s: Annotated[float, Meta(gt=0)] = math.inf


class Rejection(Message, tag=True):
    """The proxy refuses a worker's registration or an operator's command."""

    reason: str


class Submit(Message, tag=True):
    """Compute this prompt. With `decode`, hand the request to that worker after its first token.

    After a failover, `resume` has the tokens that the client already has, and the worker samples no
    first token.
    """

    request: Request
    decode: Name | None = None
    resume: list[ChoiceState] | None = None
    reuse: Reuse = Reuse()


class Reserve(Message, tag=True):
    """Make room for a request that `sender` will hand over, after its prefill or in a migration."""

    request: Request
    sender: Name
    migrating: bool = False
    reuse: Reuse = Reuse()  # its source matters only if the request is preempted


class Migrate(Message, tag=True):
    """Hand a running request to `target`, where it has a new id. If that fails, keep running it."""

    request_id: Name
    target_request_id: Name
    target: Name
    delivered: list[Count]  # for each sample, the number of tokens that the proxy has
    max_tokens: Positive  # the request's limit on the target


class Cancel(Message, tag=True):
    request_id: Name


class DropPrefix(Message, tag=True):
    """Drop every block of these tokens from every tier."""

    tokens: list[TokenId]
    cache_salt: str = ""


class ResetPrefixCache(Message, tag=True):
    """Empty every tier. The id begins with the proxy's, and comes back in `Report.finished_resets`."""

    id: Name


class Drain(Message, tag=True):
    """Finish or migrate all requests. Then switch to `role`, or exit if it is None."""

    role: Role | None = None


class ChangeRole(Message, tag=True):
    """From a balancer: take this role at once, and keep all requests. A role decides only what comes next."""

    role: Role
    num_earlier_changes: Count  # the worker refuses if its role has changed since the decision
    reason: Annotated[str, Meta(max_length=512)]


class Unpin(Message, tag=True):
    """Let balancers change the role again."""


class Command(Message, tag=True):
    """From an operator: drain the named worker, if any. The answer is a `FleetStatus` or a `Rejection`."""

    worker: Name | None = None
    role: Role | Literal["auto"] | None = None  # `auto` drains nothing, and only unpins the role


class FleetStatus(Message, tag=True):
    """The proxy's answer to an operator: the last heartbeat of each worker."""

    workers: list[Heartbeat]
    drained: list[Name]  # the workers that most recently exited at the end of a drain
    has_role_fallback: bool = False  # whether survivors would do both phases
    in_role_fallback: bool = False  # whether they do now
    num_workers_needed: Count | None = None  # for the latency targets, if there are any

    def describe(self) -> dict[str, Any]:
        """The fleet as `/status` shows it."""
        return {
            "workers": [heartbeat.describe() for heartbeat in self.workers],
            "role_fallback": self.in_role_fallback,
            "workers_needed": self.num_workers_needed,
        }


Order = Submit | Reserve | Migrate | Cancel | DropPrefix | ResetPrefixCache | Drain | ChangeRole | Unpin
ToProxy = Heartbeat | Report | Command
ToWorker = PeerList | Rejection | Order

decode_to_proxy = Decoder[ToProxy](ToProxy)
decode_to_worker = Decoder[ToWorker](ToWorker)
decode_to_operator = Decoder[FleetStatus | Rejection](FleetStatus | Rejection)
