"""Quantized checkpoints and fp8 KV, run in this process and compared with transformers."""

import json
import logging
import re

import pytest
import torch

from p2pkv.models.config import read_config
from p2pkv.models.families import read_supported
from p2pkv.models.loading.arithmetic import Arithmetic
from p2pkv.models.shards import check_split
from p2pkv.protocol.errors import SetupError
from tests.support import checkpoints, quantized
from tests.support.generation import logits_of
from tests.support.in_process import (
    DEVICES,
    PROMPT,
    SMALL_POOLS,
    assert_equals_transformers,
    generate_with_logprobs,
    load,
)
from tests.support.quantized import FP8, compressed_tensors, read_weights, save_copy

# Several blocks in each direction, of which the last is not full.
WIDE = {"hidden_size": 160, "head_dim": 80, "num_hidden_layers": 2, "initializer_range": 0.08}
SHAPES = {
    "llama": WIDE | {"intermediate_size": 288},
    "qwen2": {},
    "qwen3_moe": WIDE | {"moe_intermediate_size": 384, "num_experts": 4},
    "mixtral": {},
    "granitemoe": WIDE | {"head_dim": 40, "intermediate_size": 160},
    "granitemoehybrid": {},
    "glm4_moe": {},
    "qwen3_next": WIDE | {"num_hidden_layers": 3, "linear_value_head_dim": 40},
    "deepseek_v3": {"hidden_size": 160, "initializer_range": 0.08, "kv_lora_rank": 136},
    "gpt_oss": {"hidden_size": 160, "intermediate_size": 96, "initializer_range": 0.08},
}
DOWN = "model.layers.0.mlp.down_proj.weight"


def plain_model(tmp_path, family, **changes):
    return checkpoints.make(family, tmp_path / "plain", **SHAPES.get(family, {}) | changes)


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("llama", "block"),
        ("llama", "tensor"),
        ("qwen2", "channel"),
        ("qwen3_moe", "block"),
        ("mixtral", "tensor"),
        ("glm4_moe", "channel"),
        ("granitemoe", "block"),
        ("granitemoe", "tensor"),
        ("granitemoehybrid", "channel"),
        ("gpt_oss", "mxfp4"),
        ("qwen3_next", "block"),
        ("qwen3_5_moe_text", "block"),
        ("deepseek_v3", "block"),
        ("nemotron_h", "tensor"),
    ],
)
def test_each_format_equals_transformers_on_the_dequantized_weights(tmp_path, caplog, family, scheme):
    caplog.set_level(logging.INFO)
    assert_equals_transformers(*quantized.make(plain_model(tmp_path, family), scheme))
    assert "run with unquantized activations" in caplog.text
    assert "ignoring" not in caplog.text


@pytest.mark.parametrize(
    ("scheme", "config"),
    [
        ("tensor", {"quant_method": "fp8", "activation_scheme": "dynamic"}),
        ("tensor", {"quant_method": "modelopt", "quant_algo": "FP8"}),
        ("block", compressed_tensors({"strategy": "block", "block_structure": [128, 128]})),
    ],
)
def test_other_publishers_of_the_same_formats(tmp_path, scheme, config):
    assert_equals_transformers(*quantized.make(plain_model(tmp_path, "llama"), scheme, config=config))


def test_a_shared_experts_gate_may_be_in_fp8_beside_a_router_that_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(quantized, "MATRIX_NAME", re.compile(r"shared_expert_gate\.weight$"))
    assert_equals_transformers(*quantized.make(plain_model(tmp_path, "qwen3_5_moe_text"), "channel"))


def test_the_stored_type_decides_and_not_the_list_of_modules_to_skip(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    config = quantized.CONFIGS["block"] | {
        "modules_to_not_convert": ["model.language_model.layers.1.mlp.gate_up_proj"]
    }
    kept = "0.self_attn.k_proj", "0.self_attn.o_proj", "experts.2.up_proj"
    folder, dequantized = quantized.make(plain_model(tmp_path, "qwen3_moe"), "block", kept, config)
    assert_equals_transformers(folder, dequantized)
    load(folder, arithmetic=Arithmetic.FP8, **SMALL_POOLS)
    assert "2 matrices are small, used head by head or only partly in fp8" in caplog.text
    assert "5 matrices in fp8 run with activations in fp8" in caplog.text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{DOWN}_scale_inv": None}, "down_proj.weight is stored in fp8, but the checkpoint has no"),
        ({f"{DOWN}_scale_inv": torch.ones(3, 2)}, r"weight_scale_inv has shape \[3, 2\]"),
        ({f"{DOWN}_scale_inv": torch.full((2, 3), torch.nan)}, "weight_scale_inv must be finite"),
        ({f"{DOWN}_scale_inv": torch.ones(2, 3, dtype=torch.int8)}, "weight_scale_inv is stored as I8"),
        ({DOWN: torch.ones(160, 288).to(torch.float8_e5m2)}, "down_proj.weight is stored as F8_E5M2"),
        ({"lm_head.weight": torch.ones(384, 160).to(FP8)}, "lm_head.weight is stored as F8_E4M3"),
    ],
)
def test_a_tensor_that_cannot_be_decoded_stops_the_load(tmp_path, changes, cause):
    folder, _ = quantized.make(plain_model(tmp_path, "llama"), "block")
    weights = {
        name: tensor for name, tensor in (read_weights(folder) | changes).items() if tensor is not None
    }
    with pytest.raises(SetupError, match=cause):
        load(save_copy(folder, tmp_path / "damaged", weights))


def test_an_mxfp4_scale_that_stands_for_nan_stops_the_load(tmp_path):
    folder, _ = quantized.make(plain_model(tmp_path, "gpt_oss"), "mxfp4")
    weights = read_weights(folder)
    weights["model.layers.1.mlp.experts.down_proj_scales"][2, 5, 1] = 255
    with pytest.raises(SetupError, match="down_proj_scales holds the exponent 255"):
        load(save_copy(folder, tmp_path / "damaged", weights))


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "gptq"}, "gptq"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, r"blocks of \[1, 32\]"),
        (compressed_tensors({"type": "int", "num_bits": 4}), "int4 weights"),
        (compressed_tensors({}, {"type": "int", "num_bits": 8}), "int8 input_activations"),
        (compressed_tensors({"strategy": "group"}), "strategy group"),
        (compressed_tensors({}, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed_tensors({}, transform_config={"config_groups": {"R1": {}}}), "transform_config"),
        ({"quant_method": "compressed-tensors", "config_groups": ["Linear"]}, "config_groups"),
        (compressed_tensors({"symmetric": False}), "asymmetric weights"),
        (compressed_tensors({}, kv_cache_scheme={"type": "int", "num_bits": 8}), "int8 kv_cache_scheme"),
        ({"quantization": {"quant_algo": "NVFP4"}}, "modelopt's NVFP4"),
        ({"bits": 4}, "has no quant_method"),
        ("fp8", "must be a JSON object"),
    ],
)
def test_any_other_scheme_is_refused_by_name_from_the_config_alone(tmp_path, settings, name):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "quantization_config": settings})
    )
    with pytest.raises(SetupError, match=name):
        read_supported(tmp_path)


def test_a_scheme_in_modelopts_own_file_is_refused_too(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    with pytest.raises(SetupError, match="NVFP4"):
        read_supported(tmp_path)


def test_a_cut_inside_a_group_is_refused_with_the_sizes_that_work(tmp_path):
    folder, _ = quantized.make(plain_model(tmp_path, "gpt_oss"), "mxfp4")
    with pytest.raises(SetupError, match=r"48 of .* work are 1, and 2 works with --enable-expert-parallel"):
        check_split(read_config(folder), 2)
    with pytest.raises(SetupError, match="this one is in MXFP4"):
        read_config(folder, quantization="fp8")


def test_the_flag_may_name_the_checkpoints_own_scheme_and_no_other(tmp_path):
    folder, _ = quantized.make(plain_model(tmp_path, "gpt_oss"), "mxfp4")
    assert read_config(folder, quantization="mxfp4") == read_config(folder)
    with pytest.raises(SetupError, match="this one is quantized with mxfp4"):
        read_config(folder, quantization="modelopt")


def test_a_config_that_says_fp8_of_unquantized_tensors_gets_a_warning(tiny, tmp_path, caplog):
    folder = save_copy(
        tiny, tmp_path / "copy", read_weights(tiny), quantization_config={"quant_method": "fp8"}
    )
    assert_equals_transformers(folder, tiny, quantization="fp8")
    assert "no matrix is stored quantized" in caplog.text


def test_quantizing_while_loading_scales_dense_layers_by_tensor_and_experts_by_block(tmp_path):
    plain = plain_model(tmp_path, "qwen3_moe")
    weights = read_weights(plain)
    for name, weight in weights.items():
        if quantized.MATRIX_NAME.search(name):
            *_, weights[name] = quantized.to_fp8(
                weight, "block" if ".experts." in name else "tensor", headroom=1
            )
    assert_equals_transformers(plain, save_copy(plain, tmp_path / "expected", weights), quantization="fp8")


def test_a_checkpoint_that_quantizes_only_its_weights_keeps_its_activations(tmp_path):
    config = compressed_tensors({"strategy": "channel"}, input_activations=None)
    folder, dequantized = quantized.make(plain_model(tmp_path, "mixtral"), "channel", config=config)
    assert_equals_transformers(folder, dequantized, arithmetic=Arithmetic.FP8)


def test_a_changed_scale_changes_the_fingerprint(tmp_path):
    folder, _ = quantized.make(plain_model(tmp_path, "llama"), "block")
    weights = read_weights(folder)
    weights[f"{DOWN}_scale_inv"][0, 1] *= 2
    other_weights = save_copy(folder, tmp_path / "weights", weights)
    other_kv, _ = quantized.with_kv_scales(folder, tmp_path / "kv")
    assert (
        len({load(each, **SMALL_POOLS).model.fingerprint for each in (folder, other_weights, other_kv)}) == 3
    )


def mean_logprob_error(folder, reference_folder, **flags):
    tokens, logprobs = generate_with_logprobs(load(folder, **SMALL_POOLS, **flags), 48)
    expected = logits_of(reference_folder, PROMPT + tokens[:-1])[-48:].log_softmax(1)[range(48), tokens]
    return float((torch.tensor(logprobs) - expected).abs().mean())


@pytest.mark.parametrize(
    ("device", "arithmetic"),
    [
        ("cpu", Arithmetic.FP8),
        pytest.param("cuda:0", None, marks=pytest.mark.gpu),
        pytest.param("cuda:0", Arithmetic.PACKED, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("llama", "channel"),
        ("qwen3_moe", "block"),
        ("granitemoehybrid", "tensor"),
        ("gpt_oss", "mxfp4"),
        ("qwen3_5_moe_text", "channel"),
        ("deepseek_v3", "channel"),
        ("nemotron_h", "channel"),
    ],
)
def test_a_whole_model_stays_within_a_gap_that_a_wrong_scale_breaks(
    tmp_path, device, arithmetic, family, scheme
):
    """The wrong checkpoint has each tensor's scales in reverse order, or twice its only one."""
    folder, dequantized = quantized.make(plain_model(tmp_path, family), scheme)
    weights = read_weights(folder)
    for name, scales in weights.items():
        if "_scale" in name:
            weights[name] = scales.flatten().flip(0).view_as(scales) if scales.numel() > 1 else 2 * scales
    wrong = save_copy(folder, tmp_path / "wrong", weights)
    flags = {"device": device, "dtype": "bfloat16", "arithmetic": arithmetic}
    errors = [mean_logprob_error(each, dequantized, **flags) for each in (folder, wrong)]
    print(errors)
    limit = 0.35 if family == "qwen3_5_moe_text" else 0.3  # over four seeds, that one errs by 0.22 to 0.31
    assert errors[0] < limit < errors[1]


# KV in fp8.


def assert_rounds_kv(folder, reference_folder, scales=None, **flags):
    runner = load(folder, kv_cache_dtype="fp8", enable_prefix_caching=False, **SMALL_POOLS, **flags)
    cases = [
        (PROMPT[:length], *generate_with_logprobs(runner, 20, PROMPT[:length])) for length in (1, 17, 150)
    ]
    quantized.assert_rounds_kv(reference_folder, cases, prefill_fp8=True, decode_fp8=True, scales=scales)
    return runner


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "granitemoehybrid"])
def test_fp8_kv_equals_transformers_with_the_same_rounding(tmp_path, device, family):
    plain = checkpoints.make(family, tmp_path / "plain")
    folder, scales = quantized.with_kv_scales(plain, tmp_path / "scaled")
    runner = assert_rounds_kv(folder, plain, scales, device=device)
    assert runner.caches[0].tensor.dtype == FP8


@pytest.mark.parametrize("pattern", ["attn.{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale"])
def test_kv_scales_are_found_under_each_name_and_apply_only_to_fp8(tiny, tmp_path, caplog, pattern):
    folder, scales = quantized.with_kv_scales(
        tiny, tmp_path / "scaled", pattern.format("k"), pattern.format("v")
    )
    assert_rounds_kv(folder, tiny, scales)
    assert_equals_transformers(folder, tiny)
    assert "ignoring" not in caplog.text


@pytest.mark.parametrize("scale", [0.0, -1.0])
def test_a_kv_scale_that_was_never_calibrated_counts_as_one(tiny, tmp_path, caplog, scale):
    weights = read_weights(tiny) | {"model.layers.0.self_attn.k_scale": torch.tensor(scale)}
    assert_rounds_kv(save_copy(tiny, tmp_path / "scaled", weights), tiny)
    assert "k_scale is no positive number" in caplog.text


def test_a_scale_that_is_left_unused_is_reported(tiny, tmp_path, caplog):
    folder, _ = quantized.with_kv_scales(tiny, tmp_path / "scaled", "key_scale", "v_scale")
    load(folder, kv_cache_dtype="fp8", **SMALL_POOLS)
    assert "no place for: model.layers.0.self_attn.key_scale" in caplog.text


def test_a_huge_key_bias_is_clamped_and_gets_a_warning(tmp_path, caplog):
    plain = checkpoints.make("qwen2", tmp_path / "plain")
    weights = read_weights(plain)
    weights["model.layers.1.self_attn.k_proj.bias"][7] = 900
    folder = save_copy(plain, tmp_path / "biased", weights)
    load(folder, **SMALL_POOLS)
    assert "adds a bias" not in caplog.text
    assert_rounds_kv(folder, folder)
    assert "model.layers.1.self_attn adds a bias of 900" in caplog.text


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [("mamba2", {}, "with attention"), ("llama", {"head_dim": 12}, "head_dim")],
)
def test_fp8_kv_is_refused_where_it_cannot_apply(tmp_path, family, changes, cause):
    with pytest.raises(SetupError, match=cause):
        load(checkpoints.make(family, tmp_path, **changes), kv_cache_dtype="fp8")
