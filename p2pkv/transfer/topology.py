"""Which transports are worth trying between two engines, best first. A link's probe then decides."""

import socket
from pathlib import Path
from typing import NamedTuple

import torch

from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.peers import PeerInfo, Transport, TransportChoice
from p2pkv.transfer.cuda import check_cupy, installed_cupy

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")  # unlike the host name, a machine's containers share it


class NoTransport(Exception):
    """The two engines' settings leave no transport to try."""


class Candidate(NamedTuple):
    transport: Transport
    reason: str  # for the operator


def describe_engine(device: torch.device, transport: TransportChoice, verify: bool) -> PeerInfo:
    """What an engine in this process tells its peers, without its addresses."""
    machine = _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else socket.gethostname()
    gpu = None
    cupy_builds = []
    if device.type == "cuda":
        gpu = str(torch.cuda.get_device_properties(device).uuid)
        cupy_builds = installed_cupy()
        check_cupy(cupy_builds, torch.version.cuda or "none")
    info = PeerInfo(machine=machine, gpu=gpu, cupy=bool(cupy_builds), transport=transport, verify=verify)
    if transport != "auto" and (reason := _why_unusable(transport, info, info)):
        raise SetupError(f"the transport {transport} cannot work: {reason}")
    return info


def share_a_gpu(ours: PeerInfo, theirs: PeerInfo) -> bool:
    return ours.gpu is not None and ours.machine == theirs.machine and ours.gpu == theirs.gpu


def candidates(sender: PeerInfo, receiver: PeerInfo) -> list[Candidate]:
    forced = receiver.transport if sender.transport == "auto" else sender.transport
    if forced != "auto":
        if receiver.transport not in ("auto", forced):
            raise NoTransport(f"the sender is set to {forced} and the receiver to {receiver.transport}")
        if reason := _why_unusable(forced, sender, receiver):
            raise NoTransport(f"the transport {forced} cannot work: {reason}")
        return [Candidate(forced, "forced")]

    if reason := _why_unusable("nccl", sender, receiver):  # then CUDA IPC is unusable too
        return [Candidate("tcp", reason)]
    if share_a_gpu(sender, receiver):
        # NCCL is left out. On one GPU it needs settings that turn NVLink off for the whole process.
        return [
            Candidate("cuda-ipc", "both ends are on one GPU"),
            Candidate("tcp", "the fallback on one GPU"),
        ]
    where = "GPUs of one machine" if sender.machine == receiver.machine else "machines"
    return [
        Candidate("nccl", f"the ends are on two {where}"),
        Candidate("tcp", f"the fallback between two {where}"),
    ]


def _why_unusable(transport: Transport, sender: PeerInfo, receiver: PeerInfo) -> str | None:
    if transport == "tcp":
        return None
    if not (sender.gpu and receiver.gpu):
        return "a pool is on the CPU"
    if not (sender.cupy and receiver.cupy):
        return "CuPy is not installed (cupy-cuda12x or cupy-cuda13x, whichever matches torch)"
    if transport == "cuda-ipc" and sender.machine != receiver.machine:
        return "the ends are on two machines"
    return None
