"""A plan as a table, a plot, JSON, and the command that starts its best layout."""

import json
import math
import shlex
from dataclasses import asdict
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from p2pkv.bench.saving import save, writing
from p2pkv.planner.profile import Profile
from p2pkv.planner.search import Experiment, Search
from p2pkv.planner.simulation.clients import Outcome
from p2pkv.planner.simulation.fleet import Layout

JSON_VERSION = 1
# In a run that lasts fewer times these mean latencies, a queue that grows without end may not show yet.
MIN_RUN_TO_LATENCY = {"ttft": 20, "e2el": 4}
_COLOURS = {"split": "tab:blue", "colocated": "tab:gray", "balanced": "tab:green"}


def command_for(layout: Layout, profile: Profile) -> str:
    words = ["p2pkv", "serve", profile.model, *profile.flags, *layout.flags]
    if profile.flag_value("--load-format") == "dummy":  # a plan is for the real weights and tokenizer
        _remove_flag(words, "--load-format")
        _remove_flag(words, "--tokenizer")
    if layout.max_num_batched_tokens != profile.max_num_batched_tokens:
        _remove_flag(words, "--max-num-batched-tokens")
        words += "--max-num-batched-tokens", str(layout.max_num_batched_tokens)
    for name, target_s in zip(("ttft", "tpot", "itl"), layout.targets or (), strict=False):
        if math.isfinite(target_s):
            words += f"--target-{name}-ms", f"{1000 * target_s:g}"
    return shlex.join(words)


def _remove_flag(words: list[str], name: str) -> None:
    if name in words:
        index = words.index(name)
        del words[index : index + 2]


class Plan:
    """The searches' results. It only reads them."""

    def __init__(
        self, experiment: Experiment, searches: dict[Layout, Search], given_rate: float | None
    ) -> None:
        self._experiment = experiment
        self._workload = experiment.workload
        self._searches = searches
        self._given_rate = given_rate
        # On a tie the balanced fleet wins, since it also follows a load that changes.
        best = max(searches, key=lambda layout: (searches[layout].goodput, layout.targets is not None))
        self._is_unbounded = any(search.is_unbounded for search in searches.values())
        self.best = best if searches[best].goodput and not self._is_unbounded else None

    @property
    def title(self) -> str:
        profile = self._experiment.profile
        num_gpus = sum(next(iter(self._searches)).counts.values()) * profile.tensor_parallel_size
        device_name, _, _ = profile.hardware.partition(",")
        noun = "" if profile.is_gpu else " CPU"
        return f"{profile.model} on {num_gpus} x {device_name}{noun}, simulated"

    def print(self) -> None:
        console = Console(markup=False, highlight=False, emoji=False)
        if not console.is_terminal:
            console.width = 200
        console.print(self.title)
        console.print(self._goodput_table())
        if self._given_rate:
            console.print(f"At {self._given_rate:g} {self._workload.unit}:")
            console.print(self._latency_table())
        if self._is_unbounded:
            console.print(
                "Some layouts meet the limits at any rate, so there is no best. Raise --num-prompts, and "
                "give --goodput a ttft or an e2el. Without one, a queue costs nothing."
            )
            return
        if self.best is None:
            console.print("No layout meets these limits, even at a low rate.")
            return
        if warning := self._warning(self._searches[self.best]):
            console.print(warning)
        console.print(f"The best is {self.best.name}:\n")
        console.print(f"  {command_for(self.best, self._experiment.profile)}\n", soft_wrap=True)

    def save_json(self, path: Path) -> None:
        experiment = self._experiment
        layouts = [
            {
                "name": layout.name,
                **layout.counts,
                "max_num_batched_tokens": layout.max_num_batched_tokens,
                "balanced": layout.targets is not None,
                "goodput": search.goodput,
                "failing_rate": search.failing_rate if math.isfinite(search.failing_rate) else None,
                "replay_speed": self._replay_speed(search),
                "at_goodput": search.at_goodput and asdict(search.at_goodput),
                "at_request_rate": search.at_given_rate and asdict(search.at_given_rate),
                "command": command_for(layout, experiment.profile),
            }
            for layout, search in self._searches.items()
        ]
        content = {
            "version": JSON_VERSION,
            "simulated": True,
            "model": experiment.profile.model,
            "hardware": experiment.profile.hardware,
            "limits_ms": experiment.limits_ms,
            "attainment": experiment.attainment,
            "unit": self._workload.unit,
            "num_requests": self._workload.num_requests,
            "request_rate": self._given_rate,
            "best": self.best and self.best.name,
            "layouts": layouts,
        }
        save(path, json.dumps(content, indent=2).encode() + b"\n")

    def save_plot(self, path: Path) -> None:
        from matplotlib.figure import Figure  # the import takes a second

        layouts = list(self._searches)
        figure = Figure(figsize=(7.5, 1.3 + 0.3 * len(layouts)), dpi=120, layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(
            range(len(layouts)),
            [self._searches[layout].goodput for layout in layouts],
            tick_label=[layout.name for layout in layouts],
            color=[_COLOURS[layout.kind] for layout in layouts],
        )
        axes.bar_label(bars, [_goodput(search) for search in self._searches.values()], padding=3)
        axes.invert_yaxis()
        axes.margins(x=0.2)
        limits = ", ".join(f"{name} {ms:g} ms" for name, ms in self._experiment.limits_ms.items())
        axes.set_xlabel(f"Goodput in {self._workload.unit}, within {limits}")
        figure.suptitle(self.title, parse_math=False, fontsize="medium")
        with writing(path):
            figure.savefig(path)

    def _goodput_table(self) -> Table:
        is_trace = self._workload.trace_rate is not None
        headers = [
            f"goodput, {self._workload.unit}",
            "fails at",
            *(["replay speed"] if is_trace else []),
            "mean TTFT, ms",
            "mean TPOT, ms",
            "hits",
        ]
        table = _table(headers)
        for layout, search in self._searches.items():
            cells = [_goodput(search), "" if search.is_unbounded else _rounded(search.failing_rate)]
            if is_trace:
                cells.append(f"{self._replay_speed(search):.3g}x")
            if outcome := search.at_goodput:
                cells += *_latencies(outcome), f"{outcome.hit_rate:.0%}"
            table.add_row(
                _label(layout, search.at_goodput), *cells, style="bold" if layout == self.best else None
            )
        return table

    def _latency_table(self) -> Table:
        table = _table(["good", "mean TTFT, ms", "mean TPOT, ms"])
        for layout, search in self._searches.items():
            if outcome := search.at_given_rate:
                table.add_row(_label(layout, outcome), f"{outcome.attainment:.0%}", *_latencies(outcome))
        return table

    def _replay_speed(self, search: Search) -> float | None:
        return search.goodput / self._workload.trace_rate if self._workload.trace_rate else None

    def _warning(self, best: Search) -> str | None:
        assert best.at_goodput
        count = len(self._workload.conversations)
        run_s = count / best.goodput
        means_ms = best.at_goodput.mean_ms
        needed_s = max(times * means_ms[name] / 1000 for name, times in MIN_RUN_TO_LATENCY.items())
        if run_s >= needed_s:
            return None
        num_needed = math.ceil(count * needed_s / run_s / 100) * 100
        return (
            f"At the best rate the requests all arrive within {run_s:.1f} s, which flatters every layout, "
            f"and may change their order. For a load that lasts, use --num-prompts {num_needed} or more."
        )


def _rounded(rate: float) -> str:
    return f"{float(f'{rate:.3g}'):g}"


def _goodput(search: Search) -> str:
    rounded = _rounded(search.goodput)
    return f"at least {rounded}" if search.is_unbounded else rounded


def _label(layout: Layout, outcome: Outcome | None) -> str:
    if not (layout.targets and outcome):
        return layout.name
    roles = outcome.final_roles
    ending = f"{roles['prefill']}P{roles['decode']}D" if "prefill" in roles else "colocated"
    return f"balanced, ending as {ending}"


def _table(headers: list[str]) -> Table:
    table = Table("layout", box=box.SIMPLE_HEAD)
    for header in headers:
        table.add_column(header, justify="right")
    return table


def _latencies(outcome: Outcome) -> list[str]:
    return [f"{outcome.mean_ms[name]:.1f}" if name in outcome.mean_ms else "" for name in ("ttft", "tpot")]
