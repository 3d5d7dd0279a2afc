"""The CPU time that a proxy spends on routing, in fleets of growing size.

It calls the proxy's own control plane in this process, with made-up heartbeats and reports, and no sockets.
"""

import logging
import random
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs

from p2pkv.bench.report import Row, against
from p2pkv.protocol.control import Heartbeat, LinkStatus, Report, Role, WorkerInfo, WorkerStats
from p2pkv.protocol.prefixes import HASH_BYTES, CacheUpdate, PrefixHashes
from p2pkv.protocol.requests import Request
from p2pkv_proxy.core.control_plane import ControlPlane
from p2pkv_proxy.core.policy import Policy

PROMPT_TOKENS = 1024
NUM_REQUESTS = 200  # in each run
NUM_RUNS = 7
VOCAB_SIZE = 128_256
BLOCK_SIZE = 16
NUM_OTHER_BLOCKS = 10_000  # that each worker holds, and no prompt has


class Case(NamedTuple):
    workers_per_role: int
    note: str = ""
    link_density: float = 1  # the share of the prefill-to-decode links that are open
    shared_tokens: int = 0  # at the start of every prompt, and in every worker's cache
    unequal_pools: bool = False


REFERENCE = Case(2)
CASES = (
    Case(8),
    Case(64),
    Case(64, "half of each prompt shared", shared_tokens=PROMPT_TOKENS // 2),
    Case(64, "a quarter of the links open", link_density=0.25),
    Case(64, "one link each", link_density=1 / 64),
    Case(64, "no two pools equal", unequal_pools=True),
)


class Timing(NamedTuple):
    request_ms: float
    heartbeat_ms: float


def measure() -> list[Row]:
    logging.getLogger(ControlPlane.__module__).setLevel(logging.WARNING)  # it logs each worker that joins
    reference = _time_case(REFERENCE)
    rows = []
    for case in CASES:
        timing = _time_case(case)
        row = against(
            f"routing, {_describe(case)}", timing.request_ms, _describe(REFERENCE), reference.request_ms
        )
        rows.append(row | {"heartbeat_ms": timing.heartbeat_ms})
    return rows


def _describe(case: Case) -> str:
    layout = f"{case.workers_per_role}P{case.workers_per_role}D"
    return f"{layout}, {case.note}" if case.note else layout


def _time_case(case: Case) -> Timing:
    """The median run. Every request stays open, so the load grows as in a burst."""
    rng = random.Random(0)
    control_plane = ControlPlane("bench", {}, Policy())
    heartbeats = _heartbeats(case, rng)
    shared_prefix = rng.choices(range(VOCAB_SIZE), k=case.shared_tokens)
    requests: list[Request] = []

    def hear_all() -> None:
        for heartbeat in heartbeats:
            control_plane.heartbeat(heartbeat, now=0)

    def route_all() -> None:
        # For each request, the proxy reads the context length, chooses a placement and opens the request.
        for request in requests:
            assert len(request.prompt) < control_plane.fleet.require_topology().context_len
            control_plane.tracker.open(request, control_plane.router.choose(request, now=0))
            while control_plane.take_actions():
                pass

    hear_all()
    shared_blocks = PrefixHashes("", shared_prefix).of_blocks(BLOCK_SIZE)
    for index, heartbeat in enumerate(heartbeats):
        blocks = shared_blocks + [rng.randbytes(HASH_BYTES) for _ in range(NUM_OTHER_BLOCKS)]
        update = CacheUpdate(0, "device", stored=blocks, evicted=[])
        control_plane.report(Report(heartbeat.info.id, 0, [], [], [], [update]), now=0)
        heartbeats[index] = structs.replace(heartbeat, reports=1)
    control_plane.take_actions()
    request_ms = []
    heartbeat_ms = []
    for run in range(NUM_RUNS):
        requests.clear()
        for number in range(NUM_REQUESTS):
            own_tokens = rng.choices(range(VOCAB_SIZE), k=PROMPT_TOKENS - case.shared_tokens)
            requests.append(Request(f"{run}-{number}", shared_prefix + own_tokens, max_tokens=128))
        heartbeat_ms.append(_cpu_ms(hear_all) / len(heartbeats))
        request_ms.append(_cpu_ms(route_all) / len(requests))
    return Timing(statistics.median(request_ms), statistics.median(heartbeat_ms))


def _cpu_ms(work: Callable[[], None]) -> float:
    started = time.process_time()
    work()
    return 1000 * (time.process_time() - started)


def _heartbeats(case: Case, rng: random.Random) -> list[Heartbeat]:
    def heartbeat(role: Role, number: int, peers: list[str]) -> Heartbeat:
        info = WorkerInfo(
            id=f"{role}-{number}",
            role=role,
            pid=0,
            device="none",
            metrics_address="none",
            identity={},
            vocab_size=VOCAB_SIZE,
            max_model_len=32_768,
            max_num_seqs=256,
            block_size=BLOCK_SIZE,
            blocks_total=30_000 + number if case.unequal_pools else 30_000,
            kv_address="none",
        )
        stats = WorkerStats(queued_prompt_tokens=rng.randrange(8192), blocks_in_use=rng.randrange(20_000))
        return Heartbeat(info, stats, [LinkStatus(peer, "open", "") for peer in peers])

    numbers = range(case.workers_per_role)
    decode = [heartbeat("decode", number, peers=[]) for number in numbers]
    decode_ids = [each.info.id for each in decode]
    num_links = round(case.link_density * len(decode_ids))
    prefill = [heartbeat("prefill", number, rng.sample(decode_ids, num_links)) for number in numbers]
    return prefill + decode
