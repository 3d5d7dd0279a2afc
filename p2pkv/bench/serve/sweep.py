"""The search for the highest rate at which enough requests are good, and its plot."""

import math
from pathlib import Path

import numpy as np

from p2pkv.bench.serve.metrics import Metrics

PRECISION = 1.1  # the search ends once a failing rate is within this factor of a passing one
LOW_CONCURRENCY = 0.5  # with fewer requests in flight on average, most requests overlap with no other
_TITLES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Gap between tokens",
    "e2el": "Whole request",
}


def next_rate(passed_by_rate: dict[float, bool]) -> float | None:
    """Double until a rate fails, or halve until one passes, and then bisect. None ends the search."""
    passing = [rate for rate, passed in passed_by_rate.items() if passed]
    failing = [rate for rate, passed in passed_by_rate.items() if not passed]
    if not failing:
        return 2 * max(passing)
    if not passing:
        return min(failing) / 2
    if min(failing) / max(passing) > PRECISION:
        return math.sqrt(max(passing) * min(failing))
    return None


def is_hopeless(shortfall: float, in_flight: float) -> bool:
    """Whether no lower rate can make another `shortfall` of the requests good.

    A lower rate helps only the requests that overlapped with another. At a low load, their share is about
    `in_flight`, the mean number of requests in flight.
    """
    return in_flight < min(LOW_CONCURRENCY, shortfall)


def plot(
    points: list[Metrics], limits_ms: dict[str, float], best_rate: float | None, title: str, path: Path
) -> None:
    from matplotlib.figure import Figure  # the import takes a second, and only a sweep needs it
    from matplotlib.ticker import FuncFormatter

    points = sorted(points, key=lambda point: point.load.rate)
    names = list(dict.fromkeys(("ttft", "tpot", *limits_ms)))
    if not any(point.values_ms("tpot") for point in points):  # every answer had only one token
        names.remove("tpot")
    rates = [point.load.rate for point in points]
    figure = Figure(figsize=(4.6 * len(names), 3.6), dpi=120, layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for label, percentile in ("median", 50), ("p90", 90), ("p99", 99):
            values = [np.percentile(point.values_ms(name) or [np.nan], percentile) for point in points]
            axes.plot(rates, values, "o-", markersize=4, label=label)
        if name in limits_ms:
            axes.axhline(limits_ms[name], color="firebrick", linestyle="--", label="limit")
        if best_rate:
            axes.axvline(best_rate, color="gray", linestyle=":", label=f"best: {best_rate:.3g}/s")
        low, high = axes.get_ylim()
        if high > 20 * max(low, limits_ms.get(name, high) / 4):
            # On a linear scale, one overloaded point would flatten all the others.
            axes.set_yscale("log")
            axes.autoscale()
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        else:
            axes.set_ylim(bottom=0)
        axes.set(title=_TITLES[name], xlabel="Requests a second", ylabel="ms", xlim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path)
