"""The parts of the engine benchmark."""

import logging
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import torch

from p2pkv.bench.engine import cpu, hybrid, memory, proxy, served, steps
from p2pkv.bench.report import Row
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

T = TypeVar("T")

GPU_PARTS = ("steps", "http", "hybrid")
PARTS = (*GPU_PARTS, "proxy", "cpu", "memory")


def _apart(measure: Callable[[torch.device], T], device: torch.device) -> T:
    """In a process of its own, which takes its GPU memory with it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, device).result()


def run(device: torch.device, parts: list[str]) -> list[Row]:
    on_gpu = device.type == "cuda"
    parts = parts or [*(GPU_PARTS if on_gpu else ["cpu"]), "proxy", "memory"]
    for part in parts:
        if part not in PARTS:
            raise SetupError(f"--only must be one of {', '.join(PARTS)}, not {part!r}")
        if part in GPU_PARTS and not on_gpu:
            raise SetupError(f"--only {part} needs a GPU")
    rows = []
    if {"steps", "http"} & set(parts):
        log.info("measuring the step loop")
        measured = _apart(steps.measure, device)
        rows += measured.rows
    others = {
        "http": lambda: served.measure(device, measured),
        "hybrid": lambda: _apart(hybrid.measure, device),
        "proxy": proxy.measure,
        "cpu": cpu.measure,
        "memory": lambda: memory.measure(device),
    }
    for part, measure in others.items():
        if part in parts:
            log.info("measuring %s", part)
            rows += measure()
    return rows
