"""Builds a model and fills it with a checkpoint's weights or dummy ones. A rank reads only its own shards."""

import hashlib
import logging
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from p2pkv.models.checkpoint import weight_files
from p2pkv.models.config import ModelConfig
from p2pkv.models.dummy import fill_dummy
from p2pkv.models.family import ModuleNames
from p2pkv.models.layers.vocabulary import LM_HEAD_WEIGHT
from p2pkv.models.model import Model
from p2pkv.models.shards import WeightShard
from p2pkv.models.stored import Piece, StoredTensor, cut_into_pieces, list_tensors, read_pieces
from p2pkv.ops.group import SINGLE_RANK, TensorParallelGroup
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

FINGERPRINT_SAMPLES = 1024  # about this many values of each tensor
PROGRESS_SECONDS = 2
MAX_NAMES_LISTED = 5
# A checkpoint may store each expert by itself. These are the modules that a fused tensor's rows then lie in.
_EXPERT_MODULES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}

StoredTensors = dict[str, StoredTensor]  # by their usual names


def load_model(
    config: ModelConfig,
    folder: Path | None,
    max_model_len: int,
    dtype: torch.dtype,
    device: torch.device,
    tp_group: TensorParallelGroup = SINGLE_RANK,
    expert_parallel: bool = False,
) -> Model:
    """If `folder` is None, the model gets dummy weights."""
    names = config.decoder.names
    stored = _find_tensors(folder, names) if folder else {}
    # As in transformers, a tied weight may be stored under either name, and storing both unties them.
    if config.tie_word_embeddings and LM_HEAD_WEIGHT in stored:
        embedding_weight = f"{names.embedding}.weight"
        if embedding_weight in stored:
            config = replace(config, tie_word_embeddings=False)
        else:
            stored[embedding_weight] = stored.pop(LM_HEAD_WEIGHT)

    model = Model(config, max_model_len, dtype, device, tp_group, expert_parallel)
    shards = model.weight_shards()
    filled_tensors = _fill_from_files(shards, stored) if folder else _fill_with_dummies(shards)
    total_bytes = sum(shard.tensor.nbytes for shard in shards)
    filled_bytes = 0
    logged_at = time.monotonic()
    for tensor in filled_tensors:
        filled_bytes += tensor.nbytes
        if filled_bytes == total_bytes or time.monotonic() - logged_at > PROGRESS_SECONDS:
            percent = 100 * filled_bytes // total_bytes
            log.info("loading weights: %d%% of %.2f GiB", percent, total_bytes / 2**30)
            logged_at = time.monotonic()
    model.finish_loading(_fingerprint(model))
    return model


def _fill_with_dummies(shards: list[WeightShard]) -> Iterator[Tensor]:
    for shard in shards:
        fill_dummy(shard)
        yield shard.tensor


def _fill_from_files(shards: list[WeightShard], stored: StoredTensors) -> Iterator[Tensor]:
    needed_names = {name for shard in shards for name in _stored_names(shard, stored)}
    if missing := needed_names - stored.keys():
        raise SetupError(f"the checkpoint lacks weights: {_list_some(missing)}")
    if unused := [stored[name].name for name in stored.keys() - needed_names]:
        # transformers ignores these too. A trainer's value head is one example.
        log.warning("ignoring weights that config.json has no place for: %s", _list_some(unused))
    pieces = [piece for shard in shards for piece in _pieces_of(shard, stored)]
    return (piece.target for piece in read_pieces(pieces))


def _find_tensors(folder: Path, names: ModuleNames) -> StoredTensors:
    skipped_prefixes = tuple(f"{module}." for module in names.skipped)
    tensors = {}
    for path in weight_files(folder):
        for tensor in list_tensors(path):
            name = _usual_name(tensor.name, names)
            # Old checkpoints store RoPE's tables, which follow from the config.
            if "rotary_emb." not in name and not name.startswith(skipped_prefixes):
                tensors[name] = tensor
    return tensors


def _usual_name(stored_name: str, names: ModuleNames) -> str:
    """A base model is saved without its prefix, and a model inside a wrapper with more prefixes."""
    prefix = f"{names.base_model}."
    name = stored_name
    while name.startswith((prefix, "language_model.")):
        _, _, name = name.partition(".")
    if name != LM_HEAD_WEIGHT:
        name = prefix + name
    for old, new in names.renames.items():
        name = name.replace(old, new)
    return name


def _stored_names(shard: WeightShard, stored: StoredTensors) -> list[str]:
    """The shard's own name, or else those of its experts' tensors, in the order of their rows."""
    experts, _, parameter = shard.name.rpartition(".")
    modules = _EXPERT_MODULES.get(parameter)
    if shard.name in stored or not modules or f"{experts}.0.down_proj.weight" not in stored:
        return [shard.name]
    return [
        f"{experts}.{expert}.{module}.weight" for expert in range(shard.full_shape[0]) for module in modules
    ]


def _pieces_of(shard: WeightShard, stored: StoredTensors) -> Iterator[Piece]:
    if shard.name in stored:
        stored[shard.name].check(shard.full_shape)
        if shard.tensor.numel():
            yield from cut_into_pieces(stored[shard.name], shard.slices, shard.tensor)
        return
    names = _stored_names(shard, stored)
    experts, rows, columns = shard.ranges
    modules_per_expert = len(names) // experts.full_length
    module_rows = rows.full_length // modules_per_expert
    module, first_row = divmod(rows.start, module_rows)  # a shard never spans both the gate and `up`
    slices = slice(first_row, first_row + rows.length), slice(columns.start, columns.stop)
    for expert, target in enumerate(shard.tensor, experts.start):
        source = stored[names[expert * modules_per_expert + module]]
        source.check([module_rows, columns.full_length])
        yield from cut_into_pieces(source, slices, target)


def _list_some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    text = ", ".join(ordered[:MAX_NAMES_LISTED])
    if len(ordered) > MAX_NAMES_LISTED:
        text += f" and {len(ordered) - MAX_NAMES_LISTED} more"
    return text


def _fingerprint(model: Model) -> str:
    """A digest of evenly spaced values of each tensor. It is the same at every tensor-parallel size."""
    samples: dict[str, Tensor] = {}
    for shard in model.weight_shards():
        num_elements = math.prod(shard.full_shape)
        stride = (num_elements // FINGERPRINT_SAMPLES) | 1  # odd, so that the samples fall in many columns
        full_indexes = np.arange(0, num_elements, stride)
        # A value that another rank holds stays -inf here, and the all-reduce below fills it in.
        values = samples.setdefault(shard.name, torch.full((len(full_indexes),), -torch.inf))
        if shard.tensor.numel():
            is_local, coordinates = map(torch.from_numpy, shard.to_local_coordinates(full_indexes))
            values[is_local] = shard.tensor[tuple(coordinates.to(model.device))].float().cpu()
    local_samples = torch.cat([samples[name] for name in sorted(samples)]).to(model.device)
    all_samples = model.tp_group.all_reduce_max(local_samples)
    return hashlib.sha256(all_samples.cpu().numpy().tobytes()).hexdigest()[:16]
