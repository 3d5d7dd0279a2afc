"""The fleet as a table. With an earlier survey, it has rates too."""

from collections import Counter

from rich.table import Table
from rich.text import Text

from p2pkv.protocol.control import Heartbeat

# A column's counters, and its unit.
_RATES = {
    "prompt/s": (("prompt_tokens_computed", "tokens_recomputed"), 1),
    "output/s": (("tokens_generated",), 1),
    "KV MB/s": (("kv_bytes_sent", "kv_bytes_received"), 1e6),
}
WIDE = 140  # columns of a terminal that holds everything
_SHORT = {"running": "run", "waiting": "wait"}


def fleet_table(
    width: int, now: dict[str, Heartbeat], before: dict[str, Heartbeat] | None = None, seconds: float = 0
) -> Table:
    rates = {} if before is None else _RATES
    numbers = "pid", "running", "waiting", "blocks", *rates
    names, narrow = ["id", "role", "state", "device", *numbers, "links"], width < WIDE
    if narrow and rates:  # a row's colour still shows a drain
        names = [name for name in names if name not in ("state", "device", "pid")]
    table = Table(box=None, pad_edge=False, collapse_padding=narrow)
    for name in names:
        table.add_column(
            _SHORT.get(name, name) if narrow else name,
            justify="right" if name in numbers else "left",
            overflow="fold",
            no_wrap=name not in ("KV MB/s", "links"),
        )
    for beat in sorted(
        now.values(), key=lambda beat: (beat.info.role != "prefill", beat.info.role, beat.info.id)
    ):
        row = beat.describe()
        row["blocks"] = f"{row['blocks_in_use']}/{row['blocks_total']}"
        links = Counter(link.transport or link.state for link in beat.links)
        row["links"] = ", ".join(f"{count} {kind}" for kind, count in links.items())
        earlier = (before or {}).get(beat.info.id)
        for name, (counters, unit) in rates.items():
            row[name] = ""
            if earlier:
                gain = sum(getattr(beat.stats, each) - getattr(earlier.stats, each) for each in counters)
                row[name] = f"{gain / unit / seconds:.{int(unit > 1)}f}"
        style = "red" if "failed" in links else "yellow" if beat.drain or "opening" in links else None
        table.add_row(*(Text(str(row[name])) for name in names), style=style)
    if not now:
        table.caption = "No worker has joined."
    return table
