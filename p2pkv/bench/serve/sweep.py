"""The search for the highest rate at which enough requests are good, and its plot."""

import math
from pathlib import Path

import numpy as np

from p2pkv.bench.serve.figures import Figures

CLOSE_ENOUGH = 1.1  # between a rate that passes and one that fails
ALONE = 0.5  # with fewer requests in flight, most meet no other
_NAMES = {"ttft": "Time to first token", "tpot": "Time per output token", "e2el": "Whole request"}


def next_rate(passed: dict[float, bool]) -> float | None:
    """Double until a rate fails, or halve until one passes, and then close in. None once that is done."""
    fails = min((rate for rate, good in passed.items() if not good), default=None)
    passes = max((rate for rate, good in passed.items() if good), default=None)
    if fails is None or passes is None:
        return 2 * max(passed) if fails is None else fails / 2
    return math.sqrt(passes * fails) if fails / passes > CLOSE_ENOUGH else None


def is_hopeless(shortfall: float, in_flight: float) -> bool:
    """A lower rate helps only the requests that met another, and their share is about the mean in flight."""
    return in_flight < min(ALONE, shortfall)


def plot(
    points: list[Figures], limits_ms: dict[str, float], best: float | None, title: str, path: Path
) -> None:
    from matplotlib.figure import Figure  # takes a second, which other runs need not wait for
    from matplotlib.ticker import FuncFormatter

    points = sorted(points, key=lambda point: point.run.rate)
    names = list(dict.fromkeys(("ttft", "tpot", *limits_ms)))
    if not any(point.values_ms("tpot") for point in points):  # answers of one token
        names.remove("tpot")
    rates = [point.run.rate for point in points]
    figure = Figure(figsize=(4.6 * len(names), 3.6), dpi=120, layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for label, share in ("median", 50), ("p90", 90), ("p99", 99):
            values = [np.percentile(point.values_ms(name) or [np.nan], share) for point in points]
            axes.plot(rates, values, "o-", markersize=4, label=label)
        if name in limits_ms:
            axes.axhline(limits_ms[name], color="firebrick", linestyle="--", label="limit")
        if best:
            axes.axvline(best, color="gray", linestyle=":", label=f"best: {best:.3g}/s")
        low, high = axes.get_ylim()
        if high > 20 * max(low, limits_ms.get(name, high) / 4):  # or an overload flattens all the rest
            axes.set_yscale("log")
            axes.autoscale()
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        else:
            axes.set_ylim(bottom=0)
        axes.set(title=_NAMES[name], xlabel="Requests a second", ylabel="ms", xlim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path)
