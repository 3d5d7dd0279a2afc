"""Steps that are padded to a CUDA graph's size give transformers' tokens.

Without a GPU, a stand-in for the graphs launches each step again with a graph's size and grids.
"""

from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from p2pkv.protocol.requests import Beams, Penalties, Request, Sampling
from p2pkv.runner.graphs import StepGraphs
from p2pkv.runner.runner import ModelRunner
from p2pkv.runner.warm_up import warm_up
from p2pkv.scheduling.runner_io import Chunk, ChunkBlocks, ForwardInput, new_block_table
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.loading import load_runner
from p2pkv.worker.loop import Inbox, StepLoop
from tests.support import checkpoints

kernels = pytest.importorskip("p2pkv.ops.kernels")

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if HAS_GPU else "cpu")
ON_GPU = [pytest.mark.gpu] if HAS_GPU else []
SLOW = ON_GPU or [pytest.mark.load]  # interpreted kernels are


class Relauncher:
    def capture(self, run_step, sizes, num_reported_layers=0):
        return StepGraphs(
            {size: [(SimpleNamespace(replay=partial(run_step, size, None)), {})] for size in sizes}
        )


def runner_for(folder, monkeypatch, **settings):
    monkeypatch.setattr("p2pkv.models.model.ops_for", lambda device: kernels)
    runner = load_runner(str(folder), WorkerConfig(num_blocks=512, **settings), DEVICE)
    if not HAS_GPU:
        runner.capture_graphs(Relauncher())
    return runner


def generate(runner, *rounds):
    """Each round's requests arrive one step after those of the round before."""
    scheduler = Scheduler(runner.config)
    tokens = defaultdict(list)

    def report(results):
        assert not results.failures
        for output in results.outputs:
            tokens[output.request_id, output.choice] += output.tokens

    loop = StepLoop(scheduler, runner, Inbox(), report)
    for requests in rounds:
        for request in requests:
            scheduler.submit(request)
        loop.step()
    while loop.step():
        pass
    return tokens


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        pytest.param("llama", {}, marks=ON_GPU),
        pytest.param("mamba2", {}, marks=SLOW),
        pytest.param("granitemoehybrid", {}, marks=SLOW),
        pytest.param("gpt_oss", {"sliding_window": 8}, marks=SLOW),
        pytest.param("qwen3_5_moe_text", {}, marks=SLOW),
        pytest.param("deepseek_v3", {}, marks=SLOW),
        pytest.param("nemotron_h", {"moe_latent_size": 32}, marks=SLOW),
    ],
)
def test_chunks_decodes_and_shared_prefixes_in_graphs(tmp_path, monkeypatch, family, changes):
    """The tiles are scaled down, so that short prompts reach every path."""
    monkeypatch.setattr("p2pkv.ops.shared_prefixes.KEY_ALIGNMENT", 8)
    monkeypatch.setattr("p2pkv.ops.shared_prefixes.MIN_SHARED_KEYS", 8)
    monkeypatch.setattr("p2pkv.ops.shared_prefixes.MIN_KEYS_SAVED", 8)
    monkeypatch.setattr("p2pkv.runner.inputs.GRAPH_DECODES", 2)
    monkeypatch.setattr("p2pkv.runner.inputs.GRAPH_PREFILLS", 1)
    folder = checkpoints.make(family, tmp_path, **changes)
    runner = runner_for(
        folder, monkeypatch, dtype="float32", block_size=8, max_num_seqs=6, max_num_batched_tokens=24
    )
    if HAS_GPU:
        monkeypatch.setattr(ModelRunner, "_run_model", None)  # no step may run outside a graph
    first, second, third = (checkpoints.random_prompt(length, seed=length) for length in (19, 2, 3))
    requests = [
        Request(id="shared", prompt=first, max_tokens=3, n=3),
        Request(id="second", prompt=second, max_tokens=4),
        Request(id="third", prompt=third, max_tokens=4),
    ]
    tokens = generate(runner, requests[:1], requests[1:])
    for request in requests:
        for choice in range(request.n):
            assert tokens[request.id, choice] == checkpoints.greedy(
                folder, request.prompt, request.max_tokens
            )


@pytest.mark.gpu
@pytest.mark.parametrize("enforce_eager", [False, True])
def test_long_contexts_equal_transformers_and_nothing_compiles_after_the_warm_up(
    tiny, monkeypatch, enforce_eager
):
    import triton

    runner = runner_for(
        tiny,
        monkeypatch,
        dtype="float32",
        max_model_len=2048,
        max_num_batched_tokens=700,
        enforce_eager=enforce_eager,
    )
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda *, repr, **_: compiled.append(repr))
    system = checkpoints.random_prompt(1100, seed=0)
    checked = [
        Request(id=str(length), prompt=system + checkpoints.random_prompt(length, length), max_tokens=12, n=3)
        for length in (1, 17, 40, 333)
    ]
    sampling = Sampling(temperature=1, top_p=0.9, top_k=5)
    others = [
        Request(id="beams", prompt=system, max_tokens=5, beams=Beams(widths=[4])),
        Request(id="scored", prompt=system[:50], max_tokens=5, logprobs=2, score_prompt=True),
        Request(
            id="sampled",
            prompt=[5],
            max_tokens=5,
            sampling=sampling,
            penalties=Penalties(biases=[], repetition=1.2, frequency=0.0, presence=0.0),
        ),
    ]
    tokens = generate(runner, checked[:1], [], checked[1:], others)
    for request in checked:
        for choice in range(request.n):
            assert tokens[request.id, choice] == checkpoints.greedy(tiny, request.prompt, 12)
    assert compiled == []


@pytest.mark.gpu
def test_a_graph_reports_each_layers_kv_once_it_is_written_and_before_later_layers_run(tmp_path, monkeypatch):
    folder = checkpoints.make("llama", tmp_path, num_hidden_layers=17)
    runner = runner_for(folder, monkeypatch, dtype="float32", max_num_seqs=2, max_num_batched_tokens=32)
    kv = runner.caches[0].tensor
    reports = []

    def on_written(group, num_layers):
        is_written = kv[:, 3].isfinite().flatten(1).all(1)  # reading it waits for the launched work
        reports.append((num_layers, int(is_written.sum())))

    chunk = Chunk(0, checkpoints.random_prompt(20, seed=0), [ChunkBlocks(new_block_table([3, 4]))])
    runner.forward(ForwardInput([chunk]), [], on_written)
    assert all(reported == written for reported, written in reports)
    assert sorted({reported for reported, _ in reports}) == [3, 6, 9, 12, 15, 17]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "deepseek_v3", "nemotron_h"])
def test_nothing_compiles_after_the_warm_up_where_tilings_depend_on_the_size(tmp_path, monkeypatch, family):
    import triton

    folder = checkpoints.make(family, tmp_path, hidden_size=256, max_position_embeddings=4096)
    formats = {"dtype": "bfloat16", "quantization": "fp8", "kv_cache_dtype": "fp8"}
    runner = runner_for(folder, monkeypatch, max_num_seqs=8, max_num_batched_tokens=3000, **formats)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda *, repr, **_: compiled.append(repr))
    for length in 1, 13, 45, 100, 200, 700, 1500, 2300, 3500:
        prompt = checkpoints.random_prompt(length, seed=length)
        tokens = generate(runner, [Request("r", prompt, max_tokens=3, ignore_eos=True, n=3)])
        assert len(tokens["r", 2]) == 3
    assert compiled == []


@pytest.mark.gpu
def test_a_long_latent_prefix_needs_no_more_memory_than_the_warm_up(tmp_path, monkeypatch):
    """Without graphs, since their memory is all set aside before any step."""
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "qk_nope_head_dim": 128, "v_head_dim": 128}
    folder = checkpoints.make("deepseek_v3", tmp_path, max_position_embeddings=8192, **heads)
    limits = {"max_model_len": 6200, "max_num_seqs": 2, "max_num_batched_tokens": 256}
    runner = runner_for(folder, monkeypatch, dtype="float32", enforce_eager=True, **limits)

    def peak_bytes(work):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        result = work()
        return torch.cuda.max_memory_allocated() - before, result

    warm_up_bytes, _ = peak_bytes(lambda: warm_up(runner, captures_graphs=False))
    prefix = checkpoints.random_prompt(6000, seed=0)
    prompts = {
        "continued": prefix + checkpoints.random_prompt(100, seed=1),
        "fresh": checkpoints.random_prompt(50, seed=2),
    }
    later_requests = [Request(name, prompt, max_tokens=3) for name, prompt in prompts.items()]
    steps_for_prefix = [[]] * 30
    rounds = [Request("prefix", prefix, max_tokens=1)], *steps_for_prefix, later_requests
    step_bytes, tokens = peak_bytes(lambda: generate(runner, *rounds))
    expanded_bytes = len(prefix) * 8 * (128 + 128) * 4  # one layer's keys and values
    assert step_bytes <= warm_up_bytes < expanded_bytes
    for name, prompt in prompts.items():
        checkpoints.assert_greedy(folder, prompt, tokens[name, 0], 3)
