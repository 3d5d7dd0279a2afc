"""Which transports are worth trying between two engines, best first. A probe then decides."""

import socket
from pathlib import Path

import torch

from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.peers import Card, Transport, TransportChoice
from p2pkv.transfer.cuda import check_cupy, installed_cupy


class NoTransport(Exception):
    pass


def own_card(device: torch.device, transport: TransportChoice, verify: bool) -> Card:
    boot_id = Path("/proc/sys/kernel/random/boot_id")  # unlike the host name, containers share it
    machine = boot_id.read_text().strip() if boot_id.exists() else socket.gethostname()
    gpu, cupy = None, []
    if device.type == "cuda":
        gpu, cupy = str(torch.cuda.get_device_properties(device).uuid), installed_cupy()
        check_cupy(cupy, torch.version.cuda or "none")
    card = Card(machine=machine, gpu=gpu, cupy=bool(cupy), transport=transport, verify=verify)
    if transport != "auto" and (obstacle := _obstacle(transport, card, card)):
        raise SetupError(f"the transport {transport} cannot work: {obstacle}")
    return card


def share_a_gpu(ours: Card, theirs: Card) -> bool:
    return ours.gpu is not None and (ours.machine, ours.gpu) == (theirs.machine, theirs.gpu)


def candidates(sender: Card, receiver: Card) -> list[tuple[Transport, str]]:
    """Each transport to try, with the reason for it."""
    forced = [card.transport for card in (sender, receiver) if card.transport != "auto"]
    if len(set(forced)) > 1:
        raise NoTransport(f"the sender is set to {forced[0]} and the receiver to {forced[1]}")
    if forced:
        if obstacle := _obstacle(forced[0], sender, receiver):
            raise NoTransport(f"the transport {forced[0]} cannot work: {obstacle}")
        return [(forced[0], "forced")]
    if obstacle := _obstacle("nccl", sender, receiver):
        return [("tcp", obstacle)]
    if share_a_gpu(sender, receiver):
        # NCCL is left out: on one GPU it needs settings that cost the whole process NVLink.
        return [("cuda-ipc", "both ends are on one GPU"), ("tcp", "the fallback on one GPU")]
    where = "GPUs of one machine" if sender.machine == receiver.machine else "machines"
    return [("nccl", f"the ends are on two {where}"), ("tcp", f"the fallback between two {where}")]


def _obstacle(transport: Transport, sender: Card, receiver: Card) -> str | None:
    if transport == "tcp":
        return None
    if not (sender.gpu and receiver.gpu):
        return "a pool is on the CPU"
    if not (sender.cupy and receiver.cupy):
        return "CuPy is not installed (cupy-cuda12x or cupy-cuda13x, whichever matches torch)"
    if transport == "cuda-ipc" and sender.machine != receiver.machine:
        return "the ends are on two machines"
    return None
