"""The parts of the engine benchmark."""

import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch

from p2pkv.bench.engine import cpu, memory, proxy, served, steps
from p2pkv.bench.report import Row
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

GPU_PARTS = ("steps", "http")
PARTS = (*GPU_PARTS, "proxy", "cpu", "memory")


def run(device: torch.device, parts: list[str]) -> list[Row]:
    on_gpu = device.type == "cuda"
    parts = parts or [*(GPU_PARTS if on_gpu else ["cpu"]), "proxy", "memory"]
    for part in parts:
        if part not in PARTS:
            raise SetupError(f"--only must be one of {', '.join(PARTS)}, not {part!r}")
        if part in GPU_PARTS and not on_gpu:
            raise SetupError(f"--only {part} needs a GPU")
    rows = []
    if set(parts) & set(GPU_PARTS):
        log.info("measuring the step loop")
        # In a process of its own, which takes its GPU memory with it.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            measured = pool.submit(steps.measure, device).result()
        rows += measured.rows
    others = {
        "http": lambda: served.measure(device, measured),
        "proxy": proxy.measure,
        "cpu": cpu.measure,
        "memory": lambda: memory.measure(device),
    }
    for part, measure in others.items():
        if part in parts:
            log.info("measuring %s", part)
            rows += measure()
    return rows
