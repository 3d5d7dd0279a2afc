"""Runs the checks in order. The GPU transports are tried only if the GPU and its libraries passed."""

import platform
from collections.abc import Iterator

import torch

from p2pkv.doctor import gpu, host
from p2pkv.doctor.driver import driver_release
from p2pkv.doctor.finding import Finding
from p2pkv.doctor.transfer import check_transfer
from p2pkv.net.addresses import LOOPBACK, interface_of
from p2pkv.worker.devices import choose_devices


def run_checks(device_name: str, address: str, port_by_flag: dict[str, int]) -> Iterator[Finding]:
    is_gpu_missing = torch.cuda.device_count() == 0 and device_name.startswith(("auto", "cuda"))
    gpus = []
    if not is_gpu_missing:
        gpus = [device for device in choose_devices(device_name) if device.type == "cuda"]
    yield Finding("ok", "Python", f"{platform.python_version()}, with torch {torch.__version__}")
    if is_gpu_missing:
        yield gpu.explain_missing_gpu(driver_release(), torch.version.cuda, required=device_name != "auto")
    gpu_findings = [gpu.check_gpu(device) for device in gpus]
    if gpus:
        gpu_findings += gpu.check_libraries()
    yield from gpu_findings
    yield from host.check_limits(on_gpu=bool(gpus))
    yield host.check_key(address)
    port_findings = list(host.check_ports(address, port_by_flag))
    yield from port_findings

    # If the given address works, the transfers use it, so that NCCL takes the same interface as a worker.
    can_listen = any(finding.verdict == "ok" for finding in port_findings)
    transfer_host = address if can_listen and interface_of(address) else LOOPBACK
    if gpus and all(finding.verdict != "fail" for finding in gpu_findings):
        first = gpus[0]
        second = gpus[1] if len(gpus) > 1 else first
        yield check_transfer("cuda-ipc", first, first, transfer_host)
        yield check_transfer("nccl", first, second, transfer_host)
        yield check_transfer("tcp", first, second, transfer_host)
    else:
        cpu = torch.device("cpu")
        yield check_transfer("tcp", cpu, cpu, transfer_host)
