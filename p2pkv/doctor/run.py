"""The checks in order. A transport that depends on a failed one is not tried."""

import platform
from collections.abc import Iterator

import torch

from p2pkv.doctor import gpu, host
from p2pkv.doctor.driver import driver_release
from p2pkv.doctor.finding import Finding
from p2pkv.doctor.trial import check_transfer
from p2pkv.net.addresses import LOOPBACK, interface_of
from p2pkv.worker.devices import choose_devices


def examine(device: str, address: str, ports: dict[str, int]) -> Iterator[Finding]:
    """`ports` are by their flags."""
    lacks_gpu = not torch.cuda.device_count() and device.startswith(("auto", "cuda"))
    gpus = [] if lacks_gpu else [each for each in choose_devices(device) if each.type == "cuda"]
    yield Finding("ok", "Python", f"{platform.python_version()}, with torch {torch.__version__}")
    if lacks_gpu:
        yield gpu.explain_absence(driver_release(), torch.version.cuda, required=device != "auto")
    needs = [*map(gpu.check_gpu, gpus), *(gpu.check_libraries() if gpus else [])]
    yield from needs
    yield from host.check_limits(bool(gpus))
    yield host.check_key(address)
    listeners = list(host.check_ports(address, ports))
    yield from listeners

    # NCCL then uses the interface that a worker's would.
    ours = address if any(each.verdict == "ok" for each in listeners) and interface_of(address) else LOOPBACK
    if gpus and all(each.verdict != "fail" for each in needs):
        yield check_transfer("cuda-ipc", (gpus[0], gpus[0]), ours)
        yield check_transfer("nccl", (gpus[0], gpus[1 % len(gpus)]), ours)
        yield check_transfer("tcp", (gpus[0], gpus[1 % len(gpus)]), ours)
    else:
        yield check_transfer("tcp", (torch.device("cpu"), torch.device("cpu")), ours)
