"""What `serve` says when it deals out GPUs."""

import pytest
import torch

from p2pkv.cli.serve import place
from p2pkv.worker.config import WorkerConfig

GPUS = [torch.device("cuda", index) for index in range(4)]


@pytest.mark.parametrize(
    ("decode_workers", "ranks", "devices", "gpus", "shared"),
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
def test_workers_of_several_ranks_share_no_gpu_without_a_warning(
    caplog, decode_workers, ranks, devices, gpus, shared
):
    place({"prefill": 1, "decode": decode_workers}, WorkerConfig(tensor_parallel_size=ranks), devices, gpus)
    if shared:
        (warning,) = caplog.records
        assert warning.levelname == "WARNING"
        assert f"several workers share {shared}." in warning.getMessage()
    else:
        assert caplog.records == []
