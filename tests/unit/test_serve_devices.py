"""The warning that `serve` gives when tensor-parallel workers must share GPUs."""

import pytest
import torch

from p2pkv.cli.serve import plan_workers
from p2pkv.worker.config import WorkerConfig

GPUS = [torch.device("cuda", index) for index in range(4)]


@pytest.mark.parametrize(
    ("decode_workers", "num_ranks", "devices", "num_gpus", "shared"),
    [
        (1, 2, GPUS, 4, None),
        (2, 2, GPUS, 4, "cuda:0, cuda:1"),
        (1, 2, GPUS[:3], 3, "cuda:0"),
        (1, 2, GPUS[2:3], 4, "cuda:2, cuda:3"),
        (1, 2, GPUS[:1], 1, "cuda:0"),
        (1, 1, GPUS[:1], 1, None),  # the usual deployment on one GPU
        (1, 2, [torch.device("cpu")], 0, None),
    ],
)
def test_tensor_parallel_workers_that_share_a_gpu_get_a_warning(
    caplog, decode_workers, num_ranks, devices, num_gpus, shared
):
    config = WorkerConfig(tensor_parallel_size=num_ranks)
    plan_workers({"prefill": 1, "decode": decode_workers}, config, devices, num_gpus)
    if shared:
        (warning,) = caplog.records
        assert warning.levelname == "WARNING"
        assert f"several workers share {shared}." in warning.getMessage()
    else:
        assert caplog.records == []
