"""The choice of transport, of CuPy and of GPUs, for machines that are only described."""

import pytest
import torch

from p2pkv.cli.serve import plan_workers
from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.peers import PeerInfo
from p2pkv.transfer.cuda import check_cupy
from p2pkv.transfer.topology import NoTransport, candidates
from p2pkv.worker.config import WorkerConfig


def info(machine="a", gpu="0", cupy=True, transport="auto"):
    return PeerInfo(machine=machine, gpu=gpu, cupy=cupy, transport=transport)


@pytest.mark.parametrize(
    ("other", "order", "why"),
    [
        (info(), ["cuda-ipc", "tcp"], "one GPU"),
        (info(gpu="1"), ["nccl", "tcp"], "two GPUs of one machine"),
        (info(machine="b"), ["nccl", "tcp"], "two machines"),
        (info(gpu=None), ["tcp"], "on the CPU"),
        (info(cupy=False), ["tcp"], "CuPy is not installed"),
        (info(transport="nccl"), ["nccl"], "forced"),
        (info(gpu="1", transport="cuda-ipc"), ["cuda-ipc"], "forced"),
    ],
)
def test_both_ends_try_the_same_transports_in_the_same_order(other, order, why):
    for found in candidates(info(), other), candidates(other, info()):
        assert [candidate.transport for candidate in found] == order
        assert why in found[0].reason


@pytest.mark.parametrize(
    ("transport", "other", "why"),
    [
        ("cuda-ipc", info(machine="b"), "two machines"),
        ("nccl", info(gpu=None), "on the CPU"),
        ("nccl", info(transport="tcp"), "sender is set to nccl and the receiver to tcp"),
    ],
)
def test_a_forced_transport_has_no_fallback(transport, other, why):
    with pytest.raises(NoTransport, match=why):
        candidates(info(transport=transport), other)


@pytest.mark.parametrize(("cuda", "right", "wrong"), [("13.0", "13", "12"), ("12.8", "12", "13")])
def test_a_mixed_install_names_the_cupy_to_use(cuda, right, wrong):
    check_cupy([f"cupy-cuda{right}x"], cuda)
    for installed in [f"cupy-cuda{wrong}x"], ["cupy-cuda12x", "cupy-cuda13x"]:
        with pytest.raises(
            SetupError, match=f"CUDA {cuda}, but cupy-cuda{wrong}x is installed.*cupy-cuda{right}x"
        ):
            check_cupy(installed, cuda)


@pytest.mark.parametrize(
    ("gpus", "tp_size", "first_gpus", "shares"),
    [
        (3, 1, [0, 1, 2], [0.9] * 3),
        (2, 1, [0, 1, 0], [0.45, 0.9, 0.45]),
        (8, 2, [0, 2, 4], [0.9] * 3),
        (4, 2, [0, 2, 0], [0.45, 0.9, 0.45]),
        (1, 2, [0, 0, 0], [0.3] * 3),
    ],
)
def test_serve_gives_each_rank_its_ports_and_a_gpu_or_a_share_of_one(gpus, tp_size, first_gpus, shares):
    config = WorkerConfig(tensor_parallel_size=tp_size, transport="nccl", kv_port=7000, metrics_port=9000)
    devices = [torch.device("cuda", index) for index in range(gpus)]
    placed = plan_workers({"prefill": 1, "decode": 2}, config, devices, gpus)
    assert [each.config.device for each in placed] == [f"cuda:{first}" for first in first_gpus]
    assert [each.config.gpu_memory_utilization for each in placed] == pytest.approx(shares)
    assert ["NCCL_HOSTID" in each.environment for each in placed] == [share < 0.9 for share in shares]
    ports = [(each.config.kv_port, each.config.kv_data_port, each.config.metrics_port) for each in placed]
    assert ports == [(7000 + index * tp_size, 0, 9000 + index) for index in range(3)]
