"""What `--device` means on this machine."""

import re

import torch

from p2pkv.protocol.errors import SetupError


def choose_devices(name: str) -> list[torch.device]:
    """Every device that `--device` allows."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise SetupError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if name == "cpu" or (name == "auto" and not gpus):
        return [torch.device("cpu")]
    chosen = [gpu for gpu in gpus if name in ("auto", "cuda", str(gpu))]
    if not chosen:
        raise SetupError(f"--device {name} is not available: torch {torch.__version__} sees {len(gpus)} GPUs")
    return chosen


def spread(first: torch.device, ranks: int, gpus: int) -> list[torch.device]:
    """The device of each rank. Ranks take consecutive GPUs, and wrap around if there are too few."""
    if first.type == "cpu":
        return [first] * ranks
    return [torch.device("cuda", (first.index + rank) % gpus) for rank in range(ranks)]


def check_device(device: torch.device) -> None:
    """Raises a RuntimeError if any CUDA stream has met a fault, after which the device is beyond use."""
    if device.type == "cuda":
        torch.cuda.default_stream(device).query()
