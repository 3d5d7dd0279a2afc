"""Runs the chosen parts of the engine benchmark."""

import logging
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import TypeVar

import torch

from p2pkv.bench.engine import (
    agents,
    cpu,
    experts,
    hybrid,
    latent,
    loading,
    memory,
    proxy,
    quantized,
    routing,
    saturated,
    served,
    shapes,
    steps,
    windows,
)
from p2pkv.bench.report import Row
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

T = TypeVar("T")

GPU_PARTS = (
    "steps",
    "shapes",
    "http",
    "hybrid",
    "experts",
    "fp8",
    "mxfp4",
    "delta-net",
    "latent",
    "saturated",
)
PARTS = (*GPU_PARTS, "windows", "loading", "proxy", "agents", "routing", "cpu", "memory")


def in_subprocess(measure: Callable[[torch.device], T], device: torch.device) -> T:
    """Measure in a process of its own, so that its GPU memory is free again afterwards."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result = pool.submit(measure, device).result()
    log.info("measured %s", result)  # a run that is interrupted prints no table
    return result


def _shapes_rows(device: torch.device) -> list[Row]:
    rows = in_subprocess(shapes.measure, device)
    for name in shapes.OTHER_MODELS:
        rows += in_subprocess(partial(shapes.other_model_rows, name), device)
    return rows


def _fp8_rows(device: torch.device) -> list[Row]:
    rows = []
    for scaling in quantized.QUANTIZATION_CONFIGS:
        rows += in_subprocess(partial(quantized.llama_rows, scaling), device)
    return rows + in_subprocess(quantized.qwen_rows, device)


def run(device: torch.device, parts: list[str]) -> list[Row]:
    """With no `parts`, run those that suit the device, except the ones that need a large GPU or disk."""
    on_gpu = device.type == "cuda"
    if not parts:
        device_parts = ("steps", "shapes", "http", "hybrid", "windows") if on_gpu else ("cpu",)
        parts = [*device_parts, "proxy", "agents", "routing", "memory"]
    for part in parts:
        if part not in PARTS:
            raise SetupError(f"--only must be one of {', '.join(PARTS)}, not {part!r}")
        if part in GPU_PARTS and not on_gpu:
            raise SetupError(f"--only {part} needs a GPU")
    rows = []
    if "steps" in parts or "http" in parts:  # the step loop's times are the reference for those over HTTP
        log.info("measuring the step loop")
        step_times = in_subprocess(steps.measure, device)
        rows += step_times.rows
    other_parts = {
        "shapes": lambda: _shapes_rows(device),
        "http": lambda: served.measure(device, step_times),
        "hybrid": lambda: in_subprocess(hybrid.measure, device),
        "experts": lambda: in_subprocess(experts.measure, device),
        "fp8": lambda: _fp8_rows(device),
        "mxfp4": lambda: in_subprocess(quantized.gpt_oss_rows, device),
        "delta-net": lambda: in_subprocess(quantized.delta_net_rows, device),
        "latent": lambda: in_subprocess(latent.measure, device),
        "saturated": lambda: saturated.measure(device),
        "windows": lambda: windows.measure(device),
        "loading": lambda: in_subprocess(loading.measure, device),
        "proxy": proxy.measure,
        "agents": agents.measure,
        "routing": routing.measure,
        "cpu": cpu.measure,
        "memory": lambda: memory.measure(device),
    }
    for part, measure in other_parts.items():
        if part in parts:
            log.info("measuring %s", part)
            rows += measure()
    return rows
