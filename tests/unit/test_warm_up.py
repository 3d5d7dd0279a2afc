"""Only a worker on a GPU warms up. This runs the same steps, with the same kernels, on any machine."""

import pytest
import torch

from p2pkv.protocol.requests import Request
from p2pkv.runner.warm_up import (
    run_every_size,
    run_experts,
    run_fp8_conversions,
    run_largest_step,
    run_smaller_steps,
    run_state_copies,
)
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.loading import load_runner
from p2pkv.worker.loop import Inbox, StepLoop
from tests.support import checkpoints

kernels = pytest.importorskip("p2pkv.ops.kernels")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("mamba2", {}),
        pytest.param("gpt_oss", {"sliding_window": 8}, marks=pytest.mark.load),
        pytest.param("qwen3_5_moe_text", {"layer_types": ["linear_attention"]}, marks=pytest.mark.load),
        pytest.param("deepseek_v3", {}, marks=pytest.mark.load),
        pytest.param("glm4_moe", {"first_k_dense_replace": 0}, marks=pytest.mark.load),
        pytest.param(
            "gemma3_text",
            {"sliding_window": 8, "layer_types": ["sliding_attention"], "rope_parameters": None},
            marks=pytest.mark.load,
        ),
    ],
)
def test_warming_up_leaves_the_pools_poisoned_and_later_output_unchanged(
    tmp_path, monkeypatch, family, changes
):
    # Interpreted kernels are slow.
    folder = checkpoints.make(family, tmp_path, num_hidden_layers=1, **changes)
    monkeypatch.setattr("p2pkv.models.model.ops_for", lambda device: kernels)
    config = WorkerConfig(dtype="float32", num_blocks=4, max_num_seqs=2, max_num_batched_tokens=20)
    runner = load_runner(str(folder), config, torch.device("cuda:0" if torch.cuda.is_available() else "cpu"))
    run_largest_step(runner)
    run_smaller_steps(runner)
    run_state_copies(runner)
    run_experts(runner)
    run_fp8_conversions(runner)
    runner.run_padding(1)
    run_every_size(runner)
    assert all(cache.tensor.isnan().all() for cache in runner.caches)

    scheduler = Scheduler(runner.config)
    prompt = checkpoints.random_prompt(23, seed=0)
    outputs = []
    loop = StepLoop(scheduler, runner, Inbox(), lambda results: outputs.extend(results.outputs))
    scheduler.submit(Request(id="r", prompt=prompt, max_tokens=3, n=2))
    while loop.step():
        pass
    for choice in 0, 1:
        tokens = [output.tokens[0] for output in outputs if output.choice == choice]
        checkpoints.assert_greedy(folder, prompt, tokens, 3)
