"""A prompt whose activations overflow fails alone, and caches nothing that would fail another request."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from p2pkv.protocol.requests import Request
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.loading import load_runner
from p2pkv.worker.loop import Inbox, StepLoop
from tests.support import checkpoints
from tests.support.checkpoints import VOCAB, greedy, random_prompt
from tests.support.cluster import PATHS, Cluster

OVERFLOWING = VOCAB - 1
SYSTEM = random_prompt(40, seed=1, vocab=OVERFLOWING)
QUESTION = random_prompt(30, seed=2, vocab=OVERFLOWING)
GOOD_PROMPT = SYSTEM + QUESTION
BAD_PROMPT = [*SYSTEM, 5, OVERFLOWING, *QUESTION]


def make_overflowing(family, folder):
    """Make a checkpoint with finite weights, in whose first layer exactly one token id overflows float32.

    Only that token's embedding has a first component, and the first projections multiply it by 1e38.
    """
    model = AutoModelForCausalLM.from_pretrained(checkpoints.make(family, folder))
    weights = dict(model.named_parameters())
    with torch.no_grad():
        embedding = model.get_input_embeddings().weight
        embedding[:, 0] = 0
        embedding[OVERFLOWING, 0] = 100
        for name, weight in weights.items():
            if ".layers.0." in name and name.endswith(("v_proj.weight", "in_proj.weight")):
                weight[:, 0] = 1e38
        assert all(weight.isfinite().all() for weight in weights.values())
        assert model(torch.tensor([GOOD_PROMPT])).logits.isfinite().all()
        assert model(torch.tensor([BAD_PROMPT])).logits[0, -1].isnan().all()
    model.save_pretrained(folder, max_shard_size="200KB")
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    families = "llama", "mamba2", "granitemoehybrid"
    return {family: make_overflowing(family, tmp_path_factory.mktemp(family)) for family in families}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["llama", "mamba2", "granitemoehybrid"])
def test_whenever_an_overflowing_request_ends_the_caches_hold_only_finite_values(models, family, device):
    """A chunk is 32 tokens, so the second one holds both the system prompt's end and the overflow."""
    config = WorkerConfig(
        dtype="float32", block_size=8, num_blocks=128, max_num_seqs=4, max_num_batched_tokens=32
    )
    runner = load_runner(str(models[family]), config, torch.device(device))
    runner.output_is_ready = lambda: False  # as on a GPU, the next step is launched before this one is read
    expected = greedy(models[family], GOOD_PROMPT, 4)
    outputs = []
    failures = []

    def report(results):
        outputs.extend(results.outputs)
        failures.extend(results.failures)

    for steps_before_cancel in range(1, 9):
        outputs.clear()
        scheduler = Scheduler(runner.config)
        loop = StepLoop(scheduler, runner, Inbox(), report)
        scheduler.submit(Request("bad", BAD_PROMPT, max_tokens=4))
        for _ in range(steps_before_cancel):
            loop.step()
        scheduler.submit(Request("good", GOOD_PROMPT, max_tokens=4))
        loop.step()
        scheduler.cancel("bad")
        while loop.step():
            pass
        assert [token for output in outputs for token in output.tokens] == expected
        assert outputs[0].cached_tokens == 32  # the chunk before the overflow is finite, so it stays cached
        kv_group, *state_groups = scheduler.kv_cache.groups
        kv_cache, *state_caches = runner.caches
        assert kv_cache.tensor[:, kv_group.pool.cached_blocks()].isfinite().all()
        for state_group, state_cache in zip(state_groups, state_caches, strict=True):
            snapshots = state_cache.tensor[:, state_group.cache.cached_blocks()]
            assert snapshots[:, :, 0].isfinite().all()  # the last rows hold padding that nobody writes
    assert {(each.request_id, each.reason) for each in failures} == {
        ("bad", "the model's logits are not finite")
    }


@pytest.mark.parametrize("path", PATHS[:2])
def test_a_system_prompt_stays_usable_after_a_request_that_starts_with_it_overflows(models, path):
    device, transport = path
    with Cluster(models["llama"], device=device, transport=transport, block_size=8) as cluster:
        cluster.start_worker("prefill", tensor_parallel_size=2 if device == "cpu" else 1)
        cluster.start_worker("decode")
        cluster.start_proxy(max_attempts=2)
        cluster.ready()
        response = cluster.http.post("/v1/completions", json=cluster.body(BAD_PROMPT))
        assert response.status_code == 500
        assert "logits are not finite" in response.text
        assert [worker["blocks_cached"] for worker in cluster.idle()] == [0, 0]

        # This prompt does not overflow, but decode meets the overflow in the token that prefill sampled.
        forced = cluster.body(GOOD_PROMPT, logit_bias={str(OVERFLOWING): 100})
        assert cluster.http.post("/v1/completions", json=forced).status_code == 500
        reply = cluster.complete(GOOD_PROMPT, max_tokens=4)
        assert reply["choices"][0]["token_ids"] == greedy(cluster.model, GOOD_PROMPT, 4)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
