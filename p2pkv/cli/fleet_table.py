"""The table of workers that `p2pkv status` prints."""

from collections import Counter
from dataclasses import dataclass

from rich.table import Table
from rich.text import Text

from p2pkv.protocol.control import FleetStatus, Heartbeat

FULL_WIDTH = 140  # a terminal with this many columns holds the whole table
MAX_CHANGES_SHOWN = 8


@dataclass(frozen=True)
class _Rate:
    """A column that shows how fast the sum of some of a worker's counters grows."""

    counters: tuple[str, ...]
    unit: float = 1
    decimals: int = 0

    def format(self, current: Heartbeat, earlier: Heartbeat, elapsed_s: float) -> str:
        increase = sum(getattr(current.stats, name) - getattr(earlier.stats, name) for name in self.counters)
        return f"{increase / self.unit / elapsed_s:.{self.decimals}f}"


_RATES = {
    "prompt/s": _Rate(("prompt_tokens_computed", "tokens_recomputed")),
    "output/s": _Rate(("tokens_generated",)),
    "KV MB/s": _Rate(("kv_bytes_sent", "kv_bytes_received"), unit=1e6, decimals=1),
}
_SHORT_HEADERS = {"running": "run", "waiting": "wait", "host tier": "host"}


def fleet_table(
    width: int,
    heartbeats: dict[str, Heartbeat],
    earlier_heartbeats: dict[str, Heartbeat] | None = None,
    elapsed_s: float = 0,
) -> Table:
    """A row for each worker. Given the heartbeats from `elapsed_s` ago, the table also shows rates."""
    rates = {} if earlier_heartbeats is None else _RATES
    has_host_tier = any(heartbeat.info.host_blocks_total for heartbeat in heartbeats.values())
    pools = ["blocks", "host tier"] if has_host_tier else ["blocks"]
    numeric_columns = ["pid", "running", "waiting", *pools, *rates]
    columns = ["id", "role", "state", "device", *numeric_columns, "links"]
    is_narrow = width < FULL_WIDTH
    if is_narrow and rates:  # without the state, a row's colour still shows that its worker is draining
        columns = [name for name in columns if name not in ("state", "device", "pid")]

    table = Table(box=None, pad_edge=False, collapse_padding=is_narrow)
    for name in columns:
        table.add_column(
            _SHORT_HEADERS.get(name, name) if is_narrow else name,
            justify="right" if name in numeric_columns else "left",
            overflow="fold",
            no_wrap=name not in ("KV MB/s", "links"),
        )
    for heartbeat in sorted(heartbeats.values(), key=_prefill_first):
        cells = heartbeat.describe()
        cells["blocks"] = f"{cells['blocks_in_use']}/{cells['blocks_total']}"
        cells["host tier"] = _host_tier(heartbeat)
        link_counts = Counter(link.transport or link.state for link in heartbeat.links)
        cells["links"] = ", ".join(f"{count} {kind}" for kind, count in link_counts.items())
        earlier = (earlier_heartbeats or {}).get(heartbeat.info.id)
        for name, rate in rates.items():
            cells[name] = rate.format(heartbeat, earlier, elapsed_s) if earlier else ""
        colour = None
        if "failed" in link_counts:
            colour = "red"
        elif heartbeat.drain or "opening" in link_counts:
            colour = "yellow"
        table.add_row(*(Text(str(cells[name])) for name in columns), style=colour)
    if not heartbeats:
        table.caption = "No worker has joined."
    return table


def balancing_lines(status: FleetStatus) -> list[Text]:
    """What to print below the table: the role fallback, and the latest changes of role with their reasons."""
    lines = []
    if status.in_role_fallback:
        lines.append(Text("No prefill worker can reach a decode worker, so each does both phases.", "red"))
    if status.num_workers_needed:
        lines.append(Text(f"Workers that the load needs: {status.num_workers_needed}"))
        if pinned := [each.info.id for each in status.workers if each.role_state.is_pinned]:
            lines.append(Text(f"Roles that an operator has fixed: {', '.join(pinned)}"))
    changed = [each for each in status.workers if each.role_state.num_changes]
    for each in sorted(changed, key=lambda each: each.role_state.age_s)[:MAX_CHANGES_SHOWN]:
        state = each.role_state
        lines.append(Text(f"{each.info.id} became {each.info.role} {state.age_s:.0f} s ago: {state.reason}"))
    return lines


def _host_tier(heartbeat: Heartbeat) -> str:
    """How full it is. Its counts of blocks are too long for the table, and are in the JSON."""
    total = heartbeat.info.host_blocks_total
    return f"{heartbeat.stats.host_blocks_cached / total:.0%}" if total else ""


def _prefill_first(heartbeat: Heartbeat) -> tuple[bool, str, str]:
    info = heartbeat.info
    return info.role != "prefill", info.role, info.id
