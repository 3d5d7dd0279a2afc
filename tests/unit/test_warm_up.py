"""Only a worker on a GPU warms up. This runs the same steps, with the same kernels, on any machine."""

import pytest
import torch

from p2pkv.protocol.requests import Request
from p2pkv.runner.warm_up import (
    run_every_size,
    run_experts,
    run_largest_step,
    run_most_chunks,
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
    folder = checkpoints.make(
        family, tmp_path, num_hidden_layers=1, **changes
    )  # interpreted kernels are slow
    monkeypatch.setattr("p2pkv.models.model.ops_for", lambda device: kernels)
    config = WorkerConfig(dtype="float32", num_blocks=4, max_num_seqs=2, max_num_batched_tokens=20)
    runner = load_runner(str(folder), config, torch.device("cuda:0" if torch.cuda.is_available() else "cpu"))
    run_largest_step(runner)
    run_most_chunks(runner)
    run_smaller_steps(runner)
    run_state_copies(runner)
    run_experts(runner)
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
        assert tokens == checkpoints.greedy(folder, prompt, 3)


@pytest.mark.parametrize(
    ("max_num_seqs", "budget", "prompt_lengths"), [(32, 512, [20] * 17), (8, 2048, [1000, 1040])]
)
def test_no_step_of_short_prompts_has_more_query_tiles_than_the_warm_up(
    tiny, monkeypatch, max_num_seqs, budget, prompt_lengths
):
    config = WorkerConfig(
        num_blocks=256, max_model_len=2048, max_num_seqs=max_num_seqs, max_num_batched_tokens=budget
    )
    runner = load_runner(str(tiny), config, torch.device("cpu"))
    tile_counts = []
    forward = runner.model.forward

    def count_tiles(token_ids, caches, metadata, on_written):
        tile_counts.append(len(metadata[0].query_tiles))
        return forward(token_ids, caches, metadata, on_written)

    monkeypatch.setattr(runner.model, "forward", count_tiles)
    run_most_chunks(runner)
    scheduler = Scheduler(runner.config)
    for number, length in enumerate(prompt_lengths):
        scheduler.submit(Request(id=str(number), prompt=[number] * length, max_tokens=1))
    StepLoop(scheduler, runner, Inbox(), lambda results: None).step()
    in_warm_up, in_serving = tile_counts
    assert in_warm_up >= in_serving > 16
