"""Prints a benchmark's rows as a table, and saves them as JSON."""

import json
import logging
import os
import platform
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from p2pkv.bench.saving import save

log = logging.getLogger(__name__)

Row = dict[str, str | int | float | None]


def figure(work: str, measured: float, unit: str) -> Row:
    """A row that has no reference."""
    return {"work": work, "measured": measured, "unit": unit}


def against(work: str, measured: float, reference_name: str, reference: float, unit: str = "ms") -> Row:
    """A row that compares a measurement with a reference."""
    return {
        "work": work,
        "measured": measured,
        "unit": unit,
        "against": reference_name,
        "reference": reference,
        "ratio": measured / reference,
    }


def hardware(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return f"{name}, {os.cpu_count()} CPU cores, torch {torch.__version__}"


def publish(rows: list[Row], device: torch.device, path: Path | None) -> None:
    """Print first, so that the figures are not lost if the file cannot be written."""
    print_rows(rows, hardware(device))
    if path:
        save_rows(rows, hardware(device), path)


def print_rows(rows: list[Row], heading: str) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print(heading, highlight=False, markup=False)
    columns = list(dict.fromkeys(name for row in rows for name in row))
    table = Table(*(name.replace("_", " ") for name in columns), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(_cell(row.get(name)) for name in columns))
    console.print(table)


def save_rows(rows: list[Row], hardware_name: str, path: Path) -> None:
    text = json.dumps({"hardware": hardware_name, "rows": rows}, indent=2) + "\n"
    save(path, text.encode())


def publish_as_they_come(
    rows: Iterable[Row],
    hardware_name: str,
    path: Path | None,
    summarize: Callable[[list[Row]], list[Row]] = lambda rows: [],
) -> None:
    """Log and save each row at once, so that a long run that fails or is killed leaves what it has."""
    done: list[Row] = []
    try:
        for row in rows:
            done.append(row)
            log.info("%s", "; ".join(f"{name} {_cell(value)}" for name, value in row.items()))
            if path:
                save_rows(done + summarize(done), hardware_name, path)
    finally:
        if done:
            print_rows(done + summarize(done), hardware_name)


def _cell(value: str | int | float | None) -> str:
    if value is None:
        return ""
    if not isinstance(value, float):
        return str(value)
    if abs(value) < 10:
        return f"{value:.3f}"
    if abs(value) < 1000:
        return f"{value:.1f}"
    return f"{value:.0f}"
