"""Builds a model and fills it with a checkpoint's weights or dummy ones. A rank reads only its own shards."""

import hashlib
import logging
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from p2pkv.models.checkpoint import weight_files
from p2pkv.models.config import ModelConfig
from p2pkv.models.family import ModuleNames
from p2pkv.models.layers.vocabulary import LM_HEAD_WEIGHT
from p2pkv.models.model import Model
from p2pkv.models.shards import WeightShard
from p2pkv.ops.group import SINGLE_RANK, TensorParallelGroup
from p2pkv.ops.noise import key_of, uniform
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

FINGERPRINT_SAMPLES = 1024  # about this many values of each tensor
PROGRESS_SECONDS = 2
MAX_NAMES_LISTED = 5

# Dummy matrices that merely preserve variance spread attention so evenly that the prompt hardly matters.
# These gains sharpen it, and are small enough that rounding errors do not grow through the layers.
_DUMMY_MATRIX_GAINS = {"q_proj.weight": 1.4, "k_proj.weight": 1.4, LM_HEAD_WEIGHT: 3.0}
# The mean and the standard deviation of dummy vectors, by how their names end. With this `A_log`, a
# recurrent head remembers between a few tokens and thousands.
_DUMMY_VECTORS = {"norm.weight": (1.0, 0.1), "norm_f.weight": (1.0, 0.1), "A_log": (-4.0, 2.0)}
_OTHER_DUMMY_VECTORS = (0.0, 0.1)


def load_model(
    config: ModelConfig,
    folder: Path | None,
    max_model_len: int,
    dtype: torch.dtype,
    device: torch.device,
    tp_group: TensorParallelGroup = SINGLE_RANK,
) -> Model:
    """If `folder` is None, the model gets dummy weights."""
    if folder is None:
        model = Model(config, max_model_len, dtype, device, tp_group)
        _fill(model, fill_dummy)
        return model

    names = config.decoder.names
    stored_tensors = _open_tensors(folder)
    stored_names = {_usual_name(name, names): name for name in stored_tensors}
    # As in transformers, a tied weight may be stored under either name, and storing both unties them.
    if config.tie_word_embeddings and LM_HEAD_WEIGHT in stored_names:
        embedding_weight = f"{names.embedding}.weight"
        if embedding_weight in stored_names:
            config = replace(config, tie_word_embeddings=False)
        else:
            stored_names[embedding_weight] = stored_names.pop(LM_HEAD_WEIGHT)

    model = Model(config, max_model_len, dtype, device, tp_group)
    needed_names = {shard.name for shard in model.weight_shards()}
    if missing := needed_names - stored_names.keys():
        raise SetupError(f"the checkpoint lacks weights: {_list_some(missing)}")
    if unused := [stored_names[name] for name in stored_names.keys() - needed_names]:
        # transformers ignores these too. A trainer's value head is one example.
        log.warning("ignoring weights that config.json has no place for: %s", _list_some(unused))
    _fill(model, lambda shard: _read_shard(shard, stored_tensors[stored_names[shard.name]]))
    return model


def fill_dummy(shard: WeightShard) -> None:
    """The values depend only on the full tensor's name and shape, so every worker gets the same ones."""
    mean, std = _dummy_distribution(shard)
    key = key_of(shard.name.encode())
    flat = shard.tensor.view(-1)
    piece_size = 1 << 22 if flat.is_cuda else 1 << 16  # small enough for the processor's cache
    for start in range(0, len(flat), piece_size):
        stop = min(start + piece_size, len(flat))
        indexes = shard.to_full_indexes(torch.arange(start, stop, device=flat.device))
        flat[start:stop] = (uniform(key, indexes) - 0.5) * (std * math.sqrt(12)) + mean


def _dummy_distribution(shard: WeightShard) -> tuple[float, float]:
    """The mean and the standard deviation of a dummy tensor's values."""
    if len(shard.ranges) > 1:
        module_and_parameter = ".".join(shard.name.split(".")[-2:])
        return 0.0, _DUMMY_MATRIX_GAINS.get(module_and_parameter, 1.0) / math.sqrt(shard.full_shape[-1])
    for suffix, distribution in _DUMMY_VECTORS.items():
        if shard.name.endswith(suffix):
            return distribution
    return _OTHER_DUMMY_VECTORS


def _open_tensors(folder: Path) -> dict[str, Any]:
    """Each stored tensor by its name. No values are read until a tensor is sliced."""
    tensors: dict[str, Any] = {}
    for path in weight_files(folder):
        try:
            file = safe_open(path, framework="pt")
        except (OSError, SafetensorError) as error:
            raise SetupError(f"cannot read the weights in {path}: {error}") from error
        for name in file.keys():  # noqa: SIM118
            if "rotary_emb." not in name:  # old checkpoints store RoPE's tables, which follow from the config
                tensors[name] = file.get_slice(name)
    return tensors


def _usual_name(stored_name: str, names: ModuleNames) -> str:
    """A base model is saved without its prefix, and a model inside a wrapper with the prefix twice."""
    prefix = f"{names.base_model}."
    name = stored_name.removeprefix(prefix).removeprefix(prefix)
    if name != LM_HEAD_WEIGHT:
        name = prefix + name
    return names.tensor_aliases.get(name, name)


def _list_some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    text = ", ".join(ordered[:MAX_NAMES_LISTED])
    if len(ordered) > MAX_NAMES_LISTED:
        text += f" and {len(ordered) - MAX_NAMES_LISTED} more"
    return text


def _read_shard(shard: WeightShard, stored_tensor: Any) -> None:
    stored_shape = stored_tensor.get_shape()
    if stored_shape != shard.full_shape:
        raise SetupError(f"{shard.name} has shape {stored_shape}, but the config says {shard.full_shape}")
    if not shard.tensor.numel():
        return
    values = stored_tensor[shard.slices]
    if values.element_size() == 1 or not values.is_floating_point():
        raise SetupError(f"quantization is not supported, and {shard.name} is stored as {values.dtype}")
    shard.tensor.copy_(values)


def _fill(model: Model, fill_shard: Callable[[WeightShard], None]) -> None:
    total_bytes = sum(shard.tensor.nbytes for shard in model.weight_shards())
    filled_bytes = 0
    logged_at = time.monotonic()
    for shard in model.weight_shards():
        fill_shard(shard)
        filled_bytes += shard.tensor.nbytes
        if filled_bytes == total_bytes or time.monotonic() - logged_at > PROGRESS_SECONDS:
            percent = 100 * filled_bytes // total_bytes
            log.info("loading weights: %d%% of %.2f GiB", percent, total_bytes / 2**30)
            logged_at = time.monotonic()
    model.finish_loading(_fingerprint(model))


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
            is_local, local_indexes = map(torch.from_numpy, shard.to_local_indexes(full_indexes))
            values[is_local] = shard.tensor.view(-1)[local_indexes.to(model.device)].float().cpu()
    local_samples = torch.cat([samples[name] for name in sorted(samples)]).to(model.device)
    all_samples = model.tp_group.all_reduce_max(local_samples)
    return hashlib.sha256(all_samples.cpu().numpy().tobytes()).hexdigest()[:16]
