"""Messages between a proxy and its workers."""

import hashlib
import json
from typing import Annotated, Literal

from pydantic import Field

from p2pkv.protocol.codec import Count, Decoder, Message, Name
from p2pkv.protocol.requests import Failure, Output, Request

Role = Literal["prefill", "decode", "colocated"]
LinkState = Literal["opening", "open", "failed"]

HEARTBEAT_INTERVAL_S = 0.25


def fingerprint(value: object) -> str:
    """A short digest of plain data, for the fields that a fleet must agree on."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class WorkerInfo(Message):
    id: Name  # new at each start
    role: Role
    pid: int
    device: Name
    kv_address: Name | None = None
    metrics_address: Name
    identity: dict[Name, Name]  # what must equal the rest of the fleet's
    vocab_size: Count
    max_model_len: Count
    max_num_seqs: Count
    block_size: Count
    blocks_total: Count


class LinkStatus(Message):
    """The way from a sender to one peer, and why it was chosen or why there is none."""

    peer: Name
    state: LinkState
    transport: Name | None = None
    reason: str


class WorkerStats(Message):
    running: Count = 0
    waiting: Count = 0
    blocks_in_use: Count = 0
    prompt_tokens_computed: Count = 0
    tokens_recomputed: Count = 0
    tokens_generated: Count = 0
    cached_tokens: Count = 0
    preemptions: Count = 0
    dead_ends: Count = 0
    kv_bytes_sent: Count = 0
    kv_bytes_received: Count = 0
    staging_bytes: Count = 0
    checksum_mismatches: Count = 0
    copy_violations: Count = 0
    links_broken: Count = 0
    bad_frames: Count = 0


class Heartbeat(Message):
    """Also the registration, so that daemons may start and restart in any order."""

    kind: Literal["heartbeat"] = "heartbeat"
    info: WorkerInfo
    stats: WorkerStats
    links: list[LinkStatus]


class Report(Message):
    """Everything that one turn of a worker's loop produced."""

    kind: Literal["report"] = "report"
    worker: Name
    outputs: list[Output]
    failures: list[Failure]


class Roster(Message):
    """The proxy's heartbeat. A new `registration` means that it has forgotten the worker's requests."""

    kind: Literal["roster"] = "roster"
    registration: Name
    peers: dict[Name, Name]  # worker id to KV address
    timeout_s: float = Field(gt=0)


class Rejection(Message):
    kind: Literal["rejection"] = "rejection"
    reason: str


class Submit(Message):
    """Compute this prompt. With `decode`, hand the request to that worker after its first token."""

    kind: Literal["submit"] = "submit"
    request: Request
    decode: Name | None = None


class Reserve(Message):
    """Make room for a request that `prefill` will hand over."""

    kind: Literal["reserve"] = "reserve"
    request: Request
    prefill: Name


class Cancel(Message):
    kind: Literal["cancel"] = "cancel"
    request: Name


ToProxy = Heartbeat | Report
ToWorker = Roster | Rejection | Submit | Reserve | Cancel

decode_to_proxy = Decoder[ToProxy](Annotated[ToProxy, Field(discriminator="kind")])
decode_to_worker = Decoder[ToWorker](Annotated[ToWorker, Field(discriminator="kind")])
