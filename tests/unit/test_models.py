"""Variants of the families, run in this process and compared with transformers."""

import json
import logging

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from p2pkv.models.config import read_config
from p2pkv.models.loading import stored
from p2pkv.protocol.errors import SetupError
from p2pkv.worker.config import WorkerConfig
from tests.support import checkpoints
from tests.support.in_process import DEVICES, PROMPT, assert_equals_transformers, generate, load

GRANITE = "granitemoehybrid"


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mamba2", {"tie_word_embeddings": True, "use_conv_bias": False, "conv_kernel": 3, "n_groups": 1}),
        ("mamba2", {"time_step_limit": [0.02, 0.2], "state_size": 5, "residual_in_fp32": False}),
        (GRANITE, {"position_embedding_type": "rope", "attention_bias": True, "mamba_proj_bias": True}),
        (GRANITE, {"layer_types": ["mamba"] * 4, "tie_word_embeddings": True}),
        (GRANITE, {"layer_types": ["attention"] * 4, "position_embedding_type": "rope"}),
        (GRANITE, checkpoints.EXPERTS | {"shared_intermediate_size": 0}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
        ("qwen3_moe", {"norm_topk_prob": False, "decoder_sparse_step": 2, "mlp_only_layers": []}),
        ("mixtral", {"sliding_window": 1}),
        ("mistral", {"sliding_window": None}),
        ("glm4_moe", {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "use_qk_norm": False}),
        ("glm4_moe", {"rope_parameters": checkpoints.YARN_ROPE | {"partial_rotary_factor": 0.25}}),
        ("gemma3_text", {"tie_word_embeddings": True, "attention_bias": True}),
        ("qwen3_next", {"norm_topk_prob": False, "linear_conv_kernel_dim": 2, "linear_num_key_heads": 4}),
        ("qwen3_5_text", {"tie_word_embeddings": True, "layer_types": ["linear_attention"] * 3}),
        ("qwen3_5_moe_text", {"rope_parameters": checkpoints.YARN_ROPE | {"partial_rotary_factor": 0.25}}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "rope_parameters": None}),
        (
            "deepseek_v3",
            {"attention_bias": True, "rms_norm_eps": 0.1, "rope_parameters": checkpoints.YARN_ROPE},
        ),
        ("nemotron_h", {"moe_latent_size": 32, "use_bias": True}),
        ("nemotron_h", {"mlp_bias": True, "n_groups": 1, "residual_in_fp32": True}),
    ],
)
def test_each_variant_equals_transformers(tmp_path, family, changes):
    checkpoints.make(family, tmp_path, **changes)
    assert_equals_transformers(tmp_path)


YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "scaling",
    [
        YARN,
        YARN | {"attention_factor": 1.0, "original_max_position_embeddings": 32},
        YARN | {"mscale": 1.5, "mscale_all_dim": 0.5},
        YARN | {"truncate": False, "original_max_position_embeddings": 100},
        {"type": "linear", "factor": 3.0},
    ],
)
def test_rope_scaling_from_an_override_keeps_the_base_and_extends_the_context(tmp_path, key, scaling):
    base = {"rope_theta": 300.0}
    plain = checkpoints.make("qwen3", tmp_path / "plain", max_position_embeddings=128, rope_parameters=base)
    scaled = checkpoints.make(
        "qwen3", tmp_path / "scaled", max_position_embeddings=128, rope_parameters=base | scaling
    )
    unscaled_context = scaling.get("original_max_position_embeddings", 128)
    overrides = {key: scaling}
    if unscaled_context * scaling["factor"] < len(PROMPT):
        overrides["max_position_embeddings"] = 256
    assert_equals_transformers(plain, scaled, hf_overrides=json.dumps(overrides))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("{rope_theta: 1}", "must be a JSON object"),
        ("[]", "must be a JSON object"),
        ('{"rope_scalling": null}', "sets 'rope_scalling', which a llama config does not have"),
        ('{"rope_scaling": {"rope_type": "yarn"}}', "factor"),
        ('{"rope_scaling": {"factor": 4}}', "a factor, but no rope_type"),
        (
            '{"rope_scaling": {"type": "yarn", "factor": 4, "beta_fats": 9}}',
            "'beta_fats', which is no setting",
        ),
        ('{"num_key_value_heads": 0}', "num_key_value_heads"),
        ('{"rope_theta": 0}', "RoPE settings are not valid"),
    ],
)
def test_an_override_that_makes_no_sense_is_refused(tiny, overrides, cause):
    with pytest.raises(SetupError, match=cause):
        load(tiny, hf_overrides=overrides)


def test_an_override_that_changes_nothing_is_reported(tiny, caplog):
    assert read_config(tiny, '{"eos_token_id": 7, "rms_norm_eps": 0.5}').decoder.norm_eps == 0.5
    (warning,) = (each.message for each in caplog.records if "--hf-overrides" in each.message)
    assert warning.startswith("'eos_token_id' in --hf-overrides changes nothing")


def test_an_override_of_one_layer_types_rope_keeps_both_bases(tmp_path):
    checkpoints.make("gemma3_text", tmp_path)
    scaling = {"rope_type": "linear", "factor": 8.0}
    for overrides in {"rope_scaling": scaling}, {"rope_parameters": {"full_attention": scaling}}:
        (windowed, _), (full, _), _ = read_config(tmp_path, json.dumps(overrides)).decoder.layers
        assert windowed.rope_parameters == {"rope_type": "default", "rope_theta": 100}
        assert full.rope_parameters == scaling | {"rope_theta": 5000}
    with pytest.raises(SetupError, match="settings for each layer type"):
        read_config(tmp_path, json.dumps({"rope_parameters": scaling}))


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "gpt_oss", "qwen3_5_moe_text", "nemotron_h"])
def test_fused_experts_load_as_the_published_form_does_in_pieces_of_any_size(tmp_path, monkeypatch, family):
    published = checkpoints.make(family, tmp_path)
    fingerprint = load(published, max_num_seqs=1).model.fingerprint
    save_file(dict(checkpoints.reference(published).state_dict()), tmp_path / "model.safetensors")
    monkeypatch.setattr(stored, "PIECE_BYTES", 2000)
    assert assert_equals_transformers(tmp_path).model.fingerprint == fingerprint


@pytest.mark.parametrize(
    ("wrapper", "family"),
    [
        ("gemma3", "gemma3_text"),
        ("mistral3", "mistral"),
        ("qwen3_5", "qwen3_5_text"),
        ("qwen3_5_moe", "qwen3_5_moe_text"),
    ],
)
@pytest.mark.parametrize("is_published_form", [True, False])
def test_the_text_model_of_a_multimodal_checkpoint_is_served(
    tmp_path, caplog, wrapper, family, is_published_form
):
    text_folder = checkpoints.make(family, tmp_path / "text")
    text_model = checkpoints.reference(text_folder)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if "qwen" in wrapper:
        vision = {
            "hidden_size": 16,
            "intermediate_size": 16,
            "depth": 1,
            "num_heads": 2,
            "out_hidden_size": 64,
        }
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=text_model.config.to_dict(), vision_config=vision, tie_word_embeddings=False
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    model.lm_head.load_state_dict(text_model.lm_head.state_dict())
    model.save_pretrained(tmp_path / "whole", save_original_format=is_published_form)
    assert_equals_transformers(tmp_path / "whole", text_folder)
    assert not [each for each in caplog.records if "ignoring" in each.message]


def test_draft_layers_are_skipped_by_name_and_any_other_extra_tensor_is_reported(tmp_path, caplog):
    checkpoints.make("glm4_moe", tmp_path)
    weights = {
        name: each for path in tmp_path.glob("*.safetensors") for name, each in load_file(path).items()
    }
    weights |= {f"model.layers.{index}.eh_proj.weight": torch.zeros(2, 2) for index in (3, 4)}
    save_file(weights, tmp_path / "model.safetensors")
    with caplog.at_level(logging.WARNING):
        assert_equals_transformers(tmp_path)
    (warning,) = (each.message for each in caplog.records if "ignoring" in each.message)
    assert warning.endswith("no place for: model.layers.4.eh_proj.weight")


def test_kimi_k2_is_deepseek_v3_under_another_name(tmp_path):
    checkpoints.make("deepseek_v3", tmp_path)
    checkpoints.reference(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {"model_type": "kimi_k2", "rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_equals_transformers(tmp_path)  # this loads the tokenizer too


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("deepseek_v3", {"model_type": "deepseek_v32", "index_topk": 2048}, "sparse attention"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func softmax is not supported"),
        ("deepseek_v3", {"first_k_dense_replace": None}, "first_k_dense_replace must be an integer"),
        ("nemotron_h", {"hybrid_override_pattern": "MX*"}, "hybrid_override_pattern may have only"),
        ("qwen3_next", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_text", {"linear_num_value_heads": 5}, "must be a multiple of linear_num_key_heads"),
        ("nemotron_h", {"mlp_hidden_act": "gelu"}, "activation gelu"),
    ],
)
def test_a_setting_that_would_be_computed_wrongly_is_refused(tmp_path, family, changes, cause):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(SetupError, match=cause):
        read_config(tmp_path)


def test_a_selection_bias_stays_in_float32_when_the_model_is_in_bf16(tmp_path):
    checkpoints.make("glm4_moe", tmp_path)
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    loaded = load(tmp_path, dtype="bfloat16", max_num_seqs=1).model.mixtures[0]._selection_bias
    assert torch.equal(loaded, checkpoints.reference(tmp_path).get_buffer(name))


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


@pytest.mark.parametrize("family", ["gpt_oss", "glm4_moe", "qwen3_next", "deepseek_v3", "nemotron_h"])
def test_dummy_experts_are_those_of_the_reference(tmp_path, family):
    checkpoints.make(family, tmp_path)
    output = generate(load(tmp_path, load_format="dummy", num_blocks=16, max_num_seqs=2), 20)
    assert (
        checkpoints.logprob_gap(
            checkpoints.with_dummy_weights(tmp_path, torch.float32, "cpu"), PROMPT, output
        )
        < 1e-3
    )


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


def test_flags_that_would_have_no_effect_are_refused(tiny):
    with pytest.raises(SetupError, match="for models with experts"):
        load(tiny, enable_expert_parallel=True)
    with pytest.raises(SetupError, match="for models with sliding-window layers"):
        load(tiny, num_window_blocks=4)
    with pytest.raises(SetupError, match="for models with Mamba2 layers or delta nets"):
        load(tiny, num_state_slots=4)
    with pytest.raises(SetupError, match="prefix caching, which is switched off"):
        WorkerConfig(num_state_snapshots=4, enable_prefix_caching=False)
