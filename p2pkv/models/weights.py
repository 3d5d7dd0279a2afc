"""Builds a model with its weights: a checkpoint's, or dummy ones. A rank reads only its own parts."""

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
from p2pkv.models.families import NAMES, Names
from p2pkv.models.model import Model
from p2pkv.models.shards import WeightShard
from p2pkv.ops.group import ALONE, Group
from p2pkv.ops.noise import key_of, uniform
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

_HEAD = "lm_head.weight"
_OLD_NAMES = {"backbone.embedding.weight": "backbone.embeddings.weight"}
# Plain unit-variance weights spread attention so evenly that a prompt hardly matters. These gains
# sharpen it, yet keep rounding errors from growing through the layers.
_DUMMY_GAINS = {"q_proj.weight": 1.4, "k_proj.weight": 1.4, "lm_head.weight": 3.0}
# The mean and the deviation of vectors, by how their names end. Mamba2's heads remember from a few
# tokens to thousands.
_DUMMY_VECTORS = {"norm.weight": (1.0, 0.1), "norm_f.weight": (1.0, 0.1), "A_log": (-4.0, 2.0)}


def load_model(
    config: ModelConfig,
    folder: Path | None,
    max_len: int,
    dtype: torch.dtype,
    device: torch.device,
    group: Group = ALONE,
) -> Model:
    """With no folder, the weights are dummy ones."""
    if folder is None:
        return _fill(Model(config, max_len, dtype, device, group), fill_dummy)
    family_names = NAMES[config.family]
    tensors = _open(folder)
    stored = {_usual_name(name, family_names): name for name in tensors}  # to the name in the files
    # As in transformers, a tied weight may be stored under either name, and storing both unties them.
    if config.tied and _HEAD in stored and family_names.embedding not in stored:
        stored[family_names.embedding] = stored.pop(_HEAD)
    config = replace(config, tied=config.tied and _HEAD not in stored)
    model = Model(config, max_len, dtype, device, group)
    names = {part.name for part in model.parts()}
    if missing := names - stored.keys():
        raise SetupError(f"the checkpoint lacks weights: {_list_some(missing)}")
    if unused := [stored[name] for name in stored.keys() - names]:
        # A value head is an example. transformers ignores these too.
        log.warning("ignoring weights that config.json has no place for: %s", _list_some(unused))

    def read(part: WeightShard) -> None:
        whole = tensors[stored[part.name]]
        if (shape := whole.get_shape()) != part.whole_shape:
            raise SetupError(f"{part.name} has shape {shape}, but the config says {part.whole_shape}")
        if not part.tensor.numel():
            return
        values = whole[tuple(slice(cut.start, cut.stop) for cut in part.cuts)]
        if values.element_size() == 1 or not values.is_floating_point():
            raise SetupError(f"quantization is not supported, and {part.name} is stored as {values.dtype}")
        part.tensor.copy_(values)

    return _fill(model, read)


def fill_dummy(part: WeightShard) -> None:
    """Values that depend only on the whole tensor's name and shape, so that every worker gets the same."""
    name, flat = part.name, part.tensor.view(-1)
    mean, std = next((each for end, each in _DUMMY_VECTORS.items() if name.endswith(end)), (0.0, 0.1))
    if len(part.cuts) > 1:
        std = _DUMMY_GAINS.get(".".join(name.split(".")[-2:]), 1.0) / math.sqrt(part.whole_shape[-1])
    key, step = key_of(name.encode()), 1 << (22 if flat.is_cuda else 16)  # the temporaries stay in the cache
    for start in range(0, len(flat), step):
        index = part.outward(torch.arange(start, min(start + step, len(flat)), device=flat.device))
        flat[start : start + step] = (uniform(key, index) - 0.5) * (std * math.sqrt(12)) + mean


def _fingerprint(model: Model) -> str:
    """Tells checkpoints apart by 1,024 evenly spaced values of each tensor, whichever ranks hold them."""
    samples: dict[str, Tensor] = {}
    for part in model.parts():
        count = math.prod(part.whole_shape)
        places = np.arange(0, count, count // 1024 | 1)
        values = samples.setdefault(part.name, torch.full((len(places),), -torch.inf))
        if part.tensor.numel():
            inside, ours = map(torch.from_numpy, part.inward(places))
            values[inside] = part.tensor.view(-1)[ours.to(model.device)].float().cpu()
    everyones = model.group.all_reduce_max(
        torch.cat([samples[name] for name in sorted(samples)]).to(model.device)
    )
    return hashlib.sha256(everyones.cpu().numpy().tobytes()).hexdigest()[:16]


def _open(folder: Path) -> dict[str, Any]:
    """Each stored tensor, to be read in slices."""
    stored: dict[str, Any] = {}
    for path in weight_files(folder):
        try:
            file = safe_open(path, framework="pt")
        except (OSError, SafetensorError) as error:
            raise SetupError(f"cannot read the weights in {path}: {error}") from error
        # Old checkpoints store RoPE's tables, which follow from the config.
        names = [name for name in file.keys() if "rotary_emb." not in name]  # noqa: SIM118
        stored |= {name: file.get_slice(name) for name in names}
    return stored


def _usual_name(stored_name: str, family_names: Names) -> str:
    """A base model is saved without its prefix, and a model inside a wrapper with the prefix once more."""
    prefix = f"{family_names.base_model}."
    name = stored_name.removeprefix(prefix).removeprefix(prefix)
    if name != _HEAD:
        name = prefix + name
    return _OLD_NAMES.get(name, name)


def _list_some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - 5} more" if len(ordered) > 5 else ""
    return ", ".join(ordered[:5]) + more


def _fill(model: Model, fill: Callable[[WeightShard], None]) -> Model:
    total, done, logged = sum(part.tensor.nbytes for part in model.parts()), 0, time.monotonic()
    for part in model.parts():
        fill(part)
        done += part.tensor.nbytes
        if done == total or time.monotonic() - logged > 2:
            log.info("loading weights: %d%% of %.2f GiB", 100 * done // total, total / 2**30)
            logged = time.monotonic()
    model.seal(_fingerprint(model))
    return model
