"""Checks the GPU, and the libraries that a worker needs in order to use it."""

import os
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch

from p2pkv.doctor.finding import Finding
from p2pkv.protocol.errors import SetupError
from p2pkv.transfer.cuda import check_cupy, installed_cupy
from p2pkv.transfer.transports import nccl_communicator

GIB = 1 << 30


def explain_missing_gpu(driver: int | None, torch_cuda: str | None, required: bool) -> Finding:
    """Say why torch sees no GPU. `driver` is the newest major CUDA release that the driver supports."""
    if driver is None:
        fix = "If it has one, install NVIDIA's driver; a container also needs `--gpus all`."
        if required:
            return Finding("fail", "GPU", "found no NVIDIA driver with a GPU", fix)
        return Finding("warn", "GPU", "there is none, so workers will run on the CPU", fix)
    install = f'pip install ".[cuda{min(driver, 13)}]"'
    if driver < 12:
        return Finding(
            "fail", "GPU", f"the driver is for CUDA {driver}", "Update it to one for CUDA 12 or 13."
        )
    if torch_cuda is None or int(torch_cuda.partition(".")[0]) > driver:
        built = f"CUDA {torch_cuda}" if torch_cuda else "the CPU"
        detail = f"torch is built for {built}, and the driver runs CUDA {driver}"
        return Finding("fail", "GPU", detail, f"Uninstall torch, and run {install} in the clone.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        detail = f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU"
        return Finding("fail", "GPU", detail, "Unset it, or pass --device cpu.")
    fix = "Check that this user may open /dev/nvidia*, and restart after a driver update."
    return Finding("fail", "GPU", "the driver has a GPU, but torch cannot open it", fix)


def check_gpu(device: torch.device) -> Finding:
    try:
        name = torch.cuda.get_device_name(device)
        free, total = torch.cuda.mem_get_info(device)
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        fix = "See that nvidia-smi shows it healthy and not full, and that this torch supports it."
        return Finding("fail", str(device), str(error).partition("\n")[0], fix)
    detail = f"{name}, {free / GIB:.0f} of {total / GIB:.0f} GiB free"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return Finding("warn", str(device), f"{detail}; it has no bfloat16", "Pass --dtype float16.")
    if free < 0.9 * total:
        fix = "End what nvidia-smi lists on it, or lower --gpu-memory-utilization."
        return Finding("warn", str(device), detail, fix)
    return Finding("ok", str(device), detail)


def check_libraries() -> Iterator[Finding]:
    compiler = shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang")
    if compiler and Path(sysconfig.get_path("include"), "Python.h").exists():
        yield Finding("ok", "Compiler", compiler)
    else:
        detail = "Triton needs a C compiler and Python's headers"
        yield Finding("fail", "Compiler", detail, "On Debian or Ubuntu: apt install gcc python3-dev")

    release = torch.version.cuda or ""
    fix = f"Uninstall any CuPy, and run pip install cupy-cuda{release.partition('.')[0]}x."
    try:
        check_cupy(installed_cupy(), release)
        import cupy
    except (SetupError, ImportError) as error:
        yield Finding("fail", "CuPy", str(error).strip().partition("\n")[0], fix)
        return
    yield Finding("ok", "CuPy", f"{cupy.__version__}, beside torch for CUDA {release}")
    try:
        version = nccl_communicator.version()
    except Exception as error:  # CuPy raises several types of error for a missing library
        fix = "NCCL comes with torch's CUDA build from PyPI; install torch again."
        yield Finding("fail", "NCCL", f"CuPy cannot load it: {error}", fix)
    else:
        yield Finding("ok", "NCCL", version)
