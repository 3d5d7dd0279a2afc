"""The choice of transport, of CuPy and of GPUs, on described machines."""

import pytest
import torch

from p2pkv.cli.serve import place
from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.peers import Card
from p2pkv.transfer.cuda import check_cupy
from p2pkv.transfer.topology import NoTransport, candidates
from p2pkv.worker.config import WorkerConfig


def card(machine="a", gpu="0", cupy=True, transport="auto"):
    return Card(machine=machine, gpu=gpu, cupy=cupy, transport=transport)


@pytest.mark.parametrize(
    ("other", "order", "why"),
    [
        (card(), ["cuda-ipc", "tcp"], "one GPU"),
        (card(gpu="1"), ["nccl", "tcp"], "two GPUs of one machine"),
        (card(machine="b"), ["nccl", "tcp"], "two machines"),
        (card(gpu=None), ["tcp"], "on the CPU"),
        (card(cupy=False), ["tcp"], "CuPy is not installed"),
        (card(transport="nccl"), ["nccl"], "forced"),
        (card(gpu="1", transport="cuda-ipc"), ["cuda-ipc"], "forced"),
    ],
)
def test_candidates(other, order, why):
    for found in candidates(card(), other), candidates(other, card()):
        assert [transport for transport, _ in found] == order
        assert why in found[0][1]


@pytest.mark.parametrize(
    ("transport", "other", "why"),
    [
        ("cuda-ipc", card(machine="b"), "two machines"),
        ("nccl", card(gpu=None), "on the CPU"),
        ("nccl", card(transport="tcp"), "sender is set to nccl and the receiver to tcp"),
    ],
)
def test_a_forced_transport_never_gives_way(transport, other, why):
    with pytest.raises(NoTransport, match=why):
        candidates(card(transport=transport), other)


@pytest.mark.parametrize(("cuda", "right", "wrong"), [("13.0", "13", "12"), ("12.8", "12", "13")])
def test_a_mixed_install_names_the_extra_to_use(cuda, right, wrong):
    check_cupy([f"cupy-cuda{right}x"], cuda)
    for installed in [f"cupy-cuda{wrong}x"], ["cupy-cuda12x", "cupy-cuda13x"]:
        with pytest.raises(
            SetupError, match=f"CUDA {cuda}, but cupy-cuda{wrong}x is installed.*cuda{right} extra"
        ):
            check_cupy(installed, cuda)


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        (4, [("cuda:0", 0.9, False), ("cuda:1", 0.9, False), ("cuda:2", 0.9, False)]),
        (2, [("cuda:0", 0.45, True), ("cuda:1", 0.9, False), ("cuda:0", 0.45, True)]),
        (1, [("cuda:0", 0.3, True)] * 3),
    ],
)
def test_serve_gives_each_worker_a_gpu_or_a_share_of_one(gpus, expected):
    devices = [torch.device("cuda", index) for index in range(gpus)]
    placed = place({"prefill": 1, "decode": 2}, WorkerConfig(transport="nccl", kv_port=21000), devices)
    assert [
        (each.config.device, each.config.gpu_memory_utilization, "NCCL_HOSTID" in each.environment)
        for each in placed
    ] == expected
    assert [(each.config.kv_port, each.config.metrics_port) for each in placed] == [
        (21000 + n, 0) for n in range(3)
    ]
