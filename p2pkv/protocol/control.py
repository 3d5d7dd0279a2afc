"""Messages between a proxy and its workers."""

import hashlib
import json
from typing import Annotated, Literal

from msgspec import Meta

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
    metrics_address: Name
    identity: dict[Name, Name]  # what must equal the rest of the fleet's
    vocab_size: Count
    max_model_len: Count
    max_num_seqs: Count
    block_size: Count
    blocks_total: Count
    kv_address: Name | None = None


class LinkStatus(Message):
    """The way from a sender to one peer, and why it was chosen or why there is none."""

    peer: Name
    state: LinkState
    reason: str
    transport: Name | None = None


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


class Heartbeat(Message, tag=True):
    """Also the registration, so that daemons may start and restart in any order."""

    info: WorkerInfo
    stats: WorkerStats
    links: list[LinkStatus]


class Report(Message, tag=True):
    """Everything that one turn of a worker's loop produced."""

    worker: Name
    outputs: list[Output]
    failures: list[Failure]


class Roster(Message, tag=True):
    """The proxy's heartbeat. A new `registration` means that it has forgotten the worker's requests."""

    registration: Name
    peers: dict[Name, Name]  # worker id to KV address
    timeout_s: Annotated[float, Meta(gt=0)]


class Rejection(Message, tag=True):
    reason: str


class Submit(Message, tag=True):
    """Compute this prompt. With `decode`, hand the request to that worker after its first token."""

    request: Request
    decode: Name | None = None


class Reserve(Message, tag=True):
    """Make room for a request that `prefill` will hand over."""

    request: Request
    prefill: Name


class Cancel(Message, tag=True):
    request: Name


ToProxy = Heartbeat | Report
ToWorker = Roster | Rejection | Submit | Reserve | Cancel

decode_to_proxy = Decoder[ToProxy](ToProxy)
decode_to_worker = Decoder[ToWorker](ToWorker)
