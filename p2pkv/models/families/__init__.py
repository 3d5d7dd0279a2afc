"""The registry of model families, and whether a checkpoint belongs to one.

Nothing here imports torch or transformers, or reads more than `config.json`. So the proxy and the commands
can ask quickly, and before any weights are downloaded.
"""

from pathlib import Path
from typing import Any

from p2pkv.models.checkpoint import read_json
from p2pkv.models.families.granite_moe_hybrid import GraniteMoeHybrid
from p2pkv.models.families.llama import Llama
from p2pkv.models.families.mamba2 import Mamba2
from p2pkv.models.families.qwen2 import Qwen2
from p2pkv.models.families.qwen3 import Qwen3
from p2pkv.models.family import Family
from p2pkv.protocol.errors import SetupError

FAMILIES: tuple[Family, ...] = (Llama(), Qwen2(), Qwen3(), Mamba2(), GraniteMoeHybrid())
ROPE_TYPES = ("default", "llama3")  # those that `layers.rope` computes


def read_supported(folder: Path) -> dict[str, Any]:
    """The content of `config.json`. Raises `SetupError` if it shows that p2pkv cannot run the model."""
    raw_config = read_json(folder / "config.json")
    family = find_family(raw_config)
    family.check_supported(raw_config)
    _check_unquantized(raw_config)
    if family.uses_rope(raw_config):
        _check_rope(raw_config)
    return raw_config


def describe_shape(folder: Path) -> str:
    """A short description, by which a proxy notices workers that run another size of the same family."""
    raw_config = read_supported(folder)
    num_layers = raw_config.get("num_hidden_layers")
    return f"{raw_config['model_type']} with {num_layers} layers of width {raw_config.get('hidden_size')}"


def find_family(raw_config: dict[str, Any]) -> Family:
    model_type = raw_config.get("model_type")
    architectures = raw_config.get("architectures") or [None]
    if not isinstance(architectures, list):
        architectures = [architectures]

    family = next((each for each in FAMILIES if each.model_type == model_type), None)
    if family is None:
        raise _unsupported(architectures[0] or model_type, model_type)
    for architecture in architectures:
        if architecture and not _generates_text(str(architecture), family):
            raise _unsupported(architecture, model_type)
    return family


def _unsupported(architecture: object, model_type: object) -> SetupError:
    supported = ", ".join(family.architecture for family in FAMILIES)
    return SetupError(
        f"the architecture {architecture} (model_type {model_type}) is not supported; p2pkv runs {supported}"
    )


def _generates_text(architecture: str, family: Family) -> bool:
    """Trainers add to the class's name, such as an `FSDP` prefix, and old checkpoints differ in its case.

    A base model is accepted too, because it can generate text if its LM head is tied to its embedding.
    """
    name = architecture.lower()
    causal_lm = family.architecture.lower()
    base_model = causal_lm.removesuffix("forcausallm") + "model"
    return causal_lm in name or name == base_model


def _check_unquantized(raw_config: dict[str, Any]) -> None:
    if quantization := raw_config.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else quantization
        raise SetupError(f"quantization is not supported, and quantization_config asks for {method}")


def _check_rope(raw_config: dict[str, Any]) -> None:
    rope = raw_config.get("rope_scaling") or raw_config.get("rope_parameters") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else rope
    if rope_type not in ROPE_TYPES:
        raise SetupError(f"the RoPE type {rope_type} is not supported, only {' and '.join(ROPE_TYPES)}")
    for settings in raw_config, rope:  # older checkpoints have the factor at the top level
        if isinstance(settings, dict) and settings.get("partial_rotary_factor") not in (None, 1):
            raise SetupError("RoPE with a partial_rotary_factor is not supported")
