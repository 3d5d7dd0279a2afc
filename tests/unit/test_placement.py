"""Where `p2pkv serve` puts its workers, on described machines."""

import pytest
import torch

from p2pkv.cli.serve import place
from p2pkv.worker.config import WorkerConfig


@pytest.mark.parametrize(
    ("gpus", "size", "firsts", "shares"),
    [
        (3, 1, [0, 1, 2], [0.9] * 3),
        (2, 1, [0, 1, 0], [0.45, 0.9, 0.45]),
        (8, 2, [0, 2, 4], [0.9] * 3),
        (4, 2, [0, 2, 0], [0.45, 0.9, 0.45]),
        (1, 2, [0, 0, 0], [0.3] * 3),
    ],
)
def test_workers_that_share_a_gpu_divide_it_and_ranks_have_ports_of_their_own(
    monkeypatch, gpus, size, firsts, shares
):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    config = WorkerConfig(tensor_parallel_size=size, transport="nccl", kv_port=7000, metrics_port=9000)
    placed = place({"prefill": 1, "decode": 2}, config, [torch.device("cuda", at) for at in range(gpus)])
    assert [each.config.device for each in placed] == [f"cuda:{first}" for first in firsts]
    assert [each.config.gpu_memory_utilization for each in placed] == pytest.approx(shares)
    assert ["NCCL_HOSTID" in each.environment for each in placed] == [share < 0.9 for share in shares]
    ports = [(each.config.kv_port, each.config.kv_data_port, each.config.metrics_port) for each in placed]
    assert ports == [(7000 + at * size, 0, 9000 + at) for at in range(3)]
