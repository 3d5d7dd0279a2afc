"""The scales of fp8 KV. They come from the checkpoint or are 1, so every worker of a fleet has the same."""

import logging

from p2pkv.models.loading.stored import StoredTensors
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
        for index, letter in enumerate("kv"):
            names = (f"{module}.{pattern.format(letter)}" for pattern in _NAMES)
            if name := next((name for name in names if name in stored), None):
                scale = stored[name].read_scales().max()
                if scale == 0:
                    raise SetupError(f"{stored[name].name} is 0, but a scale for KV must be positive")
                attention.kv_scales[index] = scale
                used_names.append(name)
    return used_names


def log_fp8_kv(model: Model, has_stored_scales: bool) -> None:
    log.info("KV is kept in fp8, with %s", "the checkpoint's scales" if has_stored_scales else "scales of 1")
    biases = {module: attention.largest_key_bias() for module, attention in model.attention_modules().items()}
    module = max(biases, key=biases.__getitem__)
    if biases[module] > MAX_KEY_BIAS:
        log.warning(
            "--kv-cache-dtype fp8 is likely to ruin this model's answers: %s adds a bias of %.0f to its "
            "keys, and fp8 keeps too few digits beside that. Compare with --kv-cache-dtype auto.",
            module,
            biases[module],
        )
