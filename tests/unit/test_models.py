"""Variants of the families with recurrent layers, run in this process and compared with transformers."""

import pytest
import torch
from safetensors.torch import save_file

from p2pkv.protocol.errors import SetupError
from p2pkv.protocol.requests import Request
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.loading import load_runner
from p2pkv.worker.loop import Inbox, StepLoop
from tests.support import checkpoints
from tests.support.generation import logits_of

PROMPT = checkpoints.random_prompt(150, seed=0)
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
GRANITE = "granitemoehybrid"


def load(folder, device="cpu", **flags):
    return load_runner(str(folder), WorkerConfig(**{"dtype": "float32"} | flags), torch.device(device))


def generate(runner, num_tokens):
    scheduler = Scheduler(runner.config)
    outputs = []
    loop = StepLoop(scheduler, runner, Inbox(), lambda results: outputs.extend(results.outputs))
    scheduler.submit(Request("r", PROMPT, num_tokens, ignore_eos=True))
    while loop.step():
        pass
    return [output.tokens[0] for output in outputs]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mamba2", {"tie_word_embeddings": True, "use_conv_bias": False, "conv_kernel": 3, "n_groups": 1}),
        ("mamba2", {"time_step_limit": [0.02, 0.2], "state_size": 5, "residual_in_fp32": False}),
        (GRANITE, {"position_embedding_type": "rope", "attention_bias": True, "mamba_proj_bias": True}),
        (GRANITE, {"layer_types": ["mamba"] * 4, "tie_word_embeddings": True}),
        (GRANITE, {"layer_types": ["attention"] * 4, "position_embedding_type": "rope"}),
    ],
)
def test_each_variant_equals_transformers(tmp_path, family, changes):
    checkpoints.make(family, tmp_path, **changes)
    output = generate(load(tmp_path, num_blocks=16, max_num_seqs=2, max_num_batched_tokens=100), 12)
    assert len(output) == 12
    expected_logits = logits_of(tmp_path, PROMPT + output[:-1])[-12:]
    assert output == expected_logits.argmax(1).tolist()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["mamba2", GRANITE])
def test_dummy_weights_in_bf16_stay_close_to_the_reference_and_depend_on_the_whole_prompt(
    tmp_path, family, device
):
    checkpoints.make(family, tmp_path)
    runner = load(tmp_path, device, dtype="bfloat16", load_format="dummy", num_blocks=16, max_num_seqs=2)
    reference = checkpoints.with_dummy_weights(tmp_path, torch.bfloat16, "cpu")
    output = generate(runner, 40)
    assert checkpoints.logprob_gap(reference, PROMPT, output) < 0.3
    assert checkpoints.logprob_gap(reference, PROMPT[-10:], output) > 1


def test_mamba_ssms_name_for_the_embedding_is_understood(tmp_path):
    checkpoints.make("mamba2", tmp_path)
    expected = generate(load(tmp_path, max_num_seqs=1), 4)
    weights = dict(checkpoints.reference(tmp_path).state_dict())
    weights["backbone.embedding.weight"] = weights.pop("backbone.embeddings.weight")
    save_file(weights, tmp_path / "model.safetensors")
    assert generate(load(tmp_path, max_num_seqs=1), 4) == expected


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"kv_offloading_size": -1}, "must be 0 or more GiB"),
        ({"kv_offloading_size": float("nan")}, "must be 0 or more GiB"),
        ({"kv_offloading_size": 1e-6}, "holds no block"),
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, "prefix caching, which is switched off"),
    ],
)
def test_a_host_tier_that_could_hold_nothing_is_refused(tiny, flags, cause):
    with pytest.raises(SetupError, match=cause):
        load(tiny, **flags)


def test_state_flags_that_would_have_no_effect_are_refused(tiny):
    with pytest.raises(SetupError, match="for models with Mamba2 layers"):
        load(tiny, num_state_slots=4)
    with pytest.raises(SetupError, match="prefix caching, which is switched off"):
        WorkerConfig(num_state_snapshots=4, enable_prefix_caching=False)
