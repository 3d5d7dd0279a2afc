"""The scales of fp8 KV. They come from the checkpoint or are 1, so every worker of a fleet has the same."""

import logging
from contextlib import suppress

from p2pkv.models.loading.stored import StoredTensor, StoredTensors
from p2pkv.models.model import Model
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

# As compressed-tensors, vLLM, ModelOpt and Quark name them in an attention module. The last is for both.
_NAMES = "{}_scale", "attn.{}_scale", "{0}_proj.{0}_scale", "{}_proj.output_scale", "kv_scale"
# fp8 rounds a key of this size by up to 2, which drowns the part of it that depends on the token.
MAX_KEY_BIAS = 32


def load_kv_scales(model: Model, stored: StoredTensors) -> list[str]:
    """Returns the names of the tensors that it has read. Of a scale for each head, it takes the largest."""
    used_names = []
    for module, attention in model.attention_modules().items():
        scales = [1.0, 1.0]
        for index, letter in enumerate("kv"):
            names = (f"{module}.{pattern.format(letter)}" for pattern in _NAMES)
            if name := next((name for name in names if name in stored), None):
                scales[index] = _read_scale(stored[name])
                used_names.append(name)
        attention.set_kv_scales(*scales)
    return used_names


def _read_scale(tensor: StoredTensor) -> float:
    """A scale that was never calibrated may be saved as 0 or -1. The model must load all the same."""
    with suppress(SetupError):
        if scale := float(tensor.read_scales().max()):
            return scale
    log.warning("%s is no positive number, so fp8 KV takes 1 in its place", tensor.name)
    return 1


def log_fp8_kv(model: Model, num_stored_scales: int) -> None:
    num_scales = 2 * len(model.attention_modules())
    log.info(
        "KV is kept in fp8; the checkpoint has %d of its %d scales, and any others are 1",
        num_stored_scales,
        num_scales,
    )
    biases = {module: attention.largest_key_bias() for module, attention in model.attention_modules().items()}
    module = max(biases, key=biases.__getitem__)
    if biases[module] > MAX_KEY_BIAS:
        log.warning(
            "--kv-cache-dtype fp8 is likely to ruin this model's answers: %s adds a bias of %.0f to its "
            "keys, and fp8 keeps too few digits beside that. Compare with --kv-cache-dtype auto.",
            module,
            biases[module],
        )
