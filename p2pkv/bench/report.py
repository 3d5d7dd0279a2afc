"""Prints a benchmark's rows as a table, and saves them as JSON."""

import json
import os
import platform
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from p2pkv.bench.saving import save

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
    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print(hardware(device), highlight=False)
    columns = list(dict.fromkeys(name for row in rows for name in row))
    table = Table(*(name.replace("_", " ") for name in columns), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(_cell(row.get(name)) for name in columns))
    console.print(table)
    if path:
        text = json.dumps({"hardware": hardware(device), "rows": rows}, indent=2) + "\n"
        save(path, text.encode())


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
