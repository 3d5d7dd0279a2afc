"""Builds a model with its weights: a checkpoint's, or dummy ones."""

import hashlib
import logging
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from p2pkv.models.checkpoint import weight_files
from p2pkv.models.config import ModelConfig
from p2pkv.models.model import Model
from p2pkv.ops.noise import key_of, uniform
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

# Plain unit-variance weights spread attention so evenly that a prompt hardly matters. These gains
# sharpen it, yet keep rounding errors from growing through the layers.
_DUMMY_GAINS = {"q_proj.weight": 1.4, "k_proj.weight": 1.4, "lm_head.weight": 3.0}
# The mean and the deviation of vectors, by how their names end. Mamba2's heads remember from a few
# tokens to thousands.
_DUMMY_VECTORS = {"norm.weight": (1.0, 0.1), "norm_f.weight": (1.0, 0.1), "A_log": (-4.0, 2.0)}


def load_model(
    config: ModelConfig, folder: Path | None, max_len: int, dtype: torch.dtype, device: torch.device
) -> Model:
    """With no folder, the weights are dummy ones."""
    if folder is None:
        model = Model(config, max_len, dtype, device)
        _fill(model, fill_dummy)
        return model
    files = _open(folder)
    # transformers, too, prefers a stored head to the tied one.
    model = Model(replace(config, tied=config.tied and "lm_head.weight" not in files), max_len, dtype, device)
    _refuse("lacks", model.named().keys() - files.keys())
    _refuse("has unexpected", files.keys() - model.named().keys())

    def read(name: str, target: Tensor) -> None:
        stored = files[name].get_tensor(name)
        if stored.shape != target.shape:
            raise SetupError(
                f"{name} has shape {list(stored.shape)}, but the config says {list(target.shape)}"
            )
        if stored.element_size() == 1 or not stored.is_floating_point():
            raise SetupError(f"quantization is not supported, and {name} is stored as {stored.dtype}")
        target.copy_(stored)

    _fill(model, read)
    return model


def fill_dummy(name: str, target: Tensor) -> None:
    """Values that depend only on the tensor's name and shape, so that every worker gets the same."""
    mean, std = next((each for end, each in _DUMMY_VECTORS.items() if name.endswith(end)), (0.0, 0.1))
    if target.dim() > 1:
        std = _DUMMY_GAINS.get(".".join(name.split(".")[-2:]), 1.0) / math.sqrt(target.shape[-1])
    key, flat = key_of(name.encode()), target.view(-1)
    step = 1 << (22 if target.is_cuda else 16)  # the temporaries stay in the cache
    for start in range(0, len(flat), step):
        index = torch.arange(start, min(start + step, len(flat)), device=target.device)
        flat[start : start + step] = (uniform(key, index) - 0.5) * (std * math.sqrt(12)) + mean


def _fingerprint(model: Model) -> str:
    """Tells checkpoints apart by 1,024 evenly spaced values of each tensor."""
    digest = hashlib.sha256()
    for _, tensor in sorted(model.named().items()):
        flat = tensor.view(-1)
        digest.update(flat[:: len(flat) // 1024 | 1].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def _open(folder: Path) -> dict[str, Any]:
    """The open file of each stored tensor."""
    files: dict[str, Any] = {}
    for path in weight_files(folder):
        try:
            file = safe_open(path, framework="pt")
        except (OSError, SafetensorError) as error:
            raise SetupError(f"cannot read the weights in {path}: {error}") from error
        # Old checkpoints store RoPE's frequencies, which follow from the config.
        files |= {name: file for name in file.keys() if not name.endswith(".inv_freq")}  # noqa: SIM118
    return files


def _refuse(verb: str, names: Iterable[str]) -> None:
    if names := sorted(names):
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        raise SetupError(f"the checkpoint {verb} weights: {', '.join(names[:5])}{more}")


def _fill(model: Model, fill: Callable[[str, Tensor], None]) -> None:
    total, done, logged = sum(tensor.nbytes for tensor in model.named().values()), 0, time.monotonic()
    for name, tensor in model.named().items():
        fill(name, tensor)
        done += tensor.nbytes
        if done == total or time.monotonic() - logged > 2:
            log.info("loading weights: %d%% of %.2f GiB", 100 * done // total, total / 2**30)
            logged = time.monotonic()
    model.seal(_fingerprint(model))
