"""A run's figures on the terminal and in a file."""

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
from p2pkv.bench.serve.figures import Figures
from p2pkv.bench.serve.server import Json

MOST_CAUSES = 5
_LINES = {
    "completed": ("Successful requests", "d"),
    "failed": ("Failed requests", "d"),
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
    "canaries": ("Canaries", "d"),
    "canaries_garbled": ("Garbled canaries", "d"),
    "canaries_failed": ("Failed canaries", "d"),
    "canary_worst_gap": ("Their worst log-prob gap", ".3g"),
}


class Report:
    """Checks that it can save before the run begins."""

    def __init__(self, config: ResultConfig, head: Json, sweep: bool) -> None:
        self._config = config
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._head = {"date": (date := f"{datetime.now():%Y%m%d-%H%M%S}"), **head, "label": config.label}
        self._head |= config.notes
        seats = f"-concurrency{head['max_concurrency']}" if head["max_concurrency"] else ""
        load = "sweep" if sweep else f"{head['request_rate']}qps"
        model = head["model_id"].rstrip("/").split("/")[-1]
        name = re.sub(r"[^\w.+=-]", "_", f"{config.label or head['backend']}-{load}{seats}-{model}-{date}")
        self.path = (config.result_dir or Path()) / (config.result_filename or f"{name}.json")
        if config.saves or sweep:
            self._check_path()

    def summary(self, figures: Figures) -> Json:
        summary = {"num_prompts": len(figures.run.replies), "request_rate": rate_entry(figures.run.rate)}
        summary |= figures.summary(self._config.latencies, self._config.percentiles)
        return summary | (figures.details() if self._config.save_detailed else {})

    def show(self, figures: Figures, summary: Json) -> None:
        totals = Table("", "", box=None, show_header=False)
        totals.columns[1].justify = "right"
        for key, (text, form) in _LINES.items():
            if summary.get(key) is not None:
                totals.add_row(text, format(summary[key], form))
            elif key == "cache_hit_rate":
                totals.add_row(text, "not reported")
        names = ["mean", "median", "std", *(f"p{each:g}" for each in self._config.percentiles)]
        latencies = Table("ms", *names, box=box.SIMPLE_HEAD)
        for column in latencies.columns[1:]:
            column.justify = "right"
        for latency in self._config.latencies:
            latencies.add_row(latency, *(f"{summary[f'{name}_{latency}_ms']:.2f}" for name in names))
        self._console.print(totals, latencies)
        for cause, count in figures.errors.most_common(MOST_CAUSES):
            self.say(f"{count} failed: {cause}")
        if tally := figures.run.canaries:
            for what, causes in ("was garbled", tally.garbled), ("failed", tally.failed):
                for cause in list(dict.fromkeys(causes))[:MOST_CAUSES]:
                    self.say(f"A canary {what}: {cause}")

    def say(self, text: str) -> None:
        self._console.print(text)

    def save(self, result: Json) -> None:
        if self._config.saves:
            save(self.path, json.dumps(self._head | result).encode(), self._config.append_result)
            self.say(f"Saved {self.path}")

    def _check_path(self) -> None:
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            existed = self.path.exists()
            self.path.open("a").close()
            if not existed:
                self.path.unlink()


def rate_entry(rate: float) -> float | str:
    """JSON has no infinity."""
    return "inf" if math.isinf(rate) else rate
