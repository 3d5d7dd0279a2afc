"""Prints a load test's metrics, and saves them in a file."""

import json
import math
import re
from datetime import datetime
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from p2pkv.bench.saving import save, writing
from p2pkv.bench.serve.config import ResultConfig
from p2pkv.bench.serve.metrics import TURN_LATENCIES, Metrics
from p2pkv.bench.serve.prompts import Json

MAX_CAUSES_SHOWN = 5
WARM_CACHE_MARGIN = 0.02  # a hit rate this far above the possible one is more than a difference in counting
# The label and the number format for each key of the summary that is printed.
_TOTALS = {
    "completed": ("Successful requests", "d"),
    "failed": ("Failed requests", "d"),
    "requests_too_long": ("Requests left out as too long", "d"),
    "conversations_completed": ("Successful conversations", "d"),
    "conversations_failed": ("Failed conversations", "d"),
    "duration": ("Duration (s)", ".2f"),
    "total_input_tokens": ("Input tokens", "d"),
    "total_output_tokens": ("Output tokens", "d"),
    "request_throughput": ("Requests/s", ".2f"),
    "request_goodput": ("Good requests/s", ".2f"),
    "goodput_attainment": ("Good requests", ".1%"),
    "output_throughput": ("Output tokens/s", ".1f"),
    "total_token_throughput": ("All tokens/s", ".1f"),
    "max_concurrent_requests": ("Most requests within a second", "d"),
    "cache_hit_rate": ("Prompt tokens from the cache", ".1%"),
    "possible_cache_hit_rate": ("The best possible", ".1%"),
    "canaries": ("Canaries", "d"),
    "canaries_garbled": ("Garbled canaries", "d"),
    "canaries_failed": ("Failed canaries", "d"),
    "canary_worst_gap": ("Their worst log-prob gap", ".3g"),
}


class Report:
    """Checks on creation that its file can be written, so that a bad path shows before the load begins."""

    def __init__(self, config: ResultConfig, settings: Json, sweep: bool, multi_turn: bool = False) -> None:
        self._config = config
        self._multi_turn = multi_turn
        self._latencies = [*config.latencies, *TURN_LATENCIES] if multi_turn else config.latencies
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        date = f"{datetime.now():%Y%m%d-%H%M%S}"
        self._header = {"date": date, **settings, "label": config.label, **config.metadata_fields}
        filename = config.result_filename or _default_filename(config.label, settings, sweep, date)
        self.path = (config.result_dir or Path()) / filename
        if config.should_save or sweep:
            self._check_path()

    def summary(self, metrics: Metrics) -> Json:
        summary = {"num_prompts": len(metrics.load.replies), "request_rate": json_number(metrics.load.rate)}
        summary |= metrics.summary(self._latencies, self._config.percentiles)
        if self._multi_turn:
            summary |= metrics.conversation_totals()
        if self._config.save_detailed:
            summary |= metrics.details()
        return summary

    def show(self, metrics: Metrics, summary: Json) -> None:
        self._console.print(_totals_table(summary), self._latency_table(summary))
        hit_rate = summary["cache_hit_rate"]
        possible_hit_rate = summary["possible_cache_hit_rate"]
        if hit_rate is None and summary["completed"]:
            self.print(
                "The server reports no usage.prompt_tokens_details.cached_tokens, so its hit rate is unknown."
            )
        elif hit_rate and hit_rate > possible_hit_rate + WARM_CACHE_MARGIN:
            self.print("The cache held some of these prompts before the run. Reset it, or change --seed.")
        for cause, count in metrics.errors.most_common(MAX_CAUSES_SHOWN):
            self.print(f"{count} failed: {cause}")
        canaries = metrics.load.canaries
        if canaries:
            for outcome, causes in ("was garbled", canaries.garbled), ("failed", canaries.failed):
                distinct_causes = list(dict.fromkeys(causes))
                for cause in distinct_causes[:MAX_CAUSES_SHOWN]:
                    self.print(f"A canary {outcome}: {cause}")

    def print(self, text: str) -> None:
        self._console.print(text)

    def save(self, result: Json) -> None:
        if self._config.should_save:
            save(self.path, json.dumps(self._header | result).encode(), self._config.append_result)
            self.print(f"Saved {self.path}")

    def _latency_table(self, summary: Json) -> Table:
        statistics = [
            "mean",
            "median",
            "std",
            *(f"p{percentile:g}" for percentile in self._config.percentiles),
        ]
        table = Table("ms", *statistics, box=box.SIMPLE_HEAD)
        for column in table.columns[1:]:
            column.justify = "right"
        for latency in self._latencies:
            values = [summary[f"{statistic}_{latency}_ms"] for statistic in statistics]
            table.add_row(latency, *(f"{value:.2f}" for value in values))
        return table

    def _check_path(self) -> None:
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            existed = self.path.exists()
            self.path.open("a").close()
            if not existed:
                self.path.unlink()


def json_number(value: float) -> float | str:
    """JSON has no infinity, so it is written as a string."""
    return "inf" if math.isinf(value) else value


def _default_filename(label: str | None, settings: Json, sweep: bool, date: str) -> str:
    parts = [label or settings["backend"]]
    parts.append("sweep" if sweep else f"{settings['request_rate']}qps")
    if settings["max_concurrency"]:
        parts.append(f"concurrency{settings['max_concurrency']}")
    parts.append(settings["model_id"].rstrip("/").split("/")[-1])
    parts.append(date)
    return re.sub(r"[^\w.+=-]", "_", "-".join(parts)) + ".json"


def _totals_table(summary: Json) -> Table:
    table = Table("", "", box=None, show_header=False)
    table.columns[1].justify = "right"
    for key, (label, number_format) in _TOTALS.items():
        if key == "requests_too_long" and not summary[key]:
            continue
        if summary.get(key) is not None:
            table.add_row(label, format(summary[key], number_format))
        elif key == "cache_hit_rate":
            table.add_row(label, "not reported")
    return table
