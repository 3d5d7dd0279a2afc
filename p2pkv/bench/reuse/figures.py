"""The rows of the reuse benchmark, and the workers' counters that they come from."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterable
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from p2pkv.bench import daemons
from p2pkv.bench.report import Row, figure
from p2pkv.protocol.control import PULL_OUTCOMES

log = logging.getLogger(__name__)

STATUS_LAG_S = 0.75  # /status has the counters of each worker's last heartbeat
_COUNTERS = (
    "device_tokens",
    "host_tokens",
    "peer_tokens",
    "prompt_tokens_computed",
    "tokens_recomputed",
    *(f"pulls_{outcome}" for outcome in PULL_OUTCOMES),
)
_SKIPPED_PULLS = {
    "pulls_skipped_no_link": "pulls skipped for want of a link",
    "pulls_skipped_slower": "pulls skipped as slower than computing",
}

WorkerStatus = dict[str, Any]


def logged(rows: list[Row]) -> list[Row]:
    """Log rows as soon as they are known, so that a run which is cut short still gives them."""
    for row in rows:
        reference = f", against {row['reference']:.6g} ({row['against']})" if "reference" in row else ""
        log.info("%s: %.6g %s%s", row["work"], row["measured"], row["unit"], reference)
    return rows


async def workers(port: int) -> list[WorkerStatus]:
    return await asyncio.to_thread(daemons.workers, port)


async def settled_workers(port: int) -> list[WorkerStatus]:
    """The workers' statuses, once their counters include all that has happened so far."""
    await asyncio.sleep(STATUS_LAG_S)
    return await workers(port)


async def skipped_pulls(port: int) -> Counter[str]:
    """The proxy's counts of the pulls that it did not ask for."""
    _, page = await asyncio.to_thread(daemons.get, port, "/metrics")
    families = {family.name: family for family in text_string_to_metric_families(page.decode())}
    return Counter({name: int(families[f"p2pkv_{name}"].samples[0].value) for name in _SKIPPED_PULLS})


def increase(before: list[WorkerStatus], after: Iterable[WorkerStatus]) -> Counter[str]:
    """How much the counters have grown, summed over the workers in `after`."""
    earlier_by_pid = {worker["pid"]: worker for worker in before}
    totals = Counter[str]()
    for worker in after:
        earlier = earlier_by_pid.get(worker["pid"], {})
        totals.update({name: worker[name] - earlier.get(name, 0) for name in _COUNTERS})
    return totals


def fetch_rows(name: str, counts: Counter[str]) -> list[Row]:
    """What came from host tiers and peers. Only the ways in which some pull ended get a row."""
    rows = [
        figure(f"{name}: tokens from a host tier", counts["host_tokens"], "tokens"),
        figure(f"{name}: tokens from a peer", counts["peer_tokens"], "tokens"),
    ]
    for outcome in PULL_OUTCOMES:
        if num_pulls := counts[f"pulls_{outcome}"]:
            rows.append(figure(f"{name}: {outcome} pulls", num_pulls, "pulls"))
    for counter, description in _SKIPPED_PULLS.items():
        if counts[counter]:
            rows.append(figure(f"{name}: {description}", counts[counter], "pulls"))
    return rows
