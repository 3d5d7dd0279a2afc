"""The ways in which a checkpoint may be saved. Each must load as transformers loads it."""

import codecs
import io
import json
import shutil
from unittest import mock

import pytest
import sentencepiece
import tokenizers
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file

from p2pkv.models import checkpoint
from p2pkv.models.config import read_config
from p2pkv.models.loading.load import load_model
from p2pkv.models.shards import WeightShard, slices_of
from p2pkv.protocol.errors import SetupError
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.loading import identity, load_runner, load_tokenizer
from p2pkv_proxy.text.tokenizer import Tokenizer
from tests.support import checkpoints

CPU = torch.device("cpu")
INDEX = "model.safetensors.index.json"
HEAD = "lm_head.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def take_weights(folder):
    """Remove the weights from the folder, and return them."""
    weights = {}
    for path in folder.glob("*.safetensors"):
        weights |= {name: tensor.clone() for name, tensor in load_file(path).items()}
        path.unlink()
    (folder / INDEX).unlink(missing_ok=True)
    return weights


def save(folder, weights, files, index=None):
    """Spread the weights over these files, and write an index if it is given a name."""
    weight_map = {name: files[number % len(files)] for number, name in enumerate(weights)}
    for file in files:
        (folder / file).parent.mkdir(exist_ok=True)
        save_file({name: weights[name] for name in weights if weight_map[name] == file}, folder / file)
    if index:
        (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def assert_loads_as_in_transformers(our_folder, reference_folder):
    with mock.patch("p2pkv.ops.reference.pack", lambda weight: weight):  # packing hides the values
        model = load_model(read_config(our_folder), our_folder, 64, torch.float32, CPU)
    expected = checkpoints.reference(reference_folder).state_dict()
    shards = model.weight_shards()
    for matrix, module in model.matrices().items():
        shards += [
            WeightShard(f"{module}.{part.name}", matrix.weight[part.place], part.ranges)
            for part in matrix.parts
        ]
    for shard in shards:
        assert torch.equal(shard.tensor, expected[shard.name][slices_of(shard.ranges)])
    not_loaded = expected.keys() - {shard.name for shard in shards}
    if model.config.tie_word_embeddings:
        assert not_loaded == {HEAD}
        assert torch.equal(model.vocabulary.embedding, expected[HEAD])
    else:
        assert not not_loaded


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Stands in for a hub whose one repository is `folder`. Returns the cache that it downloads into."""
    cache = tmp_path / "cache"

    def download(_name, revision, cache_dir, allow_patterns):
        files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        for name in filter_repo_objects(files, allow_patterns=allow_patterns):
            (cache / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / name, cache / name)
        return str(cache)

    monkeypatch.setattr(checkpoint, "snapshot_download", download)
    return cache


@pytest.mark.parametrize(
    ("files", "index", "named_in_config"),
    [
        (["model.safetensors"], None, None),
        ([f"model.safetensors-0000{number}-of-00002.safetensors" for number in (1, 2)], INDEX, None),
        (["shards/first[1].safetensors", "second.safetensors"], INDEX, None),
        (["other/weights.safetensors"], None, "other/weights.safetensors"),
        (["v2/a.safetensors", "b.safetensors"], "v2/x.safetensors.index.json", "v2/x.safetensors.index.json"),
    ],
)
def test_the_files_that_transformers_reads_are_downloaded_and_no_others(
    folder, hub, files, index, named_in_config
):
    weights = take_weights(folder)
    save(folder, weights, files, index)
    decoys = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
    save(folder, decoys, ["model-old.safetensors"], None if index == INDEX else INDEX)
    if named_in_config:
        edit(folder / "config.json", transformers_weights=named_in_config)
        save(folder, decoys, ["model.safetensors"])

    assert not list(checkpoint.locate("some/model", None, weights=False).rglob("*.safetensors"))
    assert_loads_as_in_transformers(checkpoint.locate("some/model", None, weights=True), folder)
    assert {path.relative_to(hub).as_posix() for path in hub.rglob("*.safetensors")} == set(files)


def test_chat_templates_are_downloaded(folder, hub):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    templates = load_tokenizer("some/model", WorkerConfig()).chat_template
    assert templates == {"default": checkpoints.TEMPLATE, "tool_use": "tools"}


@pytest.mark.parametrize(
    "weight_map", [{"a": "../model.safetensors"}, {"a": "/model.safetensors"}, {"a": 1}, []]
)
def test_an_index_that_names_no_file_of_the_checkpoint_is_refused(folder, weight_map):
    edit(folder / INDEX, weight_map=weight_map)
    with pytest.raises(SetupError, match=f"{INDEX} must"):
        checkpoint.weight_files(folder)


@pytest.mark.parametrize("family", ["qwen3", "mamba2"])
@pytest.mark.parametrize("form", ["base model", "wrapped", "head only", "both differ"])
def test_tensors_are_found_under_each_name_that_transformers_accepts(tmp_path, family, form):
    weights = take_weights(checkpoints.make(family, tmp_path, tie_word_embeddings=True))
    (embedding,) = (name for name in weights if ".embed" in name)
    base_model, _, _ = embedding.partition(".")
    prefix = f"{base_model}."
    if form == "base model":
        weights = {name.removeprefix(prefix): tensor for name, tensor in weights.items()}
        edit(tmp_path / "config.json", architectures=[f"{family.capitalize()}Model"])
    elif form == "wrapped":
        weights = {prefix + name: tensor for name, tensor in weights.items()}
    elif form == "head only":
        weights[HEAD] = weights.pop(embedding)
    else:
        weights[HEAD] = -weights[embedding]
    save(tmp_path, weights, ["model.safetensors"])
    assert_loads_as_in_transformers(tmp_path, tmp_path)


def test_nemotrons_layers_may_be_given_as_a_pattern_as_its_checkpoints_do(tmp_path):
    folder = checkpoints.make("nemotron_h", tmp_path)
    expected = read_config(folder)
    config = json.loads((folder / "config.json").read_bytes())
    del config["layers_block_type"]
    (folder / "config.json").write_text(json.dumps(config | {"hybrid_override_pattern": "ME*-M"}))
    assert read_config(folder).decoder == expected.decoder


def test_tensors_that_the_model_does_not_use_are_named_and_ignored(folder, caplog):
    weights = take_weights(folder)
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    weights["model.rotary_emb.cos_cached"] = torch.ones(8)
    weights["v_head.summary.weight"] = torch.ones(1, 64)
    save(folder, weights, ["model.safetensors"])
    edit(folder / "config.json", architectures=["FSDPLLaMAForCausalLMWithValueHead"])
    assert_loads_as_in_transformers(folder, folder)
    assert "has no place for: v_head.summary.weight\n" in caplog.text


def test_a_folder_with_only_a_sentencepiece_model_gives_sentencepieces_tokens(folder):
    text = "the prefill worker hands a request over, and decode continues it"
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([text]),
        model_writer=file,
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(file.getvalue())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    prompt = "decode the 世界 request"
    expected = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue()).encode(prompt)
    assert Tokenizer(folder).encode(prompt, add_special_tokens=False) == expected
    assert load_tokenizer(str(folder), WorkerConfig()).encode(prompt, add_special_tokens=False) == expected


def test_a_byte_level_tokenizer_that_calls_itself_llamas_keeps_its_spaces(folder):
    """DeepSeek's Llama checkpoints are like this. Before 5.22, transformers went by the class's name."""
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast", legacy=True)
    prompt = "the prefill worker é\n世界"
    expected = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(prompt).ids
    assert Tokenizer(folder).encode(prompt, add_special_tokens=False) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json"])
def test_a_file_in_an_encoding_that_transformers_cannot_read_is_named(folder, name, encoding):
    (folder / name).write_text((folder / name).read_text(), encoding=encoding)
    with pytest.raises(SetupError, match=f"/{name} must be JSON in UTF-8, with no byte order mark"):
        checkpoint.locate_tokenizer(str(folder), None, None)


def test_an_old_settings_file_that_transformers_does_not_read_may_be_broken(folder):
    edit(folder / "tokenizer_config.json", added_tokens_decoder={})
    (folder / "added_tokens.json").write_text("")
    assert load_tokenizer(str(folder), WorkerConfig()).encode("hi")


def test_a_number_saved_as_text_is_named(folder):
    edit(folder / "tokenizer_config.json", model_max_length="2048")
    with pytest.raises(SetupError, match=r"model_max_length in .* must be a number, not '2048'"):
        checkpoint.locate_tokenizer(str(folder), None, None)


def test_a_byte_order_mark_in_the_chat_template_is_pointed_out(folder, caplog):
    (folder / "chat_template.jinja").write_bytes(codecs.BOM_UTF8 + checkpoints.TEMPLATE.encode())
    checkpoint.locate_tokenizer(str(folder), None, None)
    assert "chat_template.jinja starts with a byte order mark" in caplog.text


def eos_ids(folder, **flags):
    """A worker's EOS ids. This also checks that it reports the same ones to the proxy."""
    config = WorkerConfig(num_blocks=4, max_num_seqs=1, max_model_len=16, **flags)
    runner = load_runner(str(folder), config, CPU)
    ids = sorted(runner.config.eos_ids)
    assert identity(str(folder), config, runner, None)["eos_token_id"] == str(ids)
    return ids


def test_the_tokenizers_eos_counts_unless_it_is_borrowed_or_beyond_the_vocabulary(folder, tiny):
    edit(folder / "generation_config.json", eos_token_id=[2, checkpoints.VOCAB])
    assert eos_ids(folder) == [1, 2]
    assert eos_ids(folder, tokenizer=str(tiny)) == [1, 2]
    assert eos_ids(folder, load_format="dummy", tokenizer=str(tiny)) == [2]

    edit(folder / "tokenizer_config.json", eos_token="decode")
    assert load_tokenizer(str(folder), WorkerConfig()).eos_token_id >= 256
    edit(folder / "config.json", vocab_size=256)
    assert eos_ids(folder, load_format="dummy") == [2]
