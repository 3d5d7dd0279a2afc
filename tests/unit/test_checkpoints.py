"""Checkpoints that are refused at start, and how the error names the cause."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from p2pkv.models.config import read_config
from p2pkv.models.families import read_supported
from p2pkv.models.loading.dummy import fill_dummy
from p2pkv.models.loading.load import load_model
from p2pkv.models.shards import WeightShard
from p2pkv.protocol.errors import SetupError
from tests.support import checkpoints

QWEN2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
QWEN3 = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
GEMMA = {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def load(folder):
    return load_model(read_config(folder), folder, 64, torch.float32, torch.device("cpu"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "made_up", "architectures": ["MadeUpForCausalLM"]}, "MadeUpForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config asks for awq"),
        ({"rope_parameters": {"rope_type": "longrope", "factor": 2.0}}, "RoPE type longrope"),
        ({"rope_parameters": None, "rope_scaling": {"type": "dynamic", "factor": 2.0}}, "RoPE type dynamic"),
        (GEMMA | {"rope_parameters": {"full_attention": {"rope_type": "dynamic"}}}, "RoPE type dynamic"),
        (GEMMA | {"final_logit_softcapping": 30}, "final_logit_softcapping is not supported"),
        ({"model_type": "mistral3", "architectures": None, "text_config": {"model_type": "other"}}, "other"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"sliding_window": 128}, "sliding window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        *(
            ({"model_type": name, "architectures": None, "hidden_act": "gelu"}, "activation gelu")
            for name in ("llama", "qwen2", "qwen3", "mamba2", "granitemoehybrid")
        ),
    ],
)
def test_what_the_config_alone_shows_is_refused_without_the_weights(tiny, tmp_path, changes, cause):
    shutil.copy(tiny / "config.json", tmp_path)
    edit(tmp_path / "config.json", **changes)
    with pytest.raises(SetupError, match=re.escape(cause)):
        read_supported(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_act": "gelu"}, "activation gelu"),
        (QWEN3 | {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        (QWEN3 | {"layer_types": ["sliding_attention"] * 3}, "no sliding_window is in force"),
        (QWEN2 | {"layer_types": 3}, "layer_types"),
        (
            QWEN2 | {"use_sliding_window": True, "sliding_window": 0},
            "sliding_window must be an integer of at least 1",
        ),
        ({"rope_parameters": {"rope_type": "linear", "factor": 0}}, "factor"),
        ({"num_hidden_layers": "three"}, "num_hidden_layers"),
        ({"num_hidden_layers": 4}, "lacks weights: model.layers.3.input_layernorm.weight"),
        ({"transformers_weights": "../model.safetensors"}, "must name files inside the checkpoint's folder"),
        ({"transformers_weights": "pytorch_model.bin"}, "must name a safetensors file or index"),
        ({"intermediate_size": 128}, "gate_proj.weight has shape [160, 64]"),
    ],
)
def test_what_we_would_compute_wrongly_is_refused(folder, changes, cause):
    edit(folder / "config.json", **changes)
    with pytest.raises(SetupError, match=re.escape(cause)):
        load(folder)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("granitemoehybrid", {"num_local_experts": 8}, "lacks weights: model.layers.0.block_sparse_moe"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok is 5, but only 4 can be chosen"),
        ("mixtral", {"intermediate_size": 32}, "experts.0.w1.weight has shape [48, 64]"),
        ("glm4_moe", {"n_group": 5}, "12 experts cannot form 5 equal groups"),
        ("granitemoehybrid", {"layer_types": ["mamba", "sliding_attention"] * 2}, "layer_types"),
        ("granitemoehybrid", {"mamba_n_groups": 3}, "mamba_n_heads must be a multiple of mamba_n_groups"),
        ("granitemoehybrid", {"residual_multiplier": 0}, "residual_multiplier must be a positive number"),
        ("mamba2", {"conv_kernel": 1}, "conv_kernel must be from 2 to 16"),
        ("mamba2", {"time_step_limit": [2.0, 1.0]}, "time_step_limit"),
        ("mamba2", {"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
    ],
)
def test_recurrent_and_expert_models_that_we_would_compute_wrongly_are_refused(
    tmp_path, family, changes, cause
):
    edit(checkpoints.make(family, tmp_path) / "config.json", **changes)
    with pytest.raises(SetupError, match=re.escape(cause)):
        load(tmp_path)


def test_asking_whether_a_checkpoint_is_supported_imports_neither_torch_nor_transformers():
    code = "import sys, p2pkv.models.families; print(*{'torch', 'transformers'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_a_window_that_is_switched_off_is_accepted(folder):
    edit(folder / "config.json", **QWEN2, use_sliding_window=False, sliding_window=64)
    attention, _ = read_config(folder).decoder.layers[0]
    assert attention.qkv_bias


@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_a_damaged_weight_file_is_named(folder, damage):
    path = sorted(folder.glob("model-*.safetensors"))[1]
    if damage == "missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(SetupError, match=path.name):
        load(folder)


def test_quantized_tensors_are_refused_even_if_the_config_is_silent(tiny, folder):
    weights = dict(checkpoints.reference(tiny).state_dict())
    weights["lm_head.weight"] = weights["lm_head.weight"][:, ::2].to(torch.int8)
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(SetupError, match=r"lm_head\.weight is stored as I8"):
        load(folder)


def test_a_gpt_oss_config_without_a_dtype_means_bf16(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt_oss"}')
    assert read_config(tmp_path).dtype == "bfloat16"


def test_eos_ids_come_from_the_generation_config_or_else_the_config(folder):
    assert read_config(folder).eos_ids == (1, 2)
    (folder / "generation_config.json").unlink()
    assert read_config(folder).eos_ids == (1,)


def test_dummy_weights_depend_on_the_name_alone():
    first, again, other = torch.empty(3, 300, 400)
    for name, tensor in ("a.weight", first), ("b.weight", other), ("a.weight", again):
        fill_dummy(WeightShard.unsplit(name, tensor))
    assert torch.equal(first, again)
    correlation = torch.corrcoef(torch.stack([first.flatten(), other.flatten()]))[0, 1]
    assert abs(correlation) < 0.02
